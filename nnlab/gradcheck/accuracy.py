"""Whether a gradient that is right in float64 is also accurate as it runs, in its own dtypes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.numerics import (
    Leaves,
    are_finite,
    eps_of,
    is_low_precision,
    less_saturated,
    nearby,
    norm,
    relative_error,
    typical_size,
)
from nnlab.gradcheck.rounded_constants import resolution
from nnlab.gradcheck.verdicts import Row, flag_not_finite, mark_inconclusive, pass_as_zero

NEVER_PASSES = 0.1  # a gradient with this relative error as it runs, in any dtype
_SUSPECT = 0.01  # in float32, a larger error passes only if an ulp of the point explains it,
_MAGNIFICATION = 100  # or this much of it, as large inputs to a saturated unit give


def check_accuracy(function: FunctionUnderTest, rows: list[Row]) -> tuple[list[Row], list[str]]:
    """Run the gradient as the user does. Returns the rows with that result, and a note on it."""
    dtype, program = function.runner.dtype, function.program
    if dtype == np.float64 or any(row.doubt in (Doubt.RANDOM, Doubt.ENDLESS) for row in rows):
        return rows, []
    outputs, as_given = function.as_given()
    is_finite = are_finite((*outputs, *as_given))
    if not is_finite and program and program.has_endless_loop(function.point, as_given=True):
        reason = f"in {dtype}, {Doubt.ENDLESS.value}"
        return [
            r if r.verdict == "fail" else mark_inconclusive(r, Doubt.ENDLESS, reason) for r in rows
        ], []
    rows = [
        row
        if row.verdict == "fail"
        else flag_not_finite(row, gradient, outputs, f" in {dtype}") or row
        for row, gradient in zip(rows, as_given, strict=True)
    ]

    def value_size(point: Leaves) -> float:
        return sum(map(norm, map(np.multiply, function.evaluate(point), function.weights)))

    exact, point = function.claimed, function.point
    rows = judge_rounding(rows, as_given, exact, dtype, point, function.gradient, value_size)
    least = min(resolution(dtype), resolution(np.dtype(jnp.bfloat16)))  # no constant is float8
    rows = [dataclasses.replace(row, sensitivity=max(row.sensitivity, least)) for row in rows]
    return rows, accuracy_notes(rows, dtype, "the gradient")


def judge_rounding(
    rows: Sequence[Row],
    as_given: Leaves,
    exact: Leaves,
    dtype: np.dtype,
    point: Leaves,
    gradient_at: Callable[[Leaves], Leaves],
    value_size_at: Callable[[Leaves], float],
) -> list[Row]:
    """`rows` with their `error_as_given`. One that passed is inconclusive if that is too large.

    Args:
        rows: One for each array.
        as_given: The arrays as the user's program computes them.
        exact: The arrays in float64.
        dtype: The narrowest float type of the user's program.
        point: The arguments.
        gradient_at: Gives `exact` for other arguments.
        value_size_at: Gives the size of the function's value for any arguments.
    """
    eps = eps_of(dtype)
    unavoidable = functools.cache(lambda: _unavoidable_errors(exact, point, gradient_at, eps))
    steep = functools.cache(lambda: _steep_slope(point, value_size_at))

    def if_still_zero(i: int, row: Row, rounded: np.ndarray) -> Row:
        """Terms that cancel leave their rounding. They are taken to be like the other arrays."""
        size, terms = norm(rounded), max(1.0, *(norm(array) for array in exact))
        allowed = max(row.zero_within, min(64 * eps, NEVER_PASSES) * terms)
        if size <= allowed or size <= unavoidable()[i]:
            return pass_as_zero(row, max(row.zero_within, size))
        reason = f"{Doubt.DTYPE.value}: {abs(rounded).max():.3g} in {dtype} for 0"
        return mark_inconclusive(dataclasses.replace(row, error_as_given=1.0), Doubt.DTYPE, reason)

    def one(i: int, row: Row, rounded: np.ndarray, true: np.ndarray) -> Row:
        if rounded.shape != true.shape:
            return row
        if row.zero_within is not None:
            return if_still_zero(i, row, rounded)
        row = dataclasses.replace(row, error_as_given=relative_error(rounded, true))
        miss, size = norm(rounded - true), norm(true)
        limit = NEVER_PASSES if is_low_precision(eps) else _SUSPECT
        if row.verdict != "pass" or not miss >= limit * size or not miss:
            return row
        if miss < NEVER_PASSES * size and miss <= _MAGNIFICATION * unavoidable()[i]:
            return row
        is_noise = max(miss, size if is_low_precision(eps) else size / 10) <= unavoidable()[i]
        if is_noise and size <= steep():  # an exploding gradient is all noise too, but is not zero
            return pass_as_zero(row, size + unavoidable()[i])
        worst = abs(rounded - true).argmax()
        quoted = f"{rounded.flat[worst]:.3g} in {dtype} for {true.flat[worst]:.3g}"
        reason = f"{Doubt.DTYPE.value}, by {row.error_as_given:.0%}: {quoted}"
        return mark_inconclusive(row, Doubt.DTYPE, reason)

    return [one(i, *each) for i, each in enumerate(zip(rows, as_given, exact, strict=True))]


def accuracy_notes(rows: Sequence[Row], dtype: np.dtype, name: str) -> list[str]:
    """The note that states the largest `error_as_given`, if any is known."""
    sized = (row for row in rows if row.zero_within is None)
    errors = [row.error_as_given for row in sized if np.isfinite(row.error_as_given)]
    return [f"In {dtype}, as given, {name} is {max(errors):.0e} from float64's."] if errors else []


def _steep_slope(point: Leaves, value_size_at: Callable[[Leaves], float]) -> float:
    """The slope at which the value would change by its whole size over the size of the point."""
    values = np.nan_to_num(list(map(value_size_at, [point, *less_saturated(point)])), posinf=0)
    return float(values.max()) / min(map(typical_size, point))


def _unavoidable_errors(
    exact: Leaves, point: Leaves, gradient_at: Callable[[Leaves], Leaves], eps: float
) -> np.ndarray:
    """For each array, the error that any formula has at a minimum or where a unit saturates.

    That is the effect of an ulp of the point, and an ulp of the terms that cancel.
    """

    def sizes(arrays: Leaves) -> np.ndarray:
        return np.nan_to_num(list(map(norm, arrays)), posinf=0)

    def changes(moved: Leaves) -> np.ndarray:
        return sizes([a - b for a, b in zip(gradient_at(moved), exact, strict=True)])

    noise = np.maximum(changes(nearby(point, eps)), changes(nearby(point, -eps)))
    terms = np.max([sizes(exact), *(sizes(gradient_at(p)) for p in less_saturated(point))], 0)
    # An ulp of a 16-bit type is so large that another array's size would excuse a real error.
    return 2 * (noise + eps * terms) if is_low_precision(eps) else 16 * (noise + eps * terms.max())
