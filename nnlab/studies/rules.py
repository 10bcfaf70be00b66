"""One hand-written rule on its own, heard against autodiff and against differences.

Each rule gets its own inputs and incoming δ, so neither a fault nor rounding elsewhere in a
network can blur the verdict on it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import Params, cast, named_leaves
from nnlab.gradcheck import diagnosis
from nnlab.gradcheck.diagnosis import Mismatch, first_not_finite, relative_error
from nnlab.gradcheck.probes import DOUBTS, Opinion, Probes, nearby, norm, ratio
from nnlab.gradcheck.report import Verdict
from nnlab.gradcheck.subject import as_float64, eps_of, floor_for, probes_for
from nnlab.layers.base import Layer
from nnlab.networks.losses import Loss
from nnlab.networks.penalties import Penalty
from nnlab.tracing.bare import BareProgram

Part: TypeAlias = Literal["loss δ", "layer δ", "parameter gradient", "penalty"]
Voice: TypeAlias = Literal["backprop", "autodiff", "numerical", "all"]
DELTA = "δ"  # the quantity of the row for the δ that a rule hands back


@dataclasses.dataclass(frozen=True)
class RuleCheck:
    """The verdict on one array that one rule computes."""

    owner: str
    """The layer's name, "loss", or the penalty's name."""
    quantity: str
    """"δ" for the δ that the owner hands back, else the name of a parameter."""
    part: Part
    verdict: Verdict
    reason: str = ""
    dissenter: Voice | None = None
    """The voice that disagrees with the other two."""
    error: float = np.nan
    """The rule alone against autodiff."""
    numerical_error: float = np.nan
    """The rule alone against differences; NaN where they cannot tell."""
    network_error: float = np.nan
    """Backprop against `jax.grad` through the whole network, so with the faults above it."""
    sensitivity: float = np.inf
    tolerance: float = np.inf
    """The difference in one element that rounding explains."""
    kink_distance: float | None = None
    mismatch: Mismatch | None = None

    @property
    def name(self) -> str:
        return f"{self.owner} {self.quantity}"


class Rule(NamedTuple):
    """A function, and the hand-written pull-back of δ through it."""

    owner: str
    forward: Callable[[Any], jax.Array]
    backward: Callable[[Any, jax.Array], Any]
    inputs: dict[str, Any]
    """By quantity. `backward` returns the same structure."""
    delta: np.ndarray
    delta_part: Part
    parameter_part: Part
    terms: tuple[float, float]
    """The size of the terms that may cancel in δ and in a parameter's gradient."""


def layer_rule(
    name: str, layer: Layer, params: Params, x: np.ndarray, key: jax.Array | None, delta: np.ndarray
) -> Rule:
    """The rule of `layer` at `x`."""

    def run(inputs: dict[str, Any]) -> tuple[Params, jax.Array, Any]:
        own = {k: inputs[k] for k in params}
        return own, *layer.forward(own, inputs[DELTA], key)

    def backward(inputs: dict[str, Any], delta: jax.Array) -> dict[str, Any]:
        own, _, cache = run(inputs)
        grads, handed_back = layer.backward(own, cache, delta)
        return {**(grads or {}), DELTA: handed_back}

    terms = float(abs(delta).max()), norm(delta) * max(1.0, float(abs(x).max()))
    inputs = {**params, DELTA: x}
    return Rule(
        name, lambda i: run(i)[1], backward, inputs, delta, "layer δ", "parameter gradient", terms
    )


def loss_rule(loss: Loss, scores: np.ndarray, y: jax.Array) -> Rule:
    """The rule of `loss` at `scores`."""
    return Rule(
        "loss",
        lambda inputs: loss.value(inputs[DELTA], y),
        lambda inputs, _: {DELTA: loss.delta(inputs[DELTA], y)},
        {DELTA: scores},
        np.ones(len(scores)),
        "loss δ",
        "loss δ",
        (max(1.0, float(abs(scores).max())), 0.0),
    )


def penalty_rule(penalty: Penalty, weights: Params) -> Rule:
    """The rule of `penalty` at `weights`."""
    return Rule(
        type(penalty).__name__.lower(),
        lambda inputs: jnp.stack([penalty.value(w) for w in jax.tree.leaves(inputs)]),
        lambda inputs, _: jax.tree.map(penalty.grad, inputs),
        weights,
        np.ones(len(jax.tree.leaves(weights))),
        "penalty",
        "penalty",
        (0.0, 0.0),
    )


