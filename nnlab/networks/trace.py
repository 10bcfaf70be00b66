"""What one forward and one backward sweep leave behind."""

import dataclasses
from collections import OrderedDict
from typing import Any, NamedTuple

import jax

from nnlab._support.arrays import Params
from nnlab.networks.examples import Examples
from nnlab.networks.sweep import Visits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trace:
    """Everything that one forward and one backward sweep compute."""

    value: jax.Array
    """E: the mean loss, with its activity terms, plus the penalty."""
    outputs: OrderedDict[str, jax.Array]
    """Each layer's output, in the network's order."""
    deltas: OrderedDict[str, jax.Array]
    """Each example's ∂e/∂(that layer's output), times its weight and not divided by N."""
    input_delta: jax.Array | None
    """Each example's ∂e/∂x; None for tokens."""
    grads: Params
    """∂E/∂params."""
    inputs: OrderedDict[str, jax.Array] = dataclasses.field(default_factory=OrderedDict)
    """Each layer's input."""
    x: Any = None
    y: Any = None
    weights: jax.Array | None = None


class Sweep(NamedTuple):
    """A trace with all that each layer saw, which the studies and training read."""

    value: jax.Array
    visits: Visits
    grads: Params
    batch: Examples

    def trace(self) -> Trace:
        """The part that is arrays alone."""

        def each(field: str) -> OrderedDict[str, jax.Array]:
            # JAX sorts a plain dict's keys, which would put dense10 before dense2.
            return OrderedDict((k, getattr(v, field)) for k, v in self.visits.items() if k)

        layers = each("output"), each("delta"), self.visits[""].handed_back
        return Trace(self.value, *layers, self.grads, each("x"), *self.batch)
