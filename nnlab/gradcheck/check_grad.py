"""Check the gradient of any function."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

from nnlab.compilation.precision import full_precision
from nnlab.gradcheck import without_x64
from nnlab.gradcheck.accuracy import check_accuracy
from nnlab.gradcheck.allow import NEEDS_A_TRACE, STOP, check_allow, exempt
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.errors import NEEDS_CONCRETE_VALUES
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.jaxpr.tracing import TracedFunction
from nnlab.gradcheck.judge import judge
from nnlab.gradcheck.origins.origin import Origin, describe_origins
from nnlab.gradcheck.origins.search import find_origins
from nnlab.gradcheck.report import Report
from nnlab.gradcheck.user_code import UserCode, user_code
from nnlab.gradcheck.verdicts import LeafCheck, mark_failed


@dataclasses.dataclass(frozen=True, repr=False)
class GradReport(Report):
    """The outcome of `check_grad`. See `Report` for `verdict`, `reason` and `sensitivity`.

    Attributes:
        rows: One record for each leaf, with its `name`, `verdict`, `reference`, `error`,
            `sensitivity`, `error_as_given`, and its `mismatch` or `doubt`.
        notes: Remarks on how the check ran.
        precision: The dtype in which the rule was judged, which is "float64" unless some of the
            code cannot be widened.
        origins: The lines where a failure starts. The first is the one to look at.
    """

    precision: str = "float64"
    origins: Sequence[Origin] = ()

    columns: ClassVar = {
        "name": "leaf",
        "size": "size",
        "reference": "reference",
        "error": "error",
        "sensitivity": "would catch",
        "verdict": "verdict",
    }

    def summary(self) -> list[str]:
        verdict, *rest = super().summary()
        return [verdict, *describe_origins(self.origins), *rest]


def check_grad(
    f: Callable[[Any], Any],
    params: Any,
    grad: Callable[[Any], Any] | None = None,
    *,
    has_aux: bool = False,
    allow: Collection[str] = (),
) -> GradReport:
    """Check the gradient of `f` at `params`, leaf by leaf, with no tolerance to tune.

    `f` is traced at the dtypes given, and that program is run in float64 to decide whether its
    derivative rules are right. The gradient is then run as it is, to see whether it is accurate.

    Args:
        f: A JAX or NumPy function of `params` that returns a scalar, an array or a pytree.
        params: Any pytree. Leaves that are not floating point are passed over.
        grad: The gradient to check, as a function of `params`; by default JAX's. If `f` returns an
            array, `grad` returns the Jacobian or the gradient of the sum.
        has_aux: Whether `f` returns `(value, aux)`, of which only the value is checked. `grad` may
            then return `(gradient, aux)`, as `jax.grad(f, has_aux=True)` does.
        allow: The names of rules, or "stop_gradient", that depart from the gradient on purpose.
            They are exempt, and everything else is still checked.

    Returns:
        A report that prints as a table and is truthy only on a pass. After a failure, its `origins`
        give the line where the fault starts.

    Raises:
        ValueError: If `params` or the value has no floating-point leaf, or if `f` or `grad` does
            not take `params` alone.

    Examples:
        >>> import jax.numpy as jnp
        >>> check_grad(lambda x: jnp.sum(x**2), jnp.arange(3.0)).verdict
        'pass'
        >>> report = check_grad(lambda x: jnp.sum(x**2), jnp.arange(3.0), grad=lambda x: x)
        >>> report.rows[0].mismatch.cause
        'a constant factor of 0.5 (a ½, or the 2 from a square)'
    """
    allow = check_allow(allow)
    if grad is not None and allow - {STOP}:
        raise ValueError(f'with grad=, no rule of f is run, so allow can only be ["{STOP}"]')
    code = user_code(f, params, grad, has_aux)
    with full_precision():
        return check_code(code, allow)


def check_code(code: UserCode, allow: Collection[str] = ()) -> GradReport:
    """`check_grad`, for checked arguments. Call it under `full_precision`."""
    rows, notes, precision, traced = _verdicts(code, allow)
    origins, remarks = find_origins(code, traced, rows, allow)
    if any(origin.kind == "rule" for origin in origins):  # then no solver's tolerance is an excuse
        reason = "it is {:.0e} from its reference, and a rule in it is wrong"
        rows = [
            mark_failed(row, reason.format(row.error)) if row.doubt is Doubt.SOLVER else row
            for row in rows
        ]
    rows = [row for i, row in enumerate(rows) if i not in code.parameters.omitted]
    return GradReport(rows, [*notes, *remarks], precision, origins)


def _verdicts(
    code: UserCode, allow: Collection[str]
) -> tuple[list[LeafCheck], list[str], str, TracedFunction | None]:
    """The rows, the notes, the precision and the trace. The large arrays are freed on return."""
    given, traced = code, None
    if allow:
        try:
            traced = code.trace()
        except NEEDS_CONCRETE_VALUES as error:
            raise ValueError(NEEDS_A_TRACE) from error
        code = code.with_function(exempt(code, traced, allow), traced.settings)
    function = FunctionUnderTest(code)
    rows, accuracy = check_accuracy(function, judge(function))
    has_failed = any(row.verdict == "fail" for row in rows)
    if not has_failed and without_x64.hides_a_nan(given, function.program):
        narrow_rows, notes, precision, narrow_trace = _verdicts(
            without_x64.in_float32(given), allow
        )
        if any(row.verdict == "fail" for row in narrow_rows):
            return narrow_rows, [without_x64.NOTE, *notes], precision, narrow_trace
    exempted = [f"Exempt by allow: {', '.join(sorted(allow))}."] * bool(allow)
    traced = traced or (function.program.traced if function.program else None)
    return rows, [*function.notes(), *accuracy, *exempted], str(function.precision), traced
