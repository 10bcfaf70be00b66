"""Points on the boundary of each comparison that a program makes, and on both sides of it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from nnlab.compilation.jaxprs import bind, interpret
from nnlab.gradcheck.audit.modes import Modes, transform
from nnlab.gradcheck.audit.points import Point
from nnlab.gradcheck.errors import TRACE_ERRORS, describe_error
from nnlab.gradcheck.jaxpr.custom_rules import remove_rules
from nnlab.gradcheck.jaxpr.interpreter import CALLS, loop_of
from nnlab.gradcheck.numerics import are_finite, as_float64
from nnlab.gradcheck.origins.kinks import COMPARISONS

_TESTS = (*COMPARISONS, "max", "min", "abs", "sign")
_MOST_GAPS, _NEWTON_STEPS = 24, 12


def at_comparisons(
    modes: Modes, with_gradient: bool, rng: Any, untried: list[str]
) -> Iterator[tuple[str, Point]]:
    """Move the start by Newton's method until a comparison's operands differ by 0 or by ±0.05.

    The difference between the operands is called the gap. With `with_gradient`, the comparisons in
    derivative rules count too. What had to be left out is appended to `untried`.
    """
    names: list[str] = []
    start, gradient = modes.start, transform(modes.outputs, "second order", None)

    def function(*point: Any) -> Any:
        return modes.outputs(list(point)), gradient(list(point)) if with_gradient else []

    def gap_of(enters_rules: bool, point: Point, number: Any) -> Any:
        closed, gaps = jax.make_jaxpr(function)(*point), list[tuple[str, Any]]()
        _run(remove_rules(closed) if enters_rules else closed, point, gaps)
        names[:] = [name for name, _ in gaps]
        return jnp.stack([*(gap for _, gap in gaps), jnp.zeros((), float)])[number]

    for enters_rules, what in ((True, "inside rules"), (False, "outside them")):
        try:
            with_slope = jax.value_and_grad(functools.partial(gap_of, enters_rules))
            step = modes.compile(with_slope, modes.as_given(start), np.int32(0))
            step(start, np.int32(0))
            break
        except TRACE_ERRORS as error:  # such as a callback, which has no slope without its rule
            untried.append(f"comparisons {what}, since solving them raised {describe_error(error)}")
    else:
        return
    seen: set[bytes] = set()
    for number in rng.permutation(len(names)).tolist():
        if len(seen) == _MOST_GAPS:
            untried.append(f"the boundaries of comparisons after the first {_MOST_GAPS}")
            return
        boundary = _solve(step, start, number, 0.0)
        if boundary is None or (key := b"".join(leaf.tobytes() for leaf in boundary)) in seen:
            continue
        seen.add(key)
        yield f"the boundary of `{names[number]}`", boundary
        for side in (0.05, -0.05):
            if (beside := _solve(step, boundary, number, side)) is not None:
                yield f"beside the boundary of `{names[number]}`", beside


def _run(closed: Any, inputs: Sequence[Any], gaps: list[tuple[str, Any]]) -> list[Any]:
    """The outputs. Each comparison adds its name and its first element's gap to `gaps`.

    It enters every branch of a `cond`, a loop's first iteration, and a scan's last iteration.
    """

    def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in CALLS:
            return _run(eqn.params[CALLS[name]], operands, gaps)
        if name in _TESTS and jnp.issubdtype(jax.typeof(operands[0]).dtype, jnp.floating):
            gap = jnp.ravel(jnp.subtract(*operands) if len(operands) > 1 else operands[0])
            gaps.extend((name, first.astype(float)) for first in gap[:1])
        elif name == "cond":
            for branch in eqn.params["branches"]:
                _run(branch, operands[1:], gaps)
        elif name in ("scan", "while"):
            for each in _passes(eqn, operands):
                _run(loop_of(eqn).body, each, gaps)
        # A while loop has no reverse mode, so Newton's method treats its results as constants.
        return bind(eqn, *(jax.lax.stop_gradient(operands) if name == "while" else operands))

    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    return interpret(jaxpr, [*consts, *inputs], apply, lambda atom, _: atom.val)


def _passes(eqn: JaxprEqn, operands: list[Any]) -> Iterator[list[Any]]:
    """The inputs of the body in the first iteration, and for a scan also in the last."""
    loop, length = loop_of(eqn), eqn.params.get("length", 1)
    consts, carry = operands[loop.consts], operands[loop.carry]
    xs = [x[::-1] if eqn.params["reverse"] else x for x in operands[loop.xs]]
    if length:
        yield [*consts, *carry, *(x[0] for x in xs)]
    if length > 1:

        def one(carry: list[Any], now: list[Any]) -> tuple[list[Any], None]:
            body = loop.body
            return jax.core.eval_jaxpr(body.jaxpr, body.consts, *consts, *carry, *now)[
                : len(carry)
            ], None

        carry = jax.lax.scan(one, carry, [x[:-1] for x in xs], length - 1)[0]
        yield [*consts, *carry, *(x[-1] for x in xs)]


def _solve(step: Callable[..., Any], point: Point, number: int, target: float) -> Point | None:
    for _ in range(_NEWTON_STEPS):
        try:
            gap, slopes = step(point, np.int32(number))
        except TRACE_ERRORS:  # a check in f, which finds the point outside its domain
            return None
        slopes = [np.where(np.isfinite(slope), slope, 0) for slope in as_float64(slopes)]
        miss = np.float64(gap) - target
        length = miss / sum((slope**2).sum() for slope in slopes)
        moved = [x - length * slope for x, slope in zip(point, slopes, strict=True)]
        if not are_finite(moved):
            return None
        if abs(miss) < 1e-6:  # rounding lands exactly on a boundary such as x = 4
            return [np.asarray(np.round(leaf, 10)) for leaf in moved]
        point = moved
    return None
