"""NumPy's float64 arrays are checked in float64, but with x64 off JAX runs them in float32."""

import copy

import numpy as np

from nnlab.gradcheck.errors import TRACE_ERRORS
from nnlab.gradcheck.numerics import as_float64, random_weights
from nnlab.gradcheck.traced_program import TracedProgram
from nnlab.gradcheck.user_code import UserCode

NOTE = (
    "x64 is off, so JAX runs these float64 arrays in float32. The gradient does not fail in "
    "float64. If that is how you run it, check it under jax.enable_x64(True)."
)


def if_not_finite(code: UserCode, program: TracedProgram | None) -> UserCode | None:
    """The code as JAX runs it, if it then has a finite value and a gradient that is not finite.

    Args:
        code: The user's code.
        program: What the check made of it, if JAX could trace it.
    """
    if program is None or code.settings.x64 or not program.traced.settings.x64:
        return None
    # Such parameters show that the user does run with x64 on.
    if code.parameters.on_device or not all(map(_fits_float32, code.parameters.values)):
        return None
    # In float32, a loop whose tolerance is meant for float64 might never end.
    if program.iterates or not (program.is_transparent and program.has_traced_gradient):
        return None
    narrow = copy.copy(code)
    narrow.keeps_float64 = False
    try:
        program = TracedProgram(narrow, narrow.trace())
        weights = as_float64(random_weights(list(program.traced.closed.out_avals)))
        outputs, gradient = program.as_given(program.point, weights)
        if all(np.isfinite(leaf).all() for leaf in gradient):
            return None
        outputs = outputs or program.value_as_given(program.point)
    except TRACE_ERRORS:  # the code needs x64, so that is how it is used
        return None
    return narrow if all(np.isfinite(output).all() for output in outputs) else None


def _fits_float32(array: np.ndarray) -> bool:
    sizes, limits = abs(array[np.isfinite(array) & (array != 0)]), np.finfo(np.float32)
    return bool(((limits.tiny <= sizes) & (sizes <= limits.max)).all())
