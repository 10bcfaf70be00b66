"""Test one layer's backward rule, at points chosen to expose faults."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from nnlab._support.arrays import Params
from nnlab.compilation.precision import full_precision
from nnlab.gradcheck.diagnosis import first_not_finite
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.jaxpr.tracing import Settings
from nnlab.gradcheck.numerics import away_from_zero, typical_size
from nnlab.gradcheck.report import worst
from nnlab.gradcheck.verdicts import mark_inconclusive
from nnlab.layers.base import Layer
from nnlab.layers.inheritance import allow_inherited_rules
from nnlab.layers.protocol import Context, asks_for
from nnlab.layers.shapes import Shapes, list_shapes, map_shapes
from nnlab.networks.inputs import check_x
from nnlab.networks.layout import output_mask, root_for
from nnlab.networks.losses import Loss, SquaredError
from nnlab.networks.network import Network
from nnlab.networks.nodes import nodes_by_path, token_limit, top_level_nodes
from nnlab.networks.objective import Objective
from nnlab.networks.padded import Padded, count_rows, masks_of, values_of
from nnlab.networks.passes import TapeEntry
from nnlab.studies.cross_check import CrossReport, check_network, flag_overflow
from nnlab.studies.network_passes import NetworkPasses
from nnlab.studies.rule_checks import RuleCheck, check_rule
from nnlab.studies.rules import layer_rule

_ROWS = 7
_SCALES = {"ordinary inputs": 1.0, "saturating inputs": 8.0, "small inputs": 0.01}
_EXTREME = 100.0  # eˢ overflows float32 here


@dataclasses.dataclass(frozen=True, repr=False)
class LayerReport(CrossReport):
    """The outcome of `check_layer`. It has the attributes of `CrossReport`.

    Attributes:
        rows: One record for each array that a rule returns, from the point where it did worst.
        notes: Remarks on how the check ran.
    """

    columns: ClassVar = {k: v for k, v in CrossReport.columns.items() if k != "network_error"}


def check_layer(layer: Layer, in_shape: Shapes, x: Any = None) -> LayerReport:
    """Test `layer.backward` against `jax.grad` and differences, for inputs of `in_shape`.

    The parameters are moved off their starting values, so no bias is 0 and no gain is 1. The
    incoming δ is random. Inputs are ordinary, saturating and small, with and without a key; and at
    a size of 100 in float32 the results must be finite. A layer that asks for the mask also gets
    padded sequences. A container is checked layer by layer.

    Args:
        layer: The layer, or a container.
        in_shape: The shape of one example's input, or a dict of shapes.
        x: For a layer that accepts only some inputs, a batch to use. It may be `Padded`.

    Returns:
        A report with one row for each array that `backward` returns. It is truthy only on a pass.

    Examples:
        >>> import nnlab
        >>> check_layer(nnlab.Dense(3), (5,)).verdict
        'pass'
    """
    net = Network([layer], in_shape)
    (node,), rng = top_level_nodes(net), np.random.default_rng(0)
    objective = Objective(net, map_shapes(lambda _: _GivenDelta(), net.output_shape))
    normal = map_shapes(lambda shape: rng.standard_normal((_ROWS, *shape)), net.input_shape)
    points, remarks = ({"the given inputs": x}, []) if x is not None else _points(net, normal, rng)
    keys = {"": None} | ({" with a key": jax.random.key(0)} if node.uses_key else {})
    params = jax.tree.map(lambda leaf: _move(leaf, rng), net.init(jax.random.key(0)))

    found: list[list[RuleCheck]] = []
    settings, notes = Settings.current(), list[str]()
    with full_precision(), allow_inherited_rules():
        for (label, given), (suffix, key) in itertools.product(points.items(), keys.items()):
            checked = check_x(net, given, float)
            root, size = root_for(net, checked), count_rows(checked)
            delta = map_shapes(
                lambda shape, n=size: away_from_zero(rng, (n, *shape)), root.out_shape
            )
            passes = NetworkPasses(objective, params, (given, delta, None), key, settings)
            if node.children:
                rows, notes = check_network(passes)
                rows = rows[1:]  # without the loss
            else:
                own, mask = node.layer_params(passes.params), masks_of(passes.batch.x)
                values = jax.tree.map(np.asarray, values_of(passes.batch.x))
                entry = TapeEntry(own, key, values, None, None, delta, context=Context(mask))
                rule = layer_rule(node, entry._replace(output_mask=output_mask(root, mask)))
                rows, notes = check_rule(rule, passes.settings)
            has_passed = rows and all(row.verdict == "pass" for row in rows)
            if not has_passed and (bad := first_not_finite(passes.output())):
                reason = f"at {label} forward is not finite ({bad}); pass valid inputs as x="
                row = RuleCheck("", 0, owner=node.name, quantity="output")
                row = mark_inconclusive(row, Doubt.NOT_FINITE, reason)
                return LayerReport([*_worst_of(found), row])
            found.append([_at(row, label + suffix) for row in rows])
        rows = _worst_of(found)
        if LayerReport(rows) and x is None and not any(jax.tree.leaves(node.in_tokens)):
            extreme = jax.tree.map(lambda array: _EXTREME * np.sign(array), normal)
            rows = _finite_at_extremes(net, params, rows, extreme, settings._replace(x64=False))
    return LayerReport(rows, [*notes, *remarks])


def _points(
    net: Network, normal: Any, rng: np.random.Generator
) -> tuple[dict[str, Any], list[str]]:
    """The inputs at which to check, by their description, and notes on any that are left out."""
    (node,) = top_level_nodes(net)

    def draw(array: np.ndarray, is_tokens: bool, scale: float) -> np.ndarray:
        if is_tokens:  # few enough that some repeat
            return rng.integers(min(token_limit(net), 16), size=array.shape)
        return scale * array

    points = {
        label: jax.tree.map(functools.partial(draw, scale=scale), normal, node.in_tokens)
        for label, scale in ({"random tokens": 1.0} if node.takes_tokens else _SCALES).items()
    }
    layers = (each.layer for each in nodes_by_path(net).values() if not each.children)
    has_features = node.takes_tokens or any(len(shape) > 1 for shape in list_shapes(node.in_shape))
    if not has_features or not any(asks_for(layer, "mask") for layer in layers):
        return points, []

    def pad(array: np.ndarray, is_tokens: bool) -> Any:
        """The rows have padding at the start, at the end and nowhere, in turn."""
        if array.ndim < (2 if is_tokens else 3) or array.shape[1] < 2:
            return array
        mask = np.ones(array.shape[:2], bool)
        mask[0::3, 0] = mask[1::3, -1] = False
        return Padded(array, mask)

    padded = jax.tree.map(pad, next(iter(points.values())), node.in_tokens)
    try:
        check_x(net, padded, float)
    except ValueError as error:
        return points, [f"It was not checked with padding: {error}."]
    return points | {"padded inputs": padded}, []


@dataclasses.dataclass(frozen=True)
class _GivenDelta(Loss):
    """e = Σ s y, so that the targets are the δ."""

    elementwise = True

    def value(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        return (scores * y).reshape(len(y), -1).sum(1)

    def delta(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        return y


def _move(leaf: jax.Array, rng: np.random.Generator) -> np.ndarray:
    start = np.asarray(leaf)
    return (start + 0.3 * typical_size(start) * away_from_zero(rng, start.shape)).astype(np.float32)


def _at(row: RuleCheck, point: str) -> RuleCheck:
    return dataclasses.replace(row, reason=f"at {point}, {row.reason}") if row.reason else row


def _worst_of(found: Sequence[Sequence[RuleCheck]]) -> list[RuleCheck]:
    result = []
    for same in zip(*found, strict=True):
        verdict = worst(row.verdict for row in same)
        result.append(next(row for row in same if row.verdict == verdict))
    return result


def _finite_at_extremes(
    net: Network, params: Params, rows: list[RuleCheck], x: Any, settings: Settings
) -> list[RuleCheck]:
    """A layer whose true output overflows there, such as eˢ, is not at fault."""
    data = x, map_shapes(lambda shape: np.ones((count_rows(x), *shape)), net.output_shape), None
    objective = Objective(net, map_shapes(lambda _: SquaredError(), net.output_shape))
    passes = NetworkPasses(objective, params, data, None, settings)
    flagged = flag_overflow(passes, rows, f" in float32 at inputs of ±{_EXTREME:g}")
    if LayerReport(flagged):
        return rows
    exact = passes.in_float64("backprop")
    if not exact or not all(abs(leaf).max() < 1e30 for leaf in jax.tree.leaves(exact.to_trace())):
        return rows
    return flagged
