"""A quick test at one point: is the function smooth there, and does a claimed derivative fit it?

It only picks the points that are worth judging. No finding rests on it alone.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnlab.gradcheck.audit.points import Point
from nnlab.gradcheck.differences import Differences, take_differences
from nnlab.gradcheck.numerics import away_from_zero

_NEGLIGIBLE = 1e-6  # of the derivative, in float64
_LARGEST_ROUNDING_JUMP = 2e-6  # of the value; steps that hid a larger one would be too coarse


class Outcome(enum.Enum):
    """What a point turned out to be."""

    RIGHT = "the derivative is right"
    WRONG = "the function is smooth, and the derivative is not its own"
    KINK = "a kink, a jump or a pole"
    EDGE = "the edge of the domain, or outside it"


class Prefilter:
    """Differences of a scalar function along two random directions and along their sum.

    Args:
        value: Gives the function's value at a point, and the size of the terms that add up to it.
        point: The point.
        eps: The machine epsilon of the type that `value` computes in.
        floor: A relative error that rounded constants explain.

    Attributes:
        directions: The three directions.
        doubt: `Outcome.KINK` or `Outcome.EDGE` if the function is not smooth there, and else None.
        rounding_jump: If that is a jump so small that rounded constants explain it, as where two
            approximations meet, its size relative to the value. Otherwise 0.
        is_sharp: Whether the differences stood out from rounding noise in the last `screen`.
    """

    def __init__(
        self, value: Callable[[Point], Any], point: Point, eps: float, floor: float
    ) -> None:
        # The outputs' weights have another seed. With one seed, antisymmetric errors cancel.
        rng, self._eps, self._floor = np.random.default_rng(1), eps, floor
        units = [
            np.where(np.isinf(x), 0, np.where(x == 0, 1, np.minimum(abs(x), 1))) for x in point
        ]
        first, second = ([u * away_from_zero(rng, u.shape) for u in units] for _ in range(2))
        self.directions = [first, second, [a + b for a, b in zip(first, second, strict=True)]]
        self.doubt: Outcome | None = None
        self.is_sharp, self.rounding_jump = True, 0.0
        steps = eps ** (1 / 3) * np.array([1, 8, 512])
        here, size = map(float, value(point))

        def change(t: float) -> list[float]:
            moved = (
                [np.asarray(x + t * v) for x, v in zip(point, direction, strict=True)]
                for direction in self.directions
            )
            return [float(value(each)[0]) - here for each in moved]

        differences = take_differences(change, steps)
        self._derivatives = differences.central[0]
        # The value is rounded, and so is each step, the more so the larger the point.
        extent = max(float(abs(x).max(where=np.isfinite(x), initial=1)) for x in point)
        noise = 16 * eps * (size + extent * abs(self._derivatives)) / steps[0]
        drift = abs(self._derivatives - differences.central[1])
        self._errors, self._noise = drift + abs(differences.gaps[0]) + noise, float(noise.max())
        if not np.isfinite(differences.central[:2]).all():
            self.doubt = Outcome.EDGE
        elif not self._is_smooth(differences, drift, noise):
            self.doubt = Outcome.KINK
            # The change across a jump is the same at any step. Across a kink, it grows with it.
            near, far = abs(differences.gaps[:2]).max(1) * steps[:2]
            if far / 2 < near < min(4 * floor, _LARGEST_ROUNDING_JUMP) * size:
                self.rounding_jump = near / size

    def along(self, gradient: Sequence[Any]) -> list[float]:
        """The derivatives that a gradient claims. An infinite element of the point stays fixed."""
        return [
            sum(float(np.sum(g * v, where=v != 0)) for g, v in zip(gradient, each, strict=True))
            for each in self.directions
        ]

    @property
    def size(self) -> float:
        """The size of the derivatives, where there are any."""
        return 0.0 if self.doubt else float(abs(self._derivatives).max())

    def screen(self, claimed: Sequence[float], usual: float) -> Outcome:
        """What the differences say about the claimed derivatives along `directions`.

        `usual` is the derivative's size at an ordinary point. It sets a least tolerance, since a
        function that saturates gets its tiny derivative from terms of that size that cancel.
        """
        relative = max(_NEGLIGIBLE, self._eps**0.4, self._floor)
        floor = relative * self.size + self._eps**0.6 * usual
        fits = abs(np.array(claimed) - self._derivatives) <= 10 * self._errors + floor
        # A huge output, such as a mask's fill, drowns these steps, so `judge` must decide.
        scale = max(self.size, usual, *map(abs, claimed))
        self.is_sharp = not (self._eps < 1e-10 and self._noise > 0.01 * scale > 0)
        return self.doubt or (Outcome.RIGHT if fits.all() and self.is_sharp else Outcome.WRONG)

    def _is_smooth(self, differences: Differences, drift: np.ndarray, noise: np.ndarray) -> bool:
        gaps, far = abs(differences.gaps), abs(differences.right[2]) / differences.steps[2]
        reach = np.fmax(abs(self._derivatives), np.nan_to_num(far, posinf=0))
        # The left and right slopes converge as the step shrinks, unless there is a kink.
        converges = (gaps[0] <= gaps[1] / 4 + noise) & (drift <= self._eps**0.2 * reach + noise)
        adds_up = abs(self._derivatives @ [1, 1, -1]) <= 4 * self._errors.sum()
        return bool(converges.all() and adds_up)
