"""Rewriting a traced program so that it computes in float64.

The user's Python is not run again, so code that branches on a dtype keeps the branch that it took.
Casts between float types disappear, and with them all rounding other than float64's. An operation
that cannot run in float64, such as a callback or a foreign kernel, keeps its own types and gets a
cast on either side.
"""

import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, no_effects, primitives

from nnlab.compilation.convolutions import without_needless_dilation
from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck.jaxpr.dtypes import is_float, is_rounded, rounds_to
from nnlab.gradcheck.jaxpr.primitives import is_known
from nnlab.gradcheck.jaxpr.retyping import retype
from nnlab.gradcheck.numerics import away_from_zero, eps_of, is_low_precision

# These run code that JAX cannot see, or would compute something else from a wider operand.
_FIXED_TYPES = {
    *("ffi_call", "pure_callback", "io_callback", "call_exported", "call_tf"),
    *("bitcast_convert_type", "nextafter", "random_gamma", "rng_uniform"),
}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_HIGHEST = (jax.lax.Precision.HIGHEST,) * 2
_CAST = jax.make_jaxpr(lambda x: x.astype(jnp.float16))  # its parameters differ between versions


@dataclasses.dataclass(frozen=True)
class Widening:
    """How to widen a program that has no custom rules.

    Attributes:
        coarsest_eps: Rounding to a type of 16 bits or fewer stays in the program if that type's
            epsilon is larger than this. A gradient that rounds more coarsely than its function
            does is thus judged with that rounding in it.
        with_unknown: Whether to try float64 on primitives that the checker does not know.
        jitter: If set, a seed with which each constant that was rounded to a narrow type is moved
            by up to an ulp of that type. This shows how much that rounding can matter.
    """

    coarsest_eps: float = np.inf
    with_unknown: bool = True
    jitter: int | None = None

    def apply(self, jaxpr: Any) -> Any:
        """The jaxpr, closed or not, with float64 arguments and results. Call it with x64 on."""
        return retype(jaxpr, wide_aval, self._constant, self._equations)

    def keeps_rounding(self, eqn: JaxprEqn) -> bool:
        """Whether the equation is a cast or a `reduce_precision` that stays in the program."""
        if eqn.primitive is primitives.convert_element_type_p:
            is_between_floats = is_float(eqn.invars[0].aval) and is_float(eqn.outvars[0].aval)
            dtype = eqn.params["new_dtype"] if is_between_floats else None
        else:
            dtype = rounds_to(eqn) if eqn.primitive is primitives.reduce_precision_p else None
        if dtype is None or isinstance(eqn.invars[0], Literal):
            return False
        return is_low_precision(eps_of(dtype)) and eps_of(dtype) > self.coarsest_eps

    def _constant(self, value: Any, aval: Any) -> Any:
        if not is_float(aval) or aval.dtype == _wide_dtype(aval.dtype):
            return value
        narrow = np.asarray(value, aval.dtype)
        wide = narrow.astype(_wide_dtype(aval.dtype))
        if self.jitter is not None:
            # Equal constants move alike, in the function and in its gradient.
            rng = np.random.default_rng([self.jitter, zlib.crc32(np.abs(wide).tobytes())])
            ulps = away_from_zero(rng, wide.shape) / 1.5 * is_rounded(narrow)
            wide = np.asarray(wide * (1 + ulps * min(eps_of(aval.dtype), self._constants_eps)))
        if isinstance(value, jax.Array) and len(value.devices()) > 1:
            return jax.device_put(wide, value.sharding)
        return wide

    @property
    def _constants_eps(self) -> float:
        return max(self.coarsest_eps, eps_of(np.float32))

    def _equations(self, old: JaxprEqn, new: JaxprEqn) -> Iterator[JaxprEqn]:
        if old.primitive.name in _FIXED_TYPES or self.keeps_rounding(old):
            return _between_casts(old, new)
        if not is_known(old):
            return self._unknown(old, new)
        params = {name: self._parameter(value) for name, value in old.params.items()}
        if old.primitive is primitives.reduce_precision_p:
            return iter([new.replace(primitive=primitives.copy_p, params={})])
        if old.primitive.name == "pallas_call":
            if not self.with_unknown and not all(map(is_known, equations(old.params["jaxpr"]))):
                return _between_casts(old, new)
            params["interpret"] = params["interpret"] or True  # no accelerator has float64 kernels
        if old.primitive.name in _ARITHMETIC and self.jitter is None:
            new = new.replace(invars=list(map(_as_written, old.invars, new.invars)))
        if old.primitive is primitives.conv_general_dilated_p:
            params = without_needless_dilation(params)
        if "precision" in params:
            params["precision"] = _HIGHEST
        return iter([new.replace(params=params)])

    def _unknown(self, old: JaxprEqn, new: JaxprEqn) -> Iterator[JaxprEqn]:
        """A library's primitive is widened if its own shape rule gives float64 for float64."""
        if not self.with_unknown:
            return _between_casts(old, new)
        params = {
            name: self.apply(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value
            for name, value in old.params.items()
        }
        try:
            found, _ = old.primitive.abstract_eval(*(atom.aval for atom in new.invars), **params)
        except Exception:  # a library may refuse a dtype with any exception
            return _between_casts(old, new)
        dtypes = [aval.dtype for aval in (found if old.primitive.multiple_results else [found])]
        if dtypes != [getattr(var.aval, "dtype", None) for var in new.outvars]:
            return _between_casts(old, new)
        return iter([new.replace(params=params)])

    def _parameter(self, value: Any) -> Any:
        """An equation's parameter, with each jaxpr, dtype and abstract value in it widened."""
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self.apply(value)
        if isinstance(value, np.dtype):
            return _wide_dtype(value)
        if isinstance(value, jax.core.AbstractValue):
            return wide_aval(value)
        if isinstance(value, tuple):
            items = list(map(self._parameter, value))
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if type(value).__name__ in ("GridMapping", "BlockMapping"):  # Pallas's
            fields = (field.name for field in dataclasses.fields(value))
            changes = {name: self._parameter(getattr(value, name)) for name in fields}
            return dataclasses.replace(value, **changes)
        return value


def wide_aval(aval: Any) -> Any:
    """The abstract value of an array or a ref, with float64 for any narrower float type."""
    if not is_float(aval):
        return aval
    if hasattr(aval, "inner_aval"):
        return aval.update(inner_aval=wide_aval(aval.inner_aval))
    return aval.update(dtype=_wide_dtype(aval.dtype), weak_type=False)


def _wide_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _as_written(old: Any, new: Any) -> Any:
    """A float32 literal that is the rounding of a short decimal, such as 0.001, becomes that.

    Terms that the author meant to cancel then do, and leave no tiny jump.
    """
    if not isinstance(old, Literal) or old.aval.dtype != np.float32:  # type: ignore[attr-defined]
        return new
    value = np.float32(old.val)
    short = float(f"{value:.5e}")
    is_rounding = is_rounded(value) and np.float32(short) == value
    return Literal(np.asarray(short), new.aval) if is_rounding else new


def _between_casts(old: JaxprEqn, new: JaxprEqn) -> Iterator[JaxprEqn]:
    """The operation in its own types, with casts from and to the widened variables."""
    template = _CAST(np.float32(0)).eqns[0].params

    def cast(source: Any, result: Var) -> JaxprEqn:
        params = template | {"new_dtype": result.aval.dtype}  # type: ignore[attr-defined]
        return new.replace(
            primitive=primitives.convert_element_type_p,
            params=params,
            invars=[source],
            outvars=[result],
            effects=no_effects,
        )

    def narrow(before: Any, after: Any) -> Any:
        if not is_float(before.aval) or before.aval.dtype == after.aval.dtype:
            return after
        return before if isinstance(before, Literal) else Var(before.aval)

    operands = list(map(narrow, old.invars, new.invars))
    results = list(map(narrow, old.outvars, new.outvars))
    for wide, operand in zip(new.invars, operands, strict=True):
        if operand is not wide and not isinstance(operand, Literal):
            yield cast(wide, operand)
    yield new.replace(invars=operands, outvars=results)
    for result, wide in zip(results, new.outvars, strict=True):
        if result is not wide:
            yield cast(result, wide)
