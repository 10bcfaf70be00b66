"""One audit in progress. `Prefilter` screens each point, and `judge` decides the suspect ones."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck.allow import NEEDS_A_TRACE
from nnlab.gradcheck.audit import branches
from nnlab.gradcheck.audit.boundaries import at_comparisons
from nnlab.gradcheck.audit.modes import MODES, Mode, Modes, transform
from nnlab.gradcheck.audit.points import Point, special_points
from nnlab.gradcheck.audit.prefilter import Outcome, Prefilter
from nnlab.gradcheck.audit.report import AuditReport, Finding, ModeCheck
from nnlab.gradcheck.audit.reproducer import reproducer_source
from nnlab.gradcheck.check_grad import GradReport, check_code
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.errors import NEEDS_CONCRETE_VALUES, TRACE_ERRORS, describe_error
from nnlab.gradcheck.function_under_test import precision_notes
from nnlab.gradcheck.jaxpr.loops import count_while_loops
from nnlab.gradcheck.jaxpr.tracing import TracedFunction
from nnlab.gradcheck.numerics import are_finite, as_float64
from nnlab.gradcheck.origins import not_finite, rules
from nnlab.gradcheck.origins.origin import Origin, origin_at, origin_in
from nnlab.gradcheck.report import Verdict
from nnlab.gradcheck.user_code import UserCode

_START = "the starting point"
_ITERATIVE = ("while", "svd", "eig", "eigh", "schur")
# The search for origins in a mode ends once so many wrong points have led to a known origin.
_MOST_REPEATS = 3
_ORDER: tuple[Mode, ...] = ("reverse", "forward", "vmap", "second order")  # the slowest last


class Auditor:
    """Runs an audit and collects its results. Iterate over `steps` under `full_precision`."""

    def __init__(
        self,
        code: UserCode,
        allow: frozenset[str],
        domain: Callable[[Any], Any] | None,
        rng: np.random.Generator,
    ) -> None:
        self._code, self._allow, self._domain, self._rng = code, allow, domain, rng
        self._counts = {mode: collections.Counter[Outcome]() for mode in MODES}
        self._tried = collections.Counter[Mode]()
        self._repeats = collections.Counter[Mode]()
        self._findings: dict[tuple[Any, ...], Finding] = {}
        self._singular: list[tuple[str, str]] = []
        self._unsupported: dict[str, str] = {}
        self._untried: list[str] = []
        self._points: dict[bytes, tuple[str, Point]] = {}
        self._prefilters: dict[bytes, Prefilter] = {}
        self._settled: set[bytes] = set()  # the points that no further mode need look at
        self._to_do = ["each rule alone", "the boundaries of comparisons"]
        self._inaccuracy = ""
        self._traced: TracedFunction | None = None

    def _prepare(self) -> None:
        """Trace the function, and list the special points."""
        code, allow, rng = self._code, self._allow, self._rng
        try:
            self._traced = code.trace()
            if not self._traced.shapes:
                raise ValueError("f returned no floating-point array, so it has no gradient")
        except NEEDS_CONCRETE_VALUES as error:
            if allow:
                raise ValueError(NEEDS_A_TRACE) from error
            self._to_do.clear()
            self._untried.append(
                "comparisons, rules alone and the search for origins, since tracing f raised "
                + describe_error(error)
            )
        self._modes = Modes(code, self._traced, allow)
        start = self._modes.start
        if not self._is_in_domain(start):
            raise ValueError("domain(params) is not true; start from a point inside the domain")
        names = code.parameters.names
        self._add([(_START, start), *special_points(start, names, rng, self._untried)])

    def steps(self) -> Iterator[tuple[int, int]]:
        """Do the audit. Before each step, it yields the points tried and their total number."""
        self._prepare()
        for mode in _ORDER:
            yield self._progress()
            if why := self._modes.refusal(mode):
                self._unsupported[mode] = why
            yield from self._each_point(mode)
            if mode == "forward" and self._traced:
                yield self._progress()
                self._each_rule_alone(self._traced)
                yield self._progress()
                has_gradient = "reverse" not in self._unsupported
                self._add(list(at_comparisons(self._modes, has_gradient, self._rng, self._untried)))
                self._to_do.clear()
                yield from self._each_point("reverse")
                yield from self._each_point("forward")
        if len(self._unsupported) == len(MODES) and not self._findings:
            raise ValueError(f"JAX cannot differentiate f: {self._unsupported['reverse']}")

    def report(self) -> AuditReport:
        """The results so far, with a row for each mode that JAX supports."""
        findings = sorted(self._findings.values(), key=lambda finding: MODES.index(finding.mode))
        wrong, total = {finding.mode for finding in findings}, len(self._points)
        modes = [mode for mode in MODES if mode not in self._unsupported or mode in wrong]

        tried, wanted = sum(map(self._tried.__getitem__, modes)), total * len(modes)
        is_short = 2 * tried < wanted or not total

        def row(mode: Mode) -> ModeCheck:
            counts = self._counts[mode]
            said: tuple[Verdict, str] = "pass", ""
            if mode in wrong or (findings and counts[Outcome.WRONG]):
                said = "fail", "see the findings"
            elif is_short:
                share = f"{tried} of {wanted} points in all modes"
                said = "inconclusive", f"there was time for only {share}; raise seconds="
            elif any(self._counts[each][Outcome.WRONG] for each in _ORDER[: _ORDER.index(mode)]):
                said = "inconclusive", "not tried at the points that are wrong in another mode"
            elif not counts[Outcome.RIGHT]:
                said = "inconclusive", "no point could be judged"
            elif mode == "reverse" and self._inaccuracy:
                said = "inconclusive", f"at {_START}, {self._inaccuracy}"
            return ModeCheck(mode, *said, *(counts[outcome] for outcome in Outcome))

        left = [
            f"in {mode}, {total - self._tried[mode]} of {total} points"
            for mode in modes
            if self._tried[mode] < total
        ]
        untried = [
            *self._untried,
            *(f"{what}, for want of seconds=" for what in self._to_do + left),
        ]
        rows = [row(mode) for mode in modes if is_short or self._tried[mode] or mode in wrong]
        notes = precision_notes(np.float64)
        return AuditReport(
            rows, notes, findings, list(self._singular), dict(self._unsupported), untried
        )

    def _progress(self) -> tuple[int, int]:
        return self._tried.total(), len(MODES) * len(self._points)

    def _add(self, points: list[tuple[str, Point]]) -> None:
        """Round the points to the dtypes given, and keep those that are new and in the domain."""
        eqns = equations(self._traced.closed.jaxpr) if self._traced else ()
        iterates = any(eqn.primitive.name in _ITERATIVE for eqn in eqns)
        if iterates and not self._points:
            self._untried.append("infinite inputs, on which an iteration might never end")
        for where, point in points:
            point = as_float64(self._modes.as_given(point))
            is_safe = not iterates or are_finite(point)
            if where == _START or (is_safe and self._is_in_domain(point)):
                self._points.setdefault(b"".join(x.tobytes() for x in point), (where, point))

    def _as_params(self, point: Point) -> Any:
        """The point in the structure of `params`, and in the dtypes that the function is given."""
        parameters, values = self._code.parameters, self._modes.as_given(point)
        return parameters.rebuild(jax.device_put(values) if parameters.on_device else values)

    def _is_in_domain(self, point: Point) -> bool:
        if self._domain is None:
            return True
        with self._code.settings.applied():
            answers = jax.tree.leaves(self._domain(self._as_params(point)))
        if not answers:
            raise ValueError("domain must return booleans, but it returned none")
        return all(np.all(answer) for answer in answers)

    def _each_rule_alone(self, traced: TracedFunction) -> None:
        """Check each custom rule alone, since errors may cancel or hide in an inner `jax.grad`."""
        if any("jvp(" in str(e.source_info.name_stack) for e in equations(traced.closed.jaxpr)):
            self._untried.append(
                "any rule that f differentiates itself, unless its forward pass calls its function"
            )
        try:
            for origin in rules.find_in(traced, self._modes.start, self._allow):
                self._keep("reverse", self._modes.start, origin, f"{_START}, in one rule alone")
        except TRACE_ERRORS as error:
            self._untried.append(f"some rules alone, since that raised {describe_error(error)}")
        del self._to_do[0]

    def _each_point(self, mode: Mode) -> Iterator[tuple[int, int]]:
        """Try one mode at the remaining points, except those that an earlier mode found wrong."""
        is_useful = mode not in self._unsupported or (mode == "vmap" and self._modes.can_vmap)
        for key, (where, point) in list(self._points.items())[self._tried[mode] :]:
            if is_useful and key not in self._settled:
                yield self._progress()
                try:
                    self._try(mode, key, where, point)
                except (*TRACE_ERRORS, ArithmeticError) as error:
                    if where == _START:  # f may refuse other points, but not this one
                        raise
                    self._singular.append((where, f"f raises {describe_error(error)}"))
                    self._settled.add(key)
            self._tried[mode] += 1

    def _try(self, mode: Mode, key: bytes, where: str, point: Point) -> None:
        if key not in self._prefilters:
            self._prefilters[key] = self._modes.prefilter("reverse", point)
            if doubt := self._prefilters[key].doubt:
                self._singular.append((where, doubt.value))
        prefilter = self._prefilters[key]
        if mode == "vmap" and not prefilter.doubt and self._differs_under_vmap(where, point):
            outcome = Outcome.WRONG
        elif mode in self._unsupported:
            return
        else:
            if mode == "second order" and not prefilter.doubt:
                prefilter = self._modes.prefilter(mode, point)
            outcome = self._modes.screen(mode, point, prefilter)
            # Code for float32 may clamp what would overflow there, and is then flat in float64.
            if outcome is Outcome.WRONG and prefilter.is_sharp and self._modes.overflows(point):
                outcome = Outcome.EDGE
            if mode == "reverse" and outcome is Outcome.RIGHT:
                is_suspect = self._modes.is_suspect_as_given(point, also_if_inexact=where == _START)
                outcome = Outcome.WRONG if is_suspect else outcome
            if outcome is Outcome.WRONG:
                outcome = self._confirm(mode, where, point, prefilter)
            # A kink may lie only inside a special case, so such points are searched too.
            is_open = outcome is not Outcome.WRONG and not prefilter.doubt
            is_open &= mode in ("reverse", "second order")
            args = mode, point, prefilter, outcome is Outcome.KINK
            if is_open and (origin := self._modes.wrong_special_case(*args)):
                self._keep(mode, point, origin, where, least_step=branches.FAR_STEP)
                outcome = Outcome.WRONG
        self._counts[mode][outcome] += 1
        if outcome is Outcome.WRONG:
            self._settled.add(key)

    def _differs_under_vmap(self, where: str, point: Point) -> bool:
        # With an infinite input, the compiler's simplifications decide whether 0 × ∞ is NaN.
        is_finite = are_finite(point)
        if not is_finite or (values := self._modes.value_under_vmap(point)) is None:
            return False
        reason = f"under vmap the value differs: it is {values[0]:.6g}, and {values[1]:.6g} without"
        eqns = equations(self._traced.closed.jaxpr) if self._traced else ()
        rule = next((eqn for eqn in eqns if eqn.primitive.name == "custom_vmap_call"), None)
        origin = origin_at((rule,), "rule", None, reason) if rule else None
        origin = origin or origin_in(self._code.f, "operation", reason)
        self._keep("vmap", point, origin, where, compare_values=True)
        return True

    def _confirm(self, mode: Mode, where: str, point: Point, prefilter: Prefilter) -> Outcome:
        """Run the full check at a suspect point, and record the origin if the check fails."""
        if self._repeats[mode] >= _MOST_REPEATS and prefilter.is_sharp:
            if (note := f"the origins of further wrong points in {mode}") not in self._untried:
                self._untried.append(note)
            return Outcome.WRONG
        # For a while loop, which has no reverse mode, check_grad itself uses forward mode.
        has_loop = self._traced and count_while_loops(self._traced.closed.jaxpr)
        is_forward = mode == "forward" and not (has_loop and "reverse" in self._unsupported)
        if is_forward:
            report = GradReport(self._modes.judge_forward(point, prefilter))
        else:
            f = transform(self._modes.outputs, mode, self._modes.as_given(self._modes.start))
            code = UserCode(f, self._modes.as_given(point), settings=self._modes.settings)
            report = check_code(code, self._allow)
        if report.verdict != "fail":
            doubts = {row.doubt: row.reason for row in report.rows if row.doubt}
            if where == _START and mode == "reverse":
                self._inaccuracy = doubts.get(Doubt.DTYPE, "")
            return Outcome.KINK if set(doubts) - {Doubt.DTYPE} else Outcome.RIGHT

        k, row = next((k, row) for k, row in enumerate(report.rows) if row.verdict == "fail")
        origin, element = next(iter(report.origins), None), {}
        if is_forward:
            if self._traced:
                origin = not_finite.find(self._traced, point, "forward")
                origin = origin or next(iter(rules.find_in(self._traced, point, self._allow)), None)
            reason = "its derivative in forward mode is not that of the function"
        else:
            name, leaf = self._code.parameters.names[k], self._code.parameters.positions[k]
            reason = f"{name}{name and ': '}{row.reason}"
            element = {"leaf": leaf, "index": row.mismatch.index if row.mismatch else None}
        origin = origin or origin_in(self._code.f, "operation", f"somewhere in it, {reason}")
        self._keep(mode, point, origin, where, **element)
        return Outcome.WRONG

    def _keep(self, mode: Mode, point: Point, origin: Origin, where: str, **details: Any) -> None:
        params = self._as_params(point)
        write = functools.partial(_write_reproducer, self._code, params, mode, **details)
        place = origin.kind, origin.name, origin.file, origin.line, mode
        # A wrong rule is wrong in every mode, and need be named in only one.
        named = {kept.origin.name for kept in self._findings.values() if kept.mode != mode}
        if place in self._findings or (origin.kind == "rule" and origin.name in named):
            self._repeats[mode] += 1
        else:
            self._findings[place] = Finding(mode, params, origin, where, write)


def _write_reproducer(
    code: UserCode, point: Any, mode: Mode, leaf: Any = None, index: Any = None, **options: Any
) -> str:
    f = code.f.__wrapped__ if code.has_aux else code.f  # type: ignore[attr-defined]
    return reproducer_source(f, point, mode, leaf, index, has_aux=code.has_aux, **options)
