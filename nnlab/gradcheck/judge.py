"""The one procedure that decides whether a gradient is right, with rounding taken out.

`check_grad`, the search for origins, `audit`, `cross_check` and `check_layer` all call `judge`.
Whether the gradient is also accurate in its own dtypes is the question of `accuracy.py`.
"""

import dataclasses

import numpy as np

from nnlab.gradcheck.doubts import KINKS, Doubt
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.numerics import (
    Leaves,
    are_finite,
    as_float64,
    eps_of,
    largest,
    nearby,
    relative_error,
    scale_of,
    worst_error,
)
from nnlab.gradcheck.references import DIFFERENCES, compare_with_references
from nnlab.gradcheck.rounded_constants import resolution
from nnlab.gradcheck.solvers import LOOSEST_SOLVER, allow_for_solvers
from nnlab.gradcheck.verdicts import LeafCheck, mark_failed, mark_inconclusive

_OTHER_COTANGENT = -1.75  # exact in every float type of 16 bits or more
_MOST_NOISE = 1e-3  # runs that differ by more draw random numbers; less may be the order of a sum


def judge(function: FunctionUnderTest, accept_conventions: bool = False) -> list[LeafCheck]:
    """The verdict on the claimed gradient, with one row for each leaf.

    Args:
        function: The function and its gradient, at the point.
        accept_conventions: Whether a gradient on a kink passes if it equals that of autodiff.
    """
    program = function.program
    is_finite = are_finite(function.outputs)
    if not is_finite and program and program.has_endless_loop(function.point):
        blanks = map(LeafCheck, function.names, (leaf.size for leaf in function.point))
        return [mark_inconclusive(row, Doubt.ENDLESS) for row in blanks]
    rows = _with_two_cotangents(function, accept_conventions)
    rows = _within_noise(function, rows, accept_conventions)
    if any(row.doubt is Doubt.RANDOM for row in rows):
        return rows
    rows = allow_for_solvers(function, _beside_kinks(function, rows))
    return _check_forward_rules(function, rows)


def _with_two_cotangents(function: FunctionUnderTest, conventions: bool) -> list[LeafCheck]:
    """A rule that ignores its cotangent, or its sign, is right when that is 1, so try another."""
    rows = compare_with_references(function, function.claimed, conventions)
    program = function.program
    is_linear = program is not None and not program.has_rules and program.is_trusted
    if not function.code.by_jax or is_linear or any(row.verdict == "fail" for row in rows):
        return rows
    other = function.gradient(scale=_OTHER_COTANGENT)
    pairs = zip(function.claimed, other, rows, strict=True)
    if all(
        relative_error(a, b) <= function.floor / 10 or largest(a - b) <= (row.zero_within or 0) / 10
        for a, b, row in pairs
    ):
        return rows
    preface = f"with an incoming δ of {_OTHER_COTANGENT}, which a rule must multiply by, "
    return [
        dataclasses.replace(new, reason=preface + new.reason) if new.verdict == "fail" else row
        for row, new in zip(
            rows, compare_with_references(function, other, conventions), strict=True
        )
    ]


def _within_noise(
    function: FunctionUnderTest, rows: list[LeafCheck], conventions: bool
) -> list[LeafCheck]:
    """`rows` if the function repeats itself. Otherwise it is judged again, within its noise."""
    has_passed = all(row.verdict == "pass" for row in rows)
    if function.program and has_passed:
        # JAX's gradient comes from the same trace as the value, so only a new trace can tell.
        tries = 1 if function.code.by_jax else 0
    else:
        tries = 2 if function.program else 4  # two draws can agree by luck
    rounding, noise = 4 * eps_of(function.precision), 0.0
    is_random = [mark_inconclusive(row, Doubt.RANDOM) for row in rows]
    for _ in range(tries):
        again = as_float64(function.runner.value_afresh(function.point))
        noise = max(noise, worst_error(function.outputs, again))
        if noise > max(_MOST_NOISE, rounding):
            return is_random
    if noise <= rounding:
        return rows
    again, sized = function.gradient_afresh(), [r.zero_within is None for r in rows]
    first, second = (
        [g for g, s in zip(each, sized, strict=True) if s] for each in (function.claimed, again)
    )
    if (gradient_noise := worst_error(first, second)) > max(_MOST_NOISE, rounding):
        return is_random
    function.noise, function.gradient_noise = noise, gradient_noise
    return _with_two_cotangents(function, conventions)


