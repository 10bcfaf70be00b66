"""How a wrong gradient is wrong: its worst element, its direction and the likely cause."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from nnlab.gradcheck.directional import DirectionalDerivatives
from nnlab.gradcheck.numerics import norm, ratio, relative_error, unravel

_SKETCH = 8  # directional derivatives that stand in for the reference, given only differences
_SMALL = 16  # a leaf of up to this many elements is differenced element by element
_UNEXPLAINED = 0.01  # a pattern is plain if it leaves no more than this share of the error


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """How a wrong array differs from its reference.

    Attributes:
        index: The index of the worst element.
        value: That element.
        expected: What it should be.
        error: ‖wrong − reference‖ divided by the larger of the two norms.
        cosine: The cosine of the angle between the two arrays.
        distance: ‖wrong − reference‖.
        cause: The likely cause, if a known pattern fits.
        estimated: Whether `error`, `cosine` and `distance` come from a few directional derivatives.
            A worse element than `index` may then exist.
        factor: The ratio of the wrong array to the reference, if one is a multiple of the other.
        output: If there are several outputs, the one whose derivative `value` is.
    """

    index: tuple[int, ...]
    value: float
    expected: float
    error: float
    cosine: float
    distance: float
    cause: str | None = None
    estimated: bool = False
    factor: float | None = None
    output: str | None = None

    def __str__(self) -> str:
        digits = int(np.clip(3 - np.log10(max(self.error, 1e-12)), 6, 15)) if self.error > 0 else 6
        where = f"element {list(self.index)}" if self.index else "it"
        text = f"{where} is {self.value:.{digits}g} but should be {self.expected:.{digits}g}"
        if self.output:
            text = f"in the gradient of {self.output}, {text}"
        if np.isfinite(self.error):
            about = "about " if self.estimated else ""
            text += f" (relative error {about}{self.error:.1e}, cosine {about}{self.cosine:.4f})"
        small = "rounding to float32, or a solver's tolerance" if self.error < 1e-6 else None
        return text + (f". Likely cause: {cause}" if (cause := self.cause or small) else "")


def first_not_finite(array: np.ndarray) -> str | None:
    """The first NaN or infinity in words, or None."""
    if np.isfinite(array).all():
        return None
    index = unravel(int((~np.isfinite(array)).argmax()), array.shape)
    word = "NaN" if np.isnan(array[index]) else "infinite"
    return f"element {list(index)} is {word}" if index else f"it is {word}"


def against_array(wrong: np.ndarray, reference: np.ndarray, point: np.ndarray | None) -> Mismatch:
    """Diagnose against the whole reference. `point` is the parameter, if there is one."""
    cause, _ = _pattern(wrong, point, reference.ravel(), np.ravel)
    residual = abs(wrong - reference).ravel()
    if wrong.size > 1 and wrong.any() and norm(residual) <= residual.max() * (1 + 1e-6):
        cause = "a single element is wrong"
    return _mismatch(wrong, reference, cause)


def against_differences(
    wrong: np.ndarray, derivatives: DirectionalDerivatives, step: float, is_parameter: bool
) -> Mismatch:
    """Diagnose with differences alone, at a cost that grows only as the log of the leaf's size."""
    point = derivatives.point if is_parameter else None

    def slope(direction: np.ndarray) -> float:
        return float(derivatives.along(direction.reshape(wrong.shape), step).values[0])

    def element(flat_index: int) -> float:
        return slope(np.eye(1, wrong.size, flat_index))

    if wrong.size <= _SMALL:
        elements = np.array([element(i) for i in range(wrong.size)])
        return against_array(wrong, elements.reshape(wrong.shape), point)

    directions = [derivatives.direction(k) for k in range(_SKETCH)]

    def project(array: np.ndarray) -> np.ndarray:
        return np.array([np.vdot(array, direction) for direction in directions])

    sketch = np.array([slope(direction) for direction in directions])
    cause, reference = _pattern(wrong, point, sketch, project)
    if reference is not None:
        found = _mismatch(wrong, reference, cause)
        return dataclasses.replace(
            found, expected=element(int(np.ravel_multi_index(found.index, wrong.shape)))
        )

    residuals = sketch - project(wrong)
    worst = int(abs(residuals).argmax())
    flat_index = _bisect(wrong, directions[worst], residuals[worst], slope)
    index, corrected = unravel(flat_index, wrong.shape), wrong.copy()
    corrected[index] = element(flat_index)
    if norm(sketch - project(corrected)) <= _UNEXPLAINED * norm(residuals):
        return _mismatch(wrong, corrected, cause or "a single element is wrong")

    # ‖reference‖² = ‖wrong‖² + 2⟨wrong, residual⟩ + ‖residual‖², and one more slope gives ⟨ , ⟩.
    size, miss = norm(wrong), norm(residuals) / np.sqrt(_SKETCH)
    along = slope(wrong / abs(wrong).max()) * abs(wrong).max() / size if size else 0.0
    miss = max(miss, abs(along - size))
    length = np.sqrt(max(along**2 + miss**2 - (along - size) ** 2, 0))
    error, cosine = ratio(miss, max(size, length)), ratio(along, length)
    return Mismatch(
        index, float(wrong[index]), float(corrected[index]), error, cosine, miss, cause, True
    )


