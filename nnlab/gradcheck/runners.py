"""Choosing how to run a user's function and its gradient in float64."""

from typing import TypeAlias

import jax

from nnlab.gradcheck.black_box import BlackBox
from nnlab.gradcheck.errors import TRACE_ERRORS, describe_error
from nnlab.gradcheck.traced_program import TracedProgram
from nnlab.gradcheck.user_code import UserCode

Runner: TypeAlias = TracedProgram | BlackBox


def make_runner(code: UserCode) -> Runner:
    """The code as a traced program if JAX can trace it, and otherwise as a black box."""
    # Tracing a plain NumPy function would leave tracers in any state that it keeps.
    if code.grad is not None and not code.parameters.on_device:
        plain = BlackBox(code, on_device=False)
        try:
            if not any(isinstance(y, jax.Array) for y in plain.value_as_given(plain.point)):
                return plain
        except TRACE_ERRORS:  # JAX code that needs JAX arrays; a true error is raised again below
            pass
    try:
        traced = code.trace()
    except TRACE_ERRORS as error:
        note = f"f was run as a black box, since tracing it raised {describe_error(error)}."
        return BlackBox(code, on_device=True, notes=[note])
    return TracedProgram(code, traced)
