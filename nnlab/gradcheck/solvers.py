"""Whether the tolerance of an iterative solver may explain a gradient's error.

A solver's rule gives the derivative of the exact solution, which the solver's code only approaches.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from nnlab.gradcheck.differences import largest_jump
from nnlab.gradcheck.doubts import KINKS, Doubt
from nnlab.gradcheck.errors import TRACE_ERRORS
from nnlab.gradcheck.function_under_test import LOOSE_FLOOR, FunctionUnderTest
from nnlab.gradcheck.numerics import eps_of, is_low_precision, less_saturated, norm
from nnlab.gradcheck.solver_calls import loosest_solver_call
from nnlab.gradcheck.verdicts import LeafCheck, mark_inconclusive

LOOSEST_SOLVER = 0.01  # the largest relative error that any solver's tolerance may explain
_LOOSEST_INTEGRATOR = 0.1  # the same for a rule that iterates too, as an adjoint ODE does
_ERROR_PER_JUMP = 1e4  # a slow iteration has an error of many times its last change
_ERROR_PER_TOLERANCE = 1e3  # a tolerance bounds a residual or one step, and not the result
# The rates at which the point shrinks in the search for a jump. A step size may be among its
# elements, so more could make f take too long.
_PATHS = ((1, 2), (0, 4), (0, 4))


def allow_for_solvers(function: FunctionUnderTest, rows: list[LeafCheck]) -> list[LeafCheck]:
    """`rows`, with each failure that a solver may explain made inconclusive."""
    return _allow_for_unseen_loops(function, _allow_for_traced_loops(function, rows))


def _allow_for_traced_loops(function: FunctionUnderTest, rows: list[LeafCheck]) -> list[LeafCheck]:
    if (program := function.program) is None:
        return rows
    small = [bool(row.mismatch and row.error <= LOOSEST_SOLVER) for row in rows]
    if program.rule_iterates and any(row.mismatch for row in rows):
        # An integrator's tolerance is absolute too, so it can exceed a gradient that has decayed.
        others = zip(*map(function.gradient, less_saturated(function.point)), strict=True)
        usual = (max(np.nan_to_num(list(map(norm, each)), posinf=0)) for each in others)
        small = [
            row.mismatch is not None
            and (row.error <= _LOOSEST_INTEGRATOR or row.mismatch.distance <= LOOSEST_SOLVER * size)
            for row, size in zip(rows, usual, strict=True)
        ]
    is_hidden = any(small) and program.hides_a_loop
    if not (program.iterates or is_hidden):
        return rows
    hint = "; if the jump is a solver's, tighten its tolerance"
    rows = [dataclasses.replace(r, reason=r.reason + hint) if r.doubt in KINKS else r for r in rows]
    if not any(small):
        return rows
    if is_hidden:  # such a loop cannot be run further, so it is taken to be loose
        return _excuse(rows, small, most=np.inf, most_for_a_factor=0.0)
    # What is left to converge can be many times the last iteration's change.
    changes = program.remaining_change(function.point, function.weights)
    return _excuse(rows, small, most=1e6 * max(changes), most_for_a_factor=100 * changes[0])


def _allow_for_unseen_loops(function: FunctionUnderTest, rows: list[LeafCheck]) -> list[LeafCheck]:
    """A loop that is not traced still shows in two ways.

    f passes a tolerance to some function, or it jumps wherever the number of iterations changes.
    """
    # In 16 bits, rounding makes jumps that look the same.
    if function.runner.is_transparent or is_low_precision(eps_of(function.precision)):
        return rows

    def is_small(row: LeafCheck) -> bool:
        return row.mismatch is not None and row.error <= _LOOSEST_INTEGRATOR

    if not any(map(is_small, rows)):
        return rows
    if call := loosest_solver_call(lambda: function.evaluate(function.point)):
        most = max(_ERROR_PER_TOLERANCE * call.tolerance, LOOSE_FLOOR)
        sign = f" ({call.function} ran with {call.argument}={call.tolerance:g})"
        rows = _excuse(rows, list(map(is_small, rows)), most, most / 100, sign)
    for seed, rates in enumerate(_PATHS):
        if not (errors := [row.error for row in rows if is_small(row)]):
            break
        jump = largest_jump(_along_a_path(function, seed, rates), min(errors) / _ERROR_PER_JUMP)
        if jump <= _LOOSEST_INTEGRATOR:  # a larger one belongs to the function
            rows = _excuse(rows, list(map(is_small, rows)), _ERROR_PER_JUMP * jump, 100 * jump)
    hint = ". If f runs an iterative solver, tighten its tolerance and check again"
    return [dataclasses.replace(r, reason=r.reason + hint) if is_small(r) else r for r in rows]


def _excuse(
    rows: list[LeafCheck], small: list[bool], most: float, most_for_a_factor: float, sign: str = ""
) -> list[LeafCheck]:
    """An exact factor in several elements is seldom a solver's doing, so it has its own bound."""

    def excuse(row: LeafCheck) -> LeafCheck:
        is_factor = row.size > 1 and row.mismatch is not None and row.mismatch.factor is not None
        if row.error > (most_for_a_factor if is_factor else most):
            return row
        reason = f"it is {row.error:.0e} from its reference, but {Doubt.SOLVER.value}{sign}"
        return mark_inconclusive(row, Doubt.SOLVER, reason)

    return [excuse(row) if is_small else row for row, is_small in zip(rows, small, strict=True)]


def _along_a_path(
    function: FunctionUnderTest, seed: int, rate_range: tuple[float, float]
) -> Callable[[float], float]:
    """The weighted sum of the outputs, with each element times exp(−rate · t) for a random rate.

    No element grows or changes its sign, so the path stays in most domains. Only a 0 moves out.
    """
    rng = np.random.default_rng(seed)
    rates = [rng.uniform(*rate_range, leaf.shape) for leaf in function.point]

    def value(t: float) -> float:
        pairs = zip(function.point, (np.exp(-t * rate) for rate in rates), strict=True)
        point = [np.where(leaf == 0, 1 - factor, leaf * factor) for leaf, factor in pairs]
        try:
            return float(sum(map(np.vdot, function.evaluate(point), function.weights)))
        except (*TRACE_ERRORS, ArithmeticError):  # outside its domain, f has no value
            return np.nan

    return value
