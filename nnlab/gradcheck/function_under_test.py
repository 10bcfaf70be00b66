"""A user's function reduced to one number, with the gradient that is claimed for it."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from nnlab._support import devices
from nnlab.gradcheck.directional import DirectionalDerivatives
from nnlab.gradcheck.leaves import parts_of
from nnlab.gradcheck.numerics import (
    Leaves,
    as_float64,
    eps_of,
    is_low_precision,
    norm,
    random_weights,
)
from nnlab.gradcheck.runners import make_runner
from nnlab.gradcheck.traced_program import TracedProgram
from nnlab.gradcheck.user_code import UserCode

_IMAGINARY_WEIGHT = 0.75  # in a plain sum of complex outputs
_FLOOR = 1e-9  # two right formulas can differ by this much in float64,
LOOSE_FLOOR = 1e-6  # and by this much with a solver's tolerance or a hidden float32 constant


class FunctionUnderTest:
    """The weighted sum of a function's outputs, in float64 as far as its code allows.

    Create and use it under `full_precision`.

    Args:
        code: The user's code.
        weights: One array for each output; by default random, or 1 for a scalar.

    Attributes:
        runner: What runs the code.
        program: The same if the code could be traced, else None.
        names: The names of the float leaves of `params`.
        point: Those leaves in float64.
        outputs: The function's outputs there.
        claimed: The gradient that is being checked.
        outputs_with_gradient: The outputs of the run that computed it, if it computed any.
        is_sum: Whether `grad` gives the gradient of the plain sum, which fixes the weights.
        imaginary: The gradient's imaginary parts, where neither f nor the leaf has any.
        precision: The narrowest float type in which the checker runs the function.
        noise: How much the outputs of two runs differ, relative to their size.
        gradient_noise: The same for the gradient.
        term_sizes: For each leaf, the size of terms that are known to cancel in its gradient.
    """

    def __init__(self, code: UserCode, weights: Leaves | None = None) -> None:
        self.code, self.runner = code, make_runner(code)
        self.program = self.runner if isinstance(self.runner, TracedProgram) else None
        self.names, self.point = code.parameters.names, self.runner.point
        raw = self.runner.value(self.point)
        if not raw:
            raise ValueError("f returned no floating-point array, so it has no gradient to check")
        self.outputs, self.labels = as_float64(raw), code.labels
        self.is_scalar = [output.shape for output in self.outputs] == [()]
        self.noise = self.gradient_noise = 0.0
        self.term_sizes = [0.0] * len(self.point)

        typed = self.program.traced.closed.out_avals if self.program else map(np.asarray, raw)
        self.weights = as_float64(weights or random_weights(list(typed)))
        outputs, found = self.runner.value_and_grad(self.point, self._cotangents())
        self.is_sum = code.grad is not None and not self._is_jacobian(found)
        if self.is_sum:
            self.weights = [
                np.full(y.shape, _IMAGINARY_WEIGHT if part == "imag" else 1.0)
                for y, (_, part) in zip(self.outputs, self.labels, strict=True)
            ]
        self.claimed, self.outputs_with_gradient = self._contract(found), as_float64(outputs)
        is_real = not any(part for _, part in self.labels)
        self.imaginary = [
            np.imag(leaf) if is_real and not part and np.iscomplexobj(leaf) else np.zeros(())
            for leaf, part in zip(found, code.parameters.parts, strict=True)
        ]
        returned = [np.asarray(leaf).real.dtype for leaf in (*raw, *found) if parts_of(leaf)]
        self.precision = max([self.runner.precision, *returned], key=eps_of)

    @property
    def floor(self) -> float:
        """The relative difference below which two gradients count as the same."""
        program = self.program
        eps = eps_of(self.precision)
        if program:
            eps, is_loose = max(eps, eps_of(program.gradient_precision)), program.iterates
        else:
            is_loose = self.runner.dtype != np.float64
        rounding = eps * (4 if is_low_precision(eps) else 32)
        return max(LOOSE_FLOOR if is_loose else _FLOOR, rounding, 4 * self.gradient_noise)

    def notes(self) -> list[str]:
        """What a report says of how the function was run."""
        parameters, runner = self.code.parameters, self.runner
        notes = [
            *precision_notes(self.precision, runner.narrow_line, runner.refusal),
            *runner.notes,
        ]
        if self.noise:
            notes.append(f"Runs of f differ by {self.noise:.0e}; it was judged within that noise.")
        if held := parameters.held_fixed:
            notes.append(f"Python floats in modules were held fixed: {_few(held)}.")
        if omitted := [self.names[i] for i in sorted(parameters.omitted)]:
            notes.append(f"grad leaves these out, so they were not checked: {_few(omitted)}.")
        if self.code.grad is not None and any(parameters.parts):
            notes.append("grad is read as JAX's: df/dx − i df/dy, the conjugate of PyTorch's.")
        return notes

    def at(self, point: Leaves) -> "FunctionUnderTest":
        """The same function at another point."""
        moved = copy.copy(self)
        moved.point = as_float64(point)
        moved.outputs, moved.claimed = self.evaluate(point), self.gradient(point)
        return moved

    def with_weights(self, weights: Leaves) -> "FunctionUnderTest":
        """The same function with other weights on its outputs. `claimed` is not updated."""
        other = copy.copy(self)
        other.weights = list(weights)
        return other

    def evaluate(self, leaves: Leaves) -> list[np.ndarray]:
        """The outputs of f."""
        return as_float64(self.runner.value(leaves))

    def derivatives(
        self, evaluate: Callable[[np.ndarray], Sequence[Any]], start: np.ndarray
    ) -> DirectionalDerivatives:
        """Finite differences of the weighted sum of evaluate(x), which is `outputs` at `start`."""

        def change(moved: np.ndarray) -> float:
            terms = zip(as_float64(evaluate(moved)), self.outputs, self.weights, strict=True)
            return float(sum(np.vdot(now - before, weight) for now, before, weight in terms))

        size = norm(
            np.array([norm(y * w) for y, w in zip(self.outputs, self.weights, strict=True)])
        )
        eps = eps_of(self.precision)
        return DirectionalDerivatives(change, start, max(eps, self.noise) * size, eps, self.floor)

    def leaf_derivatives(self) -> Callable[[int], DirectionalDerivatives]:
        """A function that gives the finite differences by leaf i."""
        move = self.runner.moving(self.point)
        return lambda i: self.derivatives(lambda x: move({i: x}), self.point[i])

    def gradient(
        self, point: Leaves | None = None, scale: float = 1.0, jitter: int | None = None
    ) -> list[np.ndarray]:
        """The claimed gradient. JAX gets scale × weights as its cotangent, and is divided by it."""
        run: Any = self.runner.value_and_grad
        run = run if jitter is None else functools.partial(run, jitter=jitter)
        found = self._contract(run(point or self.point, self._cotangents(scale))[1])
        return found if scale == 1 else [leaf / scale for leaf in found]

    def gradient_afresh(self) -> list[np.ndarray]:
        """The gradient from another run of the user's Python, which may draw new random numbers."""
        return self._contract(self.runner.gradient_afresh(self.point, self._cotangents())[1])

    def as_given(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The outputs, if they are computed too, and the gradient, as the user runs them."""
        outputs, found = self.runner.as_given(self.point, self._cotangents())
        return as_float64(outputs), self._contract(found)

    def autodiff(self, point: Leaves, jitter: int | None = None) -> list[np.ndarray] | None:
        """JAX's gradient of the code without its custom rules, if it has one."""
        return self.program.autodiff(point, self._cotangents(), jitter) if self.program else None

    def _cotangents(self, scale: float = 1.0) -> list[np.ndarray]:
        return [np.asarray(scale * weight) for weight in self.weights]

    def _is_jacobian(self, found: Sequence[Any]) -> bool:
        shape = self.outputs[0].shape
        fits = (np.shape(g) == shape + p.shape for g, p in zip(found, self.point, strict=True))
        return len({path for path, _ in self.labels}) == 1 and all(fits)

    def _contract(self, found: Sequence[Any]) -> list[np.ndarray]:
        """The gradient of the weighted sum, from a pull-back or from what `grad` returned."""
        if self.code.grad is None:
            return as_float64(found)
        leaves = [np.asarray(g, np.complex128 if np.iscomplexobj(g) else np.float64) for g in found]
        is_complex = any(part for _, part in self.labels)
        if self.is_sum:
            weight = np.asarray(1 - 1j * _IMAGINARY_WEIGHT if is_complex else 1.0)
        else:
            weight = self.weights[0] - 1j * self.weights[1] if is_complex else self.weights[0]
        products = (
            np.tensordot(weight, g, weight.ndim) if weight.ndim else weight * g for g in leaves
        )
        return as_float64([product.real for product in products])


def precision_notes(precision: Any, line: str = "", refusal: str = "") -> list[str]:
    """What a report says if it was not judged in float64, or not on the default device."""
    moved = f"It was judged on the CPU, since a {jax.default_backend()} device has no true float64."
    notes = [moved] if devices.float64_device() else []
    if precision == np.float64:
        return notes
    where = f" at {line}" if line else ""
    raised = f" In float64 it raised {refusal}." if refusal else ""
    return [
        *notes,
        f"The code pins {np.dtype(precision)}{where}, so it was judged within that type's rounding "
        f"noise.{raised} nnlab.compare gives a sharper verdict against a reference.",
    ]


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + ", ..." * (len(names) > 4)
