"""A PyTorch function as a JAX function, so that it can be checked or be a reference."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from nnlab._support.arrays import is_traced
from nnlab.gradcheck.torch_side import (
    Layout,
    Location,
    Outputs,
    TorchCall,
    find_definition,
    import_torch,
    split_arrays,
)

_WIDE_DTYPES = tuple(map(np.dtype, ("float64", "complex128", "int64", "uint64")))


def from_torch(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Returns a JAX function that has a PyTorch function's value and gradient.

    Use it to check a `torch.autograd.Function`, or to compare a port with its original::

        nnlab.check_grad(nnlab.from_torch(MyFunction.apply), x)
        nnlab.compare(port, nnlab.from_torch(original), params)

    The result works eagerly and under `jit`, `grad` and `vmap`. It has first derivatives in
    reverse mode only, and those of complex numbers follow JAX's convention.

    `function` must be pure, because the backward pass runs it again. Under `jit` and `vmap` it is
    also run on made-up inputs, to find the shapes of its outputs, so these must not depend on
    the values. Its gradient is refused if it draws random numbers.

    Args:
        function: Takes one pytree, and returns a tensor or a pytree of tensors. Each array and
            each Python float reaches it as a CPU tensor that it may change in place. The dtype is
            the array's, except that int32 becomes int64. Other leaves reach it as they are.

    Returns:
        A function from a pytree of arrays to a pytree of JAX arrays.

    Raises:
        ImportError: If PyTorch is not installed.
        TypeError: If `function` is not callable.
    """
    import_torch()
    if not callable(function):
        raise TypeError(f"from_torch takes a function, not a {type(function).__name__}")
    name, caller = _name_of(function), inspect.stack(0)[1]
    place = find_definition(function) or (caller.filename, caller.lineno)

    def wrapper(tree: Any) -> Any:
        leaves, layout = split_arrays(tree, _is_array)
        return _call(TorchCall(function, name, layout), leaves, place)

    wrapper.__name__ = wrapper.__qualname__ = name
    return wrapper


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # `MyFunction.apply`
        return owner.__name__
    return getattr(function, "__name__", type(function).__name__)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex)


def _call(call: TorchCall, leaves: Sequence[Any], place: Location) -> Any:
    """Applies a `custom_vjp` that runs `call`, and returns its result as a pytree."""
    arrays = [jnp.asarray(leaf) for leaf in leaves]
    inexact = [i for i, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.inexact)]
    layouts: list[Layout] = []  # the result's, which is known once the function has run

    @functools.cache
    def find_outputs() -> Outputs:
        outputs = call.find_outputs([_type_of(array) for array in arrays], inexact)
        backward.defined_at = outputs.backward_at or place  # type: ignore[attr-defined]
        return outputs

    def primal(*arrays: jax.Array) -> list[jax.Array]:
        if not any(map(is_traced, arrays)):
            values, layout = call.compute_value([np.asarray(array) for array in arrays])
            layouts.append(layout)
            return [jnp.asarray(value) for value in values]
        layouts.append(find_outputs().layout)
        types = [_type_of(output) for output in find_outputs().types]
        return _callback(call.name, lambda arrays: call.compute_value(arrays)[0], types, arrays)

    def forward(*primals: Any) -> tuple[list[jax.Array], Any]:
        values = [each.value for each in primals]
        # PyTorch refuses to track some inputs, such as class weights, so only these are tracked.
        wanted = {i: None for i in inexact if primals[i].perturbed}
        return primal(*values), (values, wanted)

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[jax.Array | None, ...]:
        values, wanted = residuals[0], list(residuals[1])
        used = {
            i: cotangent
            for i, cotangent in enumerate(cotangents)
            if not isinstance(cotangent, SymbolicZero) and cotangent.dtype != jax.dtypes.float0
        }
        count, positions, operands = len(values), list(used), [*values, *used.values()]

        def compute(arrays: list[np.ndarray]) -> list[np.ndarray]:
            given = dict(zip(positions, arrays[count:], strict=True))
            return call.compute_vjp(arrays[:count], wanted, given)

        if any(map(is_traced, operands)):
            grads = _callback(call.name, compute, [_type_of(values[i]) for i in wanted], operands)
        else:
            grads = [jnp.asarray(grad) for grad in compute([np.asarray(a) for a in operands])]
        by_position = dict(zip(wanted, grads, strict=True))
        return tuple(by_position.get(i) for i in range(count))

    backward.defined_at = place  # type: ignore[attr-defined]
    primal.__name__ = primal.__qualname__ = call.name
    with_rule = jax.custom_vjp(primal)
    with_rule.defvjp(forward, backward, symbolic_zeros=True)
    results = with_rule(*arrays)
    return layouts[0].fill(results)


def _type_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))


def _callback(
    name: str,
    compute: Callable[[list[np.ndarray]], list[np.ndarray]],
    types: Sequence[jax.ShapeDtypeStruct],
    arrays: Sequence[jax.Array],
) -> list[jax.Array]:
    """Runs `compute` in a `pure_callback`, for results of the given types.

    `jax.enable_x64` holds for one thread, and on XLA's threads a callback's arguments and results
    are cut to 32 bits. So 64-bit numbers travel in both directions as 32-bit words.
    """
    given = [(array.shape, array.dtype) for array in arrays]

    def on_host(*operands: Any) -> list[np.ndarray]:
        pairs = zip(operands, given, strict=True)
        results = compute([np.asarray(a).view(dtype).reshape(shape) for a, (shape, dtype) in pairs])
        shapes, expected = [result.shape for result in results], [like.shape for like in types]
        if shapes != expected:
            raise ValueError(
                f"`{name}` returned shapes {shapes}, but {expected} for other values. Under jit "
                "and vmap, its output shapes must not depend on the values."
            )
        results = [r.astype(like.dtype) for r, like in zip(results, types, strict=True)]
        return [r.ravel().view(np.uint32) if r.dtype in _WIDE_DTYPES else r for r in results]

    word_types = [jax.eval_shape(_to_words, like) for like in types]
    results = jax.pure_callback(
        on_host, word_types, *map(_to_words, arrays), vmap_method="sequential"
    )
    return [_from_words(words, like) for words, like in zip(results, types, strict=True)]


def _to_words(array: jax.Array) -> jax.Array:
    if array.dtype not in _WIDE_DTYPES:
        return array
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    return jax.lax.bitcast_convert_type(array, np.uint32).ravel()


def _from_words(words: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    if like.dtype not in _WIDE_DTYPES:
        return words
    if like.dtype != np.complex128:
        return jax.lax.bitcast_convert_type(words.reshape(*like.shape, 2), like.dtype)
    parts = jax.lax.bitcast_convert_type(words.reshape(*like.shape, 2, 2), np.float64)
    return jax.lax.complex(parts[..., 0], parts[..., 1])
