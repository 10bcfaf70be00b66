"""How δ fares on its way back through a network."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from nnlab._support.arrays import Params
from nnlab.gradcheck.probes import norm
from nnlab.gradcheck.report import Table
from nnlab.layers.activations import Activation
from nnlab.networks.objective import Objective

_SATURATED = 0.04  # of the steepest slope: beyond |tanh| = 0.98, or a sigmoid of 0.01 or 0.99


@dataclasses.dataclass(frozen=True)
class LayerFlow:
    """The statistics of one layer. The shares are those of activations only."""

    layer: str
    delta_norm: float
    """‖δ‖ at the layer's output, as the root mean square over the examples."""
    grad_norm: float | None
    dead_share: float | None
    """Units whose slope is exactly 0 for every example."""
    saturated_share: float | None
    """Outputs whose slope is under 4% of the activation's steepest."""


@dataclasses.dataclass(frozen=True, repr=False)
class GradientFlow(Table):
    """The outcome of `gradient_flow`, from the input to the output."""

    rows: Sequence[LayerFlow]

    columns: ClassVar = {
        "layer": "layer",
        "delta_norm": "‖δ‖",
        "grad_norm": "‖gradient‖",
        "dead_share": "dead",
        "saturated_share": "saturated",
    }


def gradient_flow(
    objective: Objective, params: Params, x: Any, y: Any, key: jax.Array | None = None
) -> GradientFlow:
    """The size of δ and of the gradient in each layer, and the share of dead or saturated units."""
    params, x, y = objective.check_inputs(params, x, y)
    trace, rows = objective.trace(params, x, y, key), []
    for slot, s in zip(objective.net.slots, (x, *trace.outputs.values()), strict=False):
        grads = [_norm(leaf) for leaf in jax.tree.leaves(trace.grads.get(slot.name))]
        dead = saturated = None
        if isinstance(slot.layer, Activation):
            slopes = abs(np.asarray(slot.layer.derivative(s, trace.outputs[slot.name]), float))
            grid = jax.numpy.linspace(-4, 4, 81)
            steepest = float(abs(slot.layer.derivative(grid, slot.layer.function(grid))).max())
            dead = float((slopes == 0).reshape(-1, slopes.shape[-1]).all(0).mean())
            saturated = float((slopes < _SATURATED * steepest).mean())
        delta = _norm(trace.deltas[slot.name]) / len(x) ** 0.5
        rows.append(LayerFlow(slot.name, delta, _norm(grads) if grads else None, dead, saturated))
    return GradientFlow(rows)


def _norm(array: Any) -> float:
    return norm(np.asarray(array, np.float64))