def _beside_kinks(function: FunctionUnderTest, rows: list[LeafCheck]) -> list[LeafCheck]:
    """There is no gradient on a kink, but a rule that is wrong just beside it is wrong."""
    if not any(row.doubt in KINKS for row in rows):
        return rows
    point, distance = function.point, eps_of(function.precision) ** 0.25
    right = function.at(nearby(point, distance))
    rows = _unless_on_the_same_kink(function, rows, right.point)
    results = [compare_with_references(right, right.claimed)]
    # One element's kink must not hide another element that is wrong only where it is. The claim
    # for such an element is the same on both sides and differs in between, so it is not moved.
    left = function.gradient(nearby(point, -distance))
    stays = [
        abs(here - (a + b) / 2) > 10 * abs(a - b) + distance * abs(a).max()
        if here.shape == leaf.shape
        else np.False_
        for leaf, here, a, b in zip(point, function.claimed, right.claimed, left, strict=True)
    ]
    if any(mask.any() for mask in stays):
        partly = function.at(list(map(np.where, stays, point, right.point)))
        results.append(compare_with_references(partly, partly.claimed))

    def merge(row: LeafCheck, *beside: LeafCheck) -> LeafCheck:
        if row.verdict != "inconclusive":
            return row
        if wrong := next((other for other in beside if other.mismatch), None):
            return dataclasses.replace(wrong, reason=f"just beside a kink, {wrong.reason}")
        if beside[0].verdict == "pass":
            return dataclasses.replace(row, reason=f"{row.reason}; the gradient is right beside it")
        return row

    return [merge(*same) for same in zip(rows, *results, strict=True)]


def _unless_on_the_same_kink(
    function: FunctionUnderTest, rows: list[LeafCheck], beside: Leaves
) -> list[LeafCheck]:
    """A leaf can have a derivative of its own on a kink that it shares with others, as at a tie.

    Its failure stands only if it is still wrong when those other leaves have moved off the kink.
    """
    if not any(row.mismatch and row.reference == DIFFERENCES for row in rows):
        return rows
    choices = zip(rows, function.point, beside, strict=True)
    moved = function.at([there if row.doubt in KINKS else here for row, here, there in choices])
    return [
        mark_inconclusive(row, Doubt.KINK) if row.mismatch and again.verdict != "fail" else row
        for row, again in zip(rows, compare_with_references(moved, moved.claimed), strict=True)
    ]


def _check_forward_rules(function: FunctionUnderTest, rows: list[LeafCheck]) -> list[LeafCheck]:
    """Under differentiation a custom rule supplies the value too, which must be the function's."""
    program = function.program
    if not function.code.by_jax or (program and not program.has_rules):
        return rows
    floor = max(function.floor, resolution(program.constants_dtype) if program else 0.0)
    allowed = max(LOOSEST_SOLVER if program and program.iterates else 0, floor, 4 * function.noise)
    pairs = zip(function.outputs, function.outputs_with_gradient, strict=True)
    for k, (plain, from_rule) in enumerate(pairs):
        gaps = np.where(np.isfinite(plain), abs(from_rule - plain) - allowed * scale_of(plain), 0)
        if not (excess := largest(np.maximum(gaps, 0))) > 0:
            continue
        # A value that cancels to nothing is all rounding, and then a small move changes as much.
        moves = (nearby(function.point, sign * floor) for sign in (1, -1))
        if excess > 4 * max(largest(function.evaluate(point)[k] - plain) for point in moves):
            worst = np.nan_to_num(gaps, nan=np.inf).argmax()
            reason = (
                f"f returns {plain.flat[worst]:.10g}, but {from_rule.flat[worst]:.10g} when it is "
                "differentiated, so a custom rule's forward pass differs from its function"
            )
            return [row if row.verdict == "fail" else mark_failed(row, reason) for row in rows]
    return rows
