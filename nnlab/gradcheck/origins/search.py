"""From a failed check to the places where its failure starts."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from nnlab.gradcheck.allow import STOP
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.errors import NEEDS_CONCRETE_VALUES, describe_error
from nnlab.gradcheck.jaxpr import intermediates
from nnlab.gradcheck.jaxpr.loops import count_while_loops
from nnlab.gradcheck.jaxpr.sites import Site, fill_missing_lines, name_of
from nnlab.gradcheck.jaxpr.tracing import TracedFunction, trace
from nnlab.gradcheck.jaxpr.widening import Widening
from nnlab.gradcheck.numerics import Leaves, as_float64, eps_of, typical_size
from nnlab.gradcheck.origins import collectives, kinks, not_finite, rules, stop_gradients
from nnlab.gradcheck.origins.origin import Origin, origin_in
from nnlab.gradcheck.user_code import UserCode
from nnlab.gradcheck.verdicts import LeafCheck

_Found = tuple[list[Origin], list[str]]  # the origins, and notes on what could not be searched


def find_origins(
    code: UserCode, traced: TracedFunction | None, rows: Sequence[LeafCheck], allow: Collection[str]
) -> _Found:
    """Where the gradient or the value goes wrong, and notes on what could not be searched.

    Args:
        code: The user's code.
        traced: Its function's trace, if it has one.
        rows: The verdicts on its gradient.
        allow: The names of the operations that are not to be blamed.
    """
    point, doubts = as_float64(code.parameters.values), {row.doubt for row in rows}

    def in_f(search: Callable[[TracedFunction], _Found]) -> _Found:
        return guard(lambda: search(with_lines(traced or code.trace())))

    if any(row.verdict == "fail" for row in rows):
        if code.grad is None:
            return in_f(lambda function: _in_gradient(function, point, rows, allow))
        return _in_users_gradient(code, traced, point, rows), []
    if Doubt.NOT_FINITE in doubts:
        return in_f(lambda function: (_non_finite(function, point, "value"), []))
    if Doubt.SOLVER in doubts and code.grad is None:
        return in_f(lambda function: (rules.find_in(function, point, allow, with_loops=False), []))
    return [], []


def guard(search: Callable[[], _Found]) -> _Found:
    """The result of search(), or a note on what it raised."""
    try:
        return search()
    except NEEDS_CONCRETE_VALUES as error:
        why = f"f cannot be entered, since tracing it raised {describe_error(error)}"
    except Exception as error:  # the verdict stands, and must not be lost with the search
        why = f"a part of f cannot be entered or run alone ({describe_error(error)})"
    return [], [f"No origin: {why}."]


def with_lines(function: TracedFunction) -> TracedFunction:
    """The function, with a source line for each of its operations."""
    return dataclasses.replace(function, closed=fill_missing_lines(function.closed))


def _non_finite(function: TracedFunction, point: Leaves, what: Any) -> list[Origin]:
    """The origin of a NaN or an infinity in the dtypes given, or else of one in float64."""
    origins = (not_finite.find(function, point, what, each) for each in (None, Widening()))
    return next(([origin] for origin in origins if origin), [])


def _in_users_gradient(
    code: UserCode, traced: TracedFunction | None, point: Leaves, rows: Sequence[LeafCheck]
) -> list[Origin]:
    assert code.grad is not None
    reason = "passed as grad=, it is not the gradient of f"
    if len({path for path, _ in code.labels}) > 1:
        reason += (
            ", taken as the sum of all its outputs. If f returns (value, aux), pass has_aux=True"
        )

    def search() -> _Found:
        assert traced is not None
        avals = list(traced.closed.in_avals)
        grad = trace(lambda x: code.own_gradient(x, []), avals, settings=traced.settings)
        if all(row.mismatch for row in rows if row.verdict == "fail"):
            return [*collectives.find(traced, point), *collectives.find(grad, point)], []
        return _non_finite(with_lines(grad), point, "value"), []

    # Tracing a plain NumPy function would leave tracers in any state that it keeps.
    found = guard(search)[0] if traced else []
    return found or [origin_in(code.grad, "rule", reason)]


def _in_gradient(
    function: TracedFunction, point: Leaves, rows: Sequence[LeafCheck], allow: Collection[str]
) -> _Found:
    """The origins of a wrong `jax.grad`. The cheap and likely searches run first."""
    notes: list[str] = []
    if any("not finite" in row.reason for row in rows):
        try:
            found = _non_finite(function, point, "reverse")
        except ValueError:
            if not count_while_loops(function.closed.jaxpr):
                raise
            found = _non_finite(function, point, "forward")  # a while loop has no reverse mode
        if found:
            return found, notes

    def calls(wanted: Callable[[Site], bool], point: Leaves = point) -> dict[Site, Any]:
        found = intermediates.record_calls(
            function, point, lambda site: wanted(site) and name_of(site) not in allow
        )
        if not notes and not all(each.is_complete for each in found.values()):
            limit = intermediates.MOST_BYTES >> 30
            notes.append(f"Only the first {limit} GiB of inputs were searched.")
        return found

    seen = calls(lambda site: rules.is_custom(site) or name_of(site) == STOP)
    custom = {site: own for site, own in seen.items() if rules.is_custom(site)}
    stops, failed = [s for s in seen if s not in custom], [r.verdict == "fail" for r in rows]
    found = [
        *rules.find(custom, allow, function.settings),
        *stop_gradients.find(function, point, stops, failed),
    ]
    found = found or collectives.find(function, point)
    if not found:
        beside = calls(kinks.has_kink, _beside(function, point, rows))
        found = [*kinks.find(calls(kinks.has_kink), beside)]
    found = found or rules.find(calls(rules.is_special), allow, function.settings)
    if not found:
        notes.append(
            "No origin: every rule and operation is right alone on the inputs that it got."
        )
    return list(dict.fromkeys(found)), notes


def _beside(function: TracedFunction, point: Leaves, rows: Sequence[LeafCheck]) -> Leaves:
    """The point with the worst element of each failed leaf moved, each by a different amount."""
    moved = [np.array(leaf) for leaf in point]
    for i, (leaf, row, aval) in enumerate(zip(moved, rows, function.closed.in_avals, strict=True)):
        if row.verdict == "fail":
            distance = max(1e-3, 4 * eps_of(aval.dtype)) * (2 + i) ** 0.5
            leaf[row.mismatch.index if row.mismatch else ...] += distance * typical_size(leaf)
    return moved
