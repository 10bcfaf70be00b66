"""Compare a function's outputs and gradients with those of a reference, up to rounding."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from nnlab.compilation.precision import full_precision
from nnlab.gradcheck.accuracy import NEVER_PASSES
from nnlab.gradcheck.check_grad import check_code
from nnlab.gradcheck.diagnosis import blame_collective, first_not_finite
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.errors import TRACE_ERRORS, describe_error
from nnlab.gradcheck.integer_outputs import integer_outputs
from nnlab.gradcheck.jaxpr.primitives import lacks_a_rule
from nnlab.gradcheck.numerics import (
    Leaves,
    as_float64,
    eps_of,
    is_fill,
    is_low_precision,
    norm,
    random_weights,
    ratio,
)
from nnlab.gradcheck.origins import differs
from nnlab.gradcheck.origins.origin import Origin, describe_origins, origin_at
from nnlab.gradcheck.origins.search import guard
from nnlab.gradcheck.report import Report
from nnlab.gradcheck.rounding_tolerance import rounding_tolerance, wrong_region
from nnlab.gradcheck.runners import make_runner
from nnlab.gradcheck.traced_program import TracedProgram
from nnlab.gradcheck.true_values import arrays_of, truth_and_rounding
from nnlab.gradcheck.user_code import UserCode, check_function, user_code
from nnlab.gradcheck.verdicts import (
    LeafCheck,
    Tolerance,
    flag_not_finite,
    judge_array,
    mark_failed,
    mark_inconclusive,
    pass_as_zero,
)


@dataclasses.dataclass(frozen=True)
class ArrayComparison(LeafCheck):
    """The verdict on one output or gradient. It has the fields of `LeafCheck`, and these.

    Attributes:
        rounding: The reference's own relative error in the dtypes given.
        region: If only part of the array is wrong, that part as an index, such as "[0, 32:64, :]".
    """

    rounding: float = np.nan
    region: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class CompareReport(Report):
    """The outcome of `compare`. See `Report` for `verdict`, `reason` and `sensitivity`.

    Attributes:
        rows: One record for each output and for the gradient by each leaf, with its `name`,
            `verdict`, `error`, the reference's own `rounding` error, and the wrong `region`.
        notes: Remarks on how the comparison ran.
        origins: The lines where a failure starts. The first is the one to look at.
    """

    origins: Sequence[Origin] = ()

    columns: ClassVar = {
        "name": "array",
        "size": "size",
        "error": "error",
        "rounding": "reference's rounding",
        "sensitivity": "would catch",
        "verdict": "verdict",
    }

    def summary(self) -> list[str]:
        verdict, *rest = super().summary()
        rest = [line.replace("The gradient is zero", "The array is zero") for line in rest]
        return [verdict, *describe_origins(self.origins), *rest]


def compare(f: Callable[[Any], Any], reference: Callable[[Any], Any], params: Any) -> CompareReport:
    """Check that `f` has the outputs and the gradients of `reference`, up to rounding.

    `f` runs exactly as it is given. `reference` runs in float64 for the true values, and in the
    dtypes given to measure how much rounding error is to be expected.

    Args:
        f: A JAX function of `params`, such as a kernel or a port.
        reference: A plain JAX function that should compute the same. For PyTorch code, pass
            `from_torch(function)`.
        params: Any pytree. Leaves that are not floating point are passed over.

    Returns:
        A report with one row for each output and each leaf's gradient, which is truthy only on a
        pass. A failure says which rows or blocks are wrong, and its `origins` give the line where
        the two functions first differ.

    Raises:
        ValueError: If the two functions return different numbers or shapes of arrays.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> x = jnp.linspace(-3, 3, 50)
        >>> compare(jax.nn.silu, lambda x: x / (1 + jnp.exp(-x)), x).verdict
        'pass'
        >>> compare(jax.nn.gelu, lambda x: jax.nn.gelu(x, approximate=False), x).failures
        ['output', 'gradient']
    """
    check_function("reference", reference)
    code, reference_code = user_code(f, params, None), UserCode(reference, params)
    with full_precision():
        comparison = _Comparison(code, reference_code)
        rows = comparison.rows()
        origins, remarks = comparison.origins(rows)
    return CompareReport(rows, [*comparison.notes, *remarks], origins)


class _Comparison:
    """The two functions. Their arrays are the outputs, and then the gradients."""

    def __init__(self, code: UserCode, reference_code: UserCode) -> None:
        self._code, self._reference_code, self.notes = code, reference_code, list[str]()
        self._f, self._reference = make_runner(code), make_runner(reference_code)
        self._point = self._f.point
        self._outputs = self._f.value_as_given(self._point)
        expected = self._reference.value_as_given(self._point)
        _check_outputs(code, reference_code, self._outputs, expected)
        own, true = integer_outputs(code, self._f), integer_outputs(reference_code, self._reference)
        self._integers = {path: (own[path], true[path]) for path in own if path in true}
        if skipped := [f"output{p}" for p in code.other_outputs if p not in self._integers]:
            self.notes.append(f"These were not compared: {', '.join(skipped)}.")
        pairs = zip(random_weights(self._outputs), expected, strict=True)
        self._weights: Leaves | None = as_float64([weight.astype(y.dtype) for weight, y in pairs])
        dtypes = [*self._f.given, self._reference.dtype, *(y.dtype for y in self._outputs)]
        if not (self._f.is_transparent and self._reference.is_transparent):
            dtypes.append(np.dtype(np.float32))  # such code often casts to float32 inside
        self._dtype = max(dtypes, key=eps_of)
        if not self._is_differentiable():
            self._weights = None

    def rows(self) -> list[LeafCheck]:
        """The verdict on each array."""
        names = [f"output{path}{part and '.' + part}" for path, part in self._code.labels]
        if self._weights is not None:
            names += [f"gradient{name}" for name in self._code.parameters.names]
        found = arrays_of(self._f, self._point, self._weights, as_given=True)
        try:
            truth, rounding = truth_and_rounding(
                self._reference_code, self._reference, self._point, self._weights, self._dtype
            )
        except ValueError as error:
            if not isinstance(error.__cause__, jax.errors.JAXTypeError):
                raise
            raise ValueError(
                "JAX cannot differentiate reference; write it in jax.numpy, or use from_torch"
            ) from error.__cause__
        widened: list[np.ndarray] = []

        def in_float64(i: int) -> np.ndarray | None:
            if isinstance(self._f, TracedProgram) and not widened:
                widened.extend(arrays_of(self._f, self._point, self._weights))
            return widened[i] if widened and self._f.precision == np.float64 else None

        rows: list[LeafCheck] = []
        for i, (name, errors) in enumerate(zip(names, zip(*rounding, strict=True), strict=True)):
            row = ArrayComparison(name, truth[i].size, reference="reference")
            # Under differentiation a custom rule supplies the value, so an output has two forms.
            forms = [*as_float64(self._outputs[i : i + 1]), found[i]]
            # A mask's fill is judged apart, or its size would hide any error beside it.
            fill = is_fill(truth[i])
            judged = [
                self._judge(row, part, a, truth[i], errors, functools.partial(in_float64, i))
                for a in forms
                for part in ([~fill, fill] if fill.any() else [~fill])
            ]
            rows.append(next((each for each in judged if each.verdict != "pass"), judged[0]))
        return rows + [_judge_integers(path, *pair) for path, pair in self._integers.items()]

    def origins(self, rows: Sequence[LeafCheck]) -> tuple[list[Origin], list[str]]:
        """Where the first failure starts, and notes on what could not be searched."""
        if not (failed := [row for row in rows if row.verdict == "fail"]):
            is_narrower = eps_of(self._f.dtype) > eps_of(self._dtype)
            if is_narrower and isinstance(self._f, TracedProgram) and not Report(rows):
                reason = f"from here on it computes in {self._f.dtype}, and the reference does not"
                return [origin_at(self._f.narrowest_site, "differs", None, reason)], []
            return [], []
        if not (isinstance(self._f, TracedProgram) and isinstance(self._reference, TracedProgram)):
            return [], ["No origin: that needs two functions that JAX can trace."]
        f, reference = self._f, self._reference
        if failed[0].name.startswith("output") and failed[0].mismatch:
            found = guard(lambda: differs.find(f.traced, reference.traced, self._point))
            if found[0] or not f.has_rules:
                return found
        # The outputs agree, so one of the two gradients is not that of its own function.
        for code, note in (
            (self._code, []),
            (self._reference_code, ["The fault is the reference's."]),
        ):
            if origins := check_code(code).origins:
                return list(origins), note
        if first := guard(lambda: differs.find(f.traced, reference.traced, self._point))[0]:
            return first, []
        return [], ["No origin: each function's gradient is right for that function."]

    def _judge(
        self,
        row: ArrayComparison,
        part: np.ndarray,
        found: np.ndarray,
        truth: np.ndarray,
        rounding: Sequence[np.ndarray],
        in_float64: Callable[[], np.ndarray | None],
    ) -> LeafCheck:
        """The verdict on the elements that `part` selects."""
        counts = part & ~(np.isinf(truth) & (found == truth))
        found, truth, *rounding = (np.where(counts, a, 0) for a in (found, truth, *rounding))
        if where := first_not_finite(truth):
            return mark_inconclusive(row, Doubt.NOT_FINITE, f"the reference is not finite: {where}")
        if flagged := flag_not_finite(row, found, [], name="it"):
            return flagged
        eps = eps_of(self._dtype)
        tolerance = rounding_tolerance(truth, rounding, eps)
        row = dataclasses.replace(row, rounding=ratio(norm(rounding[0]), norm(truth)))
        strict = _judge_or_zero(row, found, truth, tolerance)
        if strict.mismatch is None:
            return strict

        # Another order of operations can round more than the reference's does.
        wide, cause = in_float64(), ""
        if wide is None:
            doubled = Tolerance(*(2 * bound for bound in tolerance))
            if _judge_or_zero(row, found, truth, doubled).verdict != "fail":
                reason = f"it is {strict.error:.0e} off, a little more than rounding should explain"
                return mark_inconclusive(strict, Doubt.ROUNDING, reason)
        elif self._agrees(row, np.where(counts, wide, 0), truth, rounding):
            loose = Tolerance(tolerance.norm * (2 if is_low_precision(eps) else 8))
            if (again := _judge_or_zero(row, found, truth, loose)).verdict == "pass":
                return again
            own = self._f.dtype
            if eps_of(own) > eps and strict.error < min(8 * eps_of(own), NEVER_PASSES):
                reason = (
                    f"f agrees in float64, but is {strict.error:.0e} off since it computes in "
                    f"{own}. If that is on purpose, make the reference compute in {own} too"
                )
                return mark_inconclusive(strict, Doubt.DTYPE, reason)
            cause = f"rounding, since f agrees in float64; it computes in {own}"
        mismatch = dataclasses.replace(
            strict.mismatch,
            cause=cause or (strict.mismatch.cause or "").replace("the gradient", "it") or None,
        )
        if isinstance(self._f, TracedProgram):
            mismatch = blame_collective(mismatch, self._f.mesh_axes)
        region = wrong_region(found - truth, tolerance)
        where = f"the wrong elements are in {region}: " if region else ""
        strict = dataclasses.replace(strict, mismatch=mismatch, region=region)
        return mark_failed(strict, f"{where}{mismatch}")

    def _agrees(self, row: Any, wide: np.ndarray, truth: np.ndarray, rounding: Leaves) -> bool:
        """Whether f's array in float64 is right, but for the rounding of f's constants."""
        assert isinstance(self._f, TracedProgram)
        eps = max(eps_of(self._dtype), eps_of(self._f.literals_dtype))
        tolerance = rounding_tolerance(truth, rounding, eps)
        return _judge_or_zero(row, wide, truth, tolerance).verdict != "fail"

    def _is_differentiable(self) -> bool:
        """A kernel with no backward rule yet has only outputs to compare."""
        try:
            arrays_of(self._f, self._point, self._weights, as_given=True)
        except TRACE_ERRORS as error:
            if not (
                isinstance(self._f, TracedProgram) and lacks_a_rule(self._f.traced.closed.jaxpr)
            ):
                raise
            why = describe_error(error)
            self.notes.append(f"Only outputs were compared, since f has no gradient: {why}.")
            return False
        return True


def _judge_integers(path: str, found: np.ndarray, truth: np.ndarray) -> LeafCheck:
    """Integers that differ never pass. They do not fail, since rounding can flip an argmax."""
    row = ArrayComparison(f"output{path}", truth.size, reference="reference")
    if found.shape != truth.shape:
        raise ValueError(f"{row.name} has shape {found.shape} in f, but {truth.shape} in reference")
    if count := np.count_nonzero(found != truth):
        reason = f"{count} of {truth.size} elements differ; that is a fault unless they are ties"
        return mark_inconclusive(row, Doubt.KINK, reason)
    return dataclasses.replace(row, verdict="pass", error=0.0, sensitivity=0.0)


def _judge_or_zero(row: Any, found: np.ndarray, truth: np.ndarray, tolerance: Tolerance) -> Any:
    """An array that is nothing but rounding error has no relative error."""
    row = judge_array(row, found, truth, tolerance)
    if row.verdict != "fail" and norm(truth) <= 1e-3 * tolerance.norm:
        return pass_as_zero(row, 2 * tolerance.norm)
    if row.verdict != "fail" and row.error >= NEVER_PASSES:
        reason = f"it is {row.error:.0%} off, but rounding makes the reference as inaccurate"
        return mark_inconclusive(row, Doubt.DTYPE, reason)
    return row


def _check_outputs(
    code: UserCode, reference_code: UserCode, outputs: Sequence[Any], expected: Sequence[Any]
) -> None:
    paths = [
        list(dict.fromkeys(path for path, _ in each.labels)) for each in (code, reference_code)
    ]
    if len(paths[0]) > 1 and paths[0] != paths[1]:
        raise ValueError(
            f"f returns float arrays at {paths[0]}, but reference at {paths[1]}; give both results "
            "the same structure"
        )
    shapes = [[np.shape(y) for y in each] for each in (outputs, expected)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"f returns float arrays of shapes {shapes[0]}, but reference returns {shapes[1]}"
        )
    if not outputs:
        raise ValueError("f returned no floating-point array, so there is nothing to compare")
