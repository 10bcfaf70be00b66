"""Checks as assertions, with the whole report in the failure's message."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax

from nnlab._support.arrays import Params
from nnlab.gradcheck.audit.audit import audit
from nnlab.gradcheck.audit.report import AuditReport
from nnlab.gradcheck.check_grad import GradReport, check_grad
from nnlab.gradcheck.compare import CompareReport, compare
from nnlab.gradcheck.report import Report
from nnlab.layers.base import Layer
from nnlab.layers.shapes import Shapes
from nnlab.networks.objective import Objective
from nnlab.studies.check_layer import LayerReport, check_layer
from nnlab.studies.cross_check import CrossReport, cross_check

__all__ = ["assert_audit", "assert_compare", "assert_cross_check", "assert_grad", "assert_layer"]
__tracebackhide__ = True  # pytest then points at the user's line

_Report = TypeVar("_Report", bound=Report)


def assert_grad(
    f: Callable[[Any], Any],
    params: Any,
    grad: Callable[[Any], Any] | None = None,
    *,
    has_aux: bool = False,
    allow: Collection[str] = (),
) -> GradReport:
    """Assert that `check_grad` passes.

    Args:
        f: A JAX or NumPy function of `params`.
        params: Any pytree.
        grad: The gradient to check, as a function of `params`; by default JAX's.
        has_aux: Whether `f` returns `(value, aux)`, of which only the value is checked.
        allow: The names of rules, or "stop_gradient", that depart from the gradient on purpose.

    Returns:
        The report.

    Raises:
        AssertionError: If the check fails or is inconclusive.
    """
    return _require_pass(check_grad(f, params, grad, has_aux=has_aux, allow=allow))


def assert_compare(
    f: Callable[[Any], Any], reference: Callable[[Any], Any], params: Any
) -> CompareReport:
    """Assert that `compare` passes.

    Args:
        f: A JAX function of `params`, such as a kernel or a port.
        reference: A plain function that should compute the same.
        params: Any pytree.

    Returns:
        The report.

    Raises:
        AssertionError: If the comparison fails or is inconclusive.
    """
    return _require_pass(compare(f, reference, params))


def assert_audit(f: Callable[[Any], Any], params: Any, **options: Any) -> AuditReport:
    """Assert that `audit` passes.

    Args:
        f: A JAX function of `params`.
        params: The starting point, as any pytree.
        **options: The keyword arguments of `audit`, such as `domain` and `seconds`.

    Returns:
        The report.

    Raises:
        AssertionError: If the audit has a finding or is inconclusive.
    """
    return _require_pass(audit(f, params, **options))


def assert_layer(layer: Layer, in_shape: Shapes, x: Any = None) -> LayerReport:
    """Assert that `check_layer` passes.

    Args:
        layer: The layer, or a container.
        in_shape: The shape of one example's input, or a dict of shapes.
        x: For a layer that accepts only some inputs, a batch to use. It may be `Padded`.

    Returns:
        The report.

    Raises:
        AssertionError: If the check fails or is inconclusive.
    """
    return _require_pass(check_layer(layer, in_shape, x))


def assert_cross_check(
    objective: Objective,
    params: Params,
    x: Any,
    y: Any,
    key: jax.Array | None = None,
    *,
    weights: Any = None,
) -> CrossReport:
    """Assert that `cross_check` passes.

    Args:
        objective: The network and its loss.
        params: The network's parameters.
        x: A batch of inputs, as `Objective.value` takes them.
        y: Their targets.
        key: A random key. Without one, the network is checked at inference and in training.
        weights: The weight of each example or position, if they are not all 1.

    Returns:
        The report.

    Raises:
        AssertionError: If the check fails or is inconclusive.
    """
    return _require_pass(cross_check(objective, params, x, y, key, weights=weights))


def _require_pass(report: _Report) -> _Report:
    if not report:
        raise AssertionError(f"the gradient check did not pass\n{report}")
    return report
