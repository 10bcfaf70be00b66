"""Check a network's hand-written gradients against `jax.grad` and against differences."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from nnlab._support.arrays import Params, cast, dtype_of, is_traced, named_leaves
from nnlab.gradcheck.diagnosis import first_not_finite, relative_error
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.probes import away_from_zero
from nnlab.gradcheck.report import Report
from nnlab.gradcheck.safeguards import failed, pinned_notes, spoilt, widest
from nnlab.networks.network import BackwardShapeError
from nnlab.networks.objective import METHODS, Method, Objective, Trace, check_objective
from nnlab.studies.rules import (
    DELTA,
    Part,
    Rule,
    RuleCheck,
    Voice,
    check_rule,
    layer_rule,
    loss_rule,
    penalty_rule,
)
from nnlab.tracing.bare import BareProgram
from nnlab.tracing.precision import full_precision

CHECKED_ROWS = 32  # enough of a data set to cross-check on


@dataclasses.dataclass(frozen=True, repr=False)
class CrossReport(Report):
    """The outcome of `cross_check` or `check_layer`: a `RuleCheck` a row, from the loss back."""

    columns: ClassVar = {
        "owner": "layer",
        "quantity": "returns",
        "network_error": "whole net vs jax.grad",
        "error": "rule vs jax.grad",
        "numerical_error": "rule vs numerical",
        "verdict": "verdict",
    }

    def _failed(self) -> Iterator[RuleCheck]:
        return (row for row in self.rows if row.verdict == "fail")

    @property
    def culprit(self) -> str | None:
        """The name of the layer whose rule is wrong, else None. Of several, the last layer."""
        of_layers = (r.owner for r in self._failed() if r.part not in ("loss δ", "penalty"))
        return next(of_layers, None)

    @property
    def fault(self) -> Part | None:
        """Where the first failure is: "loss δ", "layer δ", "parameter gradient" or "penalty"."""
        return next((row.part for row in self._failed()), None)

    @property
    def dissenter(self) -> Voice | None:
        """Which voice disagrees there: "backprop", "autodiff", "numerical", or "all"."""
        return next((row.dissenter for row in self._failed()), None)

    @property
    def kink_distance(self) -> float:
        """How far the nearest input is from a kink, among the layers that declare their kinks."""
        distances = (row.kink_distance for row in self.rows)
        return min((d for d in distances if d is not None), default=np.inf)

    def summary(self) -> list[str]:
        lines = super().summary()
        if self.culprit:
            lines.insert(1, f"The culprit is {self.culprit}.")
        for row in self.rows:
            if row.kink_distance == self.kink_distance:
                return [
                    *lines,
                    f"The nearest kink is {row.kink_distance:.1e} away, in {row.owner}.",
                ]
        return lines


def cross_check(
    objective: Objective, params: Params, x: Any, y: Any, key: jax.Array | None = None
) -> CrossReport:
    """Check every gradient and every δ of `objective` on one batch, in float64.

    Backprop is compared with `jax.grad` through the whole network. Each rule is then heard on its
    own against `jax.grad` and differences, which pins a fault on its layer. All use the same noise
    masks, from `key`. With no key, a network with noise is checked both with and without it.
    """
    check_objective(objective)
    if any(map(is_traced, jax.tree.leaves((objective, params)))):
        raise ValueError("params is traced; call cross_check outside jit, vmap and grad")
    report = _cross_check(objective, params, x, y, key)
    if report and key is None and any(slot.is_random for slot in objective.net.slots):
        return _cross_check(objective, params, x, y, jax.random.key(0))
    return report


def widened(
    objective: Objective, params: Params, x: Any, y: Any
) -> tuple[tuple[Params, Any, Any], list[str]]:
    """The inputs, checked, in float64 if the network runs in it, and else a note of why not.

    Call it under `full_precision`.
    """
    wide = objective.check_inputs(cast(objective.net.check_params(params), np.float64), x, y)

    def if_it_runs(inputs: tuple[Params, Any, Any]) -> tuple[Params, Any, Any]:
        jax.eval_shape(lambda params, x: objective.net.forward(params, x)[0], *inputs[:2])
        return inputs

    inputs, refusal = widest(
        lambda: if_it_runs(wide),
        lambda: if_it_runs(objective.check_inputs(cast(wide[0], np.float32), x, y)),
    )
    return inputs, pinned_notes(inputs[1].dtype, refusal=refusal)


def traces(
    objective: Objective, inputs: tuple[Any, ...], methods: tuple[Method, ...] = METHODS
) -> list[Trace]:
    """The trace of (params, x, y, key) by each method, on the host in float64."""

    def run(objective: Objective, *inputs: Any) -> list[Trace]:
        return [objective.trace(*inputs, method=method) for method in methods]  # type: ignore[misc]

    found = BareProgram(run, objective, *inputs)(objective, *inputs)
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), found)


def _cross_check(
    objective: Objective, params: Params, x: Any, y: Any, key: jax.Array | None
) -> CrossReport:
    given = objective.net.check_params(params)
    dtype = dtype_of(given)
    with full_precision() as callers_x64:
        (params, x64, y64), notes = widened(objective, params, x, y)
        hand: Trace | None = None
        try:
            hand, auto = traces(objective, (params, x64, y64, key))
        except BackwardShapeError:  # the rule's own check names it
            (auto,) = traces(objective, (params, x64, y64, key), ("autodiff",))
        if forward := _spoilt_forward(auto, ""):
            return CrossReport([forward])
        rows = list(_each_rule(objective, params, np.asarray(x64), y64, key, auto))
        rule_of = functools.partial(_rule_of, objective, params, np.asarray(x64), key, auto)
        if hand is None:
            return CrossReport(rows, notes)
        rows = _with_whole_network(objective, rows, hand, auto, rule_of)
        if dtype != np.float64 and CrossReport(rows):
            with jax.enable_x64(callers_x64):
                narrow = traces(objective, (*objective.check_inputs(given, x, y), key))
            rows = finite_as_given(objective, rows, narrow, f" in {dtype}")
            rows = _with_error_as_given(objective, rows, narrow[0], hand)
            errors = [row.error_as_given for row in rows if np.isfinite(row.error_as_given)]
            if errors and x64.dtype != dtype:
                notes.append(f"In {dtype}, as given, backprop is {max(errors):.0e} from float64's.")
        return CrossReport(rows, notes)


def _rule_of(
    objective: Objective,
    params: Params,
    x: np.ndarray,
    key: Any,
    auto: Trace,
    name: str,
    delta: np.ndarray,
) -> Rule:
    """The rule of the layer `name`, at the input that the network gave it."""
    net = objective.net
    k = net.names.index(name)
    layer_input = np.asarray((x, *auto.outputs.values())[k])
    own, layer_key = net.slots[k].params_in(params), net.layer_keys(key)[k]
    return layer_rule(name, net.slots[k].layer, own, layer_input, layer_key, delta)


def _each_rule(
    objective: Objective, params: Params, x: np.ndarray, y: Any, key: Any, auto: Trace
) -> Iterator[RuleCheck]:
    net, rng = objective.net, np.random.default_rng(0)
    *_, scores = x, *auto.outputs.values()
    yield from check_rule(loss_rule(objective.loss, np.asarray(scores), y), x.dtype)
    for slot in reversed(net.slots):
        delta = np.asarray(auto.deltas[slot.name])
        if not delta.any() or first_not_finite(delta):  # such a δ would hide any fault
            delta = away_from_zero(rng, delta.shape)
        rule = _rule_of(objective, params, x, key, auto, slot.name, delta)
        distance = slot.layer.kink_distance(rule.inputs[DELTA])
        for row in check_rule(rule, x.dtype):
            yield dataclasses.replace(row, kink_distance=distance)
    if jax.tree.leaves(weights := net.weights(params)):
        for penalty in objective.penalties:
            leaves = named_leaves(weights)
            for row in check_rule(penalty_rule(penalty, weights), x.dtype):
                distance = penalty.kink_distance(np.asarray(leaves[row.quantity]))
                yield dataclasses.replace(row, kink_distance=distance)


def _arrays(objective: Objective, trace: Trace) -> dict[tuple[str, str], np.ndarray]:
    """A trace's δ and gradients, by the (owner, quantity) of the rows that stand for them."""
    handed_back = (trace.input_delta, *trace.deltas.values())
    owners = (*objective.net.names, "loss")
    arrays = {(owner, DELTA): delta for owner, delta in zip(owners, handed_back, strict=True)}
    for owner, grads in trace.grads.items():
        arrays |= {(owner, quantity): grad for quantity, grad in named_leaves(grads).items()}
    return {name: np.asarray(array) for name, array in arrays.items()}


