"""Finite differences. No other module takes any.

Every function here takes a function of one number, t, which moves a point along some direction.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_MARGIN = 4.0  # an error bound is this many times the measured error
_HALVINGS = 12  # of the step, which tell a jump from a steep stretch


class Differences(NamedTuple):
    """A function's changes on both sides of t = 0. The first axis of each array is the step's.

    Attributes:
        steps: The steps h.
        right: f(h) − f(0).
        left: f(−h) − f(0).
    """

    steps: np.ndarray
    right: np.ndarray
    left: np.ndarray

    @property
    def central(self) -> np.ndarray:
        """The central differences, whose error falls as h²."""
        return ((self.right - self.left).T / (2 * self.steps)).T

    @property
    def gaps(self) -> np.ndarray:
        """The slope to the right minus the slope to the left. At a kink it does not fall with h."""
        return ((self.right + self.left).T / self.steps).T

    @property
    def extrapolated(self) -> np.ndarray:
        """Richardson's estimates from neighbouring steps of a geometric series, without h²."""
        squared, central = (self.steps[1] / self.steps[0]) ** 2, self.central
        return (squared * central[:-1] - central[1:]) / (squared - 1)


class Estimates(NamedTuple):
    """Estimates of one derivative, one for each step, from the smallest step up.

    Attributes:
        steps: The steps.
        values: The estimates.
        errors: Bounds on their errors, which are infinite where the function is not finite.
        gaps: The slope to the right minus the slope to the left, with the curvature taken out.
        flat: Whether the function did not change at all.
        reach: The steepest secant at the largest step, as a scale for a derivative that is 0.
        rounding: The least noise in the function's value.
        curvature: The size of the second derivative at the smallest step, or 0 if not finite.
    """

    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    gaps: np.ndarray
    flat: np.ndarray
    reach: float
    rounding: float
    curvature: float


def take_differences(change: Callable[[float], Any], steps: Any) -> Differences:
    """Evaluate change(t) = f(t) − f(0), a number or an array, at each step on both sides.

    For central differences alone, `change` may be f itself.
    """
    steps = np.asarray(steps, np.float64)
    right, left = (np.array([change(sign * h) for h in steps], np.float64) for sign in (1, -1))
    return Differences(steps, right, left)


def estimate(change: Callable[[float], float], steps: np.ndarray, rounding: float) -> Estimates:
    """Estimate a derivative and its error from change(t) = f(t) − f(0), for geometric `steps`.

    The error is measured by how much neighbouring estimates differ, and by the gap between the
    one-sided slopes. `rounding` is the least noise that f can have. Two steps give one estimate,
    whose error includes the h² term.
    """
    taken = take_differences(change, steps)
    right, left, central, gap = taken.right, taken.left, taken.central, taken.gaps
    ratio = steps[1] / steps[0]
    values = taken.extrapolated
    gaps = (ratio * gap[:-1] - gap[1:]) / (ratio - 1)
    drift = abs(np.diff(values if len(values) > 1 else central))

    used = slice(len(drift))
    rounding = max(rounding, _last_digit(right, left))
    noise = (drift + abs(gaps[used])) * steps[used] + rounding
    # Noise that shows at a small step is there at a larger one too, even if it cancels by luck.
    noise = np.maximum.accumulate(np.nan_to_num(noise, nan=np.inf, posinf=np.inf))
    secants = np.maximum(abs(right), abs(left)) / steps
    return Estimates(
        steps[used],
        np.nan_to_num(values[used]),
        _MARGIN * noise / steps[used],
        gaps[used],
        (secants == 0)[used],
        float(np.append(0, secants[np.isfinite(secants)])[-1]),
        rounding,
        float(np.nan_to_num(abs(gap[0]) / steps[0], posinf=0)),
    )


def _last_digit(right: np.ndarray, left: np.ndarray) -> float:
    """The largest power of two that divides every change: the last digit that f can show."""
    changes = np.concatenate([right, left])
    fractions, exponents = np.frexp(changes[np.isfinite(changes) & (changes != 0)])
    digits = np.ldexp(abs(fractions), 53).astype(np.int64)
    return float(np.ldexp(digits & -digits, exponents - 53).min()) if len(digits) else 0.0


def best_step(estimates: Estimates) -> int:
    """The index of the estimate to trust: one that has converged, else the one of least error."""
    converged = estimates.errors < 0.01 * abs(estimates.values)
    return int(np.where(converged | ~converged.any(), estimates.errors, np.inf).argmin())


def kink_step(estimates: Estimates) -> float | None:
    """The smallest step at which the two sides differ, unless a smaller step avoids the kink.

    A kink's gap stays the same as the step shrinks, and a jump's grows in proportion. A smooth
    function's gap shrinks, and noise changes its sign and size at random.
    """
    steps, gaps = estimates.steps, estimates.gaps
    for k in range(len(gaps) - 3):
        for series, spread in ((gaps, 0.2), (gaps * steps, 1e-3)):
            run = series[k : k + 4]
            clear = abs(gaps[k]) * steps[k] > 30 * estimates.rounding
            if clear and (abs(run / run[0] - 1) < spread).all():
                is_avoided = (estimates.errors[:k] < abs(gaps[k]) / 2).any()
                return None if is_avoided else float(steps[k])
    return None


def largest_jump(value: Callable[[float], float], least: float) -> float:
    """The largest jump found for t from 0 to 1, as a share of the function's range there.

    The three roughest places on a grid are each magnified. A sixth difference across a jump keeps
    its size as the step shrinks. Across a kink or a smooth stretch it vanishes. Jumps under
    the share `least` are not followed.
    """

    def roughness(values: np.ndarray) -> np.ndarray:
        """For each run of seven values, the size of a jump in its middle that would explain it."""
        return np.nan_to_num(abs(np.diff(values, 6)) / 10, posinf=0)

    def sample(start: float, step: float, count: int) -> np.ndarray:
        return np.array([value(start + k * step) for k in range(count)])

    def magnify(start: float, step: float, values: np.ndarray) -> float:
        sizes = []
        for _ in range(_HALVINGS):
            values = np.insert(values, range(1, 7), sample(start + step / 2, step, 6))
            step, rough = step / 2, roughness(values)
            k = int(rough.argmax())
            start, values = start + k * step, values[k : k + 7]
            sizes.append(rough[k])
            if sizes[-1] <= negligible:
                return 0.0
        return sizes[-1] if sizes[-1] > sizes[-5] / 2 else 0.0

    step = 1 / 64
    grid, jumps = sample(0, step, 65), []
    rough, finite = roughness(grid), grid[np.isfinite(grid)]
    if not (extent := np.ptp(finite) if len(finite) else 0.0):
        return 0.0
    # Rounding makes jumps too, but everywhere, so it shows at the start with the finest step.
    rounding = roughness(sample(0, step / 2**_HALVINGS, 13)).max()
    negligible = max(least * extent, 30 * max(rounding, np.spacing(abs(finite).max())))
    for _ in range(3):
        k = int(rough.argmax())
        jumps.append(magnify(k * step, step, grid[k : k + 7]))
        rough[max(k - 3, 0) : k + 4] = 0
    return float(max(jumps) / extent)
