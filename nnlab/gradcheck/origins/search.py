"""From a failed report to the places where its failure starts."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from nnlab.gradcheck.judge import GradReport
from nnlab.gradcheck.leaves import Parameters
from nnlab.gradcheck.origins import kinks, not_finite, rules, stops
from nnlab.gradcheck.origins.origin import Kind, Origin, Traced, traced
from nnlab.gradcheck.probes import typical
from nnlab.tracing import taps
from nnlab.tracing.precision import full_precision
from nnlab.tracing.sites import Site, line_of, name_of

UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def origins(
    f: Callable[[Any], Any], params: Any, report: GradReport, allow: Collection[str]
) -> tuple[list[Origin], list[str]]:
    """Where JAX's gradient of `f` goes wrong, and notes on what could not be searched."""
    parameters = Parameters(params)
    try:
        with full_precision() as callers_x64:
            with jax.enable_x64(callers_x64):
                as_given = traced(f, parameters)
                if origin := _not_finite(as_given):
                    return [origin], []
            try:
                function = traced(f, parameters, np.float64)
            except (TypeError, ValueError):  # it runs only in the dtypes given
                with jax.enable_x64(callers_x64):
                    return _wrong(as_given, report, allow)
            if origin := _not_finite(function):
                return [origin], []
            return _wrong(function, report, allow)
    except UNTRACEABLE as error:
        cause = str(error).splitlines()[0].rstrip(".")
        return [], [f"No origin: f cannot be entered, since JAX cannot trace it ({cause})."]
    except Exception as error:  # the verdict stands, and must not be lost with the search
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        return [], [f"No origin: a part of f cannot be entered or run alone ({cause})."]


def of_whole(function: Callable[..., Any], kind: Kind, reason: str) -> Origin:
    """The origin of a fault that is somewhere in `function`, such as a user's `grad`."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else line_of(())
    name = getattr(function, "__name__", type(function).__name__)
    return Origin(kind, name, file, line, None, reason)


def _not_finite(function: Traced) -> Origin | None:
    try:
        return not_finite.find(function)
    except ValueError:  # a while loop has no reverse mode
        return not_finite.find(function, forward_mode=True)


def _wrong(
    function: Traced, report: GradReport, allow: Collection[str]
) -> tuple[list[Origin], list[str]]:
    """The cheap and likely suspects come first, and the others only if those are cleared."""
    notes: list[str] = []

    def calls(wanted: Callable[[Site], bool], point: Any = function.point) -> dict[Site, Any]:
        found = taps.recorded(
            function.closed, point, lambda s: wanted(s) and name_of(s) not in allow
        )
        if not notes and not all(each.is_whole for each in found.values()):
            notes.append(f"Only the first {taps.MOST_BYTES >> 30} GiB of inputs were searched.")
        return found

    failed = [row.verdict == "fail" for row in report.rows]
    seen = calls(lambda site: rules.is_custom(site) or name_of(site) == stops.STOP)
    found = [
        *rules.find({site: own for site, own in seen.items() if rules.is_custom(site)}),
        *stops.find(function, [site for site in seen if not rules.is_custom(site)], failed),
    ]
    if not found:
        beside = calls(kinks.has_kink, _beside(function.point, report))
        found = [*kinks.find(calls(kinks.has_kink), beside)]
    if not found:
        found = [*rules.find(calls(rules.is_special))]
    if not found:
        notes.append(
            "No origin: every rule and operation is right alone on the inputs that it got."
        )
    return list(dict.fromkeys(found)), notes


def _beside(point: list[np.ndarray], report: GradReport) -> list[np.ndarray]:
    """The point with the worst element of each failed leaf moved, each by another amount."""
    moved = [np.array(leaf) for leaf in point]
    for i, (leaf, row) in enumerate(zip(moved, report.rows, strict=True)):
        if row.verdict == "fail":
            leaf[row.mismatch.index if row.mismatch else ...] += (
                1e-3 * (2 + i) ** 0.5 * typical(leaf)
            )
    return moved
