"""Running a function that JAX can trace: it is traced once, and that program is widened."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck.black_box import BlackBox
from nnlab.gradcheck.errors import TRACE_ERRORS, describe_error
from nnlab.gradcheck.jaxpr import dtypes, loops, meshes, primitives
from nnlab.gradcheck.jaxpr.custom_rules import overrides_derivative
from nnlab.gradcheck.jaxpr.executables import Executable
from nnlab.gradcheck.jaxpr.sites import own_line
from nnlab.gradcheck.jaxpr.tracing import TracedFunction, trace
from nnlab.gradcheck.jaxpr.widening import Widening
from nnlab.gradcheck.numerics import Leaves, are_finite, as_float64, eps_of, worst_error
from nnlab.gradcheck.user_code import UserCode, forward_mode, reverse_mode

_FLOAT64 = np.dtype(np.float64)
_GRADIENT_CALLS = 6  # about how often a check evaluates a gradient


class TracedProgram:
    """A function that JAX can trace, with its gradient if that can be traced too.

    Args:
        code: The user's code.
        traced: Its function, traced at the dtypes given.

    Attributes:
        dtype: The narrowest float type between the parameters and the outputs, as traced.
        narrowest_site: The operation at which that type first occurs.
        has_rules: Whether it has a custom rule or a `stop_gradient`.
    """

    def __init__(self, code: UserCode, traced: TracedFunction) -> None:
        self._code, self.traced = code, traced
        self.given = [aval.dtype for aval in traced.closed.in_avals]
        # On a CPU, the host's view of a device array goes back to the device without a copy.
        values = map(np.asarray, code.parameters.values, self.given)
        self.point = [np.asarray(jax.device_put(np.asarray(x, np.float64))) for x in values]
        self.has_rules = any(map(overrides_derivative, equations(traced.closed.jaxpr)))
        self._value = Executable(traced, Widening())
        self._jaxpr = self._value.as_traced.closed.jaxpr
        self.dtype, self.narrowest_site = dtypes.narrowest_dtype(self._jaxpr)
        self._notes: list[str] = []
        self._jittered = functools.cache(Executable.with_jitter)
        self._as_given = functools.cache(lambda wide: Executable(wide.as_traced, calls=2))
        self._has_autodiff = not dtypes.bit_pattern_dtypes(self._jaxpr)

    def value(self, leaves: Leaves, jitter: int | None = None) -> list[Any]:
        """The outputs. See `Widening` for `jitter`."""
        return (self._value if jitter is None else self._jittered(self._value, jitter))(leaves)

    def value_afresh(self, leaves: Leaves) -> list[Any]:
        """The outputs from a new trace of f, in which its Python may draw new random numbers."""
        again = self._code.trace()
        is_same = again.is_same_as(self.traced)
        return (self._value if is_same else Executable(again, self._value.widening))(leaves)

    def moving(self, leaves: Leaves) -> Callable[[dict[int, np.ndarray]], list[Any]]:
        """The outputs as a function of some leaves, by their positions, with the others fixed."""
        rest = jax.device_put(list(leaves))
        return lambda moved: self._value([moved.get(i, leaf) for i, leaf in enumerate(rest)])

    def value_and_grad(
        self, leaves: Leaves, cotangents: list[Any], jitter: int | None = None
    ) -> tuple[Any, Any]:
        """The outputs, and the gradient that is being checked. See `Widening` for `jitter`."""
        if self._gradient is None:
            return self._black_box.value_and_grad(leaves, cotangents)
        gradient = self._gradient if jitter is None else self._jittered(self._gradient, jitter)
        return gradient(leaves, cotangents)

    def gradient_afresh(self, leaves: Leaves, cotangents: list[Any]) -> tuple[Any, Any]:
        """`value_and_grad` from a new trace of the gradient."""
        if self._gradient is None:
            return self.value_and_grad(leaves, cotangents)
        again = self._trace_gradient(self._code.trace())
        return Executable(again, self._gradient.widening, calls=1)(leaves, cotangents)

    def as_given(self, leaves: Leaves, cotangents: list[Any]) -> tuple[Any, Any]:
        """`value_and_grad` of the program as it was traced."""
        if self._gradient is None:
            return self._black_box.as_given(leaves, cotangents)
        return self._as_given(self._gradient)(leaves, cotangents)

    def value_as_given(self, leaves: Leaves) -> list[Any]:
        """`value` of the program as it was traced."""
        return self._as_given(self._value)(leaves)

    def autodiff(
        self, leaves: Leaves, cotangents: list[Any], jitter: int | None = None
    ) -> list[np.ndarray] | None:
        """JAX's gradient of the widened code under the custom rules, or None if JAX has none."""
        if not self._has_autodiff:
            return None
        value = self._value if jitter is None else self._jittered(self._value, jitter)
        value.ensure_run(self.point)
        try:
            return as_float64(value.pull_back(leaves, cotangents))
        except TRACE_ERRORS:  # a while loop, a kernel or a callback: often why a rule was written
            self._has_autodiff = False
            return None

    def has_endless_loop(self, leaves: Leaves, as_given: bool = False) -> bool:
        """Whether the outputs, which are not finite, are so only because a loop was cut off."""
        if not self.iterates:
            return False
        value = self._as_given(self._value) if as_given else self._value
        value.ensure_run(leaves)
        cut_short = value.variant(functools.partial(loops.bound_loops, most=1, mark_with_nan=False))
        return are_finite(as_float64(cut_short(leaves)))

    def remaining_change(self, leaves: Leaves, cotangents: list[Any]) -> list[float]:
        """The relative change that one more iteration of each while loop makes. NaN counts as 1.

        The first is that of the value, and a second is that of the gradient.
        """
        changes = []
        for program in self._programs:
            inputs = (leaves,) if program is self._value else (leaves, cotangents)
            before, after = (
                as_float64([np.abs(leaf) for leaf in jax.tree.leaves(run(*inputs))])
                for run in (program, program.variant(loops.add_one_iteration))
            )
            is_finite = are_finite(after)
            changes.append(worst_error(before, after) if is_finite else 1.0)
        return changes

    @property
    def precision(self) -> np.dtype:
        """The narrowest float type that the function computes in after widening."""
        self._value.ensure_run(self.point)
        return self._value.narrowest[0]

    @functools.cached_property
    def gradient_precision(self) -> np.dtype:
        """The same for the gradient, but for rounding that was kept in it on purpose."""
        if self._gradient is None:
            return self._black_box.precision
        return min(self._gradient.narrowest[0], self._floor_dtype, key=eps_of)

    @functools.cached_property
    def constants_dtype(self) -> np.dtype:
        """The narrowest float type to which a constant may have been rounded when it was traced."""
        if self._gradient is None:
            return self.dtype
        closed = (program.as_traced.closed for program in self._programs)
        arrays = [const for each in closed for const in each.consts if dtypes.is_float(const)]
        found = [self.literals_dtype, *(array.real.dtype for array in arrays)]
        return min(max(found, key=eps_of), self._floor_dtype, key=eps_of)

    @functools.cached_property
    def literals_dtype(self) -> np.dtype:
        """The same for its scalar constants alone."""
        jaxprs = (program.as_traced.closed.jaxpr for program in self._programs)
        found = [_FLOAT64, *(dtype for jaxpr in jaxprs for dtype in dtypes.rounded_literals(jaxpr))]
        return min(max(found, key=eps_of), self._floor_dtype, key=eps_of)

    @functools.cached_property
    def iterates(self) -> bool:
        """Whether the value or the gradient comes from a while loop."""
        return any(loops.count_while_loops(each.as_traced.closed.jaxpr) for each in self._programs)

    @functools.cached_property
    def rule_iterates(self) -> bool:
        """Whether the gradient has more while loops than the value, so that a rule has its own."""
        counts = [loops.count_while_loops(each.as_traced.closed.jaxpr) for each in self._programs]
        return 0 < counts[0] < counts[-1]

    @property
    def has_traced_gradient(self) -> bool:
        """Whether the gradient could be traced, and is not a black box."""
        return self._gradient is not None

    @functools.cached_property
    def hides_a_loop(self) -> bool:
        """Whether a primitive from a library, such as a solver, compiles to a loop."""
        with self.traced.settings.applied():
            return primitives.hides_a_loop(self._jaxpr)

    @functools.cached_property
    def is_transparent(self) -> bool:
        """Whether all its arithmetic is in its trace, and none in a callback."""
        return not any(eqn.primitive.name == "pure_callback" for eqn in equations(self._jaxpr))

    @functools.cached_property
    def is_trusted(self) -> bool:
        """Whether `autodiff` runs no rule that a user or a library supplied."""
        return all(map(primitives.has_trusted_derivative, equations(self._jaxpr)))

    @functools.cached_property
    def mesh_axes(self) -> dict[str, int]:
        """The sizes of the mesh axes that the value or the gradient is mapped over."""
        jaxprs = (program.as_traced.closed.jaxpr for program in self._programs)
        return {name: size for jaxpr in jaxprs for name, size in meshes.mapped_axes(jaxpr).items()}

    @property
    def notes(self) -> list[str]:
        """What a report says of how the function was run."""
        notes = list(self._notes)
        if self._gradient is not None and self._gradient.widening:
            kept = filter(
                self._gradient.widening.keeps_rounding,
                equations(self._gradient.as_traced.closed.jaxpr),
            )
            if (eqn := next(kept, None)) is not None:
                dtype = dtypes.rounds_to(eqn) or eqn.params["new_dtype"]
                where = f" at {line}" if (line := own_line((eqn,))) else ""
                notes.append(
                    f"The gradient rounds to {dtype}{where}, though f computes in {self.dtype}. "
                    "That rounding counts as an error."
                )
        return notes

    @property
    def refusal(self) -> str:
        """What the widened program raised, if anything."""
        return self._value.refusal

    @property
    def narrow_line(self) -> str:
        """The user's line with the operation that could not be widened, if there is one."""
        return str(own_line(self._value.narrowest[1]) or "")

    @property
    def _floor_dtype(self) -> np.dtype:
        """The narrowest type whose rounding is no fault: the function's own, or float32."""
        return max(self.dtype, np.dtype(np.float32), key=eps_of)

    @property
    def _programs(self) -> list[Executable]:
        return [program for program in (self._value, self._gradient) if program is not None]

    @functools.cached_property
    def _black_box(self) -> BlackBox:
        return BlackBox(self._code, on_device=True)

    @functools.cached_property
    def _gradient(self) -> Executable | None:
        """None if a rule needs concrete values, as one in NumPy does. It is then simply called."""
        try:
            gradient = self._trace_gradient(self.traced)
        except TRACE_ERRORS:  # a true error is raised again by the plain call
            return None
        return Executable(gradient, Widening(eps_of(self.dtype)), calls=_GRADIENT_CALLS)

    def _trace_gradient(self, function: TracedFunction) -> TracedFunction:
        code = self._code
        if not code.by_jax:
            return _trace_pair(lambda x, dy: ([], code.own_gradient(x, dy)), function)
        try:
            return _trace_pair(functools.partial(reverse_mode, function), function)
        except ValueError as error:
            if not loops.count_while_loops(self._jaxpr):
                raise
            gradient = _trace_pair(functools.partial(forward_mode, function), function)
            why = describe_error(error)
            self._notes[:] = [f"It was checked in forward mode, since reverse mode raised {why}."]
            return gradient


def _trace_pair(differentiate: Callable[..., Any], function: TracedFunction) -> TracedFunction:
    """Trace a function of the arguments of `function` and of cotangents for its outputs."""
    closed = function.closed
    cotangents = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.out_avals]
    return trace(differentiate, list(closed.in_avals), cotangents, settings=function.settings)
