"""Reading from a jaxpr the precision at which it computes."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck.jaxpr.interpreter import CALLS
from nnlab.gradcheck.jaxpr.sites import Site
from nnlab.gradcheck.numerics import eps_of

# Like comparisons, these have a constant result nearby, so rounding before them has no effect.
_STEP_FUNCTIONS = {"sign", "round", "floor", "ceil"}
_FLOAT_TYPES = (jnp.float64, jnp.float32, jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn)


def is_float(aval: Any) -> bool:
    """Whether an abstract value, or an array, holds real or complex floating-point numbers."""
    return jnp.issubdtype(getattr(aval, "dtype", int), jnp.inexact)


def float_variables(atoms: Sequence[Any]) -> set[Any]:
    """The variables among `atoms` that can have a derivative."""
    return {atom for atom in atoms if not isinstance(atom, Literal) and is_float(atom.aval)}


def narrowest_dtype(jaxpr: Jaxpr) -> tuple[np.dtype, Site]:
    """The narrowest float type between the arguments and the results, and where it first occurs."""
    on_the_way = _dtypes_on_a_path(jaxpr, float_variables(jaxpr.invars), jaxpr.outvars)
    given = ((jnp.finfo(var.aval.dtype).dtype, ()) for var in float_variables(jaxpr.invars))
    found = [(np.dtype(np.float64), ()), *on_the_way, *bit_pattern_dtypes(jaxpr), *given]
    return max(found, key=lambda pair: eps_of(pair[0]))


def bit_pattern_dtypes(jaxpr: Jaxpr) -> list[tuple[np.dtype, Site]]:
    """The float types that the program turns into integer bits, if it also turns bits into floats.

    A value may then pass through the bits, where autodiff sees no derivative at all.
    """
    casts: list[Any] = [e for e in equations(jaxpr) if e.primitive.name == "bitcast_convert_type"]
    if not any(is_float(eqn.outvars[0].aval) for eqn in casts):
        return []
    return [(eqn.invars[0].aval.dtype, (eqn,)) for eqn in casts if float_variables(eqn.invars)]


def rounds_to(eqn: JaxprEqn) -> np.dtype | None:
    """The float type that `reduce_precision` or a matmul's algorithm stands for, if any."""
    if eqn.primitive.name == "reduce_precision":
        bits = eqn.params["mantissa_bits"]
        fitting = (dtype for dtype in _FLOAT_TYPES if jnp.finfo(dtype).nmant <= bits)
        return np.dtype(next(fitting, jnp.float8_e5m2))
    algorithm = eqn.params.get("precision")
    if isinstance(algorithm, jax.lax.DotAlgorithm):
        return np.dtype(algorithm.lhs_precision_type)
    if isinstance(algorithm, jax.lax.DotAlgorithmPreset) and "_X" not in algorithm.name:
        operand = algorithm.name.partition("_")[0]
        dtypes = {"BF16": jnp.bfloat16, "F16": jnp.float16, "TF32": jnp.float16}
        return np.dtype(dtypes[operand]) if operand in dtypes else None  # TF32 has 10 bits too
    return None


def is_rounded(value: Any) -> np.ndarray:
    """For each element of a constant, whether it looks like the rounding of a longer number.

    A number such as 2, 0.5 or 255 leaves most of its type's digits unused, and is taken as exact.
    """
    fraction, _ = np.frexp(np.asarray(value).real.astype(np.float64))
    digits = np.ldexp(fraction, jnp.finfo(np.asarray(value).dtype).nmant // 2)
    return np.isfinite(digits) & (digits != np.round(digits))


def rounded_literals(jaxpr: Jaxpr) -> set[np.dtype]:
    """The float types below float64 in which the program holds a rounded scalar constant."""
    atoms = (atom for eqn in equations(jaxpr) for atom in eqn.invars)
    literals: Iterator[Any] = (a for a in atoms if isinstance(a, Literal) and is_float(a.aval))
    narrow = (a for a in literals if eps_of(a.aval.dtype) > eps_of(np.float64))
    return {a.aval.dtype for a in narrow if is_rounded(np.asarray(a.val, a.aval.dtype)).any()}


def _written(eqn: JaxprEqn) -> set[Any]:
    """The float results of an equation, and the refs that it may write to."""
    refs = (var for var in float_variables(eqn.invars) if hasattr(var.aval, "inner_aval"))
    return float_variables(eqn.outvars) | set(refs)


def _inner_sources(eqn: JaxprEqn, inner: Jaxpr, reached: set[Any]) -> set[Any]:
    if eqn.primitive.name in CALLS:
        pairs = zip(eqn.invars, inner.invars, strict=True)
        return {own for outer, own in pairs if float_variables([outer]) & reached}
    # The inputs of a loop's or a branch's body do not line up with its operands; go by their type.
    dtypes = {var.aval.dtype for var in float_variables(eqn.invars) & reached}
    return {var for var in float_variables(inner.invars) if var.aval.dtype in dtypes}


def _reached(jaxpr: Jaxpr, sources: set[Any]) -> set[Any]:
    """The variables that vary smoothly with `sources`."""
    reached = set(sources)
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _STEP_FUNCTIONS or not reached & float_variables(eqn.invars):
            continue
        if eqn.primitive.name in CALLS and len(eqn.outvars) > 1 and not eqn.effects:
            (inner,) = jaxprs_in_params(eqn.params)
            within = _reached(inner, _inner_sources(eqn, inner, reached))
            pairs = zip(eqn.outvars, inner.outvars, strict=True)
            reached |= float_variables([v for v, own in pairs if float_variables([own]) & within])
        else:
            reached |= _written(eqn)
    return reached


def _dtypes_on_a_path(
    jaxpr: Jaxpr, sources: set[Any], results: Sequence[Any]
) -> Iterator[tuple[np.dtype, Site]]:
    reached = _reached(jaxpr, sources)
    refs = [var for var in jaxpr.invars if hasattr(var.aval, "inner_aval")]  # a kernel's outputs
    needed, path = float_variables([*results, *refs]) & reached, []
    for eqn in reversed(jaxpr.eqns):
        if needed & _written(eqn):
            needed |= float_variables(eqn.invars) & reached
            path.append(eqn)
    for eqn in reversed(path):
        for inner in jaxprs_in_params(eqn.params):
            wanted = inner.outvars
            if eqn.primitive.name in CALLS:
                wanted = [own for v, own in zip(eqn.outvars, wanted, strict=True) if v in needed]
            found = _dtypes_on_a_path(inner, _inner_sources(eqn, inner, reached), wanted)
            yield from ((dtype, (eqn, *site)) for dtype, site in found)
        for var in needed & _written(eqn):
            yield jnp.finfo(var.aval.dtype).dtype, (eqn,)
        if (dtype := rounds_to(eqn)) is not None:
            yield dtype, (eqn,)
