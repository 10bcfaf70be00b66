"""A batch of examples with their weights, and the weighted sums and means over it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlab._support.arrays import (
    AnyArray,
    as_array,
    as_floats,
    describe_index,
    first_where,
    is_traced,
    on_host,
)
from nnlab.compilation.explicit_axes import call_with_auto_axes
from nnlab.networks.padded import count_rows


class Batch(NamedTuple):
    """N examples, as arrays that have been checked.

    Attributes:
        x: The inputs: an array (N, ...), a `Padded`, or a dict of them.
        y: The targets, (N, ...), as the loss's `targets` returned them, or a dict by output.
        weights: A weight per example, (N,), or per position, (N, T), or a dict of them with an
            entry for each output. None means all ones. The mask of a `Padded` is not in them.
    """

    x: Any
    y: Any
    weights: Any = None


def batch_shapes(batch: Batch, rows: int) -> Batch:
    """Return the shapes and dtypes that a checked batch would have with so many rows."""

    def shape(array: Any) -> jax.ShapeDtypeStruct:
        own = array.shape[0] * rows // count_rows(batch)
        return jax.ShapeDtypeStruct((own, *array.shape[1:]), array.dtype)

    return jax.tree.map(shape, batch)


def layout_of(batch: Batch) -> Any:
    """Return a hashable value that is equal for batches of one structure, shape and dtype."""
    leaves, tree = jax.tree.flatten(batch)
    return tree, *((leaf.shape, leaf.dtype) for leaf in leaves)


def batch_mean(values: jax.Array) -> jax.Array:
    """Sum `values`, (N, ...), within each example, and average over the N examples."""
    return sum_per_example(values).mean()


def sum_per_example(values: jax.Array) -> jax.Array:
    """Sum `values`, (N, ...), over every axis but the first."""
    return values.reshape(len(values), -1).sum(1) if values.ndim > 1 else values


def apply_weights(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Multiply `values` by `weights`, which match their leading axes.

    Where the weight is 0 the result is 0, even if the value is NaN or infinite.
    """
    if weights is None:
        return values
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    factors = weights.astype(values.dtype)
    return factors * jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)


def call_per_position(
    function: Callable[..., Any], outputs: jax.Array, y: jax.Array, weights: jax.Array | None
) -> Any:
    """Call `function(outputs, y)` so that its result can be multiplied by the weights.

    `function` is a method of a loss, and sums over all of an example's positions. So when the
    weights are (N, T), each position is passed as an example of its own, and the leading axes of
    the result are made (N, T) again.
    """
    if weights is None or weights.ndim == 1:
        return function(outputs, y)
    rows = weights.size
    if outputs.ndim == 2:  # each position is a single output
        flat_outputs = outputs.reshape(rows, 1)
        flat_y = y.reshape(rows, *(y.shape[2:] or (1,)))
    else:
        flat_outputs = outputs.reshape(rows, *outputs.shape[2:])
        flat_y = y.reshape(rows, *y.shape[2:])
    result = function(flat_outputs, flat_y)
    if result is None:  # the accuracy of a loss that has none
        return None
    return result.reshape(weights.shape if result.ndim == 1 else outputs.shape)


def check_weights(weights: Any, rows: int, positions: int | None, dtype: DTypeLike) -> jax.Array:
    """Check a user's weights, and return them on the device in `dtype`.

    They must have shape (rows,), or (rows, positions) if `positions` is not None.
    """
    array = on_host(as_array("weights", weights))
    allowed: dict[tuple[int, ...], str] = {(rows,): "one per example"}
    if positions is not None:
        allowed[rows, positions] = "one per position"
    if array.shape == (rows, 1):
        array = array[:, 0]
    if array.shape not in allowed:
        raise ValueError(
            f"weights has shape {array.shape} but must be "
            + ", or ".join(f"{shape}, {meaning}" for shape, meaning in allowed.items())
            + "; to weight the classes, pass class_weights[y]"
        )
    if index := first_where(array, lambda block: block < 0):
        raise ValueError(
            f"weights holds {array[index]} at {describe_index(index)}; none may be negative"
        )
    checked = as_floats("weights", array, dtype)
    # Under `jit` a negative weight cannot raise an error, so it makes the loss and gradient NaN.
    return jnp.where(checked < 0, jnp.nan, checked) if is_traced(checked) else checked


def replace_masked_targets(y: Any, weights: jax.Array, bounds: tuple[float, float] | None) -> Any:
    """Replace the invalid targets whose weight is 0, such as −100 or NaN, by a valid one.

    Args:
        y: A user's targets, not yet checked.
        weights: Checked weights, (N,) or (N, T).
        bounds: The smallest and largest valid target. A masked target is kept if it is finite and
            within them. With None, every masked target is replaced.

    Returns:
        Targets of the same shape as `y`.
    """
    keep: AnyArray = on_host(weights) != 0
    if not is_traced(weights) and keep.all():
        return y
    array = on_host(as_array("y", y))
    if array.shape[: keep.ndim] != keep.shape:
        return y  # the loss will raise an error about the shape
    if is_traced(weights) or is_traced(array):
        return call_with_auto_axes(functools.partial(_replace_masked, jnp, bounds), array, keep)
    return _replace_masked(np, bounds, array, keep)


def _replace_masked(xp: Any, bounds: tuple[float, float] | None, array: Any, keep: Any) -> Any:
    array, keep = xp.asarray(array), xp.asarray(keep)
    rows, keep = array.reshape(keep.size, -1), keep.reshape(-1, 1)
    if bounds:
        is_valid = xp.isfinite(rows) & (rows >= bounds[0]) & (rows <= bounds[1])
        keep = keep | is_valid.all(1, keepdims=True)
    # The replacement is the first target that is kept. If none is, it is class 0, or a row of
    # equal probabilities.
    default = xp.full(rows.shape[1], 1 / array.shape[-1] if rows.shape[1] > 1 else 0)
    replacement = xp.where(keep.any(), rows[keep.argmax()], default.astype(rows.dtype))
    return xp.where(keep, rows, replacement[None]).reshape(array.shape)
