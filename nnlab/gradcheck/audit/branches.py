"""Finding a special case that is right in value and wrong in its derivative.

Code often switches to a short series near a removable singularity, as in
`where(x**2 < eps, 1, sin(x) / x)`. If the series lacks a term, JAX's derivative at the point is
true to the series and far from that of the function around it. Small differences stay inside the
special case and see nothing, so here the function is looked at from outside it.
"""

from collections.abc import Callable

import numpy as np

from nnlab.gradcheck.audit.points import Point
from nnlab.gradcheck.differences import estimate
from nnlab.gradcheck.jaxpr.intermediates import record_calls
from nnlab.gradcheck.jaxpr.sites import Site, line_of, name_of
from nnlab.gradcheck.jaxpr.tracing import TracedFunction
from nnlab.gradcheck.origins.origin import Origin, origin_at
from nnlab.gradcheck.verdicts import LeafCheck, Tolerance, judge_array

FAR_STEP = 2.0**-5  # a special case that is wider than this counts as part of the function
THRESHOLDS = ("lt", "le", "gt", "ge", "max", "min")

_LEAST_ERROR = 0.02  # relative; a series may be a little off


def find(
    function: TracedFunction,
    moved: Callable[[float], Point],
    value: Callable[[float], float],
    derivative: Callable[[float], float],
    usual: float,
) -> Origin | None:
    """The comparison that switches to such a special case around t = 0, on a line of points.

    Args:
        function: The traced function, in which to look for the comparison.
        moved: Gives the point on the line at t.
        value: Gives the scalar that is differentiated, at t.
        derivative: Gives JAX's derivative of `value` at t.
        usual: The size of that derivative at an ordinary point.
    """
    here, steps = derivative(0.0), FAR_STEP * np.array([1.0, 2.0, 4.0])
    # The central difference of t · derivative(t) is the mean of the derivative on the two sides.
    around = estimate(lambda t: t * derivative(t), steps, 0.0)
    expected, error = around.values[0], around.errors[0]
    tolerance = 20 * error + _LEAST_ERROR * max(abs(expected), abs(here)) + 1e-6 * usual
    row = judge_array(
        LeafCheck("", 1), np.asarray(here), np.asarray(expected), Tolerance(tolerance)
    )
    if row.verdict != "fail" or not np.isfinite(tolerance):
        return None
    start, miss = value(0.0), abs(here - expected)
    by_differences = estimate(lambda t: value(t) - start, steps, 0.0)
    if not abs(by_differences.values[0] - expected) + by_differences.errors[0] < miss / 10:
        return None  # the function itself is not smooth from afar

    def is_outside(t: float) -> bool:
        right, left = derivative(t), derivative(-t)  # they differ if the special case has a kink
        return abs((right + left) / 2 - here) > miss / 20 and abs(right - left) < miss

    inside, outside = 1e-12, FAR_STEP
    while outside > 1.001 * inside:
        middle = (inside * outside) ** 0.5
        inside, outside = (inside, middle) if is_outside(middle) else (middle, outside)
    reason = (
        f"within about {outside:.0e} of the point, it switches to a special case whose derivative "
        f"is {here:.4g} along a direction in which the function around it has {expected:.4g}. A "
        "series there may lack a term"
    )
    switches: dict[Site, int | None] = {}
    for sign in (1, -1):
        before, after = (
            record_calls(function, moved(sign * t), lambda site: name_of(site) in THRESHOLDS)
            for t in (0.99 * inside, 1.01 * outside)
        )
        for site in (site for site in before if site in after):
            calls = zip(
                before[site].steps, before[site].operands, after[site].operands, strict=False
            )
            for step, first, second in calls:
                if (np.less(*first) != np.less(*second)).any():
                    switches.setdefault(site, step)
    if not switches:
        return None  # the derivative changes quickly there, but with no branch
    *others, last = switches
    lines = dict.fromkeys(str(line_of(site)) for site in others if line_of(site) != line_of(last))
    also = f". The comparison at {' and '.join(lines)} switches there too" * bool(lines)
    return origin_at(last, "operation", switches[last], reason + also)
