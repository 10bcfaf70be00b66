"""Following one NaN or infinity back through a jaxpr, to the operation that produced it.

An input is blamed only if replacing its NaNs with finite values makes the output finite. So a NaN
that `where` discards, or a mask of −∞ that `exp` turns into 0, is never blamed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from nnlab.compilation import programs
from nnlab.compilation.jaxprs import as_call, bind, equations, interpret, rewrite
from nnlab.gradcheck.jaxpr.interpreter import CALLS, loop_of
from nnlab.gradcheck.jaxpr.loops import bound_loops
from nnlab.gradcheck.jaxpr.meshes import on_one_device
from nnlab.gradcheck.jaxpr.sites import Site
from nnlab.gradcheck.numerics import unravel

Index = tuple[int, ...]
Element = tuple[int, Index]  # which of several arrays, and where in it

_MOST_PASSES = 200  # the iterations of one loop through which a NaN is followed


class Link(NamedTuple):
    """One operation that the NaN passed through.

    Attributes:
        site: The operation.
        step: The iteration of the innermost loop around it, or None.
        operands: Its operands.
        result: The result that is not finite.
        element: The index of the element of it that is being followed.
        followed: The position of the operand that passed it on, or None if it arose here.
    """

    site: Site
    step: int | None
    operands: list[Any]
    result: np.ndarray
    element: Index
    followed: int | None


def first_non_finite(arrays: Sequence[Any]) -> Element | None:
    """The first element that is not finite."""
    for i, array in enumerate(arrays):
        if (masks := _non_finite(array)).any():
            return i, unravel(int(masks.argmax()), masks.shape)
    return None


def simplify(closed: Any) -> Any:
    """A closed jaxpr with no custom rules, in the plain form that `follow_back` can enter.

    It runs on one device, has no refs and no linear solves, and its loops are bounded.
    """
    closed = on_one_device(rewrite(closed, _call_the_solver))
    if any(eqn.primitive.name == "new_ref" for eqn in equations(closed.jaxpr)):
        from jax._src.state.discharge import discharge_state  # JAX has no public way to do this

        closed = discharge_state(closed)
    return bound_loops(closed)


def follow_back(closed: Any, inputs: Sequence[Any], start: Element) -> list[Link]:
    """The operations from an element of the outputs back to where it arose, or to an input."""
    links: list[Link] = []
    _back(closed, inputs, start, (), None, links)
    return links


def _non_finite(value: Any) -> np.ndarray:
    if not jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact):
        return np.zeros(np.shape(value), bool)
    return ~np.isfinite(np.asarray(value))


def _call_the_solver(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is not primitives.linear_solve_p:
        return eqn
    counts = eqn.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    operands = [*eqn.invars[first : first + counts.solve], *eqn.invars[sum(counts) :]]
    return as_call(eqn.replace(invars=operands), eqn.params["jaxprs"].solve)


def _back(
    closed: Any, inputs: Sequence[Any], at: Element, site: Site, step: int | None, links: list[Link]
) -> Element | None:
    """Add the path through one jaxpr to `links`. Returns the input where it leaves, if it does."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = _all_values(jaxpr, [*getattr(closed, "consts", ()), *inputs])
    makers = {var: (eqn, i) for eqn in jaxpr.eqns for i, var in enumerate(eqn.outvars)}
    var, index = jaxpr.outvars[at[0]], at[1]
    while not isinstance(var, Literal) and var in makers:
        eqn, output = makers[var]
        operands = [a.val if isinstance(a, Literal) else values[a] for a in eqn.invars]
        here = (*site, eqn)
        if not _non_finite(values[var])[index]:  # compiled apart, it rounds differently
            return None
        if (found := _through(here, operands, (output, index), step, links, values[var])) is None:
            return None
        var, index = eqn.invars[found[0]], found[1]
    return next(((i, index) for i, each in enumerate(jaxpr.invars) if each is var), None)


def _all_values(jaxpr: Any, inputs: Sequence[Any]) -> dict[Any, Any]:
    """The value of every variable, from one compiled run."""
    variables = [var for eqn in jaxpr.eqns for var in eqn.outvars]

    def run(*inputs: Any) -> list[Any]:
        results: list[Any] = []

        def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            results.extend(own := bind(eqn, *operands))
            return own

        interpret(jaxpr, inputs, apply, lambda atom, _: atom.val)
        return results

    names = [*jaxpr.constvars, *jaxpr.invars, *variables]
    return dict(zip(names, [*inputs, *programs.call_compiled(run, *inputs)], strict=True))


def _through(
    site: Site, operands: list[Any], at: Element, step: int | None, links: list[Link], result: Any
) -> Element | None:
    """The element of an operand that makes this element of the result non-finite, if any."""
    eqn = site[-1]
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return _back(params[CALLS[name]], operands, at, site, step, links)
    if name == "cond" and len(params) == 1:
        found = _back(params["branches"][int(operands[0])], operands[1:], at, site, step, links)
        return found and (found[0] + 1, found[1])
    if name in ("scan", "while"):
        return _through_loop(site, operands, at, links)
    found = _by_substitution(eqn, operands, at)
    links.append(Link(site, step, operands, np.asarray(result), at[1], found and found[0]))
    return found


