"""Functions that are too sensitive for finite differences, such as a long chaotic recurrence.

Every step that rounding allows then leaves the range where the function is linear. The differences
see only that it is bounded, so they find a slope near 0, and that contradicts no gradient.
"""

import numpy as np

from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.errors import TRACE_ERRORS
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.numerics import eps_of, is_low_precision, nearby, norm
from nnlab.gradcheck.verdicts import LeafCheck, mark_inconclusive

_REASON = (
    "the gradient changes within the smallest step that rounding allows, as an exploding gradient "
    "does, so finite differences cannot judge it; check a shorter sequence, or smaller inputs"
)
_ULPS = 1e3  # about the smallest step of the differences


def allow_for_chaos(
    function: FunctionUnderTest, rows: list[LeafCheck], by_differences: list[bool]
) -> list[LeafCheck]:
    """`rows`, without the failures against differences that such sensitivity explains."""
    suspects = [
        is_chosen and row.mismatch is not None and row.error > 0.5
        for row, is_chosen in zip(rows, by_differences, strict=True)
    ]
    eps = eps_of(function.precision)
    if is_low_precision(eps) or not any(suspects):
        return rows
    # Both points are on one side, so that a rule which is wrong only at the point stays wrong.
    near, far = (nearby(function.point, share * _ULPS * eps) for share in (0.6, 1))
    try:
        gradients = [function.gradient(point) for point in (near, near, far)]
    except (*TRACE_ERRORS, ArithmeticError):  # f may refuse other points
        return rows
    ordinary = max(1e-4, 1e3 * _ULPS * eps)  # the most that such a move changes a usual gradient

    def allow(row: LeafCheck, first: np.ndarray, again: np.ndarray, moved: np.ndarray) -> LeafCheck:
        assert row.mismatch is not None
        least = ordinary * max(row.mismatch.distance, norm(first))
        # A gradient that draws random numbers changes without a move too.
        is_chaotic = norm(moved - first) > max(least, 10 * norm(again - first))
        return mark_inconclusive(row, Doubt.ROUNDING, _REASON) if is_chaotic else row

    each = zip(suspects, rows, *gradients, strict=True)
    return [allow(row, *arrays) if is_suspect else row for is_suspect, row, *arrays in each]
