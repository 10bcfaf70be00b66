"""A function with its custom derivative rules set aside."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, primitives

from nnlab.tracing import dtypes, programs
from nnlab.tracing.cache import bounded_jit
from nnlab.tracing.jaxprs import WITH_RULE, as_call, equations, rewritten


class BareProgram:
    """A function of arrays as it is now, without its custom rules and `stop_gradient`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        jaxpr, consts, shapes = programs.trace(function, *args)
        self.has_rules = any(map(_is_rule, equations(jaxpr)))
        self.iterates = any(eqn.primitive is primitives.while_p for eqn in equations(jaxpr))
        self._jaxpr = rewritten(jaxpr, _without_rule)
        self._program = programs.program_of(self._jaxpr, consts, shapes)

    def __call__(self, *args: Any) -> Any:
        return programs.run(self._program, *jax.tree.leaves(args))

    def pull_back(self, args: Sequence[Any], cotangents: Sequence[Any]) -> list[jax.Array]:
        """Autodiff of the bare operations, for flat lists of float arguments and outputs."""
        return _pull_back(self._program, list(args), list(cotangents))

    @property
    def precision(self) -> np.dtype:
        """The narrowest float type that the arguments pass through."""
        return dtypes.narrowest(self._jaxpr)

    @property
    def has_narrow_arithmetic(self) -> bool:
        """Whether sums or products below float64 reach the result, if only of constants."""
        return dtypes.has_narrow_arithmetic(self._jaxpr)


@bounded_jit
def _pull_back(program: programs.Program, args: list[Any], cotangents: list[Any]) -> Any:
    return jax.vjp(lambda args: jax.tree.leaves(program(args)), args)[1](cotangents)[0]


def _is_rule(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (*WITH_RULE, primitives.stop_gradient_p)


def _without_rule(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive in WITH_RULE:
        return as_call(eqn, eqn.params["call_jaxpr"])
    return eqn.replace(primitive=primitives.copy_p) if _is_rule(eqn) else eqn
