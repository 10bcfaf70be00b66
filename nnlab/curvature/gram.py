"""Matrices of inner products between examples: the Gram matrix of gradients, and the NTK."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import Params, dtype_of
from nnlab._support.devices import memory_limit
from nnlab.curvature import blocks, cotangents, reading
from nnlab.curvature.methods import loss_gradients, output_gradients
from nnlab.curvature.outer_products import Gradients, add, inner_products
from nnlab.networks.batch import Batch, batch_shapes, layout_of
from nnlab.networks.inputs import check_x
from nnlab.networks.layout import root_for
from nnlab.networks.network import Network
from nnlab.networks.objective import Method, Objective
from nnlab.networks.padded import count_rows, take_rows
from nnlab.networks.passes import run_compiled

# Each tile of the result runs the network on its rows and its columns, so large tiles save work.
_MAX_TILE_ROWS = 1024
_MAX_TILE_ELEMENTS = 1 << 27


def gradient_gram(
    objective: Objective,
    params: Params,
    data: Any,
    other: Any = None,
    *,
    method: Method = "backprop",
    progress: bool = False,
) -> jax.Array:
    """Compute the inner product of each example's gradient with every other example's.

    The gradients are those of `Objective.per_example_grads` at inference: of each example's
    weighted loss and activity terms, without the penalty on the weights.

    Args:
        objective: The network and its loss.
        params: The network's parameters.
        data: The tuple (x, y) or (x, y, weights) with N rows, or an iterable of such batches.
        other: Data with M rows for the columns of the result. By default it is `data`.
        method: "backprop" uses each layer's input and δ. "autodiff" uses `jax.vmap(jax.grad)`.
        progress: Whether to show a progress bar.

    Returns:
        An array (N, M). Without `other`, its diagonal holds the squared norms of the gradients.

    Raises:
        ValueError: If an argument is invalid, or the result would not fit in memory.

    Examples:
        >>> import jax, nnlab, numpy as np
        >>> objective = nnlab.Objective(nnlab.mlp((4, 8, 3)), nnlab.SoftmaxCrossEntropy())
        >>> params = objective.net.init(jax.random.key(0))
        >>> nnlab.curvature.gradient_gram(objective, params, (np.eye(4), [0, 1, 2, 0])).shape
        (4, 4)
    """
    params = reading.check_model(objective, params, method)
    rows = list(reading.check_batches(objective, params, data))
    columns = None
    if other is not None:
        columns = list(reading.check_batches(objective, params, other, "other"))
    tile = functools.partial(_gradient_tile, objective, method)
    return _fill_matrix(tile, objective.net, params, method, rows, columns, (), 1, progress)


def ntk(
    net: Network,
    params: Params,
    x: Any,
    other: Any = None,
    full: bool = False,
    *,
    method: Method = "backprop",
    progress: bool = False,
) -> jax.Array:
    """Compute the empirical neural tangent kernel, J(x) J(x′)ᵀ, at inference.

    J is the Jacobian of the network's C outputs with respect to its parameters. Outputs with
    several axes are flattened, and the entries of a dict are joined in the order of their names.

    Args:
        net: The network.
        params: Its parameters.
        x: The inputs, (N, *net.input_shape): an array, a `Padded`, or a dict of them.
        other: M inputs for the columns of the result. By default it is `x`.
        full: Whether to keep every pair of outputs. By default each output is paired with itself,
            and the outputs are summed.
        method: "backprop" uses each layer's input and δ. "autodiff" multiplies Jacobians.
        progress: Whether to show a progress bar.

    Returns:
        An array (N, M), or with `full`, (N, M, C, C).

    Raises:
        ValueError: If an argument is invalid, or the result would not fit in memory.
    """
    params = reading.check_network(net, params, method)
    sides = [Batch(check_x(net, a, dtype_of(params)), None) for a in (x, other) if a is not None]
    if x is None or not all(map(count_rows, sides)):
        raise ValueError("x or other has no rows; give at least one example")
    shapes = [root_for(net, side.x).out_shape for side in sides]
    if shapes[0] != shapes[-1]:
        raise ValueError(
            f"x gives outputs of shape {shapes[0]} and other of shape {shapes[-1]}, which cannot "
            "be paired; pad the sequences to one length with nnlab.Padded"
        )
    outputs = cotangents.count_outputs(shapes[0])
    tile = functools.partial(_ntk_tile, net, method, outputs, bool(full))
    entry = (outputs, outputs) if full else ()
    passes = _passes_at_once(net, sides[0].x, method, outputs, full)
    columns = sides[1:] or None
    return _fill_matrix(tile, net, params, method, sides[:1], columns, entry, passes, progress)


def _gradient_tile(
    objective: Objective, method: Method, params: Params, rows: Batch, columns: Batch | None
) -> jax.Array:
    first = loss_gradients(objective, method, params, rows)
    second = first if columns is None else loss_gradients(objective, method, params, columns)
    return _products(first, second, False)


def _ntk_tile(
    net: Network,
    method: Method,
    outputs: int,
    full: bool,
    params: Params,
    rows: Batch,
    columns: Batch | None,
) -> jax.Array:
    def jacobian(batch: Batch, numbers: jax.Array) -> dict[str, Gradients]:
        units = functools.partial(cotangents.unit_vectors, numbers)
        return output_gradients(net, method, params, batch, units)

    def of_outputs(numbers: jax.Array) -> jax.Array:
        first = jacobian(rows, numbers)
        return _products(first, first if columns is None else jacobian(columns, numbers), full)

    every, at_once = jnp.arange(outputs), _passes_at_once(net, rows.x, method, outputs, full)
    if not full or at_once == outputs:
        return blocks.sum_blocks(of_outputs, every, at_once)

    def against_all_outputs(numbers: jax.Array) -> jax.Array:
        pair = functools.partial(_products, jacobian(rows, numbers), full=True)
        return _join_blocks(lambda own: pair(jacobian(columns or rows, own)), [every], at_once, 3)

    return _join_blocks(against_all_outputs, [every], at_once, 2)


def _products(first: dict[str, Gradients], second: dict[str, Gradients], full: bool) -> jax.Array:
    return add(inner_products(first[name], second[name], full) for name in first)


def _tile_capacity(net: Network, x: Any, method: Method) -> int:
    """Return how many examples, times their backward passes, one side of a tile can hold."""
    elements = blocks.elements_per_example(net, x, True, method, partners=_MAX_TILE_ROWS)
    return max(1, int(min(_MAX_TILE_ELEMENTS, memory_limit() / 128)) // elements)


def _passes_at_once(net: Network, x: Any, method: Method, outputs: int, full: bool) -> int:
    """Return how many outputs to take at once. Only with `full` may they crowd out the rows."""
    return max(1, min(outputs, _tile_capacity(net, x, method) // (1 if full else _MAX_TILE_ROWS)))


def _fill_matrix(
    tile: Callable[..., jax.Array],
    net: Network,
    params: Params,
    method: Method,
    rows: list[Batch],
    columns: list[Batch] | None,
    entry: tuple[int, ...],
    passes: int,
    progress: bool,
) -> jax.Array:
    """Return `tile(params, rows, columns)` for all the batches. Each entry has the shape `entry`.

    With no columns the matrix is symmetric, and half of it is computed.
    """
    shape = (*(sum(map(count_rows, side)) for side in (rows, columns or rows)), *entry)
    remedy = "take fewer rows at a time, with other= for the columns"
    what = f"a result of shape {shape}"
    reading.refuse_if_too_large(what, int(np.prod(shape, dtype=float)), dtype_of(params), remedy)
    capacity = min(_tile_capacity(net, batch.x, method) for batch in (*rows, *(columns or ())))
    outputs = entry[0] if entry else 1  # an entry of more than 4 × 4 makes the tiles smaller
    size = max(1, min(capacity // passes, _MAX_TILE_ROWS * 4 // max(4, outputs)))
    if max(shape[:2]) <= size and len(rows) == len(columns or rows) == 1 and not progress:
        return run_compiled(tile, params, rows[0], columns and columns[0])
    if reading.is_under_jit():
        return run_compiled(
            functools.partial(_map_tiles, tile, size), params, rows, columns or rows
        )

    row_parts, column_parts = _split(rows, size), _split(columns or rows, size)
    pairs = [
        (first, second)
        for first, second in itertools.product(row_parts, column_parts)
        if columns or first[0].start <= second[0].start
    ]
    result = np.empty(shape, dtype_of(params))
    with reading.progress_bar(progress, len(pairs), "tile") as advance:
        for (down, first), (across, second) in pairs:
            is_diagonal = not columns and down == across
            found = run_compiled(tile, params, first, None if is_diagonal else second)
            result[down, across] = found
            if not columns and not is_diagonal:
                result[across, down] = np.transpose(found, (1, 0, 3, 2)[: result.ndim])
            advance(1)
    return jax.device_put(result)


def _split(batches: list[Batch], size: int) -> list[tuple[slice, Batch]]:
    """Return the batches in parts of at most `size` rows, each with its place among all the rows.

    Neighbours of one shape are joined first, since small tiles would repeat much of the work.
    """
    parts, offset = [], 0
    for _, group in itertools.groupby(batches, lambda batch: layout_of(batch_shapes(batch, 1))):
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *group)
        for start in range(0, count_rows(joined), size):
            part = take_rows(joined, slice(start, start + size))
            parts.append((slice(offset, offset + count_rows(part)), part))
            offset += count_rows(part)
    return parts


def _map_tiles(
    tile: Callable[..., jax.Array],
    size: int,
    params: Params,
    rows: list[Batch],
    columns: list[Batch],
) -> jax.Array:
    """Compute all the tiles in loops that `jit` compiles once."""

    def against_all_columns(first: Batch) -> jax.Array:
        return _join_blocks(lambda second: tile(params, first, second), columns, size, 1)

    return _join_blocks(against_all_columns, rows, size, 0)


def _join_blocks(
    function: Callable[[Any], jax.Array], parts: list[Any], size: int, axis: int
) -> jax.Array:
    """Call `function` on blocks of the rows of all the `parts`, and join the results on `axis`."""

    def by_row(block: Any) -> tuple[None, jax.Array]:
        return None, function(block).swapaxes(0, axis)

    found = [blocks.map_blocks(by_row, part, size)[1] for part in parts]
    return jnp.concatenate(found).swapaxes(0, axis)
