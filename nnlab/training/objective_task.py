"""The task of an `Objective`."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlab._support.arrays import as_array, dtype_of, first_where, is_traced, on_host
from nnlab._support.devices import gather, is_split
from nnlab.curvature import per_example
from nnlab.gradcheck.report import Report
from nnlab.layers.shapes import list_shapes
from nnlab.networks import activity, terms
from nnlab.networks.batch import Batch, apply_weights, batch_mean
from nnlab.networks.blocked import record_losses, with_logits
from nnlab.networks.cross_entropy import SigmoidCrossEntropy
from nnlab.networks.dataflow import entry_at, list_entries
from nnlab.networks.gradients import gradient_pass
from nnlab.networks.inputs import check_data
from nnlab.networks.layout import root_for
from nnlab.networks.nodes import nodes_with_params
from nnlab.networks.objective import Key, Objective
from nnlab.networks.padded import Padded, count_rows, list_arrays, masks_of, take_rows
from nnlab.networks.parameters import check_params, select_buffers, select_frozen
from nnlab.networks.passes import Tape, next_buffers, record_batch
from nnlab.networks.trace import Trace
from nnlab.storage import specs
from nnlab.studies.cross_check import CHECKED_ROWS, cross_check
from nnlab.training.metrics import WEIGHT_SUFFIX, Metrics, weighted_means
from nnlab.training.task import Task, call_rule, is_float, to_device


@dataclasses.dataclass(frozen=True, eq=False)
class ObjectiveTask(Task):
    """A network with its loss and penalties. `Task` describes the methods.

    Attributes:
        has_accuracy: Whether the loss's accuracy, if it defines one, means anything.
    """

    has_accuracy: bool = True

    def partition(self, model: Any, stacked: bool = False) -> Any:
        check = functools.partial(check_params, self.objective.net)
        return jax.vmap(check)(model) if stacked else check(model)

    def combine(self, params: Any, training: bool = True) -> Any:
        return params

    def trainable(self, params: Any) -> Any:
        parts = (select(self.objective.net, params) for select in (select_frozen, select_buffers))
        fixed = {path for part in parts for path, _ in jax.tree.leaves_with_path(part)}
        return jax.tree.map_with_path(lambda path, leaf: None if path in fixed else leaf, params)

    def convert(self, batch: Batch, dtype: DTypeLike) -> Batch:
        if batch.y is None:
            raise ValueError("it needs x and y; only a loss function may do without y")
        checked = check_data(self.objective, *batch, dtype)
        if self._keeps_given_targets(checked):
            return checked._replace(y=jax.tree.map(_given_targets, checked.y, batch.y))
        return checked

    def differentiate(
        self, params: Any, batch: Batch, key: Key, training: bool
    ) -> tuple[Trace, Metrics, Any]:
        objective, valid = self.objective, self._with_valid_targets(params, batch)
        method = "backprop" if callable(self.method) else self.method
        found = gradient_pass(objective, params, valid, key, method, training)
        if callable(self.method) and training:
            nodes = nodes_with_params(objective.net)
            if key is None and any(node.layer.buffers and not node.frozen for node in nodes):
                raise ValueError("a rule as method can tell training only by its key; pass one")
            value, grads = call_rule(self, params, batch, key, like=params)
            found = found._replace(value=value, grads=grads)
        metrics = self._metrics(found.tape, valid)
        if training:
            metrics["loss"] = found.value
            if objective.activity and terms.weight_penalties(objective):
                penalty = terms.penalty_value(objective, params)
                metrics["penalty"] = jnp.asarray(penalty, found.value.dtype)
        if self.metrics:
            found = with_logits(objective, params, found)
        trace = dataclasses.replace(found.to_trace(), y=batch.y)
        return trace, metrics, next_buffers(objective.net, found.tape)

    def evaluate(self, params: Any, batch: Batch) -> Metrics:
        batch = self._with_valid_targets(params, batch)
        return self._metrics(record_losses(self.objective, params, batch, None), batch)

    def example_gradients(self, params: Any, batch: Batch, key: Key) -> Any:
        objective, batch = self.objective, self._with_valid_targets(params, batch)
        if self.method == "backprop":
            grads = per_example.gradients(objective, params, batch, key, training=True)
            return jax.vmap(lambda each: terms.add_penalty_grads(objective, each, params))(grads)

        def values(params: Any) -> jax.Array:
            tape = record_batch(objective.net, params, batch, key, training=True)
            per_example.refuse_mixing(objective, tape)
            own = terms.example_terms(objective, tape, batch).values()
            return sum(own, terms.penalty_value(objective, params))

        return jax.jacrev(values)(params)

    def check_gradient(self, params: Any, batch: Batch, key: jax.Array) -> Report:
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        x, y, weights = take_rows(batch, rng.permutation(count_rows(batch))[:CHECKED_ROWS])
        return cross_check(self.objective, params, x, y, key, weights=weights)

    def is_mean_over_rows(self) -> bool:
        return not (self.metrics or terms.may_mix_examples(self.objective))

    def strengths(self) -> dict[str, Any]:
        penalties = activity.by_class_name(terms.weight_penalties(self.objective))
        penalties |= {name: term for name, _, term in activity.named_terms(self.objective.activity)}
        return {name: penalty.strength for name, penalty in penalties.items()}

    def with_strengths(self, strengths: list[Any]) -> Self:
        objective = jax.tree.unflatten(jax.tree.structure(self.objective), strengths)
        return dataclasses.replace(self, objective=objective)

    def describe(self) -> dict[str, Any]:
        objective, describe = self.objective, functools.partial(specs.describe, but="strength")
        return super().describe() | {
            "network": specs.to_json(objective.net),
            "loss": specs.describe(objective.loss),
            "penalty": [*map(describe, terms.weight_penalties(objective))],
            "activity": {
                k: describe(term) for k, _, term in activity.named_terms(objective.activity)
            },
        }

    def check_batch_size(self, batch: Batch) -> None:
        """Refuse batches like this one if a layer could learn nothing from so few rows."""
        for node in root_for(self.objective.net, batch.x).descendants():
            is_alone = count_rows(batch) * math.prod(list_shapes(node.in_shape)[0][:-1]) == 1
            if is_alone and node.layer.mixes_examples == "in training" and not node.frozen:
                raise ValueError(
                    f"{node.name} learns from the spread within a batch, and one row has none; "
                    "raise batch_size, or use LayerNorm"
                )

    def _keeps_given_targets(self, batch: Batch) -> bool:
        """Whether a user's function will see masked targets, which must then be the user's own."""
        is_masked = batch.weights is not None or masks_of(batch.x) is not None
        return is_masked and bool(self.metrics or self.augment or callable(self.method))

    def _with_valid_targets(self, params: Any, batch: Batch) -> Batch:
        """Return the batch for the loss's own rules, which need valid targets everywhere."""
        if self._keeps_given_targets(batch):
            return check_data(self.objective, *batch, dtype_of(params))
        return batch

    def _metrics(self, tape: Tape, batch: Batch) -> Metrics:
        objective, outputs = self.objective, tape[""].output
        means = {k: batch_mean(v) for k, v in terms.example_terms(objective, tape, batch).items()}
        metrics = {"loss": functools.reduce(jnp.add, means.values())}
        metrics |= means if objective.activity else {}
        if self.has_accuracy:
            for name, (values, weights) in terms.output_metrics(objective, tape, batch).items():
                metrics |= weighted_means(name, values, weights)
        for keys, output in list_entries(outputs):
            if output.ndim == 3:  # (N, T, C), so there is a loss at each position
                masked = terms.masked_batch(tape, batch)
                losses = entry_at(terms.output_losses(objective, outputs, masked), keys)
                ones = jnp.ones(output.shape[:2], output.dtype)
                positions = batch_mean(apply_weights(ones, entry_at(masked.weights, keys)))
                name = ".".join([*keys, "loss_per_position"])
                metrics |= {name: losses.mean(), name + WEIGHT_SUFFIX: positions}
        return metrics


def has_accuracy(objective: Objective, batch: Batch) -> bool:
    """Whether the targets are decisions. The grey pixels that an autoencoder rebuilds are not."""
    rebuilds = objective.net.code is not None or batch.y is batch.x
    if not rebuilds or batch.y is None or not isinstance(objective.loss, SigmoidCrossEntropy):
        return True
    targets = as_array("y", list_arrays(batch.y)[0])
    sample = (gather(targets) if is_split(targets) else on_host(targets))[:1024]
    if isinstance(batch.y, Padded):
        sample = np.asarray(sample)[gather(batch.y.mask).astype(bool)[:1024]]
    return not first_where(sample, lambda y: (y > 0) & (y < 1))


def _given_targets(checked: jax.Array, given: Any) -> jax.Array:
    """Return the user's targets in the checked shape and dtype. A label of NaN becomes −1."""
    array = on_host(as_array("y", given.values if isinstance(given, Padded) else given))
    if array.size != checked.size:
        return checked
    if is_float(array) and not is_float(checked):
        array = (jnp if is_traced(array) else np).nan_to_num(array, nan=-1, posinf=-1, neginf=-1)
    return to_device(array.reshape(checked.shape), checked.dtype)
