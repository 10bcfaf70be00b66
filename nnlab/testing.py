"""Checks as assertions, with the whole report in the failure's message."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax

from nnlab._support.arrays import Params, Shape
from nnlab.gradcheck.audit.audit import audit
from nnlab.gradcheck.audit.report import AuditReport
from nnlab.gradcheck.check_grad import check_grad
from nnlab.gradcheck.judge import GradReport
from nnlab.gradcheck.report import Report
from nnlab.layers.base import Layer
from nnlab.networks.objective import Objective
from nnlab.studies.check_layer import LayerReport, check_layer
from nnlab.studies.cross_check import CrossReport, cross_check

__all__ = ["assert_audit", "assert_cross_check", "assert_grad", "assert_layer"]
__tracebackhide__ = True  # pytest then points at the user's line

_Report = TypeVar("_Report", bound=Report)


def assert_grad(
    f: Callable[[Any], Any],
    params: Any,
    grad: Callable[[Any], Any] | None = None,
    *,
    allow: Collection[str] = (),
) -> GradReport:
    """Raise AssertionError unless `check_grad` passes. An inconclusive check does not."""
    return _passed(check_grad(f, params, grad, allow=allow))


def assert_audit(f: Callable[[Any], Any], params: Any, **options: Any) -> AuditReport:
    """Raise AssertionError unless `audit`, with these options, passes."""
    return _passed(audit(f, params, **options))


def assert_layer(layer: Layer, in_shape: Shape, x: Any = None) -> LayerReport:
    """Raise AssertionError unless `check_layer` passes."""
    return _passed(check_layer(layer, in_shape, x))


def assert_cross_check(
    objective: Objective,
    params: Params,
    x: Any,
    y: Any,
    key: jax.Array | None = None,
    *,
    weights: Any = None,
) -> CrossReport:
    """Raise AssertionError unless `cross_check` passes."""
    return _passed(cross_check(objective, params, x, y, key, weights=weights))


def _passed(report: _Report) -> _Report:
    if not report:
        raise AssertionError(f"the gradient check did not pass\n{report}")
    return report