def _bisect(
    wrong: np.ndarray, direction: np.ndarray, residual: float, slope: Callable[[np.ndarray], float]
) -> int:
    """Follow the half of the leaf that holds more of the residual, down to one element."""
    low, high = 0, wrong.size
    while high - low > 1:
        middle = (low + high) // 2
        half = np.zeros(wrong.size)
        half[low:middle] = direction.ravel()[low:middle]
        lower = slope(half) - float(np.vdot(wrong, half))
        if abs(lower) >= abs(residual - lower):
            high, residual = middle, lower
        else:
            low, residual = middle, residual - lower
    return low


def _pattern(
    wrong: np.ndarray,
    point: np.ndarray | None,
    target: np.ndarray,
    project: Callable[[np.ndarray], np.ndarray],
) -> tuple[str | None, np.ndarray | None]:
    """A known cause that explains the projected reference `target`, and what it implies."""
    if not wrong.any():
        return "the gradient is all zeros", None
    seen = project(wrong)
    error = norm(target - seen)

    def fit(basis: np.ndarray, to: np.ndarray) -> float:
        return ratio(float(np.vdot(basis / (norm(basis) or 1), to)), norm(basis))

    def candidates() -> Iterator[tuple[str, np.ndarray]]:
        scale = fit(seen, target)
        if abs(scale) < 1e-9 and norm(target) < 1e-9 * norm(seen):
            yield "the function does not change with this leaf here", np.zeros_like(wrong)
        # A claim that dwarfs the truth is explained by any small factor, whatever its direction.
        elif norm(target - scale * seen) <= 0.1 * norm(target):
            yield _describe_factor(ratio(1, scale)), scale * wrong
        if wrong.ndim >= 2:
            for rows, columns in (wrong.shape[-2:], wrong.shape[:-3:-1]):
                turned = wrong.reshape(*wrong.shape[:-2], rows, columns).swapaxes(-1, -2)
                yield "the gradient is transposed", turned.reshape(wrong.shape)
        if point is not None and point.any():
            scale = fit(project(point), target - seen)
            fault = "missing from" if scale > 0 else "only in"
            yield (
                f"the residual is {scale:.4g} × the parameter, as if a penalty of "
                f"{abs(scale) / 2:.4g} Σw² were {fault} the gradient",
                wrong + scale * point,
            )

    for cause, reference in candidates():
        if norm(target - project(reference)) <= _UNEXPLAINED * error:
            return cause, reference
    return None, None


def blame_collective(mismatch: Mismatch, mesh_axes: dict[str, int]) -> Mismatch:
    """`mismatch`, with a collective as its cause if its factor is the size of some mesh axes."""
    if not mismatch.factor:
        return mismatch
    tolerance = 0.02 if mismatch.estimated else 0.01
    for count in range(1, len(mesh_axes) + 1):
        for is_surplus, factor in ((True, mismatch.factor), (False, 1 / mismatch.factor)):
            fitting = [
                " and ".join(map(repr, axes))
                for axes in itertools.combinations(mesh_axes, count)
                if abs(factor / math.prod(map(mesh_axes.__getitem__, axes)) - 1) < tolerance
            ]
            if fitting:
                fault = "is applied twice, or stands for a pmean" if is_surplus else "is missing"
                cause = (
                    f"a constant factor of {mismatch.factor:.4g}, as if a psum over the mesh "
                    f"{'axes' if count > 1 else 'axis'} {' or '.join(fitting)} "
                    f"({round(factor)} devices) {fault}"
                )
                return dataclasses.replace(mismatch, cause=cause)
    return mismatch


def _describe_factor(factor: float) -> str:
    def near_whole(value: float) -> bool:
        return 1.5 < value < 1e7 and abs(value - round(value)) < 1e-4 * value

    digits = int(np.clip(3 - np.log10(max(abs(factor - 1), 1e-12)), 4, 15))
    text = f"a constant factor of {factor:.{digits}g}"
    if abs(factor + 1) < 1e-4:
        return f"{text} (a flipped sign)"
    if abs(factor - 2) < 1e-4 or abs(factor - 0.5) < 1e-4:
        return f"{text} (a ½, or the 2 from a square)"
    if near_whole(factor):
        return f"{text} (a sum for a mean, if {round(factor)} is the batch size)"
    if near_whole(ratio(1, factor)):
        return f"{text} (a mean for a sum, if {round(1 / factor)} is the batch size)"
    return text


def _mismatch(wrong: np.ndarray, reference: np.ndarray, cause: str | None) -> Mismatch:
    index = unravel(int(abs(wrong - reference).argmax()), wrong.shape)
    unit, along = wrong / (norm(wrong) or 1), reference / (norm(reference) or 1)
    cosine, error = float(np.vdot(unit, along)), relative_error(wrong, reference)
    is_multiple = norm(unit - cosine * along) < _UNEXPLAINED * error
    factor = cosine * ratio(norm(wrong), norm(reference)) if is_multiple else None
    values = float(wrong[index]), float(reference[index])
    return Mismatch(index, *values, error, cosine, norm(wrong - reference), cause, factor=factor)
