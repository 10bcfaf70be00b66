"""Functions that are too sensitive for finite differences, such as a long chaotic recurrence.

Every step that rounding allows then leaves the range where the function is linear. The differences
see only that it is bounded, so they find a slope near 0, and that contradicts no gradient.
"""

import numpy as np

from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.errors import TRACE_ERRORS
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.numerics import Leaves, eps_of, is_low_precision, nearby, norm
from nnlab.gradcheck.verdicts import LeafCheck, mark_inconclusive

_REASON = (
    "the gradient changes within the smallest step that rounding allows, as an exploding gradient "
    "does, so finite differences cannot judge it; check a shorter sequence, or smaller inputs"
)
_NEAR_ZERO = 0.01  # a slope that is this share of the claimed one
_ULPS = 1e3  # about the smallest step of the differences
_LARGE_MOVE = 0.1  # relative to the point; it shows the range of the function's values
# The smallest step changes a usual function, and its gradient, by no more than the larger of these:
_USUAL_SHARE, _USUAL_MAGNIFICATION = 1e-4, 1e3


def allow_for_chaos(
    function: FunctionUnderTest, rows: list[LeafCheck], by_differences: list[bool]
) -> list[LeafCheck]:
    """`rows`, without the failures against differences that such sensitivity explains."""

    def has_no_slope(row: LeafCheck) -> bool:
        found = row.mismatch
        return found is not None and abs(found.expected) < _NEAR_ZERO * abs(found.value)

    suspects = np.logical_and(by_differences, list(map(has_no_slope, rows)))
    if is_low_precision(eps := eps_of(function.precision)) or not suspects.any():
        return rows
    step = _ULPS * eps
    usual = max(_USUAL_SHARE, _USUAL_MAGNIFICATION * step)
    # Both points are on one side, so that a rule which is wrong only at the point stays wrong.
    near, far = (nearby(function.point, distance) for distance in (step / 2, step))
    try:
        if not _is_value_sensitive(function, near, far, usual):
            return rows
        gradients = [function.gradient(point) for point in (near, near, far)]
    except (*TRACE_ERRORS, ArithmeticError):  # f may refuse other points
        return rows

    def allow(row: LeafCheck, first: np.ndarray, again: np.ndarray, moved: np.ndarray) -> LeafCheck:
        assert row.mismatch is not None
        least = usual * max(row.mismatch.distance, norm(first))
        # A gradient that draws random numbers changes without a move too.
        is_chaotic = norm(moved - first) > max(least, 10 * norm(again - first))
        return mark_inconclusive(row, Doubt.ROUNDING, _REASON) if is_chaotic else row

    each = zip(suspects, rows, *gradients, strict=True)
    return [allow(row, *arrays) if is_suspect else row for is_suspect, row, *arrays in each]


def _is_value_sensitive(
    function: FunctionUnderTest, near: Leaves, far: Leaves, usual: float
) -> bool:
    """Whether f changes from `near` to `far` by an unusual share of what a large move does."""
    start = function.evaluate(near)

    def change(point: Leaves) -> float:
        return sum(map(norm, map(np.subtract, function.evaluate(point), start)))

    rng = np.random.default_rng(0)  # shrinking the elements keeps them in most domains
    shrunk = [leaf * rng.uniform(1 - _LARGE_MOVE, 1, leaf.shape) for leaf in function.point]
    # Two values can agree by luck, so the point itself is a third.
    return max(change(far), change(function.point)) > usual * change(shrunk)
