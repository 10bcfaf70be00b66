"""Comparing a claimed gradient with its references, leaf by leaf, at one point.

The sharper reference is JAX's gradient of the code without its custom rules, which the reports call
"bare autodiff". It is used where finite differences do not contradict it. Otherwise the differences
are the reference themselves.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from nnlab.gradcheck import diagnosis
from nnlab.gradcheck.chaos import allow_for_chaos
from nnlab.gradcheck.diagnosis import first_not_finite
from nnlab.gradcheck.directional import DirectionalDerivatives
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.groups import check_in_groups
from nnlab.gradcheck.jacobian_entry import quote_one_entry
from nnlab.gradcheck.numerics import (
    Leaves,
    eps_of,
    is_low_precision,
    largest,
    less_saturated,
    nearby,
    norm,
    relative_error,
)
from nnlab.gradcheck.rounded_constants import allow_for_rounded_constants
from nnlab.gradcheck.verdicts import (
    WORST_SENSITIVITY,
    LeafCheck,
    Tolerance,
    flag_not_finite,
    judge_array,
    mark_failed,
    mark_inconclusive,
    mark_wrong,
    pass_as_zero,
    pass_if_sensitive,
)

AUTODIFF, DIFFERENCES = "bare autodiff", "differences"


def compare_with_references(
    function: FunctionUnderTest, claimed: Leaves, accept_conventions: bool = False
) -> list[LeafCheck]:
    """One row for each leaf of `claimed`, a gradient at the function's point.

    With `accept_conventions`, a gradient on a kink passes if it equals that of autodiff.
    """
    comparison = _Comparison(function, claimed, accept_conventions)
    rows = comparison.rows()
    rows = allow_for_chaos(function, rows, [row.reference == DIFFERENCES for row in rows])
    rows = allow_for_rounded_constants(function, rows, claimed, comparison.autodiff)
    return [comparison.explain(i, row) for i, row in enumerate(rows)]


class _Comparison:
    """The references at one point, each computed when it is first needed."""

    def __init__(self, function: FunctionUnderTest, claimed: Leaves, conventions: bool) -> None:
        self._function, self._claimed, self._accept_conventions = function, claimed, conventions
        self._eps, self._floor = eps_of(function.precision), function.floor
        self._steps: dict[int, float] = {}  # of the leaves that differences found wrong
        self._instability: dict[tuple[bool, float], list[float]] = {}
        # If there is no rule to remove, JAX's gradient would be its own reference.
        program = function.program
        is_independent = program is not None and (program.has_rules or not function.code.by_jax)
        self.autodiff = function.autodiff(function.point) if is_independent else None
        self._is_trusted = self.autodiff is not None and program is not None and program.is_trusted

    def rows(self) -> list[LeafCheck]:
        """The verdict on each leaf."""
        function = self._function
        first = self.autodiff or self._claimed  # what the differences are asked about first
        is_zero: Callable[[int], bool] = self._is_zero if function.program else lambda i: False
        in_groups = check_in_groups(function, first, is_zero, 1 if self._is_trusted else 2)
        derivatives_by, rows, unused = function.leaf_derivatives(), [], {}
        for i, (name, claimed) in enumerate(zip(function.names, self._claimed, strict=True)):
            blank = LeafCheck(name, claimed.size)
            if row := self._malformed(blank, i):
                rows.append(row)
                continue
            derivatives = derivatives_by(i)
            derivatives.known = (first[i], in_groups[i]) if i in in_groups else None
            row = self._by_autodiff(blank, i, derivatives)
            # Autodiff cannot confirm a rule that stays in the code, such as a library primitive's.
            if row is None or (row.verdict == "pass" and not self._is_trusted):
                row = self._by_differences(blank, i, derivatives)
                if row.doubt in (Doubt.FLAT, Doubt.ROUNDING) and self._is_zero(i):
                    unused[i] = derivatives.check(claimed).bound
            rows.append(row)
        # If no leaf passes, a function that does not change may just be too coarse to show it.
        has_a_pass = any(row.verdict == "pass" for row in rows)
        if has_a_pass or any(function.term_sizes) or not any(y.any() for y in function.outputs):
            for i, bound in unused.items():
                rows[i] = pass_as_zero(dataclasses.replace(rows[i], error=0.0), bound)
        return rows

    def explain(self, i: int, row: LeafCheck) -> LeafCheck:
        """`row`, with its mismatch in terms of one output, and of the mesh if that explains it."""
        if row.mismatch is None:
            return row
        function = self._function
        mismatch = quote_one_entry(function, i, row.mismatch, self._steps.get(i))
        if function.program:
            mismatch = diagnosis.blame_collective(mismatch, function.program.mesh_axes)
        return mark_wrong(row, mismatch, row.sensitivity)

    def _malformed(self, row: LeafCheck, i: int) -> LeafCheck | None:
        function, claimed = self._function, self._claimed[i]
        if i in function.code.parameters.omitted:
            return pass_as_zero(row, np.inf)
        if claimed.shape != (shape := function.point[i].shape):
            cause = ". Likely cause: the gradient is transposed" * (claimed.shape == shape[::-1])
            return mark_failed(row, f"the gradient has shape {claimed.shape}, not {shape}{cause}")
        if (size := largest(function.imaginary[i])) > self._floor * largest(claimed):
            reason = f"the gradient has an imaginary part of {size:.3g}"
            return mark_failed(row, f"{reason}, but f and this leaf are real")
        return flag_not_finite(row, claimed, function.outputs)

    def _by_autodiff(
        self, row: LeafCheck, i: int, derivatives: DirectionalDerivatives
    ) -> LeafCheck | None:
        """The verdict against autodiff, or None if it is left to the differences."""
        if self.autodiff is None or first_not_finite(self.autodiff[i]):
            return None
        claimed, reference = self._claimed[i], self.autodiff[i]
        terms = 16 * self._eps * self._function.term_sizes[i]
        result = derivatives.check(reference, terms * reference.size**0.5, directions=1)
        is_singular = result.doubt in (Doubt.KINK, Doubt.EDGE)
        if result.verdict == "fail" or (is_singular and not self._accept_conventions):
            return None
        noise = (0.0, 0.0) if is_singular or terms else self._noise[i]
        tolerance = Tolerance(
            self._floor * norm(reference) + noise[0] + terms * reference.size**0.5,
            self._floor * largest(reference) + noise[1] + terms,
        )
        row = dataclasses.replace(row, reference=AUTODIFF)
        row = judge_array(row, claimed, reference, tolerance, derivatives.point)
        if row.verdict == "fail":
            return None if is_singular else self._unless_hidden_rounding(row, i, derivatives)

        row = dataclasses.replace(row, numerical_error=result.error)
        if not reference.any() and not terms:  # that may be underflow, which differences bound
            return pass_as_zero(row, 0.0 if is_singular else result.bound)
        if row.verdict != "pass" or tolerance.element > derivatives.loosest * largest(reference):
            if is_low_precision(self._eps):
                return None
            if terms:  # all that is left of the terms is rounding
                return pass_as_zero(row, norm(reference) + 2 * tolerance.norm)
            is_zero = derivatives.known and result.sensitivity == np.inf
            return pass_as_zero(row, result.bound) if is_zero else None
        if not (result.took_one_step or terms):  # rounding could excuse a miss, as it does below
            hidden = 1.25 * self._hidden_rounding * reference.size**0.5 / norm(reference)
            worst = min(row.sensitivity + hidden, result.sensitivity, WORST_SENSITIVITY)
            return pass_if_sensitive(row, max(row.sensitivity, worst))
        return row

    def _unless_hidden_rounding(
        self, row: LeafCheck, i: int, derivatives: DirectionalDerivatives
    ) -> LeafCheck | None:
        """A failure against autodiff, unless autodiff may be the less accurate of the two."""
        assert self.autodiff is not None
        claimed, reference = self._claimed[i], self.autodiff[i]
        if derivatives.known:
            return row
        may_cancel = not derivatives.check(reference, directions=1).took_one_step
        limit = self._floor * largest(reference) + self._noise[i][1]
        is_slight = may_cancel and largest(claimed - reference) <= limit + self._hidden_rounding
        result = derivatives.check(claimed, directions=2 if is_slight else 1)
        if is_slight and result.verdict != "fail":
            return None
        return dataclasses.replace(row, numerical_error=result.error)

    def _by_differences(
        self, row: LeafCheck, i: int, derivatives: DirectionalDerivatives
    ) -> LeafCheck:
        claimed = self._claimed[i]
        slack = 16 * self._eps * self._function.term_sizes[i] * claimed.size**0.5
        result, units = derivatives.check(claimed, slack), np.ones(())
        if result.doubt is Doubt.EDGE:  # steps of one size can carry a tiny element out of bounds
            derivatives, units = derivatives.relative()
            result = derivatives.check(claimed * units)
        errors = {"error": result.error, "numerical_error": result.error}
        row = dataclasses.replace(row, reference=DIFFERENCES, **errors)  # type: ignore[arg-type]
        if result.doubt:
            return mark_inconclusive(row, result.doubt)
        if result.verdict == "fail":
            is_plain = not units.ndim or bool((units == 1).all())
            found = diagnosis.against_differences(
                claimed * units, derivatives, result.step, is_plain
            )
            unit = float(np.broadcast_to(units, claimed.shape)[found.index])
            self._steps[i] = result.step * unit
            scaled = {k: getattr(found, k) / unit for k in ("value", "expected", "distance")}
            return mark_wrong(row, dataclasses.replace(found, **scaled), result.sensitivity)
        if result.sensitivity == np.inf:
            return pass_as_zero(row, result.bound / units.min() + norm(claimed))
        return pass_if_sensitive(row, result.sensitivity)

    @functools.cached_property
    def _noise(self) -> list[tuple[float, float]]:
        """For each leaf, the rounding error of autodiff: in its norm, and in any one element.

        Moving the point by a few ulps shows the rounding, and also the jump at a kink.
        """
        assert self.autodiff is not None
        ulps = 1 if is_low_precision(self._eps) else 4  # in 16 bits, more would measure curvature
        found = np.zeros((len(self.autodiff), 2))
        for sign in (1, -1):
            moved = self._function.autodiff(nearby(self._function.point, sign * ulps * self._eps))
            changes = (a - b for a, b in zip(moved or self.autodiff, self.autodiff, strict=True))
            found = np.fmax(found, [(norm(change), largest(change)) for change in changes])
            del moved
        return [(a, b) for a, b in max(ulps, 2) * found]

    @functools.cached_property
    def _hidden_rounding(self) -> float:
        """Rounding that no small move shows: an ulp of terms that cancel, as in 1 − tanh²."""
        others = map(self._function.autodiff, less_saturated(self._function.point))
        sizes = [largest(leaf) for leaf in self.autodiff or ()]
        sizes += (largest(leaf) for gradient in others for leaf in gradient or ())
        return 64 * self._eps * max((size for size in sizes if size < np.inf), default=0.0)

    def _is_zero(self, i: int) -> bool:
        """Whether a leaf is unused or cancels out, as the claimed gradient says it does."""
        function, claimed = self._function, self._claimed[i]
        if claimed.any() and not self._is_only_noise(i, of_autodiff=False):
            return False
        if function.program and function.code.by_jax and not function.program.has_rules:
            return True  # the claimed gradient is autodiff's
        # Fused code may round a maximum and its operand apart, and autodiff then divides by 0.
        if self.autodiff is not None and not first_not_finite(self.autodiff[i]):
            return not self.autodiff[i].any() or self._is_only_noise(i, of_autodiff=True)
        if claimed.any() or not any(y.any() for y in function.outputs):
            return True
        with_nan = [leaf * np.nan if j == i else leaf for j, leaf in enumerate(function.point)]
        try:
            return all(map(np.array_equal, function.evaluate(with_nan), function.outputs))
        except (ArithmeticError, ValueError):  # the function looked at the NaN, so it uses the leaf
            return False

    def _is_only_noise(self, i: int, of_autodiff: bool) -> bool:
        """Whether a tiny move changes a gradient wholly, as it does what is left of cancellation.

        Such noise is a few ulps, so it can be the same at two points by luck. Four are tried.
        """
        function = self._function
        here = self.autodiff if of_autodiff and self.autodiff else self._claimed
        for by in (1, -1, 0.6, -0.6):
            if (of_autodiff, by) not in self._instability:
                point = nearby(function.point, by * min(1e3 * self._eps, 0.01))
                there = (function.autodiff if of_autodiff else function.gradient)(point) or here
                self._instability[of_autodiff, by] = [
                    relative_error(a, b) if a.shape == b.shape else 0.0
                    for a, b in zip(here, there, strict=True)
                ]
                del point, there
            if not self._instability[of_autodiff, by][i] <= 0.1:
                return True
        return False
