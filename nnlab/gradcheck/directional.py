"""Checking a gradient against finite differences along a few random directions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnlab.gradcheck.differences import Estimates, best_step, estimate, kink_step
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.numerics import (
    away_from_zero,
    eps_of,
    is_low_precision,
    norm,
    ratio,
    typical_size,
)
from nnlab.gradcheck.report import Verdict

_DIRECTIONS = 2
# An error of size ε changes the derivative along a random direction by about ε. Both derivatives
# change by under ε / 30 once in 1,400 times, so a pass rules out 30 times the tolerance.
_SAFETY = 30.0
_ACCURATE = 1e-6  # a first estimate with this relative error needs no other steps


class DifferenceResult(NamedTuple):
    """What finite differences say about a claimed gradient.

    Attributes:
        verdict: Whether the claim fits them.
        error: The claim's relative error, as far as they show it.
        sensitivity: The smallest relative error that they would have shown. It is infinite at a
            gradient of 0.
        step: The step that gave the best estimate.
        bound: The smallest absolute error that they would have shown.
        doubt: Why the verdict is inconclusive.
        took_one_step: Whether the first step was enough, which shows that the derivative is not
            small beside the function's rounding.
    """

    verdict: Verdict
    error: float
    sensitivity: float
    step: float
    bound: float = np.inf
    doubt: Doubt | None = None
    took_one_step: bool = False


def _unsure(doubt: Doubt, step: float, bound: float = np.inf) -> DifferenceResult:
    return DifferenceResult("inconclusive", np.nan, np.inf, step, bound, doubt)


class DirectionalDerivatives:
    """Finite differences of a scalar function of one array. Evaluations are cached.

    Args:
        change: Gives the function at a moved array, minus the function at `point`.
        point: The array.
        rounding: The least noise in the function's value.
        eps: The machine epsilon of the type that it computes in.
        floor: Relative errors under this are no fault.

    Attributes:
        loosest: The largest relative tolerance that still counts as a check.
        known: A gradient that has passed in a group with other leaves, and its result.
    """

    def __init__(
        self,
        change: Callable[[np.ndarray], float],
        point: np.ndarray,
        rounding: float,
        eps: float,
        floor: float,
    ) -> None:
        self.point = point
        self._change, self._rounding, self._eps, self._floor = change, rounding, eps, floor
        self._scale = typical_size(point)
        self.loosest = max(0.01, 8 * eps**0.5)
        self.known: tuple[np.ndarray, DifferenceResult] | None = None
        self._directions: dict[int, np.ndarray] = {}
        self._estimates: dict[tuple[int, float | None], Estimates] = {}

    def direction(self, number: int) -> np.ndarray:
        """One of the random directions."""
        if number not in self._directions:
            rng = np.random.default_rng(number)
            self._directions[number] = away_from_zero(rng, self.point.shape)
        return self._directions[number]

    def along(self, direction: np.ndarray, step: float) -> Estimates:
        """One estimate along any direction, from four evaluations."""
        return self._estimate(direction, np.array([step, 2 * step]))

    def relative(self) -> tuple["DirectionalDerivatives", np.ndarray]:
        """The same with each element moved in units of its own size, and those units."""
        units = np.where(self.point == 0, self._scale, abs(self.point))

        def change(moved: np.ndarray) -> float:
            return self._change(self.point + (moved - 1) * units)

        settings = self._rounding, self._eps, self._floor
        return DirectionalDerivatives(change, np.ones_like(units), *settings), units

    def check(
        self, claimed: np.ndarray, slack: float = 0.0, directions: int = _DIRECTIONS
    ) -> DifferenceResult:
        """Check a gradient whose own rounding error may have a norm of `slack`."""
        if self.known and np.array_equal(claimed, self.known[0]):
            return self.known[1]
        size, results = norm(claimed), []
        for number in range(min(directions, self.point.size)):
            claim = float(np.vdot(claimed, self.direction(number)))
            # Moving the point by an ulp changes the gradient. At a minimum, that is all of it.
            from_the_point = 4 * self._eps * self._scale * self._first(number).curvature
            allowance = self._floor * size + slack + from_the_point
            result = self._by_one_step(number, claim, size, allowance)
            results.append(result or self._by_all_steps(number, claim, size, allowance))
            if results[-1].verdict == "fail" or results[-1].doubt is Doubt.KINK:
                return results[-1]
        return max(results, key=lambda result: (bool(result.doubt), result.sensitivity))

    def bound_error(self, claimed: np.ndarray, power: float, directions: int) -> DifferenceResult:
        """Bound a gradient's error with a single step, of eps ** power times the point's size.

        The result passes if the claim fits within the measured error, however large that is.
        """
        size, misses, tolerances = norm(claimed), [], []
        for number in range(directions):
            found = self._first(number, power)
            misses.append(abs(np.vdot(claimed, self.direction(number)) - found.values[0]))
            tolerances.append(found.errors[0] + self._floor * size)
            if not misses[-1] <= tolerances[-1] < np.inf:
                return _unsure(Doubt.ROUNDING, found.steps[0])
        bound, step = self._safety * max(tolerances), found.steps[0]
        is_accurate = max(tolerances) < _ACCURATE * size
        error, sensitivity = ratio(max(misses), size), ratio(bound, size)
        return DifferenceResult("pass", error, sensitivity, step, bound, None, is_accurate)

    @property
    def _safety(self) -> float:
        return _SAFETY if self.point.size > 1 else 4.0

    def _estimate(self, direction: np.ndarray, steps: np.ndarray) -> Estimates:
        def change(t: float) -> float:
            moved = t * direction
            moved += self.point
            return self._change(np.asarray(moved))

        return estimate(change, steps, self._rounding)

    def _first(self, number: int, power: float = 1 / 3) -> Estimates:
        if (number, power) not in self._estimates:
            step = self._scale * self._eps**power
            self._estimates[number, power] = self.along(self.direction(number), step)
        return self._estimates[number, power]

    def _all_steps(self, number: int) -> Estimates:
        if (number, None) not in self._estimates:
            growth = 4 if self._eps < 1e-10 else 2
            low, high = max(self._scale, 1e-20) * self._eps**0.8, max(self._scale, 1.0)
            steps = low * float(growth) ** np.arange(int(np.log(high / low) / np.log(growth)) + 2)
            self._estimates[number, None] = self._estimate(self.direction(number), steps)
        return self._estimates[number, None]

    def _by_one_step(
        self, number: int, claim: float, size: float, allowance: float
    ) -> DifferenceResult | None:
        """The result if four evaluations decide it, as they do for most leaves."""
        first = self._first(number)
        step, value, error = first.steps[0], first.values[0], first.errors[0]
        miss, tolerance = abs(claim - value), error + allowance
        if error < _ACCURATE * size and miss <= tolerance:
            bound = self._safety * tolerance
            return DifferenceResult(
                "pass", miss / size, bound / size, step, bound, took_one_step=True
            )
        if error < _ACCURATE * abs(value) and miss > 100 * tolerance:
            return self._contradiction(number, first, 0, miss, size)
        return None

    def _by_all_steps(
        self, number: int, claim: float, size: float, allowance: float
    ) -> DifferenceResult:
        found = self._all_steps(number)
        k = best_step(found)
        if not np.isfinite(found.errors[k]):
            return _unsure(Doubt.EDGE, found.steps[0])
        if (step := kink_step(found)) is not None:
            at_the_point = step <= 64 * found.steps[0] and self._eps < 1e-10
            return _unsure(Doubt.KINK if at_the_point else Doubt.NEAR_KINK, step)

        # The moved point is rounded too, which matters if a step is only some ulps of it.
        step_rounding = eps_of(np.float64) * size * self._scale / found.steps
        misses, tolerances = abs(claim - found.values), found.errors + allowance + step_rounding
        if misses[k] > tolerances[k]:
            # In 16 bits, rounding can swallow a step whole, and a flat stretch proves nothing.
            if is_low_precision(self._eps) and not found.errors[k] < abs(found.values[k]):
                return _unsure(Doubt.ROUNDING, found.steps[k])
            # A function can have one slope up close and another from afar, as a staircase does.
            elsewhere = abs(found.values - found.values[k]) > found.errors + found.errors[k]
            is_accurate = found.errors < 0.01 * np.maximum(abs(found.values), abs(found.values[k]))
            if found.errors[k] > abs(found.values[k]) / 100:  # then a rough slope up close counts
                is_accurate[:k] |= found.errors[:k] < abs(found.values[:k])
            others_that_fit = (misses <= tolerances) & elsewhere & is_accurate
            if not others_that_fit.any():
                return self._contradiction(number, found, k, misses[k], size)
            if claim == 0:
                return _unsure(Doubt.NEAR_KINK, found.steps[k], norm(found.values[k : k + 1]))
            k = int(np.where(others_that_fit, found.errors, np.inf).argmin())

        step, bound = found.steps[k], self._safety * tolerances[k]
        if found.flat.all() and size == 0:
            return _unsure(Doubt.FLAT, step, bound)
        if size and tolerances[k] <= self.loosest * size:
            return DifferenceResult("pass", misses[k] / size, bound / size, step, bound)
        # At a stationary point the gradient has no scale of its own, so the slopes nearby lend one.
        if size <= 1e-6 * found.reach and tolerances[k] <= self.loosest * found.reach:
            return DifferenceResult("pass", ratio(misses[k], found.reach), np.inf, step, bound)
        return _unsure(Doubt.ROUNDING, step, bound)

    def _contradiction(
        self, number: int, found: Estimates, k: int, miss: float, size: float
    ) -> DifferenceResult:
        """A failure, unless the derivatives along two directions do not add up, as at a tie."""
        step, value, error = found.steps[k], found.values[k], found.errors[k]
        if self.point.size > 1:
            part = np.random.default_rng(number).random(self.point.shape) * self.direction(number)
            halves = self.along(part, step), self.along(self.direction(number) - part, step)
            surplus = abs(sum(half.values[0] for half in halves) - value)
            if surplus > max(miss / 100, 10 * (error + sum(half.errors[0] for half in halves))):
                return _unsure(Doubt.KINK, step)
        scale = max(size, abs(value))
        return DifferenceResult(
            "fail", ratio(miss, scale), ratio(self._safety * error, scale), step
        )
