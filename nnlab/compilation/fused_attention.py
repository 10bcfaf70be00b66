"""cuDNN's fused attention, in place of the hand-written forward and backward pass of attention.

The layer marks its two functions, and `fuse_attention` replaces each pair of calls that it finds in
a traced program. Autodiff never calls the backward function, so it keeps the plain equations.
cuDNN's backward kernel is hand-written too, but JAX reaches it only through `jax.vjp`.

Here q is (N, heads, T, d), k and v are (N, kv_heads, T, d), and the mask is (N, T) or None.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from nnlab.compilation.jaxprs import bind, equations, replace_by_call, rewrite

_PLATFORM = "cuda"
_MAX_HEAD_SIZE = 128  # cuDNN has a backward kernel for larger heads on some cards only
_FORWARD = {"nnlab_attention": False, "nnlab_causal_attention": True}
_BACKWARD = {f"{name}_backward": causal for name, causal in _FORWARD.items()}


def mark_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `function(causal, q, k, v, mask)`, which returns its output `a` and `saved`."""
    return _named_calls(function, _FORWARD)


def mark_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `function(causal, q, k, v, mask, a, saved, da)`, which returns dq, dk and dv."""
    return _named_calls(function, _BACKWARD)


def _named_calls(function: Callable[..., Any], names: dict[str, bool]) -> Callable[..., Any]:
    """Return `function` under `jax.jit`, which leaves one equation with one of these names."""
    calls = {}
    for name, causal in names.items():
        named: Any = functools.partial(function, causal)
        named.__name__ = name
        calls[causal] = jax.jit(named)
    return functools.wraps(function)(lambda causal, *args: calls[bool(causal)](*args))


def fuse_attention(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with cuDNN's bfloat16 kernels for attention, if it is lowered for CUDA."""
    forward = {tuple(e.outvars): e for e in equations(jaxpr) if _name(e) in _FORWARD}
    replacements: dict[tuple[Var, ...], Callable[..., Any]] = {}
    for eqn in (eqn for eqn in equations(jaxpr) if _name(eqn) in _BACKWARD):
        first = forward.get(tuple(atom for atom in eqn.invars[-3:-1] if isinstance(atom, Var)))
        if first and _is_supported(first, eqn):
            replacements[tuple(first.outvars)] = _forward
            replacements[tuple(eqn.outvars)] = _backward

    def change(eqn: JaxprEqn) -> JaxprEqn:
        if (replacement := replacements.get(tuple(eqn.outvars))) is None:
            return eqn
        return replace_by_call(eqn, functools.partial(replacement, eqn))

    return rewrite(jaxpr, change) if replacements else jaxpr


def is_installed() -> bool:
    """Whether JAX can reach cuDNN."""
    return _jax_accepts(*[jax.ShapeDtypeStruct((1, 1, 2, 8), jnp.float32)] * 3)


def _name(eqn: JaxprEqn) -> str:
    return eqn.params["name"] if eqn.primitive is primitives.jit_p else ""


def _is_supported(forward: JaxprEqn, backward: JaxprEqn) -> bool:
    """Whether cuDNN has kernels for these calls. Those that `vmap` or `jvp` changed stay plain."""
    operands: list[Any] = [operand.aval for operand in forward.invars]
    da: Any = backward.invars[-1].aval
    if [each.ndim for each in operands] not in ([4, 4, 4], [4, 4, 4, 2]):
        return False
    if list(forward.invars) != list(backward.invars[:-3]) or da.shape != operands[0].shape:
        return False
    rows, _, steps, size = da.shape
    is_in_limits = rows > 0 and steps > 1 and size <= _MAX_HEAD_SIZE
    return is_in_limits and _jax_accepts(*operands)


def _jax_accepts(*operands: Any) -> bool:
    """Whether cuDNN is installed, and JAX allows these shapes on this card."""
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
    try:
        jax.eval_shape(lambda *arrays: _vjp(False, *arrays)[0], *shapes)
    except (RuntimeError, NotImplementedError):  # JAX has no other way to ask
        return False
    return True


