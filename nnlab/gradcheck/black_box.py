"""Running a function that JAX cannot trace, by calling it with float64 arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlab.gradcheck import time_limit
from nnlab.gradcheck.errors import TRACE_ERRORS, describe_error
from nnlab.gradcheck.numerics import Leaves, as_float64, eps_of
from nnlab.gradcheck.user_code import UserCode, reverse_mode

_FLOAT64 = np.dtype(np.float64)


class BlackBox:
    """A function that can only be called, so that nothing is known of what it does.

    Args:
        code: The user's code.
        on_device: Whether it gets JAX arrays rather than NumPy's.
        notes: What the report should say about it.

    Attributes:
        dtype: The narrowest float type that it is known to compute in as the user runs it.
        precision: The same as the checker runs it.
        refusal: What it raised in float64, if anything.
    """

    is_transparent = False

    def __init__(self, code: UserCode, on_device: bool, notes: Sequence[str] = ()) -> None:
        self._code, self._on_device, self.notes = code, on_device, list(notes)
        self.given = [value.dtype for value in code.parameters.values]
        self.point = as_float64(code.parameters.values)
        self.dtype, self.precision, self._is_wide = max(self.given, key=eps_of), _FLOAT64, True
        self.refusal = self.narrow_line = ""

    def value(self, leaves: Leaves) -> list[Any]:
        """The outputs."""
        return self._call(self._code.outputs, leaves)

    value_afresh = value

    def moving(self, leaves: Leaves) -> Callable[[dict[int, np.ndarray]], list[Any]]:
        """The outputs as a function of some leaves, by their positions, with the others fixed."""
        return lambda moved: self.value([moved.get(i, leaf) for i, leaf in enumerate(leaves)])

    def value_and_grad(self, leaves: Leaves, cotangents: list[Any]) -> tuple[Any, Any]:
        """The outputs, and the gradient that is being checked."""
        return self._call(functools.partial(self._differentiate, cotangents), leaves)

    gradient_afresh = value_and_grad

    def as_given(self, leaves: Leaves, cotangents: list[Any]) -> tuple[Any, Any]:
        """`value_and_grad` in the dtypes given."""
        with self._code.settings.applied():
            return self._differentiate(cotangents, self._arguments(leaves, self.given))

    def value_as_given(self, leaves: Leaves) -> list[Any]:
        """`value` in the dtypes given."""
        with self._code.settings.applied():
            return self._code.outputs(self._arguments(leaves, self.given))

    def _call(self, function: Callable[[list[Any]], Any], leaves: Leaves) -> Any:
        time_limit.check()
        if self._is_wide:
            try:
                return function(self._arguments(leaves, [_FLOAT64] * len(leaves)))
            except TRACE_ERRORS as error:
                if not all(map(np.array_equal, leaves, self.point)):
                    raise
                refusal = describe_error(error)  # its traceback would keep arrays in JAX's caches
        with self._code.settings.applied():
            result = function(self._arguments(leaves, self.given))  # a true error is raised again
            if self._is_wide:
                lowered = map(jax.dtypes.canonicalize_dtype, self.given)
                self._is_wide, self.precision = False, max(lowered, key=eps_of)
                self.refusal = refusal
        return result

    def _differentiate(self, cotangents: list[Any], arguments: list[Any]) -> tuple[Any, Any]:
        code = self._code
        if not code.by_jax:
            # f runs first, since a hand-written backward pass may read what it left behind.
            outputs = code.outputs([argument.copy() for argument in arguments])
            return outputs, code.own_gradient(arguments, cotangents)
        try:
            return reverse_mode(code.outputs, arguments, cotangents)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError(
                "JAX cannot differentiate f, which seems to use NumPy; pass its gradient as grad="
            ) from error

    def _arguments(self, leaves: Leaves, dtypes: list[np.dtype]) -> list[Any]:
        fresh = map(np.array, leaves, dtypes)  # the function may write to its input
        return [jnp.asarray(a) if self._on_device else a if a.ndim else a[()] for a in fresh]
