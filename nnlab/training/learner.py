"""All that training asks of a model, and an `Objective`'s answers."""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import at_path, nested, replaced
from nnlab.gradcheck.report import Report
from nnlab.io import specs
from nnlab.networks import per_example
from nnlab.networks.objective import METHODS, Method, Objective, Sweep, check_objective
from nnlab.studies.cross_check import cross_check
from nnlab.tracing.precision import PRECISIONS, Precision, at_precision

Batch: TypeAlias = tuple[jax.Array, ...]  # arrays with the same rows
Metrics: TypeAlias = dict[str, jax.Array]  # means over a batch, "loss" among them


class Slope(NamedTuple):
    """The outcome of one batch."""

    metrics: Metrics
    grads: Any
    """Of the metrics' "loss"."""
    buffers: Any = None
    """The new values of the parameters that are set and not stepped, as a part of their tree."""


class Learner(Protocol):
    """A model with its loss. It is a pytree, whose leaves may differ between a stack's members."""

    @property
    def work(self) -> int:
        """Roughly, the multiply-adds of a forward pass on one example."""

    def checked_params(self, params: Any) -> Any:
        """A user's parameters, as arrays. Raises ValueError for bad ones."""

    def checked(self, data: Any, dtype: DTypeLike) -> Batch:
        """A user's tuple of arrays, on the device. Raises ValueError for bad data."""

    def check_batch_size(self, batch: Batch, size: int) -> None:
        """Raise ValueError if steps on so many rows like these would mean nothing."""

    def gradient(self, params: Any, batch: Batch, key: jax.Array | None) -> Slope:
        """What one training step learns from the batch."""

    def example_gradients(self, params: Any, batch: Batch, key: jax.Array | None) -> Any:
        """One gradient an example, whose mean is `gradient`'s. Few optimisers ask for it."""

    def measure(self, params: Any, batch: Batch) -> Metrics:
        """The metrics at inference."""

    def watch(self, params: Any, batch: Batch) -> Metrics:
        """The "loss" by which divergence is told: without noise, and without stale buffers."""

    def baseline(self, batch: Batch) -> Metrics:
        """The "loss" of a model that knows nothing: the scale that the data sets."""

    def held(self, tree: Any, instead: Any) -> Any:
        """`tree`, laid out as the parameters, with `instead`'s leaves where no gradient acts."""

    def at_rest(self, params: Any) -> Any:
        """`params` as the optimiser sees them, with buffers that never move."""

    def check(self, params: Any, batch: Batch, key: jax.Array) -> Report:
        """A verdict on the gradient."""

    def settings(self) -> dict[str, Any]:
        """By name and in JSON's types, what sets this learner apart, other than its leaves."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Supervised:
    """An objective as a `Learner` from (x, y) pairs."""

    objective: Objective
    method: Method = dataclasses.field(default="backprop", metadata={"static": True})
    precision: Precision = dataclasses.field(default="float32", metadata={"static": True})

    def __post_init__(self) -> None:
        check_objective(self.objective)
        arguments.choice("method", self.method, METHODS)
        arguments.choice("precision", self.precision, PRECISIONS)

    @property
    def work(self) -> int:
        leaves = (slot for slot in self.objective.net.slots.values() if not slot.children)
        return sum(slot.products + math.prod(slot.out_shape) for slot in leaves)

    def checked_params(self, params: Any) -> Any:
        return self.objective.net.check_params(params)

    def checked(self, data: Any, dtype: DTypeLike) -> Batch:
        x, y = data
        return self.objective.check_data(x, y, dtype)

    def check_batch_size(self, batch: Batch, size: int) -> None:
        for slot in self.objective.net.slots.values():
            alone = size * math.prod(slot.in_shape[:-1]) == 1
            if alone and slot.layer.mixes_examples == "in training" and not slot.frozen:
                raise ValueError(
                    f"{slot.name} learns from the spread within a batch, and one row has none; "
                    "raise batch_size, or use LayerNorm"
                )

    def gradient(self, params: Any, batch: Batch, key: jax.Array | None) -> Slope:
        def slope(params: Any, *batch: jax.Array) -> Slope:
            found = self._sweep(params, batch, key, self.method)
            metrics = self._metrics(found.value, found.visits[""].output, batch)
            return Slope(metrics, found.grads, self.objective.next_buffers(found.visits))

        return at_precision(slope, self.precision)(params, *batch)

    def example_gradients(self, params: Any, batch: Batch, key: jax.Array | None) -> Any:
        objective, net, (x, y) = self.objective, self.objective.net, batch

        def by_hand(params: Any) -> Any:
            grads = per_example.gradients(net, self._sweep(params, batch, key, "backprop").visits)
            return jax.vmap(objective.penalised, (0, None))(grads, params)

        def values(params: Any) -> jax.Array:
            visits = net.forward(params, x, key, training=True)
            per_example.refuse_mixing(net, visits)
            return objective.loss.value(visits[""].output, y) + objective.penalty_value(params)

        gradients = by_hand if self.method == "backprop" else jax.jacrev(values)
        return at_precision(gradients, self.precision)(params)

    def measure(self, params: Any, batch: Batch, training: bool = False) -> Metrics:
        (x, y), net = batch, self.objective.net
        scores = at_precision(net.forward, "float32")(params, x, None, training)[""].output
        return self._metrics(self.objective.loss.value(scores, y).mean(), scores, batch)

    def watch(self, params: Any, batch: Batch) -> Metrics:
        return self.measure(params, batch, training=True)

    def baseline(self, batch: Batch) -> Metrics:
        (x, y), net = batch, self.objective.net
        floats = (a.dtype for a in batch if jnp.issubdtype(a.dtype, jnp.floating))
        zeros = jnp.zeros((len(x), *net.laid_out(x.shape[1:]).out_shape), next(floats, float))
        return {"loss": self.objective.loss.value(zeros, y).mean()}

    def held(self, tree: Any, instead: Any) -> Any:
        net = self.objective.net
        frozen = nested({s.name: at_path(instead, s.name) for s in net.leaves if s.frozen})
        return replaced(replaced(tree, frozen), net.buffers(instead))

    def at_rest(self, params: Any) -> Any:
        leaves = self.objective.net.leaves
        starts = nested({slot.name: dict(slot.layer.buffers) for slot in leaves})
        return replaced(
            params, jax.tree.map(jnp.full_like, self.objective.net.buffers(params), starts)
        )

    def check(self, params: Any, batch: Batch, key: jax.Array) -> Report:
        x, y = batch
        return cross_check(self.objective, params, x, y, key)

    def settings(self) -> dict[str, Any]:
        return {
            "network": specs.to_json(self.objective.net),
            "loss": specs.described(self.objective.loss),
            "penalty": [specs.described(p, but="strength") for p in self.objective.penalties],
            "method": self.method,
            "precision": self.precision,
        }

    def _sweep(self, params: Any, batch: Batch, key: jax.Array | None, method: Method) -> Sweep:
        x, y = batch
        return self.objective.sweep(params, x, y, key, method, training=True)

    def _metrics(self, loss: jax.Array, scores: jax.Array, batch: Batch) -> Metrics:
        right = self.objective.loss.accuracy(scores, batch[1])
        if right is None:
            return {"loss": loss}
        return {"loss": loss, "accuracy": right.astype(scores.dtype).mean()}
