"""NumPy's float64 arrays are checked in float64, but with x64 off JAX runs them in float32."""

import copy
import warnings

import numpy as np

from nnlab.gradcheck.black_box import BlackBox
from nnlab.gradcheck.numerics import are_finite, as_float64, random_weights
from nnlab.gradcheck.traced_program import TracedProgram
from nnlab.gradcheck.user_code import UserCode

NOTE = (
    "x64 is off, so JAX runs these float64 arrays in float32. The gradient does not fail in "
    "float64. If you run it in float64, check it under jax.enable_x64(True)."
)


def in_float32(code: UserCode) -> UserCode:
    """The same code, to be traced as JAX traces it with x64 off."""
    narrow = copy.copy(code)
    narrow.keeps_float64 = False
    return narrow


def hides_a_nan(code: UserCode, program: TracedProgram | None) -> bool:
    """Whether it was traced in float64, and in JAX's float32 only its gradient is not finite.

    Args:
        code: The user's code.
        program: What the check made of it, if JAX could trace it.
    """
    if program is None or code.settings.x64 or not program.traced.settings.x64:
        return False
    # Such parameters show that the user does run with x64 on.
    if code.parameters.on_device or not all(map(_fits_float32, code.parameters.values)):
        return False
    # In float32, a loop whose tolerance is meant for float64 might never end.
    if program.iterates or not (program.is_transparent and program.has_traced_gradient):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return _has_only_a_bad_gradient(in_float32(code))
    except Exception:  # code that needs x64 may say so with any error, and it is not run without
        return False


def _has_only_a_bad_gradient(code: UserCode) -> bool:
    program = TracedProgram(code, code.trace())
    point, weights = program.point, as_float64(random_weights(program.traced.closed.out_avals))
    if are_finite(program.as_given(point, weights)[1]):
        return False
    if not code.by_jax:  # given the NumPy arrays themselves, it may turn x64 on
        plain = BlackBox(code, on_device=False)
        if are_finite(plain.as_given(plain.point, weights)[1]):
            return False
    return are_finite(program.value_as_given(point))


def _fits_float32(array: np.ndarray) -> bool:
    sizes, limits = abs(array[np.isfinite(array) & (array != 0)]), np.finfo(np.float32)
    return bool(((limits.tiny <= sizes) & (sizes <= limits.max)).all())