def _with_whole_network(
    objective: Objective,
    rows: list[RuleCheck],
    hand: Trace,
    auto: Trace,
    rule_of: Callable[[str, np.ndarray], Rule],
) -> list[RuleCheck]:
    """Add the end-to-end errors. Where every rule passes, they test what joins the rules."""
    ours, theirs = _arrays(objective, hand), _arrays(objective, auto)

    def inherited(row: RuleCheck) -> np.ndarray | float:
        """What the layer makes of the difference in its incoming δ, which it may magnify."""
        if row.owner not in hand.deltas:
            return 0.0
        rule = rule_of(row.owner, np.asarray(hand.deltas[row.owner] - auto.deltas[row.owner]))
        found = rule.backward(*cast((rule.inputs, rule.delta), rule.inputs[DELTA].dtype))
        return np.asarray(named_leaves(found)[row.quantity])

    undecided, drift, result = bool(CrossReport(rows)), 0.0, []
    for row in rows:
        if (name := (row.owner, row.quantity)) in ours:
            a, b = ours[name], theirs[name]
            row = dataclasses.replace(row, network_error=relative_error(a, b))
            relative = row.sensitivity if row.zero_within is None else 0.0
            explained = (row.zero_within or row.tolerance) + (relative + 1e3 * drift) * abs(b).max()
            differs = undecided and not abs(a - b).max() <= explained
            if differs and not abs(a - b - inherited(row)).max() <= explained:
                reason = "its rule passes alone, but in the network backprop and autodiff differ"
                row, undecided = failed(row, reason), False
            if row.quantity == DELTA:
                drift = max(drift, row.network_error)
        result.append(row)
    return result


