"""What lower precision costs in the gradient, layer by layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support import arguments
from nnlab._support.arrays import Params, at_path, cast, widen_to_float32
from nnlab.compilation.precision import (
    at_precision,
    emulate_tensorfloat32,
    full_precision,
    has_tensorfloat32,
)
from nnlab.compilation.programs import run_without_excess_precision, trace_program
from nnlab.gradcheck.jaxpr.tracing import Settings
from nnlab.gradcheck.numerics import norm, ratio
from nnlab.gradcheck.report import PrintableRows
from nnlab.layers.autodiff import display_name, uses_autodiff
from nnlab.networks.batch import Batch
from nnlab.networks.inputs import check_key
from nnlab.networks.nodes import nodes_with_params
from nnlab.networks.objective import METHODS, Method, Objective
from nnlab.studies.network_passes import NetworkPasses

FORMATS = ("float32", "tensorfloat32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class LayerPrecision:
    """One layer's gradient in one precision by one method.

    Attributes:
        layer: The layer's path.
        precision: The name of the format.
        emulated: Whether the device lacks the format, so that its rounding was emulated.
        method: "backprop" or "autodiff".
        error: ‖gradient − float64's‖ / ‖float64's‖, or NaN if the gradient overflowed.
        underflow_share: Of the elements that are not 0 in float64, the share that is 0 here.
        by_autodiff: Whether the layer has no hand-written rule.
    """

    layer: str
    precision: str
    emulated: bool
    method: Method
    error: float
    underflow_share: float
    by_autodiff: bool = False

    @property
    def place(self) -> str:
        return display_name(self.layer, self.by_autodiff)

    @property
    def label(self) -> str:
        return self.precision + (" (emulated)" if self.emulated else "")


@dataclasses.dataclass(frozen=True, repr=False)
class PrecisionStudy(PrintableRows):
    """The outcome of `precision_study`.

    Attributes:
        rows: One record for each precision, layer and method, with its `error` and its
            `underflow_share`.
    """

    rows: Sequence[LayerPrecision]

    columns: ClassVar = {
        "label": "precision",
        "place": "layer",
        "method": "method",
        "error": "error",
        "underflow_share": "underflow",
    }


def precision_study(
    objective: Objective,
    params: Params,
    x: Any,
    y: Any,
    key: jax.Array | None = None,
    precisions: Sequence[str] = FORMATS,
    *,
    weights: Any = None,
) -> PrecisionStudy:
    """Measure the error of each layer's gradient against float64, in each precision.

    In bfloat16 and float16, the parameters, the data and every layer's output have that type. In
    tensorfloat32 only the operands of matmuls and convolutions are rounded; a device without that
    format emulates it, and the rows say so.

    Args:
        objective: The network and its loss.
        params: The network's parameters.
        x: A batch of inputs, as `Objective.value` takes them.
        y: Their targets.
        key: A random key for training mode. Without one, the network runs as at inference.
        precisions: Any of "float32", "tensorfloat32", "bfloat16" and "float16".
        weights: The weight of each example or position, if they are not all 1.

    Returns:
        A table with one row for each precision, layer and method.
    """
    precisions = [arguments.choice("each of precisions", name, FORMATS) for name in precisions]
    rows, key, settings = [], check_key(key), Settings.current()
    with full_precision():
        params = jax.device_get(widen_to_float32(params))  # without x64, only NumPy holds float64
        passes = NetworkPasses(objective, params, (x, y, weights), key, settings)
        exact = passes.in_float64("autodiff") or passes.in_float64("backprop")
        assert exact is not None
    inputs = *jax.device_get((passes.params, passes.batch)), key
    for precision in precisions:
        emulated = precision == "tensorfloat32" and not has_tensorfloat32()
        found = {m: _gradient(objective, inputs, m, precision, emulated) for m in METHODS}
        for node in (node for node in nodes_with_params(objective.net) if node.stored_shapes):
            reference = _flat(at_path(exact.grads, node.name))
            for method, grads in found.items():
                own = _flat(at_path(grads, node.name))
                with np.errstate(all="ignore"):
                    error = ratio(norm(own - reference), norm(reference))
                lost = ratio(np.sum((own == 0) & (reference != 0)), np.sum(reference != 0))
                figures = method, error, lost, uses_autodiff(node.layer)
                rows.append(LayerPrecision(node.name, precision, emulated, *figures))
    return PrecisionStudy(rows)


def _gradient(
    objective: Objective, inputs: tuple[Any, ...], method: Method, precision: str, emulated: bool
) -> Params:
    """On the default device, also where the reference had to come from the CPU."""
    dtype = jnp.float32 if precision == "tensorfloat32" else jnp.dtype(precision)

    def gradient(params: Params, batch: Batch, key: jax.Array | None) -> Params:
        x, y, weights = batch
        return objective.value_and_grad(cast(params, dtype), x, y, key, method, weights=weights)[1]

    if emulated:
        rounded = emulate_tensorfloat32(gradient)
    else:
        rounded = at_precision(gradient, precision if precision == "tensorfloat32" else "float32")
    with jax.numpy_dtype_promotion("standard"), jax.debug_nans(False), jax.debug_infs(False):
        return run_without_excess_precision(trace_program(rounded, *inputs), *inputs)


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