def check_rule(rule: Rule, dtype: np.dtype) -> list[RuleCheck]:
    """One row for each array that the rule returns. Call it under `full_precision`."""
    point = as_float64(jax.tree.leaves(rule.inputs))
    tree: Any = jax.tree.structure(rule.inputs)

    def forward(leaves: list[jax.Array]) -> jax.Array:
        return rule.forward(tree.unflatten(cast(leaves, dtype)))

    def both_ways(leaves: list[jax.Array], delta: jax.Array) -> tuple[Any, list[jax.Array]]:
        output, pull_back = jax.vjp(forward, leaves)
        delta = delta.astype(output.dtype)
        return named_leaves(rule.backward(tree.unflatten(cast(leaves, dtype)), delta)), pull_back(
            delta
        )[0]

    value, gradients = BareProgram(forward, point), BareProgram(both_ways, point, rule.delta)
    floor = floor_for(value.precision, gradients.has_narrow_arithmetic)

    def hear_all(point: list[np.ndarray]) -> list[RuleCheck]:
        by_hand, by_autodiff = gradients(point, rule.delta)
        outputs, rows = as_float64([value(point)]), []

        def evaluate(i: int, moved: np.ndarray) -> list[jax.Array]:
            return [value([*point[:i], moved, *point[i + 1 :]])]

        for i, quantity in enumerate(named_leaves(rule.inputs)):
            is_delta = quantity == DELTA
            part = rule.delta_part if is_delta else rule.parameter_part
            row = RuleCheck(rule.owner, quantity, part, "fail", dissenter="backprop")
            hand, auto = by_hand.get(quantity), np.asarray(by_autodiff[i], np.float64)
            if hand is None or hand.shape != auto.shape:
                found = "nothing" if hand is None else f"shape {hand.shape}"
                reason = f"backward returned {found} where shape {auto.shape} is needed"
                rows.append(dataclasses.replace(row, reason=reason))
                continue
            move = functools.partial(evaluate, i)
            probes = probes_for(move, point[i], outputs, [rule.delta], value.precision, floor)
            rounding = 16 * eps_of(value.precision) * rule.terms[0 if is_delta else 1]
            rows.append(_hear(row, np.asarray(hand, np.float64), auto, probes, floor, rounding))
        return rows

    rows = hear_all(point)
    if any(row.verdict == "fail" for row in rows):
        again, first = as_float64([BareProgram(forward, point)(point), value(point)])
        if relative_error(again, first) > 64 * eps_of(value.precision):
            reason = "forward is not deterministic; draw its noise from the key"
            return [RuleCheck(r.owner, r.quantity, r.part, "inconclusive", reason) for r in rows]
    if extra := set(gradients(point, rule.delta)[0]) - set(named_leaves(rule.inputs)):
        reason = "backward returned a gradient for it, but there is no such parameter"
        rows += [
            RuleCheck(rule.owner, k, rule.parameter_part, "fail", reason, "backprop")
            for k in sorted(extra)
        ]
    if any(row.verdict == "inconclusive" for row in rows):
        # The two may follow different conventions at a kink, but not beside it.
        rows = [
            beside if row.verdict == "inconclusive" and beside.mismatch else row
            for row, beside in zip(rows, hear_all(nearby(point, 1e-4)), strict=True)
        ]
    return sorted(rows, key=lambda row: row.quantity == DELTA)


def _hear(
    row: RuleCheck,
    hand: np.ndarray,
    auto: np.ndarray,
    probes: Probes,
    floor: float,
    rounding: float,
) -> RuleCheck:
    """The three voices on one array. `row` starts as a failure of backprop."""
    for voice, array in (("backprop", hand), ("autodiff", auto)):
        if found := first_not_finite(array):
            reason = f"{voice}'s result is not finite: {found}"
            return dataclasses.replace(row, dissenter=voice, reason=reason)  # type: ignore[arg-type]

    scale, slack = float(abs(auto).max()), rounding * np.sqrt(auto.size)
    tolerance = floor * scale + rounding
    on_hand = probes.opinion(hand, slack)
    row = dataclasses.replace(
        row,
        error=relative_error(hand, auto),
        numerical_error=on_hand.error if on_hand.says in ("agrees", "disagrees") else np.nan,
        sensitivity=2 * ratio(tolerance, scale) if scale else 0.0,
        tolerance=tolerance,
    )
    if abs(hand - auto).max() <= tolerance:
        if on_hand.says != "disagrees":
            return dataclasses.replace(row, verdict="pass", dissenter=None)
        return _blame(row, "numerical", _by_slopes(row, hand, probes, on_hand))

    on_auto = probes.opinion(auto, slack)
    if on_auto.says == "kink":
        reason = f"backprop and autodiff differ, but {DOUBTS['kink']}"
        return dataclasses.replace(row, verdict="inconclusive", dissenter=None, reason=reason)
    point = None if row.quantity == DELTA else probes.point
    if on_auto.says != "disagrees":
        return _blame(row, "backprop", diagnosis.against_array(hand, auto, point))
    if on_hand.says != "disagrees":
        return _blame(row, "autodiff", diagnosis.against_array(auto, hand, point))
    return _blame(row, "all", _by_slopes(row, hand, probes, on_hand))


def _by_slopes(row: RuleCheck, hand: np.ndarray, probes: Probes, opinion: Opinion) -> Mismatch:
    return diagnosis.against_slopes(hand, probes, opinion.step, row.quantity != DELTA)


_DISSENT: dict[Voice, str] = {
    "backprop": "the hand-written rule (backprop) is wrong",
    "autodiff": "autodiff is wrong, so look for a custom rule or a stop_gradient in forward",
    "numerical": "backprop and autodiff agree, but the numerical slope of forward differs",
    "all": "backprop, autodiff and the numerical slope all differ",
}


def _blame(row: RuleCheck, voice: Voice, mismatch: Mismatch) -> RuleCheck:
    reason = f"{_DISSENT[voice]}. In the {row.part}, {mismatch}"
    return dataclasses.replace(row, dissenter=voice, reason=reason, mismatch=mismatch)
