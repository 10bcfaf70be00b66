"""The terms of an objective, each beside its hand-written derivative.

    E = (1/N) Σᵢ wᵢ eᵢ + the penalties on the weights

Here wᵢ is example i's weight, and eᵢ is its loss plus its activity terms. With several outputs,
the loss is the sum of theirs. Padding counts as a weight of 0.
"""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params
from nnlab.networks import activity
from nnlab.networks.batch import (
    Batch,
    apply_weights,
    batch_mean,
    call_per_position,
    sum_per_example,
)
from nnlab.networks.dataflow import entry_at, list_entries, map_entries
from nnlab.networks.nodes import all_layers_declare_mixing, nodes_by_path
from nnlab.networks.output_layer import PositionScores
from nnlab.networks.parameters import map_weights, select_weights
from nnlab.networks.passes import Cotangents, Tape
from nnlab.networks.penalties import Penalty
from nnlab.networks.weighting import weigh_outputs

if TYPE_CHECKING:
    from nnlab.networks.objective import Objective


def total_value(objective: "Objective", params: Params, tape: Tape, batch: Batch) -> jax.Array:
    """Return E, from the tape of a forward pass over `batch`."""
    per_example = functools.reduce(jnp.add, example_terms(objective, tape, batch).values())
    return batch_mean(per_example) + penalty_value(objective, params)


def masked_batch(tape: Tape, batch: Batch) -> Batch:
    """Return the batch that the losses see, whose weights include the mask of the output."""
    return weigh_outputs(batch, tape[""].output, tape[""].output_mask)


def output_losses(objective: "Objective", outputs: Any, batch: Batch) -> Any:
    """Return each example's loss times its weight, (N,), for each of the network's `outputs`.

    Here and in the next two functions, `batch` is what `masked_batch` returned.
    """

    def losses(loss: Any, output: Any, y: jax.Array, weights: Any) -> jax.Array:
        if isinstance(output, PositionScores):
            values = output.losses
        else:
            values = call_per_position(loss.value, output, y, weights)
        return sum_per_example(apply_weights(values, weights))

    return map_entries(losses, objective.loss, outputs, batch.y, batch.weights)


def example_losses(objective: "Objective", outputs: Any, batch: Batch) -> jax.Array:
    """Return the sum of `output_losses` over the outputs, (N,)."""
    return functools.reduce(jnp.add, jax.tree.leaves(output_losses(objective, outputs, batch)))


def loss_delta(objective: "Objective", outputs: Any, batch: Batch) -> Any:
    """Return the hand-written derivative of `example_losses` with respect to `outputs`."""

    def delta(loss: Any, output: jax.Array, y: jax.Array, weights: Any) -> jax.Array:
        return apply_weights(call_per_position(loss.delta, output, y, weights), weights)

    return map_entries(delta, objective.loss, outputs, batch.y, batch.weights)


def example_terms(objective: "Objective", tape: Tape, batch: Batch) -> dict[str, jax.Array]:
    """Return the weighted loss, as "data_loss", and each activity term by name. Each is (N,)."""
    terms = {"data_loss": example_losses(objective, tape[""].output, masked_batch(tape, batch))}
    for name, path, term in activity.named_terms(objective.activity):
        weights = activity.term_weights(objective.net, path, batch)
        terms[name] = activity.term_values(term, tape[path].output, weights, tape[path].output_mask)
    return terms


def term_cotangents(objective: "Objective", tape: Tape, batch: Batch) -> Cotangents:
    """Return the hand-written derivatives of `example_terms`, which start the backward pass."""
    delta = loss_delta(objective, tape[""].output, masked_batch(tape, batch))
    return [("", delta), *activity_cotangents(objective, tape, batch)]


def activity_cotangents(objective: "Objective", tape: Tape, batch: Batch) -> Cotangents:
    """Return the hand-written derivative of each activity term, with the path of its layer."""
    cotangents = []
    for _, path, term in activity.named_terms(objective.activity):
        weights, entry = activity.term_weights(objective.net, path, batch), tape[path]
        cotangents.append(
            (path, activity.term_delta(term, entry.output, weights, entry.output_mask))
        )
    return cotangents


def output_metrics(objective: "Objective", tape: Tape, batch: Batch) -> dict[str, tuple[Any, Any]]:
    """Return the metrics of the outputs by name, each as (values, weights).

    One output has "accuracy", if its loss defines it. Of several, each has "name.loss", and
    perhaps "name.accuracy". The values are (N,) or (N, T), and their mean is Σ w v / Σ w.
    """
    outputs, batch, metrics = tape[""].output, masked_batch(tape, batch), {}
    if isinstance(outputs, dict):
        for keys, losses in list_entries(output_losses(objective, outputs, batch)):
            metrics[".".join([*keys, "loss"])] = losses, None  # the weights are in them already
    for keys, loss in list_entries(objective.loss):
        output, y, weights = (entry_at(each, keys) for each in (outputs, batch.y, batch.weights))
        if isinstance(output, PositionScores):
            kept = output.shape[: 1 if weights is None else weights.ndim]
            right = output.is_right.reshape(*kept, -1).mean(-1, dtype=jnp.float32)
        else:
            right = call_per_position(loss.accuracy, output, y, weights)
        if right is not None:
            metrics[".".join([*keys, "accuracy"])] = right.astype(output.dtype), weights
    return metrics


def may_mix_examples(objective: "Objective") -> bool:
    """Return whether cutting a batch into blocks could change the objective, at inference.

    A layer that has not set `mixes_examples` may mix them.
    """
    return (
        not all_layers_declare_mixing(objective.net)
        or any(node.layer.mixes_examples is True for node in nodes_by_path(objective.net).values())
        or any(term.uses_batch_mean for *_, term in activity.named_terms(objective.activity))
    )


def weight_penalties(objective: "Objective") -> tuple[Penalty, ...]:
    """Return `objective.penalty` as a tuple, which is empty if there is no penalty."""
    if objective.penalty is None:
        return ()
    return objective.penalty if isinstance(objective.penalty, tuple) else (objective.penalty,)


def penalty_value(objective: "Objective", params: Params) -> Any:
    """Return the sum of the penalties on the weights. With none, it is the Python integer 0."""
    weights = jax.tree.leaves(select_weights(objective.net, params))
    return sum(penalty.value(w) for penalty in weight_penalties(objective) for w in weights)


def add_penalty_grads(objective: "Objective", grads: Params, params: Params) -> Params:
    """Return `grads` plus the hand-written gradient of `penalty_value`."""

    def add(grad: jax.Array, w: jax.Array) -> jax.Array:
        return sum((penalty.grad(w) for penalty in weight_penalties(objective)), grad)

    return map_weights(objective.net, add, grads, params)