def _by_substitution(eqn: JaxprEqn, operands: list[Any], at: Element) -> Element | None:
    """Make every operand finite, restore them one by one, and then bisect the one to blame."""
    masks = [_non_finite(operand) for operand in operands]
    if not any(mask.any() for mask in masks):
        return None
    finite = [
        np.where(mask, np.ones((), jax.typeof(x).dtype), x) if mask.any() else x
        for x, mask in zip(operands, masks, strict=True)
    ]
    operation = programs.trace_program(functools.partial(bind, eqn), *finite)

    def passes_on(i: int, elements: np.ndarray) -> bool:
        trial = np.array(finite[i])
        trial.flat[elements] = np.asarray(operands[i]).flat[elements]
        inputs = [*finite[:i], trial, *finite[i + 1 :]]
        return bool(_non_finite(programs.run(operation, *inputs)[at[0]])[at[1]])

    suspects = [(i, np.flatnonzero(mask)) for i, mask in enumerate(masks) if mask.any()]
    if passes_on(suspects[0][0], suspects[0][1][:0]):
        return None
    # If none does it alone, as in ∞ / ∞, any of them will serve.
    i, elements = next((each for each in suspects if passes_on(*each)), suspects[0])
    if not passes_on(i, elements) and masks[i].shape == _result_shape(eqn, at) and masks[i][at[1]]:
        return i, at[1]
    while len(elements) > 1:
        lower, upper = np.array_split(elements, 2)
        elements = lower if passes_on(i, lower) else upper
    return i, unravel(int(elements[0]), masks[i].shape)


def _result_shape(eqn: JaxprEqn, at: Element) -> tuple[int, ...]:
    return getattr(eqn.outvars[at[0]].aval, "shape", ())


def _through_loop(
    site: Site, operands: list[Any], at: Element, links: list[Link]
) -> Element | None:
    """`_through` for a loop. Passes count in the order run; a scan's step is its place in `xs`."""
    eqn, loop = site[-1], loop_of(site[-1])
    consts, xs, body = operands[loop.consts], operands[loop.xs], loop.body
    passes, is_reversed = _passes(eqn, operands), eqn.params.get("reverse", False)

    def step_of(number: Any) -> Any:
        return passes - 1 - number if is_reversed else number

    def after(count: Any, consts: list[Any], carry: list[Any], xs: list[Any]) -> list[Any]:
        def one(number: Any, carry: list[Any]) -> list[Any]:
            now = (jnp.asarray(x)[step_of(number)] for x in xs)
            return jax.core.eval_jaxpr(body.jaxpr, body.consts, *consts, *carry, *now)[: len(carry)]

        return jax.lax.fori_loop(np.int32(0), count, one, carry)

    loop_inputs = consts, operands[loop.carry], xs
    program = programs.trace_program(after, np.int32(0), *loop_inputs)

    def carry_after(count: int) -> list[Any]:
        return programs.run(program, np.int32(count), *loop_inputs)

    def is_non_finite(element: Element, count: int) -> bool:
        return bool(_non_finite(carry_after(count)[element[0]])[element[1]])

    output, index = at
    count = passes
    if output >= loop.carries:
        count, index = step_of(index[0]) + 1, index[1:]
    for _ in range(_MOST_PASSES):
        # An element of the carry that stays non-finite is followed from where it began.
        if output < loop.carries:
            count = _first(count, functools.partial(is_non_finite, (output, index)))
            if not count:
                return loop.carry.start + output, index
        step = step_of(count - 1)
        inputs = [*consts, *carry_after(count - 1), *(x[step] for x in xs)]
        if (found := _back(body, inputs, (output, index), site, step, links)) is None:
            return None
        output, index, count = found[0] - len(consts), found[1], count - 1
        if output < 0:
            return loop.consts.start + found[0], index
        if output >= loop.carries:
            return loop.carry.start + output, (step, *index)
    return None


def _passes(eqn: JaxprEqn, operands: list[Any]) -> int:
    if eqn.primitive.name == "scan":
        return eqn.params["length"]
    loop, test = loop_of(eqn), eqn.params["cond_jaxpr"]

    def count(*operands: Any) -> Any:
        def call(closed: Any, consts: slice, now: list[Any]) -> list[Any]:
            return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *operands[consts], *now[1:])

        return jax.lax.while_loop(
            lambda now: call(test, slice(loop.consts.start), now)[0],
            lambda now: [now[0] + 1, *call(loop.body, loop.consts, now)],
            [np.int32(0), *operands[loop.carry]],
        )[0]

    return int(programs.call_compiled(count, *operands))


def _first(high: int, holds: Callable[[int], Any]) -> int:
    """By bisection, a count at which `holds` turns true. It must be true at `high`."""
    low = -1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
