"""Check a network's hand-written gradients against `jax.grad` and against differences."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import Params, is_traced, named_leaves
from nnlab.compilation.precision import full_precision
from nnlab.gradcheck.accuracy import accuracy_notes, judge_rounding
from nnlab.gradcheck.diagnosis import first_not_finite
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.jaxpr.executables import Executable
from nnlab.gradcheck.jaxpr.tracing import Settings, trace
from nnlab.gradcheck.jaxpr.widening import Widening
from nnlab.gradcheck.numerics import Leaves, as_float64, away_from_zero, largest, relative_error
from nnlab.gradcheck.report import Report
from nnlab.gradcheck.rounded_constants import resolution
from nnlab.gradcheck.verdicts import (
    Tolerance,
    flag_not_finite,
    judge_array,
    mark_failed,
    mark_inconclusive,
)
from nnlab.layers.containers import Container, only_routes
from nnlab.layers.inheritance import allow_inherited_rules
from nnlab.layers.masks import fill_padding
from nnlab.layers.reshape import Select
from nnlab.networks import activity
from nnlab.networks.inputs import check_key
from nnlab.networks.nodes import nodes_by_path, root_node
from nnlab.networks.objective import METHODS, Key, Objective, check_objective
from nnlab.networks.padded import count_rows
from nnlab.networks.parameters import select_weights
from nnlab.networks.terms import masked_batch, weight_penalties
from nnlab.networks.trace import PassResult
from nnlab.studies.network_passes import NetworkPasses, as_one_array
from nnlab.studies.rule_checks import Dissenter, RuleCheck, check_rule
from nnlab.studies.rules import (
    Part,
    Rule,
    activity_rule,
    is_delta,
    join_rule,
    largest_in,
    layer_rule,
    loss_rule,
    penalty_rule,
)

CHECKED_ROWS = 32  # enough of a data set to cross-check on


@dataclasses.dataclass(frozen=True, repr=False)
class CrossReport(Report):
    """The outcome of `cross_check`. See `Report` for `verdict`, `reason` and `sensitivity`.

    Attributes:
        rows: One record for each array that a rule returns, from the loss back to the input, with
            its `owner`, `quantity`, `verdict`, `error`, `numerical_error` and `network_error`.
        notes: Remarks on how the check ran.
        culprit: The path of the layer whose rule is wrong, or None. Of several, the last layer.
        fault: Where the first failure is: "loss δ", "layer δ", "parameter gradient" or "penalty".
        dissenter: Which gradient disagrees there: "backprop", "autodiff", "numerical" or "all".
        kink_distance: How far the nearest input is from a kink.
    """

    columns: ClassVar = {
        "label": "layer",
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
    def dissenter(self) -> Dissenter | None:
        """Which gradient disagrees there: "backprop", "autodiff", "numerical", or "all"."""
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
    objective: Objective, params: Params, x: Any, y: Any, key: Key = None, *, weights: Any = None
) -> CrossReport:
    """Check every gradient and every δ of `objective` on one batch, in float64.

    Backprop is compared with `jax.grad` through the whole network. Each rule is then checked alone
    against `jax.grad` and finite differences, which pins a fault on its layer.

    Args:
        objective: The network and its loss.
        params: The network's parameters.
        x: A batch of inputs, as `Objective.value` takes them. A few dozen examples are enough.
        y: Their targets.
        key: A random key, from which all gradients get the same noise. Without one, a network that
            has a training mode is checked both at inference and in training.
        weights: The weight of each example or position, if they are not all 1.

    Returns:
        A report with one row for each array that a rule returns. It is truthy only on a pass, and
        after a failure its `culprit` names the layer.

    Examples:
        >>> import jax, numpy as np, nnlab
        >>> objective = nnlab.Objective(net := nnlab.mlp((2, 1)), nnlab.SquaredError())
        >>> cross_check(objective, net.init(jax.random.key(0)), np.eye(2), np.ones(2)).verdict
        'pass'
    """
    check_objective(objective)
    if any(map(is_traced, jax.tree.leaves((objective, params)))):
        raise ValueError("params is traced; call cross_check outside jit, vmap and grad")
    report = _cross_check(objective, params, (x, y, weights), check_key(key))
    if report and key is None and root_node(objective.net).uses_key:
        return _cross_check(objective, params, (x, y, weights), jax.random.key(0))
    return report


def _cross_check(objective: Objective, params: Params, data: Any, key: Key) -> CrossReport:
    settings = Settings.current()
    with full_precision(), allow_inherited_rules():
        passes = NetworkPasses(objective, params, data, key, settings)
        rows, notes = check_network(passes)
        if (dtype := _dtype_of(passes)) != np.float64 and CrossReport(rows):
            rows = _with_accuracy(passes, flag_overflow(passes, rows, f" in {dtype}"), dtype)
            notes += accuracy_notes(rows, dtype, "backprop")
        return CrossReport(rows, notes)


def _dtype_of(passes: NetworkPasses) -> np.dtype:
    """Tokens have no float type, and a network may have no parameters."""
    arrays = jax.tree.leaves((passes.params, passes.batch.x))
    return next((a.dtype for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)), arrays[0].dtype)


def check_network(passes: NetworkPasses) -> tuple[list[RuleCheck], list[str]]:
    """Check each rule alone, and then in the network. Returns the rows and the notes."""
    hand, auto = map(passes.in_float64, METHODS)
    source = auto or hand
    assert source is not None
    if row := _non_finite_forward(source, ""):
        return [row], passes.notes
    tape = passes.with_given_dtypes("autodiff" if auto else "backprop", source)
    rows, notes = list[RuleCheck](), list(passes.notes)
    for rule, kink_distance in _rules(passes, source, tape):
        own, remarks = check_rule(rule, passes.settings)
        rows += (dataclasses.replace(r, kink_distance=kink_distance(r.quantity)) for r in own)
        notes += remarks
    if hand and auto:
        rows = _with_whole_network(passes, rows, hand, auto, tape)
    return rows, list(dict.fromkeys(notes))


def _layer_rule(passes: NetworkPasses, tape: PassResult, name: str, delta: Any) -> Rule:
    """The rule of the layer `name`, at the input that the network gave it."""
    node = nodes_by_path(passes.objective.net)[name]
    entry = tape.tape[name]._replace(params=node.layer_params(passes.params), delta=delta)
    if isinstance(node.layer, Container):
        with passes.settings.applied():
            return join_rule(name, node.layer, entry)
    return layer_rule(node, entry)


def _rules(
    passes: NetworkPasses, wide: PassResult, given: PassResult
) -> Iterator[tuple[Rule, Any]]:
    """Each rule, with a function that gives the distance from a kink for one of its quantities.

    `wide` has the passes in float64, and `given` has them rounded to the dtypes given.
    """
    objective, net, rng = passes.objective, passes.objective.net, np.random.default_rng(0)
    batch = masked_batch(given.tape, given.batch)
    yield loss_rule(objective, given.tape[""].output, batch), lambda _: None
    for name, path, term in activity.named_terms(objective.activity):
        counts = activity.term_weights(net, path, given.batch)
        mask = given.tape[path].output_mask
        rule = activity_rule(name, term, given.tape[path].output, counts, mask)
        distance = term.kink_distance(_real_values(wide.tape[path].output, mask))
        yield rule, lambda _, d=distance: d
    for node in reversed(list(root_node(net).descendants(parents_first=True))):
        entry, layer = wide.tape[node.name], node.layer
        has_no_gradient = node.takes_tokens and not node.stored_shapes
        if has_no_gradient or only_routes(layer) or type(layer) is Select:
            continue  # it has no rule of its own, or hands δ on as it is
        delta = jax.tree.map(lambda delta: _telling_delta(delta, rng), entry.delta)
        distance = layer.kink_distance(_real_values(entry.x, entry.context.mask))
        yield _layer_rule(passes, given, node.name, delta), lambda _, d=distance: d
    if jax.tree.leaves(weights := select_weights(net, passes.params)):
        leaves = named_leaves(weights)
        for penalty in weight_penalties(objective):
            rule = penalty_rule(penalty, weights)
            yield rule, lambda name, p=penalty: p.kink_distance(np.asarray(leaves[name], float))


def _real_values(x: Any, mask: Any) -> Any:
    """`x` with real values for its padding, whose zeros would seem to lie on a kink."""
    return jax.tree.map(np.asarray, fill_padding(x, mask))


def _telling_delta(delta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`delta` in float64, or a random one if it is 0 or not finite, which would hide any fault."""
    delta = np.asarray(delta, np.float64)
    is_telling = delta.any() and not first_not_finite(delta)
    return delta if is_telling else away_from_zero(rng, delta.shape)


