"""Search for points and modes in which a function's derivative is wrong."""

import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np

from nnlab._support import arguments
from nnlab.gradcheck.audit import points
from nnlab.gradcheck.audit.modes import MODES, Mode, Trial, transformed
from nnlab.gradcheck.audit.points import Point
from nnlab.gradcheck.audit.report import AuditReport, Finding, ModeCheck
from nnlab.gradcheck.audit.screen import Seen
from nnlab.gradcheck.check_grad import allowed_names, check_grad
from nnlab.gradcheck.leaves import Parameters, real_outputs
from nnlab.gradcheck.origins import not_finite, rules, search
from nnlab.gradcheck.origins.origin import Origin, Traced, traced
from nnlab.gradcheck.report import Verdict
from nnlab.tracing import programs, taps
from nnlab.tracing.jaxprs import equations
from nnlab.tracing.precision import full_precision
from nnlab.tracing.sites import name_of

_ITERATIVE = ("while", "svd", "eig", "eigh", "schur")
_MOST_HEARINGS = 6  # suspect points in one mode that go before the judge


def audit(
    f: Callable[[Any], Any],
    params: Any,
    *,
    allow: Collection[str] = (),
    seconds: float = 45.0,
    seed: int = 0,
    progress: bool | None = None,
) -> AuditReport:
    """From one ordinary point, look for others where the derivatives of `f` are wrong.

    It tries zeros, ones, negative integers, ties, large and tiny sizes, singular matrices, and both
    sides of each comparison, in reverse mode, forward mode, at second order and under `vmap`. It
    also judges each custom rule alone. Kinks, poles and the edges of the domain are no failures.

    Args:
        f: A function of `params` that JAX can trace.
        allow: As in `check_grad`.
        seconds: No new point is begun after so long. The report says what that left out.
        seed: Picks the leaves and the comparisons where there are too many.
        progress: Show a progress bar; by default, on a terminal.
    """
    from tqdm import tqdm  # only on demand, to keep `import nnlab` light

    deadline = time.monotonic() + arguments.positive("seconds", seconds)
    rng = np.random.default_rng(arguments.count("seed", seed, minimum=0))
    with _Search(f, params, allowed_names(allow)).running() as state:
        state.each_rule_alone()
        untried, tried = state.untried, state.points(rng)
        hidden = None if progress is None else not progress
        for done, (where, point) in enumerate(
            tqdm(tried, disable=hidden, unit="point", leave=False)
        ):
            if done and time.monotonic() > deadline:
                untried.append(f"{len(tried) - done} of {len(tried)} points, for want of seconds=")
                break
            state.look(where, point)
    return state.report()


