"""A user's function and its gradient on trial, as functions of a flat list of float leaves."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnlab.gradcheck.leaves import Parameters, is_float, real_outputs
from nnlab.gradcheck.probes import Probes, away_from_zero, norm
from nnlab.tracing.bare import BareProgram
from nnlab.tracing.precision import full_precision

Leaves: TypeAlias = Sequence[np.ndarray]

_FLOOR = 1e-9  # two right formulas can differ by this much in float64,
_FLOOR_NARROW = 1e-6  # and by this much with a float32 constant or a solver's tolerance


def eps_of(dtype: Any) -> float:
    """The spacing of floats at 1."""
    return float(jnp.finfo(dtype).eps)


def floor_for(precision: Any, narrow_constants: bool) -> float:
    """The relative difference below which two gradients count as the same."""
    eps = eps_of(precision)
    return max(_FLOOR_NARROW if narrow_constants else _FLOOR, eps * (32 if eps < 1e-4 else 4))


def as_float64(arrays: Sequence[Any]) -> list[np.ndarray]:
    """The arrays on the host, in float64."""
    return [np.asarray(array, np.float64) for array in arrays]


def probes_for(
    evaluate: Callable[[np.ndarray], Sequence[Any]],
    point: np.ndarray,
    outputs: Leaves,
    weights: Leaves,
    precision: Any,
    floor: float,
) -> Probes:
    """Probes of Σ weights · evaluate(moved), where evaluate(point) is `outputs`."""

    def change(moved: np.ndarray) -> float:
        terms = zip(as_float64(evaluate(moved)), outputs, weights, strict=True)
        return float(sum(np.vdot(now - before, weight) for now, before, weight in terms))

    size = norm(np.array([norm(y * weight) for y, weight in zip(outputs, weights, strict=True)]))
    return Probes(change, point, eps_of(precision) * size, eps_of(precision), floor)


class Subject:
    """`f` and `grad` with the float leaves of `params` in float64, or else as they were given.

    A function that JAX can trace becomes a compiled `program`. Any other is a black box.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        params: Any,
        grad: Callable[..., Any] | None,
        callers_x64: bool,
        widen: bool,
    ) -> None:
        self._parameters = parameters = Parameters(params)
        self._f, self._grad, self._callers_x64 = f, grad, callers_x64
        self.names, self.point = parameters.names, as_float64(parameters.values)
        self.given = [leaf.dtype for leaf in parameters.values]
        self._dtypes = [np.dtype(np.float64) if widen else dtype for dtype in self.given]
        self._on_device = parameters.on_device

        self.program: BareProgram | None = None
        self._gradient_program: BareProgram | None = None
        # Tracing a plain NumPy function would leave tracers in any state that it keeps.
        if self._on_device or grad is None or self._returns_jax():
            self._on_device = True
            with contextlib.suppress(Exception):  # a true error shows again in the plain call
                self.program = BareProgram(self._outputs, self._arguments(self.point))
        raw = self._call(self._arguments(self.point))
        if not raw:
            raise ValueError("f returned no floating-point array, so it has no gradient to check")
        self.outputs = self.second_outputs = as_float64(raw)
        """f's value, and its value again from the latest run of the gradient."""
        self._output_dtypes = [np.asarray(output).dtype for output in raw]
        self.is_widened = self._dtypes != self.given
        passed_through = [self.program.precision] if self.program else self._output_dtypes
        self.precision = max([*self._dtypes, *passed_through], key=eps_of)
        self.is_scalar = [output.shape for output in self.outputs] == [()]
        rng = np.random.default_rng(0)
        self.weights = [
            np.ones(()) if self.is_scalar else away_from_zero(rng, output.shape).astype(dtype)
            for output, dtype in zip(self.outputs, self._output_dtypes, strict=True)
        ]
        self.weights = as_float64(self.weights)
        """The outputs are summed with these, which makes the function a scalar."""

    @property
    def floor(self) -> float:
        """See `floor_for`. Read it after `gradient`."""
        if self.program and self._gradient_program:
            programs = self.program, self._gradient_program
            narrow = any(program.has_narrow_arithmetic or program.iterates for program in programs)
        else:
            narrow = any(dtype != np.float64 for dtype in self.given)
        return floor_for(self.precision, narrow)

    def at(self, point: Leaves) -> "Subject":
        """The same functions at another point."""
        moved = copy.copy(self)
        moved.point, moved.outputs = as_float64(self._arguments(point)), self.evaluate(point)
        return moved

    def evaluate(self, leaves: Leaves) -> list[np.ndarray]:
        """The outputs of f."""
        return as_float64(self._call(self._arguments(leaves)))

    def evaluate_afresh(self) -> list[np.ndarray]:
        """The outputs from another run of f's own Python code, which may draw new noise."""
        if self.program is None:
            return self.evaluate(self.point)
        arguments = self._arguments(self.point)
        return as_float64(BareProgram(self._outputs, arguments)(arguments))

    def probes(self) -> Callable[[int], Probes]:
        """The numerical reference for leaf i."""
        resting = self._arguments(self.point) if self.program else None
        floor = self.floor

        def for_leaf(i: int) -> Probes:
            def evaluate(moved: np.ndarray) -> Sequence[Any]:
                others = resting or self._arguments(self.point)
                return self._call([*others[:i], self._argument(i, moved), *others[i + 1 :]])

            return probes_for(
                evaluate, self.point[i], self.outputs, self.weights, self.precision, floor
            )

        return for_leaf

    def gradient(self, scale: float = 1.0, at: Leaves | None = None) -> list[np.ndarray]:
        """The gradient on trial. For `jax.grad`, the incoming δ is scale × weights."""
        inputs = self._arguments(self.point if at is None else at), self._cotangents(scale)
        self._gradient_program = self._gradient_program or self._traced(*inputs)
        outputs, found = (self._gradient_program or self._value_and_grad)(*inputs)
        if at is None:
            self.second_outputs = as_float64(outputs)
        floats = [np.asarray(leaf).dtype for leaf in found if is_float(leaf)]
        self.precision = max([self.precision, *floats], key=eps_of)
        return [leaf / scale for leaf in self._contracted(as_float64(found))]

    def as_given(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The outputs and the gradient in the dtypes that the user gave."""
        leaves = [np.array(p, dtype) for p, dtype in zip(self.point, self.given, strict=True)]
        with jax.enable_x64(self._callers_x64):
            inputs = jax.device_put(leaves) if self._on_device else leaves, self._cotangents(1)
            outputs, found = (self._traced(*inputs) or self._value_and_grad)(*inputs)
        return as_float64(outputs), as_float64(found)

    def bare_gradient(self, leaves: Leaves) -> list[np.ndarray] | None:
        """Autodiff with the custom rules set aside, where f allows it."""
        if self.program is None:
            return None
        try:
            return as_float64(self.program.pull_back(self._arguments(leaves), self._cotangents(1)))
        except Exception:  # a while loop or a callback, which is often why a rule was written
            return None

    def _argument(self, i: int, leaf: np.ndarray) -> Any:
        if self.program:
            return np.asarray(leaf, self._dtypes[i])
        fresh = np.array(leaf, self._dtypes[i])  # a black box may write to its input
        return jnp.asarray(fresh) if self._on_device else fresh[()] if not fresh.ndim else fresh

    def _arguments(self, leaves: Leaves) -> list[Any]:
        arguments = [self._argument(i, leaf) for i, leaf in enumerate(leaves)]
        return jax.device_put(arguments) if self.program else arguments

    def _cotangents(self, scale: float) -> list[np.ndarray]:
        pairs = zip(self.weights, self._output_dtypes, strict=True)
        return [np.asarray(scale * weight, dtype) for weight, dtype in pairs]

    def _returns_jax(self) -> bool:
        try:
            outputs = self._outputs(self._arguments(self.point))
        except Exception:  # JAX code that needs JAX arrays; a true error shows again later
            return True
        return any(isinstance(output, jax.Array) for output in outputs)

    def _outputs(self, arguments: Sequence[Any]) -> list[Any]:
        return real_outputs(self._f(self._parameters.rebuilt(arguments)))

    def _call(self, arguments: Sequence[Any]) -> list[Any]:
        return (self.program or self._outputs)(list(arguments))

    def _traced(self, arguments: list[Any], cotangents: list[Any]) -> BareProgram | None:
        if self.program:
            with contextlib.suppress(Exception):  # a rule may call NumPy, or branch on values
                return BareProgram(self._value_and_grad, arguments, cotangents)
        return None

    def _value_and_grad(self, arguments: list[Any], cotangents: list[Any]) -> tuple[Any, Any]:
        if self._grad is not None:
            # f runs first, since a hand-written backward pass may read what it left behind.
            outputs = self._outputs([a.copy() for a in arguments])
            return outputs, self._parameters.of_gradient(
                self._grad(self._parameters.rebuilt(arguments))
            )
        try:
            outputs, pull_back = jax.vjp(self._outputs, arguments)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError(
                "JAX cannot differentiate f, which seems to use NumPy; pass its gradient as grad="
            ) from error
        pairs = zip(cotangents, outputs, strict=True)
        return outputs, pull_back([jnp.asarray(delta, y.dtype) for delta, y in pairs])[0]

    def _contracted(self, found: list[np.ndarray]) -> list[np.ndarray]:
        """For an array-valued f, a user's `grad` gives the Jacobian or the gradient of the sum."""
        if self._grad is None or self.is_scalar:
            return found
        shape = self.outputs[0].shape
        jacobians = (g.shape == shape + p.shape for g, p in zip(found, self.point, strict=True))
        if len(self.outputs) == 1 and all(jacobians):
            return [np.tensordot(self.weights[0], leaf, len(shape)) for leaf in found]
        self.weights = [np.ones_like(output) for output in self.outputs]
        return found


@contextlib.contextmanager
def examined(
    f: Callable[..., Any], params: Any, grad: Callable[..., Any] | None
) -> Iterator[tuple[Subject, list[np.ndarray]]]:
    """The subject and its gradient, in float64 unless `f` only runs in the dtypes given."""
    for name, function in (("f", f), ("grad", f if grad is None else grad)):
        if not callable(function):
            raise ValueError(
                f"{name} must be a function of params, got a {type(function).__name__}"
            )
    with full_precision() as callers_x64, contextlib.ExitStack() as settings:
        subject = gradient = None
        with contextlib.suppress(Exception):  # a true error shows again below
            subject = Subject(f, params, grad, callers_x64, widen=True)
            gradient = subject.gradient()
        if subject is None or gradient is None:
            settings.enter_context(jax.enable_x64(callers_x64))
            subject = Subject(f, params, grad, callers_x64, widen=False)
            gradient = subject.gradient()
        yield subject, gradient


def pinned_notes(precision: Any) -> list[str]:
    """What a report says if it was not judged in float64."""
    note = f"The code pins {np.dtype(precision)}, so it was judged at that precision."
    return [] if precision == np.float64 else [note]