def _with_whole_network(
    passes: NetworkPasses,
    rows: list[RuleCheck],
    hand: PassResult,
    auto: PassResult,
    tape: PassResult,
) -> list[RuleCheck]:
    """Add the end-to-end errors. Where every rule passes, they test what joins the rules."""
    ours, theirs = passes.arrays(hand), passes.arrays(auto)
    nodes, constants = nodes_by_path(passes.objective.net), resolution(_dtype_of(passes))

    def is_explained(row: RuleCheck, a: np.ndarray, b: np.ndarray, element: float) -> bool:
        return judge_array(row, a, b, Tolerance(np.inf, element)).verdict != "fail"

    def is_inherited(row: RuleCheck, a: np.ndarray, b: np.ndarray, element: float) -> bool:
        """Whether a layer has only magnified rounding in its terms, or in its incoming δ."""
        if row.owner not in nodes or nodes[row.owner].children:
            return is_explained(row, a, b, element + constants * largest_in(tape.tape[""].output))
        ours, theirs = (each.tape[row.owner].delta for each in (hand, auto))
        rule = _layer_rule(passes, tape, row.owner, theirs)
        given = tape.tape[row.owner].delta
        backward = trace(rule.backward, rule.inputs, given, settings=passes.settings)
        difference = jax.tree.map(np.subtract, ours, theirs)
        found = named_leaves(Executable(backward, Widening(), calls=1)(rule.inputs, difference))
        rows = 1 if is_delta(row.quantity) else count_rows(theirs)
        terms = constants * rule.terms[not is_delta(row.quantity)] / rows
        return is_explained(row, a - np.asarray(found[row.quantity]) / rows, b, element + terms)

    is_undecided, drift, result = bool(CrossReport(rows)), 0.0, []
    for row in rows:
        if (name := (row.owner, row.quantity)) in ours:
            a, b = ours[name], theirs[name]
            row = dataclasses.replace(row, network_error=relative_error(a, b))
            relative = max(row.sensitivity if row.zero_within is None else 0.0, constants)
            element = (row.zero_within or 0.0) + (2 * relative + 1e3 * drift) * max(
                largest(a), largest(b)
            )
            if is_undecided and not (
                is_explained(row, a, b, element) or is_inherited(row, a, b, element)
            ):
                reason = "its rule passes alone, but in the network backprop and autodiff differ"
                row, is_undecided = mark_failed(row, reason), False
            if is_delta(row.quantity) and row.network_error > constants:
                drift = max(drift, row.network_error)
        result.append(row)
    return result


