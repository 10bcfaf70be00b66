"""The slope of a function of one number at 0, by extrapolated differences, with its error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MARGIN = 4.0  # an error bound is this many times the measured error


class Slopes(NamedTuple):
    """Estimates of one slope, one for each step, from the smallest step up."""

    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    """Bounds on |value − slope|; infinite where the function is not finite."""
    gaps: np.ndarray
    """The slope to the right minus the slope to the left, with the curvature taken out."""
    flat: np.ndarray
    """Whether the function did not move at all."""
    reach: float
    """The steepest secant at the largest step: a scale for a slope that is itself 0."""
    rounding: float
    """The least noise in the function's value."""
    curvature: float
    """The size of the second derivative at the smallest step, or 0 if that is not finite."""


def slopes(change: Callable[[float], float], steps: np.ndarray, rounding: float) -> Slopes:
    """Estimates from change(±step) = f(±step) − f(0), for steps in a geometric series.

    Richardson's rule removes the h² term from neighbouring central differences. What remains
    between neighbours, and the gap between the one-sided slopes, measure the error. `rounding` is
    the least noise that f can have. Two steps give one estimate, whose error includes the h² term.
    """
    right, left = (np.array([change(sign * step) for step in steps]) for sign in (1, -1))
    ratio = steps[1] / steps[0]
    central, gap = (right - left) / (2 * steps), (right + left) / steps
    values = (ratio**2 * central[:-1] - central[1:]) / (ratio**2 - 1)
    gaps = (ratio * gap[:-1] - gap[1:]) / (ratio - 1)
    drift = abs(np.diff(values if len(values) > 1 else central))

    used = slice(len(drift))
    rounding = max(rounding, _grain(right, left))
    noise = (drift + abs(gaps[used])) * steps[used] + rounding
    # Noise that shows at a small step is there at a larger one too, even if it cancels by luck.
    noise = np.maximum.accumulate(np.nan_to_num(noise, nan=np.inf, posinf=np.inf))
    secants = np.maximum(abs(right), abs(left)) / steps
    return Slopes(
        steps[used],
        np.nan_to_num(values[used]),
        _MARGIN * noise / steps[used],
        gaps[used],
        (secants == 0)[used],
        float(np.append(0, secants[np.isfinite(secants)])[-1]),
        rounding,
        float(np.nan_to_num(abs(gap[0]) / steps[0], posinf=0)),
    )


def _grain(right: np.ndarray, left: np.ndarray) -> float:
    """The largest power of two that divides every change: the last digit that f can show."""
    changes = np.concatenate([right, left])
    fractions, exponents = np.frexp(changes[np.isfinite(changes) & (changes != 0)])
    digits = np.ldexp(abs(fractions), 53).astype(np.int64)
    return float(np.ldexp(digits & -digits, exponents - 53).min()) if len(digits) else 0.0


def best(estimates: Slopes) -> int:
    """The index of the estimate to trust: one that has converged, else the one of least error."""
    converged = estimates.errors < 0.01 * abs(estimates.values)
    return int(np.where(converged | ~converged.any(), estimates.errors, np.inf).argmin())


def kink_step(estimates: Slopes) -> float | None:
    """The smallest step at which the two sides differ and no smaller step sees past it.

    A kink's gap stays the same as the step shrinks, and a jump's grows in proportion. A smooth
    function's gap shrinks, and noise changes its sign and size at random.
    """
    steps, gaps = estimates.steps, estimates.gaps
    for k in range(len(gaps) - 3):
        for series, spread in ((gaps, 0.2), (gaps * steps, 1e-3)):
            run = series[k : k + 4]
            clear = abs(gaps[k]) * steps[k] > 30 * estimates.rounding
            if clear and (abs(run / run[0] - 1) < spread).all():
                seen_past = (estimates.errors[:k] < abs(gaps[k]) / 2).any()
                return None if seen_past else float(steps[k])
    return None
