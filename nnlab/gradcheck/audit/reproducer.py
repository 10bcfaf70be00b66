"""A script that shows a wrong derivative with JAX alone, to be pasted into a bug report."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck.audit import reproducer_text as text
from nnlab.gradcheck.audit.source.writer import SourceWriter

# Up to this size, the second order differentiates the whole Jacobian, and not a weighted sum.
_MOST_JACOBIAN_ELEMENTS = 4096


def reproducer_source(
    f: Callable[[Any], Any],
    point: Any,
    mode: str,
    leaf: int | None,
    index: tuple[int, ...] | None,
    *,
    has_aux: bool = False,
    compare_values: bool = False,
    least_step: float | None = None,
) -> str:
    """Returns a script that prints JAX's derivative and a finite difference where they differ most.

    JAX's derivative is taken in the dtypes of `point`, with x64 on if it holds a float64 array or
    if x64 is on now. The difference is taken in float64, unless `f` only runs in the given dtypes.
    To find that out, the script's copy of `f` is run at `point`.

    Args:
        f: A function of one pytree.
        point: Its argument.
        mode: "reverse", "forward", "second order", or "vmap" for the gradient through `vmap`.
        leaf: The position in `jax.tree.leaves(point)` of the leaf to differentiate by, or None to
            let the script try them all.
        index: The element of that leaf, or None to let the script try them all.
        has_aux: Whether `f` returns a pair, of which only the first part counts.
        compare_values: With "vmap", compare the value under `vmap` with the plain one instead.
        least_step: If given, the differences take no shorter step than this.

    Returns:
        Python source that runs in any folder.

    Raises:
        ValueError: If something that `f` or `point` uses cannot be written as source, or if the
            other arguments do not fit them.
    """
    if mode not in text.DERIVATIVES:
        raise ValueError(f"mode must be one of {list(text.DERIVATIVES)}, not {mode!r}")
    if compare_values and mode != "vmap":
        raise ValueError('compare_values needs the mode "vmap"')
    positions = _parameter_positions(point, leaf)
    paths, leaves = zip(*jax.tree.leaves_with_path(point), strict=True)
    if leaf is not None and index is not None:
        index = tuple(int(i) for i in index)
        if len(index) != np.ndim(leaves[leaf]) or np.any(np.array(index) >= np.shape(leaves[leaf])):
            raise ValueError(f"a leaf of shape {np.shape(leaves[leaf])} has no element {index}")

    writer = SourceWriter(text.NAMES)
    own_name = getattr(f, "__name__", "")
    f_name = writer.define(own_name if str(own_name).isidentifier() else "f", f)
    point_name = writer.define("point", point)

    def load() -> Callable[[dict[int, Any]], list[Any]]:
        """Returns a new copy of `f`, as a function from some leaves to its inexact outputs."""
        copies: dict[str, Any] = {"__name__": "__main__"}
        try:
            exec(writer.source(), copies)
        except Exception as error:
            raise ValueError(f"the source written for `{f_name}` raises {error!r}") from error
        copied, structure = jax.tree.flatten(copies[point_name])
        if len(copied) != len(leaves):
            raise ValueError("a class in `point` is registered as a pytree away from its source")

        def outputs(inputs: dict[int, Any]) -> list[Any]:
            filled = [inputs.get(i, each) for i, each in enumerate(copied)]
            result = copies[f_name](jax.tree.unflatten(structure, filled))
            return list(filter(_is_inexact, jax.tree.leaves(result[0] if has_aux else result)))

        return outputs

    given = {i: leaves[i] for i in positions}
    x64 = jax.enable_x64.value or any(map(_is_64_bits, given.values()))
    facts = _try_function(load, given, x64, mode != "forward" and not compare_values)
    body = text.fill(
        mode="vmap values" if compare_values else mode,
        result=f"{f_name}(tree.unflatten(filled))" + "[0]" * has_aux,
        point=point_name,
        names={i: "point" + jax.tree_util.keystr(paths[i]) for i in positions},
        leaf=None if leaf is None else int(leaf),
        index=None if leaf is None else index,
        x64=x64,
        whole_jacobian=facts.outputs * sum(map(np.size, given.values())) <= _MOST_JACOBIAN_ELEMENTS,
        is_complex=facts.is_complex,
        compiles=facts.compiles,
        widens=facts.widens,
        clears_caches=writer.has_64_bit_numpy_arrays and not x64,
        eps=facts.eps,
        least_step=least_step,
    )
    title = text.TITLES["vmap values" if compare_values else mode]
    return f'"""{title}"""\n\n{writer.preamble()}{writer.source()}\n\n\n{body}'


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def _is_64_bits(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) in (np.dtype("float64"), np.dtype("complex128"))


def _parameter_positions(point: Any, chosen: int | None) -> list[int]:
    """Returns the positions of the float leaves. Python floats in a module count as settings."""
    nodes = jax.tree.leaves(point, is_leaf=callable)
    leaves = [(leaf, callable(node)) for node in nodes for leaf in jax.tree.leaves(node)]
    inexact = [i for i, (leaf, _) in enumerate(leaves) if _is_inexact(leaf) and np.size(leaf)]
    if not inexact or chosen not in (None, *inexact):
        where = "" if chosen is None else f" at position {chosen}"
        raise ValueError(f"point has no floating-point leaf{where}")
    settings = {i for i, (leaf, inside) in enumerate(leaves) if inside and type(leaf) is float}
    return [i for i in inexact if i == chosen or i not in settings] or inexact


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What the script must know about a function.

    Attributes:
        outputs: The number of elements in its floating-point outputs.
        is_complex: Whether an input or an output is complex.
        compiles: Whether `jit` can trace it.
        widens: Whether it runs in float64.
        eps: The precision of its values in the run that gives the finite differences.
    """

    outputs: int
    is_complex: bool
    compiles: bool
    widens: bool
    eps: float


