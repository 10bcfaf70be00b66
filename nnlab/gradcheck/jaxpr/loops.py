"""Bounding a program's while loops, and running them for one iteration more."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from nnlab.compilation.jaxprs import as_call, equations, rewrite
from nnlab.gradcheck.jaxpr.dtypes import is_float
from nnlab.gradcheck.jaxpr.interpreter import loop_of, where_leading

# Every loop may run the lower number of iterations, and a cheap one up to the higher.
FEWEST_ITERATIONS, MOST_ITERATIONS = 20_000, 1_000_000
_MOST_ELEMENTS = 1 << 28  # past the lower number, a loop stops once it has computed so many
_DRAWS = primitives.random_bits_p, primitives.random_gamma_p, primitives.threefry2x32_p


def count_while_loops(jaxpr: Jaxpr) -> int:
    """The number of its loops whose iterations depend on its values."""
    return sum(eqn.primitive is primitives.while_p for eqn in equations(jaxpr))


def bound_loops(jaxpr: Any, most: int = MOST_ITERATIONS, mark_with_nan: bool = True) -> Any:
    """The jaxpr with a limit on each while loop. A loop that reaches it returns NaN by default."""
    return rewrite(jaxpr, functools.partial(_change, most=most, mark_with_nan=mark_with_nan))


def add_one_iteration(jaxpr: Any) -> Any:
    """The jaxpr with each while loop's body run once more after the loop has ended."""

    def change(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive is not primitives.while_p:
            return eqn
        loop = loop_of(eqn)
        if any(inner.primitive in _DRAWS for inner in equations(loop.body.jaxpr)):
            return eqn  # a rejection sampler does not converge to anything

        def longer(*operands: Any) -> Any:
            carry = eqn.primitive.bind(*operands, **eqn.params)
            return jaxpr_as_fun(loop.body)(*operands[loop.consts], *carry)

        return _replace(eqn, longer)

    return rewrite(jaxpr, change)


def _replace(eqn: JaxprEqn, function: Any) -> JaxprEqn:
    with eqn.ctx.manager:
        return as_call(eqn, jax.make_jaxpr(function)(*(operand.aval for operand in eqn.invars)))


def _limit(body: Jaxpr, most: int) -> int:
    if count_while_loops(body):
        return min(most, FEWEST_ITERATIONS)
    elements = sum(getattr(var.aval, "size", 1) for eqn in equations(body) for var in eqn.outvars)
    return min(most, max(FEWEST_ITERATIONS, _MOST_ELEMENTS // max(elements, 1)))


def _change(eqn: JaxprEqn, most: int, mark_with_nan: bool) -> JaxprEqn:
    if eqn.primitive is not primitives.while_p:
        return eqn
    loop = loop_of(eqn)
    cond, body = jaxpr_as_fun(eqn.params["cond_jaxpr"]), jaxpr_as_fun(loop.body)
    limit = np.int32(_limit(loop.body.jaxpr, most))
    is_batched = bool(eqn.params["cond_jaxpr"].out_avals[0].ndim)

    def bounded(*operands: Any) -> Any:
        of_cond, of_body = operands[: loop.consts.start], operands[loop.consts]
        start = list(operands[loop.carry])

        def goes_on(state: tuple[Any, list[Any]]) -> jax.Array:
            return (state[0] < limit) & cond(*of_cond, *state[1])[0].any()

        def iteration(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            count, carry = state
            new = body(*of_body, *carry)
            if is_batched:  # under vmap, each example stops on its own
                active = cond(*of_cond, *carry)[0]
                new = [where_leading(active, after, x) for after, x in zip(new, carry, strict=True)]
            return count + np.int32(1), new

        _, carry = jax.lax.while_loop(goes_on, iteration, (np.int32(0), start))
        if not mark_with_nan:
            return carry
        is_cut_off = cond(*of_cond, *carry)[0]
        return [
            where_leading(is_cut_off, jnp.full_like(x, np.nan), x) if is_float(x) else x
            for x in carry
        ]

    return _replace(eqn, bounded)