def _with_accuracy(passes: NetworkPasses, rows: list[RuleCheck], dtype: np.dtype) -> list[Any]:
    """`rows`, with the error that backprop has when it runs in the dtypes given."""
    leaves, tree = jax.tree.flatten(passes.params)
    if (narrow := passes.as_given("backprop")) is None:
        return rows
    as_given = passes.arrays(narrow)
    known = [row for row in rows if (row.owner, row.quantity) in as_given]

    def in_order(arrays: dict[tuple[str, str], np.ndarray]) -> list[np.ndarray]:
        return [arrays[row.owner, row.quantity] for row in known]

    def run_at(point: Leaves | None) -> PassResult:
        result = passes.in_float64("backprop", jax.tree.unflatten(tree, point) if point else None)
        assert result is not None
        return result

    def exact_at(point: Leaves | None = None) -> list[np.ndarray]:
        return in_order(passes.arrays(run_at(point)))

    def loss_at(point: Leaves) -> float:
        return abs(float(run_at(point).value))

    point = as_float64(leaves)
    judged = judge_rounding(known, in_order(as_given), exact_at(), dtype, point, exact_at, loss_at)
    by_name = {row.name: row for row in judged}
    return [by_name.get(row.name, row) for row in rows]


def _non_finite_forward(result: PassResult, where: str) -> RuleCheck | None:
    for name, output in (*result.to_trace().outputs.items(), ("loss", result.value)):
        if found := first_not_finite(as_one_array(output).astype(float)):
            part: Part = "loss δ" if name == "loss" else "layer δ"
            row = RuleCheck("", 0, owner=name, quantity="output", part=part)
            reason = f"the forward pass is not finite{where}: {found}"
            return mark_inconclusive(row, Doubt.NOT_FINITE, reason)
    return None


def flag_overflow(passes: NetworkPasses, rows: list[RuleCheck], where: str) -> list[RuleCheck]:
    """Float64 can hide an overflow that the user would meet. Mark the row where one starts."""
    narrow = {method: result for method in METHODS if (result := passes.as_given(method))}
    arrays = {method: passes.arrays(result) for method, result in narrow.items()}
    forward = _non_finite_forward(narrow["backprop"], where)
    for i, row in enumerate(rows):
        for method, by_name in arrays.items():
            array = by_name.get((row.owner, row.quantity), np.zeros(()))
            found = flag_not_finite(row, array, [], where, f"{method}'s result")
            if found and (forward is None or forward.owner == row.owner):
                return [*rows[:i], dataclasses.replace(found, dissenter=method), *rows[i + 1 :]]
    return [forward, *rows] if forward else rows
