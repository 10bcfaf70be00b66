"""All that training asks of a model, and an `Objective`'s answers."""

import dataclasses
import functools
import math
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab.gradcheck.report import Report
from nnlab.io import specs
from nnlab.networks import per_example
from nnlab.networks.objective import METHODS, Method, Objective, check_objective
from nnlab.studies.cross_check import cross_check
from nnlab.tracing.precision import PRECISIONS, Precision, at_precision

Batch: TypeAlias = tuple[jax.Array, ...]  # arrays with the same rows
Metrics: TypeAlias = dict[str, jax.Array]  # means over a batch, "loss" among them


class Learner(Protocol):
    """A model with its loss. It is a pytree, whose leaves may differ between a stack's members."""

    @property
    def work(self) -> int:
        """Roughly, the multiply-adds of a forward pass on one example."""

    def checked(self, data: Any, dtype: DTypeLike) -> Batch:
        """A user's tuple of arrays, on the device. Raises ValueError for bad data."""

    def gradient(self, params: Any, batch: Batch, key: jax.Array | None) -> tuple[Metrics, Any]:
        """The training metrics, and the gradient of their "loss"."""

    def example_gradients(self, params: Any, batch: Batch, key: jax.Array | None) -> Any:
        """One gradient an example, whose mean is `gradient`'s. Few optimisers ask for it."""

    def measure(self, params: Any, batch: Batch) -> Metrics:
        """The metrics at inference."""

    def baseline(self, batch: Batch) -> Metrics:
        """The "loss" of a model that knows nothing: the scale that the data sets."""

    def held(self, tree: Any, instead: Any) -> Any:
        """`tree`, laid out as the parameters, with `instead`'s leaves where they are frozen."""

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
        return sum(slot.products + math.prod(slot.out_shape) for slot in self.objective.net.slots)

    def checked(self, data: Any, dtype: DTypeLike) -> Batch:
        x, y = data
        return self.objective.check_data(x, y, dtype)

    def gradient(self, params: Any, batch: Batch, key: jax.Array | None) -> tuple[Metrics, Any]:
        sweep = functools.partial(self.objective.sweep, method=self.method)
        trace = at_precision(sweep, self.precision)(params, *batch, key)
        scores = trace.outputs[self.objective.net.names[-1]]
        return self._metrics(trace.value, scores, batch), trace.grads

    def example_gradients(self, params: Any, batch: Batch, key: jax.Array | None) -> Any:
        objective, (x, y) = self.objective, batch
        net, loss = objective.net, objective.loss

        def by_hand(params: Any) -> Any:
            grads = per_example.gradients(net, loss, params, x, y, key)
            return jax.vmap(objective.penalised, (0, None))(grads, params)

        def values(params: Any) -> jax.Array:
            scores = net.forward(params, x, key)[0][net.names[-1]]
            return loss.value(scores, y) + objective.penalty_value(params)

        gradients = by_hand if self.method == "backprop" else jax.jacrev(values)
        return at_precision(gradients, self.precision)(params)

    def measure(self, params: Any, batch: Batch) -> Metrics:
        (x, y), net = batch, self.objective.net
        scores = at_precision(net.forward, "float32")(params, x)[0][net.names[-1]]
        return self._metrics(self.objective.loss.value(scores, y).mean(), scores, batch)

    def baseline(self, batch: Batch) -> Metrics:
        x, y = batch
        zeros = jnp.zeros((len(x), *self.objective.net.output_shape), x.dtype)
        return {"loss": self.objective.loss.value(zeros, y).mean()}

    def held(self, tree: Any, instead: Any) -> Any:
        return tree | {name: instead[name] for name in self.objective.net.frozen if name in tree}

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

    def _metrics(self, loss: jax.Array, scores: jax.Array, batch: Batch) -> Metrics:
        right = self.objective.loss.accuracy(scores, batch[1])
        if right is None:
            return {"loss": loss}
        return {"loss": loss, "accuracy": right.astype(scores.dtype).mean()}