def _forward(eqn: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    def fused(*inputs: jax.Array) -> list[jax.Array]:
        # Under `vjp`, this is the very call that `_backward` makes, so the compiler keeps only one.
        return [_vjp(_FORWARD[_name(eqn)], *inputs)[0]]

    a, saved = bind(eqn, *operands)  # the compiler drops this if nothing reads it
    return [*_choose(fused, operands, lambda: [a]), saved]


def _backward(eqn: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    def fused(*inputs: jax.Array) -> list[jax.Array]:
        return list(_vjp(_BACKWARD[_name(eqn)], *inputs[:-1])[1](inputs[-1]))

    return _choose(fused, (*operands[:-3], operands[-1]), lambda: bind(eqn, *operands))


def _choose(fused: Any, inputs: tuple[jax.Array, ...], plain: Any) -> list[jax.Array]:
    on_cuda: Any = {_PLATFORM: lambda: _on_each_device(fused, inputs)}
    return jax.lax.platform_dependent(**on_cuda, default=plain)


def _on_each_device(fused: Any, inputs: tuple[jax.Array, ...]) -> list[jax.Array]:
    """Call `fused` on each device's share of the rows and heads.

    The kernel needs q, k and v to be sharded alike, and only over rows and heads, which the
    compiler does not ensure. The mesh's first axis splits the rows if it can, and the other axes
    split the heads.
    """
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(inputs[0]).sharding.mesh if mesh.empty else mesh
    if not mesh.auto_axes or mesh.size == 1:
        return fused(*inputs)
    sizes, axes = list(inputs[1].shape[:2]), (list[str](), list[str]())
    for name in mesh.auto_axes:
        for dimension in (0, 1) if name == mesh.axis_names[0] else (1, 0):
            if sizes[dimension] % mesh.shape[name] == 0:
                sizes[dimension] //= mesh.shape[name]
                axes[dimension].append(name)
                break
    rows, heads = map(tuple, axes)
    specs = tuple(jax.P(rows, heads) if each.ndim == 4 else jax.P(rows) for each in inputs)
    settings: Any = {"mesh": mesh, "axis_names": set(mesh.auto_axes), "check_vma": False}
    return jax.shard_map(fused, in_specs=specs, out_specs=specs[0], **settings)(*inputs)


def _vjp(causal: bool, *operands: jax.Array) -> Any:
    return jax.vjp(lambda *qkv: _attend(causal, *qkv, *operands[3:]), *operands[:3])


def _attend(causal: bool, q: Any, k: Any, v: Any, mask: jax.Array | None = None) -> jax.Array:
    """Return softmax(Q Kᵀ / √d) V, with zeros at the padding."""
    rows, _, steps, _ = q.shape
    extra = [(0, 0), (0, steps % 2)]  # JAX allows the backward kernel only for even lengths
    qkv = [
        jnp.pad(each.astype(jnp.bfloat16).swapaxes(1, 2), [*extra, (0, 0), (0, 0)])
        for each in (q, k, v)
    ]
    if mask is not None:
        a = _attend_to_real(causal, qkv, jnp.pad(mask, extra))
    elif steps % 2 and not causal:
        a = _kernel(causal, qkv, jnp.full(rows, steps, jnp.int32))
    else:
        a = _kernel(causal, qkv, None)
    return a[:, :steps].swapaxes(1, 2).astype(q.dtype)


def _attend_to_real(causal: bool, qkv: list[jax.Array], mask: jax.Array) -> jax.Array:
    """cuDNN takes padding only at the end, so move the real positions to the front, and back."""
    order = jnp.argsort(~mask, axis=1, stable=True)
    lengths = mask.sum(1, dtype=jnp.int32)
    is_real = (jnp.arange(mask.shape[1])[None] < lengths[:, None])[..., None, None]
    # Nothing here relies on what cuDNN writes at the padding, or on its taking a length of 0.
    packed = [jnp.where(is_real, _permute(each, order), 0) for each in qkv]
    a = jnp.where(is_real, _kernel(causal, packed, jnp.maximum(lengths, 1)), 0)
    return _permute(a, jnp.argsort(order, axis=1))


def _kernel(causal: bool, qkv: list[jax.Array], lengths: jax.Array | None) -> jax.Array:
    """Call cuDNN on arrays of shape (N, T, heads, d). Its default scale is 1 / √d."""
    if lengths is not None:
        # This adds 0, but maps the lengths wherever `vmap` maps q, which jax 0.10 requires.
        lengths += (qkv[0][:, 0, 0, 0] < -jnp.inf).astype(jnp.int32)
    padding: Any = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    return jax.nn.dot_product_attention(*qkv, is_causal=causal, implementation="cudnn", **padding)


def _permute(x: jax.Array, order: jax.Array) -> jax.Array:
    """Reorder the positions of each row of x, (N, T, ...)."""

    def permute_row(row: jax.Array, indices: jax.Array) -> jax.Array:
        return row.at[indices].get(unique_indices=True, mode="promise_in_bounds")

    return jax.vmap(permute_row)(x, order)