def _try_function(load: Callable, given: dict[int, Any], x64: bool, reverse: bool) -> _Facts:
    """Runs the function as the script will: in float64, as given, and traced."""
    outputs, wide_outputs = load(), load()  # JAX fails on one NumPy array in both widths

    def traced(inputs: dict[int, Any]) -> Any:
        if not reverse:
            return outputs(inputs)
        values, pullback = jax.vjp(outputs, inputs)
        return pullback(values)

    with jax.enable_x64(x64):
        inputs = {i: jnp.asarray(x) for i, x in given.items()}
    with jax.enable_x64(True):
        wide = {i: x.astype(jnp.promote_types(x.dtype, "float64")) for i, x in inputs.items()}
        wide_values = _unless_refused(lambda: jax.device_get(wide_outputs(wide)))
        wide_program = _unless_refused(lambda: jax.make_jaxpr(wide_outputs)(wide))
    with jax.enable_x64(x64):
        values = outputs(inputs)
        compiles = _unless_refused(lambda: jax.eval_shape(traced, inputs)) is not None
    if not values:
        raise ValueError("f returns no floating-point value")
    arrays, widens = [*inputs.values(), *values], wide_values is not None
    dtypes = [getattr(array, "dtype", float) for array in (wide_values if widens else arrays)]
    if widens and wide_program is not None:
        dtypes += _narrowed_dtypes(wide_program.jaxpr)
    eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
    is_complex = any(map(jnp.iscomplexobj, arrays))
    return _Facts(sum(map(np.size, values)), is_complex, compiles, widens, eps)


def _unless_refused(run: Callable[[], Any]) -> Any:
    """Returns the result of `run`, or None if it raises."""
    try:
        return run()
    except Exception:  # the function is the user's, and may refuse in any way
        return None


def _narrowed_dtypes(jaxpr: Any) -> Iterator[Any]:
    """Yields the dtypes of what a program computes from 64-bit floats."""
    for equation in equations(jaxpr):
        if any(_is_64_bits(variable.aval) for variable in equation.invars):
            results = (getattr(variable.aval, "dtype", int) for variable in equation.outvars)
            yield from (dtype for dtype in results if jnp.issubdtype(dtype, jnp.inexact))
