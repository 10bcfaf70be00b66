"""Functions as traced programs: rules set aside, precision read off, compiled once."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives

from nnlab.tracing.jaxprs import as_call, rewritten

_WITH_RULE = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)
_PROGRAM = (Jaxpr, ClosedJaxpr)


@contextlib.contextmanager
def full_precision() -> Iterator[bool]:
    """Float64 and exact matmuls inside the block. Yields whether the caller had x64 on."""
    callers_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        yield callers_x64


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
        self.has_rules = any(_is_rule(eqn) for eqn in _equations(traced.jaxpr))
        self.iterates = any(eqn.primitive is primitives.while_p for eqn in _equations(traced.jaxpr))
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
        return _narrowest(_dependent_dtypes(self._jaxpr, self._jaxpr.invars))

    @property
    def has_narrow_arithmetic(self) -> bool:
        """Whether sums or products below float64 reach the result, if only of constants."""
        return _has_narrow_arithmetic(self._jaxpr)


@functools.lru_cache(maxsize=256)
def _compiled(code: _Code) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def run(consts: list[jax.Array], args: list[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(code.jaxpr, consts, *args)

    def pull_back(consts: list[jax.Array], args: list[jax.Array], cotangents: list[Any]) -> Any:
        return jax.vjp(functools.partial(run, consts), args)[1](cotangents)[0]

    return jax.jit(run), jax.jit(pull_back)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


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


def _floats(atoms: Sequence[Any]) -> set[Any]:
    variables = (atom for atom in atoms if not isinstance(atom, Literal))
    return {v for v in variables if jnp.issubdtype(getattr(v.aval, "dtype", int), jnp.inexact)}


def _narrowest(dtypes: Iterator[np.dtype]) -> np.dtype:
    return max((np.dtype(np.float64), *dtypes), key=lambda dtype: float(jnp.finfo(dtype).eps))


def _dependent_dtypes(jaxpr: Jaxpr, sources: Sequence[Any]) -> Iterator[np.dtype]:
    dependent = _floats(sources)
    for eqn in jaxpr.eqns:
        if reached := dependent & _floats(eqn.invars):
            dependent |= _floats(eqn.outvars)
            for inner in jaxprs_in_params(eqn.params):
                # In a loop or a branch, the inputs do not line up; there, take those of a kind.
                kinds = {var.aval.dtype for var in reached}
                inputs = [var for var in _floats(inner.invars) if var.aval.dtype in kinds]
                yield from _dependent_dtypes(inner, inputs)
    yield from (var.aval.dtype for var in dependent)


_ARITHMETIC = {"add", "sub", "mul", "div", "dot_general", "reduce_sum", "exp", "log", "sqrt"}


def _has_narrow_arithmetic(jaxpr: Jaxpr) -> bool:
    needed = _floats(jaxpr.outvars)
    for eqn in reversed(jaxpr.eqns):
        if results := needed & _floats(eqn.outvars):
            needed |= _floats(eqn.invars)
            narrow = any(var.aval.dtype.itemsize < 8 for var in results)
            if narrow and eqn.primitive.name in _ARITHMETIC:
                return True
            if any(map(_has_narrow_arithmetic, jaxprs_in_params(eqn.params))):
                return True
    return False