class _Search:
    def __init__(self, f: Callable[[Any], Any], params: Any, allow: frozenset[str]) -> None:
        if not callable(f):
            raise ValueError(f"f must be a function of params, got a {type(f).__name__}")
        self._f, self._allow, self._parameters = f, allow, Parameters(params)
        self._counts = {mode: collections.Counter[Seen]() for mode in MODES}
        self._findings: dict[tuple[Any, ...], Finding] = {}
        self._hearings = collections.Counter[Mode]()
        self._singular: list[tuple[str, str]] = []
        self.untried: list[str] = []

    @contextlib.contextmanager
    def running(self) -> Iterator["_Search"]:
        """With `f` traced, in float64 unless it runs only in the dtypes given."""
        with full_precision() as self._callers_x64, contextlib.ExitStack() as settings:
            with jax.enable_x64(self._callers_x64):
                try:
                    self._as_given = self._function = traced(self._f, self._parameters)
                except search.UNTRACEABLE as error:
                    raise ValueError(
                        "audit needs a function that JAX can trace, as under jit; check_grad takes "
                        "any other"
                    ) from error
            if not self._as_given.closed.out_avals:
                raise ValueError("f returned no floating-point array, so it has no gradient")
            try:
                self._function = traced(self._f, self._parameters, np.float64)
            except (TypeError, ValueError):
                settings.enter_context(jax.enable_x64(self._callers_x64))
            self._trial = Trial(self._function, self._allow)
            refusals = {mode: self._trial.supports(mode) for mode in MODES}
            self._unsupported: dict[str, str] = {m: why for m, why in refusals.items() if why}
            self._modes = [mode for mode in MODES if mode not in self._unsupported]
            yield self

    def points(self, rng: np.random.Generator) -> list[tuple[str, Point]]:
        """Each once, and each exactly representable in the dtypes given."""
        start, run = self._function.point, self._run(self._function)
        makes = transformed(run, "second order", start) if "reverse" in self._modes else run
        candidates = itertools.chain(
            [("the starting point", start)],
            points.special(start, self._parameters.names, rng),
            points.at_comparisons(lambda *p: (run(p), makes(list(p))), start, rng, self.untried),
        )
        distinct: dict[bytes, tuple[str, Point]] = {}
        iterates = any(
            eqn.primitive.name in _ITERATIVE for eqn in equations(self._function.closed.jaxpr)
        )
        if iterates:
            self.untried.append("infinite inputs, on which an iteration might never end")
        for where, point in candidates:
            if iterates and not all(np.isfinite(leaf).all() for leaf in point):
                continue
            point = _like(_like(point, self._parameters.values), start)
            distinct.setdefault(b"".join(leaf.tobytes() for leaf in point), (where, point))
        return list(distinct.values())

    def each_rule_alone(self) -> None:
        """Which finds faults that cancel, and those of a rule inside an inner `jax.grad`."""
        closed, start = self._function
        calls = taps.recorded(
            closed, start, lambda s: rules.is_custom(s) and name_of(s) not in self._allow
        )
        for origin in rules.find(calls):
            self._keep("reverse", start, origin, "the starting point, in one rule alone")

    def look(self, where: str, point: Point) -> None:
        """A point that is wrong in one mode is not tried in the later ones, which build on it."""
        first = self._trial.slopes("reverse", point)
        if first.doubt:
            self._singular.append((where, first.doubt.value))
        for mode in self._modes:
            is_own = mode == "second order" and not first.doubt
            slopes = self._trial.slopes(mode, point) if is_own else first
            seen = self._trial.look(mode, point, slopes)
            if mode == "reverse" and seen is Seen.FITS and self._overflows_as_given(point):
                seen = Seen.SUSPECT
            if seen is Seen.SUSPECT and not self._is_confirmed(mode, where, point):
                seen = Seen.KINK
            self._counts[mode][seen] += 1
            if seen is Seen.SUSPECT:
                return

    def report(self) -> AuditReport:
        findings = sorted(self._findings.values(), key=lambda finding: MODES.index(finding.mode))
        rows = []
        for mode in (m for m in MODES if m in self._modes or any(f.mode == m for f in findings)):
            counts = self._counts[mode]
            verdict: Verdict = "pass"
            reason = ""
            if counts[Seen.SUSPECT] or any(finding.mode == mode for finding in findings):
                verdict, reason = "fail", "see the findings"
            elif not counts[Seen.FITS]:
                verdict, reason = "inconclusive", "no point could be judged"
            numbers = (counts[seen] for seen in Seen)
            rows.append(ModeCheck(mode, verdict, reason, *numbers, sensitivity=np.nan))  # type: ignore[misc]
        if not rows:
            rows = [ModeCheck("", "inconclusive", "JAX cannot differentiate f", 0, 0, 0, 0, np.nan)]
        return AuditReport(rows, (), findings, self._singular, self._unsupported, self.untried)

    def _run(self, function: Traced) -> Callable[[Any], list[Any]]:
        return lambda point: jax.core.eval_jaxpr(
            function.closed.jaxpr, function.closed.consts, *point
        )

    @functools.cached_property
    def _narrow(self) -> programs.Program:
        """The outputs and the gradient, in the dtypes given."""
        run = self._run(self._as_given)
        gradient = transformed(run, "second order", None)
        return programs.traced(lambda point: (run(point), gradient(point)), self._as_given.point)

    def _overflows_as_given(self, point: Point) -> bool:
        """Whether float64 hides a NaN that the gradient has in the dtypes given."""
        narrow = _like(point, self._as_given.point)
        if self._allow or [x.dtype for x in narrow] == [x.dtype for x in point]:
            return False
        with jax.enable_x64(self._callers_x64):
            outputs, grads = jax.device_get(programs.run(self._narrow, narrow))
        pairs = zip(grads, point, strict=True)
        is_nan = any((np.isnan(grad) & np.isfinite(x)).any() for grad, x in pairs)
        return is_nan and all(np.isfinite(y).all() for y in outputs)

    def _is_confirmed(self, mode: Mode, where: str, point: Point) -> bool:
        """Put a suspect point before the judge, and keep its origin."""
        self._hearings[mode] += 1
        if self._hearings[mode] > _MOST_HEARINGS and self._counts[mode][Seen.SUSPECT]:
            if self._hearings[mode] == _MOST_HEARINGS + 1:
                self.untried.append(f"the origins of further wrong points in {mode}")
            return True
        parameters = self._parameters
        f = transformed(
            lambda p: real_outputs(self._f(parameters.rebuilt(p))), mode, parameters.values
        )
        if mode == "forward":
            origin = not_finite.find(Traced(self._function.closed, point), forward_mode=True)
            reason = "its slope in forward mode is not that of the function"
        else:
            with jax.enable_x64(self._callers_x64):
                report = check_grad(f, _like(point, parameters.values), allow=self._allow)
            if report.verdict != "fail":
                return False
            origin, reason = next(iter(report.origins), None), report.reason
        self._keep(mode, point, origin or search.of_whole(self._f, "operation", reason), where)
        return True

    def _keep(self, mode: Mode, point: Point, origin: Origin, where: str) -> None:
        values = _like(point, self._parameters.values)
        if self._parameters.on_device:
            values = jax.device_put(values)
        finding = Finding(mode, self._parameters.rebuilt(values), origin, where)
        # A wrong rule is wrong in every mode, and need be named only once.
        place = (mode, origin.file, origin.line) if origin.kind != "rule" else ()
        self._findings.setdefault((origin.kind, origin.name, *place), finding)


def _like(point: Point, other: Point) -> Point:
    return [np.asarray(x, y.dtype) for x, y in zip(point, other, strict=True)]
