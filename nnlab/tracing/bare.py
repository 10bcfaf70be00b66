"""A function with its custom derivative rules set aside."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun, jaxprs_in_params, primitives

from nnlab.tracing import dtypes, programs
from nnlab.tracing.cache import bounded_jit
from nnlab.tracing.jaxprs import WITH_RULE, as_call, equations, rewritten

_MOST_ROUNDS = 10_000  # after one round too many, a later loop may never be content
_JAXS_OWN = {
    value
    for module in (primitives, jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
}


class BareProgram:
    """A function of arrays as it is now, without its custom rules and `stop_gradient`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        jaxpr, consts, shapes = programs.trace(function, *args)
        self.has_rules = any(map(_is_rule, equations(jaxpr)))
        self.iterates = any(eqn.primitive is primitives.while_p for eqn in equations(jaxpr))
        bare = rewritten(jaxpr, _without_rule)
        self._program = programs.program_of(bare, consts, shapes)
        # While a jaxpr holds a float64 constant, JAX hands that to float32 code too, and crashes.
        inputs, names = [*bare.constvars, *bare.invars], bare.debug_info.with_unknown_names()
        self._jaxpr = bare.replace(constvars=[], invars=inputs, debug_info=names)

    def __call__(self, *args: Any) -> Any:
        return programs.run(self._program, *jax.tree.leaves(args))

    def pull_back(self, args: Sequence[Any], cotangents: Sequence[Any]) -> list[jax.Array]:
        """Autodiff of the bare operations, for flat lists of float arguments and outputs."""
        return _pull_back(self._program, list(args), list(cotangents))

    def one_round_more(self, *args: Any) -> Any:
        """The result if every while loop went round once more than it wants to."""
        longer = rewritten(self._jaxpr, _with_one_round_more)
        program = programs.program_of(longer, self._program.consts, self._program.code.shapes)
        return programs.run(program, *jax.tree.leaves(args))

    @functools.cached_property
    def keeps_rules(self) -> bool:
        """Whether it has rules that cannot be set aside: a linear solve's, or a new primitive's."""
        return any(map(_keeps_its_rule, equations(self._jaxpr)))

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers."""
        return _draws(self._jaxpr)

    @functools.cached_property
    def _narrowest(self) -> tuple[np.dtype, JaxprEqn | None]:
        return dtypes.narrowest(self._jaxpr, self._jaxpr.invars[len(self._program.consts) :])

    @property
    def precision(self) -> np.dtype:
        """The narrowest float type that the arguments pass through on their way to the result."""
        return self._narrowest[0]

    @property
    def pinning_line(self) -> str:
        """The user's line at which they first have that type, or "" if it is float64."""
        eqn = self._narrowest[1]
        return source_info_util.summarize(eqn.source_info) if eqn else ""

    @property
    def has_narrow_arithmetic(self) -> bool:
        """Whether sums or products below float64 reach the result, if only of constants."""
        return dtypes.has_narrow_arithmetic(self._jaxpr)


@bounded_jit
def _pull_back(program: programs.Program, args: list[Any], cotangents: list[Any]) -> Any:
    return jax.vjp(lambda args: jax.tree.leaves(program(args)), args)[1](cotangents)[0]


def _is_rule(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (*WITH_RULE, primitives.stop_gradient_p)


def _draws(jaxpr: Jaxpr) -> bool:
    drawing = primitives.random_bits_p, primitives.random_gamma_p, primitives.threefry2x32_p
    return any(eqn.primitive in drawing for eqn in equations(jaxpr))


def _keeps_its_rule(eqn: JaxprEqn) -> bool:
    if eqn.primitive is primitives.linear_solve_p:
        return True
    if eqn.primitive in _JAXS_OWN or any(True for _ in jaxprs_in_params(eqn.params)):
        return False
    return bool(dtypes.floats(eqn.invars) and dtypes.floats(eqn.outvars))


def _with_one_round_more(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is primitives.linear_solve_p:
        parts = eqn.params["jaxprs"]
        longer = type(parts)(*rewritten(tuple(parts), _with_one_round_more))
        return eqn.replace(params=eqn.params | {"jaxprs": longer})
    if eqn.primitive is not primitives.while_p or _draws(eqn.params["body_jaxpr"].jaxpr):
        return eqn  # a sampler that rejects draws converges to nothing

    cond, body = (jaxpr_as_fun(eqn.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]

    def loop(*operands: Any) -> Any:
        of_cond, of_body, start = operands[:first], operands[first:second], list(operands[second:])

        def goes_on(state: tuple[Any, list[Any]]) -> jax.Array:
            return (state[0] < _MOST_ROUNDS) & cond(*of_cond, *state[1])[0].any()

        def one_round(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            (wants,) = cond(*of_cond, *state[1])  # under vmap, one answer for each member
            pairs = zip(body(*of_body, *state[1]), state[1], strict=True)
            return state[0] + 1, [
                jax.lax.select(jax.lax.broadcast_in_dim(wants, a.shape, range(wants.ndim)), a, b)
                for a, b in pairs
            ]

        return body(*of_body, *jax.lax.while_loop(goes_on, one_round, (0, start))[1])

    return as_call(eqn, jax.make_jaxpr(loop)(*(operand.aval for operand in eqn.invars)))


def _without_rule(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive in WITH_RULE:
        return as_call(eqn, eqn.params["call_jaxpr"])
    return eqn.replace(primitive=primitives.copy_p) if _is_rule(eqn) else eqn
