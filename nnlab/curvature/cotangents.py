"""The cotangents that start the backward passes, for each matrix that this package computes.

Each matrix is a sum of outer products of the gradients Jᵀ v, where J is the Jacobian of the output
with respect to the parameters. For the NTK the v are the unit vectors. For the Gauss-Newton matrix,
Jᵀ H J, they are the columns of a square root of the loss's Hessian H, or δ at drawn targets.

Each function takes the numbers of some backward passes, (K,), and returns arrays (K, N, ...).
"""

import copy
import math
from typing import Any

import jax
import jax.flatten_util
import jax.numpy as jnp

from nnlab._support.arrays import Shape
from nnlab.layers.shapes import example_shapes
from nnlab.networks import terms
from nnlab.networks.batch import Batch, apply_weights, call_per_position
from nnlab.networks.cross_entropy import SoftmaxCrossEntropy
from nnlab.networks.dataflow import entry_at, list_entries, map_entries
from nnlab.networks.losses import Loss
from nnlab.networks.objective import Objective
from nnlab.networks.padded import take_rows
from nnlab.networks.passes import Cotangents, Tape


def count_outputs(shape: Any) -> int:
    """Return the number of one example's outputs, given their shape or a dict of shapes."""
    return sum(math.prod(each) for _, each in list_entries(shape))


def unit_vectors(numbers: jax.Array, tape: Tape, batch: Batch) -> Cotangents:
    """Return the unit vectors of the flattened outputs, with a dict's entries in sorted order."""
    outputs = tape[""].output
    return [("", _unit_vectors(numbers, outputs, example_shapes(outputs)))]


def _unit_vectors(numbers: jax.Array, outputs: Any, shapes: Any) -> Any:
    """Number only the part of each output that has `shapes`, which may lack the last class."""
    vectors = []
    for output, (_, shape) in zip(jax.tree.leaves(outputs), list_entries(shapes), strict=True):
        size = math.prod(shape)
        units = jax.nn.one_hot(numbers, size, dtype=output.dtype).reshape(-1, 1, *shape)
        missing = [(0, full - own) for full, own in zip(output.shape[1:], shape, strict=True)]
        units = jnp.pad(units, [(0, 0), (0, 0), *missing])
        vectors.append(jnp.broadcast_to(units, (len(numbers), *output.shape)))
        numbers -= size
    return jax.tree.unflatten(jax.tree.structure(outputs), vectors)


def hessian_shapes(objective: Objective, shapes: Any) -> Any:
    """Return the part of each output for which the Hessian's square root has nonzero columns."""

    def own(loss: Loss, shape: Shape) -> Shape:
        skips_last = type(loss).hessian_sqrt is SoftmaxCrossEntropy.hessian_sqrt
        return (*shape[:-1], shape[-1] - 1) if skips_last else shape

    return map_entries(own, objective.loss, shapes)


def hessian_columns(
    objective: Objective, numbers: jax.Array, tape: Tape, batch: Batch
) -> Cotangents:
    """Return columns of the losses' hand-written square roots of their Hessians."""
    outputs, batch = tape[""].output, terms.masked_batch(tape, batch)

    def column(loss: Loss, output: jax.Array, y: jax.Array, weights: Any, v: jax.Array) -> Any:
        def multiply(scores: jax.Array, y: jax.Array) -> jax.Array:
            return loss.hessian_sqrt(scores, y, v.reshape(scores.shape))

        return apply_weights(call_per_position(multiply, output, y, weights), _sqrt(weights))

    def columns(v: Any) -> Any:
        return map_entries(column, objective.loss, outputs, batch.y, batch.weights, v)

    units = _unit_vectors(numbers, outputs, hessian_shapes(objective, example_shapes(outputs)))
    return [("", jax.vmap(columns)(units))]


def autodiff_hessian_columns(
    objective: Objective, numbers: jax.Array, tape: Tape, batch: Batch
) -> Cotangents:
    """Like `hessian_columns`, from the eigenvectors of `jax.hessian`, for a batch of one example.

    A loss that is not convex in the outputs has no such square root, and gives NaN.
    """
    flat, unflatten = jax.flatten_util.ravel_pytree(tape[""].output)
    batch = terms.masked_batch(tape, batch)
    hessian = jax.hessian(lambda s: terms.example_losses(objective, unflatten(s), batch)[0])(flat)
    values, vectors = jnp.linalg.eigh(hessian)
    rounding = jnp.finfo(flat.dtype).eps ** 0.5 * jnp.maximum(abs(values).max(), 1)
    roots = jnp.sqrt(jnp.where(values > -rounding, jnp.maximum(values, 0), values))
    return [("", jax.vmap(unflatten)((vectors * roots[None]).T[numbers]))]


def sampled_deltas(
    objective: Objective, method: str, samples: int, numbers: jax.Array, tape: Tape, batch: Batch
) -> Cotangents:
    """Return δ / √samples at targets drawn from the model. `batch.y` has a key for each example."""
    outputs, all_weights = tape[""].output, terms.masked_batch(tape, batch).weights
    losses = list_entries(objective.loss)

    def delta(stream: jax.Array, loss: Loss, output: jax.Array, weights: Any) -> jax.Array:
        def draw(scores: jax.Array, key: jax.Array) -> jax.Array:
            return take_rows(loss.sample_targets(scores[None], jax.random.fold_in(key, stream)), 0)

        y = jax.vmap(draw)(output, batch.y)
        if method == "backprop":
            found = call_per_position(loss.delta, output, y, weights)
        else:
            found = jax.grad(lambda s: call_per_position(loss.value, s, y, weights).sum())(output)
        return apply_weights(found, _sqrt(weights)) / math.sqrt(samples)

    def deltas(number: jax.Array) -> Any:
        found = []
        for i, (keys, loss) in enumerate(losses):
            output, weights = entry_at(outputs, keys), entry_at(all_weights, keys)
            found.append(delta(number * len(losses) + i, _without_smoothing(loss), output, weights))
        return jax.tree.unflatten(jax.tree.structure(outputs), found)

    return [("", jax.vmap(deltas)(numbers))]


def _without_smoothing(loss: Loss) -> Loss:
    """Smoothing leaves the Hessian as it is, but would give δ a mean other than 0."""
    if not isinstance(loss, SoftmaxCrossEntropy):
        return loss
    plain = copy.copy(loss)
    vars(plain)["smoothing"] = 0.0
    return plain


def _sqrt(weights: jax.Array | None) -> jax.Array | None:
    return None if weights is None else jnp.sqrt(weights)
