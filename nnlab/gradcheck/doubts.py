"""Why a check could not decide."""

import enum


class Doubt(enum.Enum):
    """Why a row of a report is inconclusive. Each member's value is what the report says.

    Attributes:
        KINK: The point is on a kink or a jump.
        NEAR_KINK: A kink is too close to the point for finite differences.
        ROUNDING: The change in the function is lost in rounding, or no step is small enough.
        FLAT: The function does not change near the point.
        EDGE: The value is not finite on one side of the point.
        NOT_FINITE: The value is not finite at the point.
        ENDLESS: A `while_loop` did not end.
        RANDOM: The function is not deterministic.
        SOLVER: The tolerance of an iterative solver may explain the error.
        DTYPE: The gradient is right in float64, but inaccurate in the dtypes given.
    """

    KINK = "there is a kink or a jump at this point, where no one gradient is right"
    NEAR_KINK = "a kink lies within every step that rounding allows"
    ROUNDING = "the difference is lost in rounding"
    FLAT = "the function does not move, so any difference is lost in rounding"
    EDGE = "the function is not finite on both sides of this point"
    NOT_FINITE = "the value is not finite"
    ENDLESS = "a while loop did not end; its tolerance may be finer than its dtype can reach"
    RANDOM = "the function is not deterministic; draw its noise from a fixed key, or switch it off"
    SOLVER = "the tolerance of an iterative solver may explain this; tighten it and check again"
    DTYPE = "the gradient is right in float64, but rounding makes it inaccurate as it runs"


KINKS = (Doubt.KINK, Doubt.NEAR_KINK)