def _with_error_as_given(
    objective: Objective, rows: list[RuleCheck], narrow: Trace, wide: Trace
) -> list[RuleCheck]:
    given, exact = _arrays(objective, narrow), _arrays(objective, wide)
    return [
        dataclasses.replace(row, error_as_given=relative_error(given[name], exact[name]))
        if (name := (row.owner, row.quantity)) in given and row.zero_within is None
        else row
        for row in rows
    ]


def _spoilt_forward(trace: Trace, where: str) -> RuleCheck | None:
    for name, output in (*trace.outputs.items(), ("loss", trace.value)):
        if found := first_not_finite(np.asarray(output)):
            reason = f"the forward pass is not finite{where}: {found}"
            part: Part = "loss δ" if name == "loss" else "layer δ"
            return RuleCheck(name, "output", part, "inconclusive", reason, doubt=Doubt.NOT_FINITE)
    return None


def finite_as_given(
    objective: Objective, rows: list[RuleCheck], narrow: list[Trace], where: str
) -> list[RuleCheck]:
    """Float64 can hide an overflow that the user would meet. Mark the row where one starts."""
    arrays = [_arrays(objective, trace) for trace in narrow]
    forward = _spoilt_forward(narrow[0], where)
    for i, row in enumerate(rows):
        for method, by_method in zip(METHODS, arrays, strict=True):
            array = by_method.get((row.owner, row.quantity), np.zeros(0))
            found = spoilt(row, array, [], where, f"{method}'s result")
            if found and (forward is None or forward.owner == row.owner):
                return [*rows[:i], dataclasses.replace(found, dissenter=method), *rows[i + 1 :]]
    return [forward, *rows] if forward else rows
