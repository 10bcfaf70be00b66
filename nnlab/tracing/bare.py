"""Functions as traced programs: rules set aside, precision read off, compiled once."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

from nnlab.tracing import dtypes
from nnlab.tracing.jaxprs import as_call, equations, rewritten

_WITH_RULE = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)
_PROGRAM = (Jaxpr, ClosedJaxpr)


@dataclasses.dataclass(frozen=True)
class _Code:
    """A jaxpr that equals any other with the same operations, so that compiling is shared."""

    fingerprint: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


class Program:
    """A function of arrays as it is now, with its custom rules and `stop_gradient` set aside.

    `jax.jit` remembers a function by its identity, and so would check yesterday's code after a
    global or a method changed. This traces afresh, and reuses only the compilation.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        traced, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
        self.has_rules = any(_is_rule(eqn) for eqn in equations(traced.jaxpr))
        self.iterates = any(eqn.primitive is primitives.while_p for eqn in equations(traced.jaxpr))
        # The constants become arguments, so that new data is seen and compiles nothing.
        self._jaxpr = rewritten(traced.jaxpr, _without_rule)
        self._consts = [jnp.asarray(const) for const in traced.consts]
        self._tree: Any = jax.tree.structure(shapes)
        self._run, self._pull_back = _compiled(_Code(_operations(self._jaxpr), self._jaxpr))

    def __call__(self, *args: Any) -> Any:
        return self._tree.unflatten(self._run(self._consts, jax.tree.leaves(args)))

    def pull_back(self, args: Sequence[Any], cotangents: Sequence[Any]) -> list[jax.Array]:
        """Autodiff of the bare operations, for flat lists of float arguments and outputs."""
        return self._pull_back(self._consts, list(args), list(cotangents))

    @property
    def precision(self) -> np.dtype:
        """The narrowest float type that the arguments pass through."""
        return dtypes.narrowest(self._jaxpr)

    @property
    def has_narrow_arithmetic(self) -> bool:
        """Whether sums or products below float64 reach the result, if only of constants."""
        return dtypes.has_narrow_arithmetic(self._jaxpr)


@functools.lru_cache(maxsize=256)
def _compiled(code: _Code) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def run(consts: list[jax.Array], args: list[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(code.jaxpr, consts, *args)

    def pull_back(consts: list[jax.Array], args: list[jax.Array], cotangents: list[Any]) -> Any:
        return jax.vjp(functools.partial(run, consts), args)[1](cotangents)[0]

    return jax.jit(run), jax.jit(pull_back)


def _is_rule(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (*_WITH_RULE, primitives.stop_gradient_p)


def _without_rule(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive in _WITH_RULE:
        return as_call(eqn, eqn.params["call_jaxpr"])
    return eqn.replace(primitive=primitives.copy_p) if _is_rule(eqn) else eqn


def _fingerprint(value: Any) -> Hashable:
    """Equal only for jaxprs that compute the same. `_Code` keeps alive what goes by identity."""
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value))
    if not isinstance(value, _PROGRAM):
        return value if isinstance(value, Hashable) else id(value)
    consts = tuple(map(id, getattr(value, "consts", ())))
    return consts, _operations(value if isinstance(value, Jaxpr) else value.jaxpr)


def _operations(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, np.asarray(var.val).tobytes()
        return var.aval, numbers.setdefault(var, len(numbers))

    inputs = len(jaxpr.constvars), tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    steps = tuple(
        (
            eqn.primitive,
            tuple(map(atom, (*eqn.invars, *eqn.outvars))),
            _fingerprint(tuple(eqn.params.items())),
        )
        for eqn in jaxpr.eqns
    )
    return inputs, steps, tuple(map(atom, jaxpr.outvars))
