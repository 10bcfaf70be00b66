"""Conversion of users' arrays, lists and tables to checked JAX arrays, and helpers for pytrees.

In the functions that check, `name` is the argument's name, for error messages. `source` is the
value as the user passed it, so that a message can name a DataFrame's column.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Shape: TypeAlias = tuple[int, ...]
Params: TypeAlias = dict[str, Any]
AnyArray: TypeAlias = np.ndarray | jax.Array

_BLOCK = 1 << 18  # elements handled at once, so that no temporary grows with the data
_ALIGNMENT = 64  # bytes; the CPU backend adopts a buffer aligned like this without a copy


def is_traced(array: Any) -> bool:
    """Whether `array` is a tracer, as under `jit`, `vmap` or `grad`, whose values are unknown."""
    return isinstance(array, jax.core.Tracer)


def as_array(name: str, value: Any) -> AnyArray:
    """Return `value` as an array of real numbers in its own dtype, without a copy if possible."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them in or drop their rows")
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        array = jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length; give each the same") from error
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array with one example per row, got {value!r:.60}")
    if array.dtype.kind in "OUST":
        return _from_objects(name, np.asarray(array), value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, got {array.dtype}; convert it first")
    return array


def _from_objects(name: str, array: np.ndarray, source: Any) -> np.ndarray:
    """Convert an array of objects, as a DataFrame with mixed column types gives, to float64."""
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        for index, cell in np.ndenumerate(array):
            try:
                float(cell)
            except (TypeError, ValueError):
                raise ValueError(
                    f"{name} holds {str(cell)!r:.40} at {describe_index(index, source)}, which "
                    "is not a number; encode text as numbers and fill in missing values"
                ) from None
        raise


def describe_index(index: Shape, source: Any = None) -> str:
    """Return an index in words, such as "row 3, column 'age'". Rows and columns count from 0."""
    row, *rest = (int(i) for i in index)
    if len(rest) != 1:
        return f"row {row}" + (f", position {tuple(rest)}" if rest else "")
    column = list(source.columns)[rest[0]] if hasattr(source, "columns") else rest[0]
    return f"row {row}, column {column!r}"


def row_blocks(array: AnyArray) -> list[slice]:
    """Return slices that cut the rows into blocks of about `_BLOCK` elements each."""
    rows = max(1, _BLOCK // max(1, math.prod(array.shape[1:])))
    return [slice(start, start + rows) for start in range(0, len(array), rows)]


def first_where(array: AnyArray, test: Callable[[np.ndarray], np.ndarray]) -> Shape | None:
    """Return the first index at which `test` is true, or None if there is none or it is traced."""
    if is_traced(array):
        return None
    values = np.asarray(array)
    for block in row_blocks(values):
        found = test(values[block])
        if found.any():
            row, *rest = np.unravel_index(found.argmax(), found.shape)
            return (block.start + int(row), *map(int, rest))
    return None


def as_floats(name: str, array: AnyArray, dtype: DTypeLike, source: Any = None) -> jax.Array:
    """Put `array` on the device in `dtype`, refusing NaN, infinity and values that overflow."""
    if is_traced(array):
        return jnp.asarray(array, dtype)
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore", invalid="ignore"):
        if isinstance(array, jax.Array) and (array.dtype == dtype or on_host(array) is array):
            floats = array if array.dtype == dtype else array.astype(dtype)
            if np.isfinite(on_host(floats).sum()):  # the usual case, checked without a copy
                return floats
        array = np.asarray(array)
        staged = aligned_empty(array.shape, np.dtype(dtype))
        for block in row_blocks(array):
            staged[block] = array[block]
            check_finite(name, staged[block], array[block], block.start, source)
        return jax.device_put(staged)


def check_finite(
    name: str, block: AnyArray, original: AnyArray, first_row: int, source: Any
) -> None:
    """Raise a ValueError that locates the first NaN or infinity in `block`, if there is one.

    `original` is the same block before its conversion to a new dtype, which tells an overflow from
    a missing value. `first_row` is the number of the block's first row in the whole data.
    """
    if not np.isfinite(block).all():
        row, *rest = index = tuple(np.argwhere(~np.isfinite(block))[0])
        if np.isfinite(original[index]):
            remedy = f"that overflows {block.dtype}, so rescale the data"
        elif name == "y":
            remedy = "fill it in or drop the row, or mask it with weights of 0"
        else:
            remedy = "fill it in or drop the row"
        where = describe_index((first_row + row, *rest), source)
        raise ValueError(f"{name} holds {original[index]} at {where}; {remedy}")


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but aligned so that the CPU backend adopts the array without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def as_rows(name: str, value: Any, shape: Shape) -> AnyArray:
    """Return `value` as an array (N, *shape). (N,) is accepted for (N, 1); nothing broadcasts."""
    array = as_array(name, value)
    if array.ndim == 1 and shape == (1,):
        array = on_host(array)[:, None]
    if array.shape[1:] != shape:
        remedy = f"for one example pass {name}[None]" if array.shape == shape else "reshape it"
        expected = ", ".join(map(str, ("N", *shape)))
        raise ValueError(f"{name} has shape {array.shape} but must be ({expected}); {remedy}")
    return array


def as_float_rows(name: str, value: Any, shape: Shape, dtype: DTypeLike) -> jax.Array:
    """Return `value` as a finite array (N, *shape), on the device in `dtype`."""
    return as_floats(name, as_rows(name, value, shape), dtype, value)


def as_tokens(name: str, value: Any, shape: Shape, limit: int) -> jax.Array:
    """Return `value` as an int32 array (N, *shape) of whole numbers in [0, limit)."""
    array = on_host(as_rows(name, value, shape))
    if is_traced(array):
        # A tracer's values cannot be checked, so a bad token becomes -1, which embeds as NaN.
        tokens = array.astype(jnp.int32)
        return jnp.where(tokens.astype(array.dtype) == array, tokens, -1)

    def is_bad(block: np.ndarray) -> np.ndarray:
        exact = block.astype(np.float64)
        return ~((exact >= 0) & (exact < limit) & (exact == np.floor(exact)))

    if index := first_where(array, is_bad):
        raise ValueError(
            f"{name} holds {array[index]} at {describe_index(index, value)}, but tokens are "
            f"whole numbers from 0 to {limit - 1}; number them so, or give the Embedding a larger "
            "count"
        )
    return jax.device_put(array.astype(np.int32, copy=False))


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """Return `tree` with every leaf as a JAX array of `dtype`."""

    def cast_leaf(leaf: Any) -> jax.Array:
        is_uncommitted = isinstance(leaf, jax.Array) and not is_traced(leaf) and not leaf.committed
        if is_uncommitted and leaf.dtype != dtype and on_host(leaf) is not leaf:
            return jax.device_put(np.asarray(leaf, dtype))  # casting in NumPy compiles nothing
        return jnp.asarray(leaf, dtype)

    return jax.tree.map(cast_leaf, tree)


def at_least_float32(dtype: np.dtype) -> np.dtype:
    """Return a floating-point `dtype`, or float32 if it is narrower. Long sums need that much."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def widen_to_float32(tree: Any) -> Any:
    """Cast all leaves to their common dtype, or to float32 if that one is narrower."""
    with jax.numpy_dtype_promotion("standard"):
        return cast(tree, jnp.result_type(jnp.float32, *jax.tree.leaves(tree)))


def dtype_of(params: Params) -> np.dtype:
    """Return the dtype of parameters that share one, or JAX's default float if there are none."""
    leaves = jax.tree.leaves(params)
    return leaves[0].dtype if leaves else jax.dtypes.canonicalize_dtype(float)


def named_leaves(tree: Any) -> dict[str, Any]:
    """Return a tree's leaves in a flat dict, under dotted paths such as "dense1.w"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def at_path(tree: Params, path: str) -> Params:
    """Return the dict at a dotted path, or an empty dict if there is none."""
    for part in path.split("."):
        tree = tree.get(part, {})
    return tree


def nest(by_path: Mapping[str, Params | None]) -> Params:
    """Turn {"a.b": subtree} into {"a": {"b": subtree}}, leaving out empty subtrees."""
    tree: Params = {}
    for path, own in by_path.items():
        if own:
            *outer, last = path.split(".")
            parent = tree
            for part in outer:
                parent = parent.setdefault(part, {})
            parent[last] = own
    return tree


def replace_leaves(tree: Any, changes: Any) -> Any:
    """Return `tree`, with each leaf that `changes` has at the same path taken from `changes`."""
    changed = dict(jax.tree.leaves_with_path(changes))
    return jax.tree.map_with_path(lambda path, leaf: changed.get(path, leaf), tree)


def check_column_order(name: str, table: Any, first: Any) -> None:
    """Refuse two DataFrames that have the same columns in different orders."""
    ours, theirs = (list(getattr(each, "columns", ())) for each in (table, first))
    if ours != theirs and set(ours) == set(theirs):
        raise ValueError(f"{name} has the columns {ours}, not {theirs}; put them in the same order")


def check_row_order(name: str, table: Any, first: Any) -> None:
    """Refuse two pandas objects that have the same index labels in different orders."""
    ours: Any = getattr(table, "index", None)
    theirs: Any = getattr(first, "index", None)
    are_labelled = all(hasattr(index, "symmetric_difference") for index in (ours, theirs))
    if (
        are_labelled
        and not ours.equals(theirs)
        and len(ours) == len(theirs)
        and set(ours) == set(theirs)
    ):
        raise ValueError(
            f"{name} has the index labels of its inputs in another order; align them with "
            ".loc[x.index], or pass .to_numpy() to pair the rows by position"
        )


def key_bits(tree: Any) -> Any:
    """Return `tree` with `jax.random.key_data` applied to its random keys."""

    def bits(leaf: Any) -> Any:
        is_key = jnp.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return jax.tree.map(bits, tree)


def on_host(array: AnyArray) -> AnyArray:
    """Return a NumPy view of an array that is in the CPU's memory, and any other array unchanged.

    Working on the view is cheaper, because each JAX operation outside `jit` compiles and keeps a
    program for every new shape.
    """
    if isinstance(array, np.ndarray) or is_traced(array) or not array.is_fully_addressable:
        return array
    return np.asarray(array) if next(iter(array.devices())).platform == "cpu" else array
