"""An interpreter that calls a handler for each operation of a jaxpr, at any depth.

It can run a program on several inputs side by side, so every value is a tuple with one entry for
each run. With two runs, an operation at a moved point can see what it got at the original point.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, primitives

from nnlab.compilation.jaxprs import bind, interpret, shard_map_like
from nnlab.gradcheck.jaxpr.sites import Site

Runs: TypeAlias = tuple[Any, ...]
# A handler maps the site, the operands and the innermost loop's iteration to the results.
Handler: TypeAlias = Callable[[Site, list[Runs], Any], list[Runs]]

NO_STEP = np.int32(-1)
# By name, the parameter that holds the body. JAX's versions name a closed call differently.
CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys((primitives.closed_call_p.name, "call"), "call_jaxpr"),
}


class Loop(NamedTuple):
    """How a scan's or a while loop's operands reach its body."""

    body: Any
    consts: slice
    carry: slice
    xs: slice

    @property
    def carries(self) -> int:
        """The number of arrays in the carry."""
        return self.carry.stop - self.carry.start


def loop_of(eqn: JaxprEqn) -> Loop:
    """The parts of a `scan` or `while` equation.

    JAX's versions record a scan's parts differently, so they are told apart by their shapes: what
    is scanned over has one more axis outside the body than inside it.
    """
    if eqn.primitive.name == "while":
        first = eqn.params["cond_nconsts"]
        carry = slice(first + eqn.params["body_nconsts"], len(eqn.invars))
        return Loop(eqn.params["body_jaxpr"], slice(first, carry.start), carry, slice(0))

    def stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(getattr(a.aval, "ndim", 0) > getattr(b.aval, "ndim", 0) for a, b in pairs)

    body = eqn.params["jaxpr"]
    xs = len(eqn.invars) - stacked(eqn.invars, body.jaxpr.invars)
    carry = slice(xs - len(eqn.outvars) + stacked(eqn.outvars, body.jaxpr.outvars), xs)
    return Loop(body, slice(0, carry.start), carry, slice(xs, None))


def where_leading(which: jax.Array, if_true: jax.Array, if_false: jax.Array) -> jax.Array:
    """`jnp.where`, for a condition over the leading axes."""
    return jnp.where(jnp.expand_dims(which, range(which.ndim, if_true.ndim)), if_true, if_false)


def bind_each(site: Site, operands: list[Runs]) -> list[Runs]:
    """The operation's own results, in each run."""
    runs = zip(*operands, strict=True) if operands else [()]
    return list(zip(*(bind(site[-1], *run) for run in runs), strict=True))


def walk(
    closed: Any, inputs: Sequence[Runs], handler: Handler, shard_map: Any = shard_map_like
) -> list[Runs]:
    """The outputs of a closed jaxpr, with handler(site, operands, step) for each operation.

    Calls, loops, conditions and `shard_map` are entered, and custom rules are not. `step` counts
    the innermost loop around the operation. Conditions follow the last run. `shard_map` replaces
    `shard_map_like` as the way to run such an operation's body.
    """
    return _walk(len(inputs[0]) if inputs else 1, handler, shard_map, (), closed, NO_STEP, *inputs)


def inline_calls(closed: Any) -> Any:
    """The closed jaxpr, which must have no custom rules, with each call replaced by its body."""

    def run(*inputs: Any) -> list[Any]:
        outputs = walk(closed, [(x,) for x in inputs], lambda site, xs, _: bind_each(site, xs))
        return [y for (y,) in outputs]

    return jax.make_jaxpr(run)(*closed.in_avals)


def _walk(
    runs: int, handler: Handler, shard_map: Any, site: Site, closed: Any, step: Any, *inputs: Runs
) -> Any:
    def apply(eqn: JaxprEqn, operands: list[Runs]) -> Sequence[Runs]:
        here, name, params = (*site, eqn), eqn.primitive.name, eqn.params

        def inner(body: Any, step: Any, *inputs: Runs) -> list[Runs]:
            return _walk(runs, handler, shard_map, here, body, step, *inputs)

        if name in CALLS:
            return inner(params[CALLS[name]], step, *operands)
        if name == "cond" and len(params) == 1:
            branches = [lambda *a, b=branch: inner(b, *a) for branch in params["branches"]]
            return jax.lax.switch(operands[0][-1], branches, step, *operands[1:])
        if name == "scan":
            return _scan(eqn, operands, inner)
        if name == "while":
            return _while(eqn, operands, inner)
        if name == "shard_map":
            specs = (jax.P(), *params["in_specs"]), tuple(params["out_specs"])
            mapped = shard_map(eqn, lambda *a: tuple(inner(params["jaxpr"], *a)), *specs)
            return mapped(step, *operands)
        return [each * (runs // len(each)) for each in handler(here, operands, step)]

    consts = [(const,) * runs for const in getattr(closed, "consts", ())]
    jaxpr = getattr(closed, "jaxpr", closed)
    return interpret(jaxpr, [*consts, *inputs], apply, lambda atom, _: (atom.val,) * runs)


def _scan(eqn: JaxprEqn, operands: list[Runs], inner: Callable[..., Any]) -> list[Runs]:
    loop = loop_of(eqn)

    def body(carry: list[Runs], now: tuple[Any, list[Runs]]) -> tuple[Any, Any]:
        outputs = inner(loop.body, now[0], *operands[loop.consts], *carry, *now[1])
        return outputs[: loop.carries], outputs[loop.carries :]

    xs = jnp.arange(eqn.params["length"], dtype=jnp.int32), operands[loop.xs]
    carry, ys = jax.lax.scan(body, operands[loop.carry], xs, reverse=eqn.params["reverse"])
    return [*carry, *ys]


def _while(eqn: JaxprEqn, operands: list[Runs], inner: Callable[..., Any]) -> list[Runs]:
    loop, test = loop_of(eqn), eqn.params["cond_jaxpr"]

    def goes_on(carry: list[Runs]) -> jax.Array:
        inputs = (each[-1] for each in (*operands[: loop.consts.start], *carry))
        return jax.core.eval_jaxpr(test.jaxpr, test.consts, *jax.lax.stop_gradient([*inputs]))[0]

    def body(now: tuple[Any, list[Runs]]) -> tuple[Any, list[Runs]]:
        step, carry = now
        new = inner(loop.body, step, *operands[loop.consts], *carry)
        if (going := goes_on(carry)).ndim:  # under vmap, each example stops on its own
            new = jax.tree.map(functools.partial(where_leading, going), new, carry)
        return step + 1, new

    start = np.int32(0), operands[loop.carry]
    return jax.lax.while_loop(lambda now: goes_on(now[1]).any(), body, start)[1]
