"""Reading off a jaxpr the precision at which it computes."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params


def _floats(atoms: Sequence[Any]) -> set[Any]:
    variables = (atom for atom in atoms if not isinstance(atom, Literal))
    return {v for v in variables if jnp.issubdtype(getattr(v.aval, "dtype", int), jnp.inexact)}


def narrowest(jaxpr: Jaxpr) -> np.dtype:
    """The narrowest float type that the arguments pass through."""
    dtypes = _dependent_dtypes(jaxpr, jaxpr.invars)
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


def has_narrow_arithmetic(jaxpr: Jaxpr) -> bool:
    """Whether sums or products below float64 reach the result, if only of constants."""
    needed = _floats(jaxpr.outvars)
    for eqn in reversed(jaxpr.eqns):
        if results := needed & _floats(eqn.outvars):
            needed |= _floats(eqn.invars)
            narrow = any(var.aval.dtype.itemsize < 8 for var in results)
            if narrow and eqn.primitive.name in _ARITHMETIC:
                return True
            if any(map(has_narrow_arithmetic, jaxprs_in_params(eqn.params))):
                return True
    return False
