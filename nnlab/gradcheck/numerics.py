"""Sizes of arrays, and small random moves of a point. Everything here is NumPy on the host."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

Leaves: TypeAlias = Sequence[np.ndarray]


def eps_of(dtype: Any) -> float:
    """The machine epsilon of a float type, which is the spacing of its numbers at 1."""
    return float(jnp.finfo(dtype).eps)


def is_low_precision(eps: float) -> bool:
    """Whether `eps` is the machine epsilon of a type with 16 bits or fewer."""
    return eps > 1e-4


def as_float64(arrays: Sequence[Any]) -> list[np.ndarray]:
    """The arrays on the host, in float64."""
    return [np.asarray(array, np.float64) for array in arrays]


def norm(array: np.ndarray) -> float:
    """The Euclidean norm, safe from overflow and underflow."""
    size = float(np.linalg.norm(array))
    if 1e-140 < size < 1e140 or not array.size:
        return size
    peak = float(abs(array).max())
    return peak * float(np.linalg.norm(array / peak)) if 0 < peak < np.inf else peak


def largest(array: np.ndarray) -> float:
    """The absolute value of the largest element. A NaN counts as infinite."""
    peak = np.maximum(array.max(initial=0), -array.min(initial=0))
    return float(np.nan_to_num(peak, nan=np.inf, posinf=np.inf))


def ratio(part: float, whole: float) -> float:
    """part / whole, with 0 / 0 taken as 0."""
    return float(part / whole) if whole else (np.inf if part else 0.0)


def relative_error(a: np.ndarray, b: np.ndarray) -> float:
    """‖a − b‖ divided by the larger of the two norms."""
    return ratio(norm(a - b), max(norm(a), norm(b)))


def worst_error(first: Leaves, second: Leaves) -> float:
    """The largest relative error between corresponding arrays. Those with a NaN are skipped."""
    errors = (relative_error(a, b) for a, b in zip(first, second, strict=True))
    return max((error for error in errors if not np.isnan(error)), default=0.0)


def are_finite(arrays: Sequence[Any]) -> bool:
    """Whether none of the arrays holds a NaN or an infinity."""
    return all(np.isfinite(array).all() for array in arrays)


def typical_size(array: np.ndarray) -> float:
    """The root mean square of the elements, or 1 if that is 0 or not finite."""
    size = norm(array) / np.sqrt(array.size)
    return float(size) if 0 < size < np.inf else 1.0


def is_fill(array: np.ndarray) -> np.ndarray:
    """Which elements dwarf the others, as the −1e9 of a mask does. They set no scale for them."""
    sizes = np.unique(abs(array[abs(array) >= 1e3]))
    below = np.append(largest(array[abs(array) < 1e3]), sizes[:-1])
    after_a_gap = sizes[(sizes > 100 * below) & (below > 0)]
    return abs(array) >= (after_a_gap[0] if len(after_a_gap) else np.inf)


def scale_of(array: np.ndarray) -> np.ndarray:
    """For each element, the size that its error is relative to: the largest that is no fill."""
    return np.maximum(abs(array), largest(array[np.isfinite(array) & ~is_fill(array)]))


def unravel(flat_index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index, as Python integers, of an element of a flattened array."""
    return tuple(int(i) for i in np.unravel_index(flat_index, shape))


def away_from_zero(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Random numbers of either sign and of size 0.5 to 1.5, so that every element takes part."""
    draws = np.asarray(rng.uniform(-1, 1, shape))
    draws += np.copysign(0.5, draws)
    return draws


def random_weights(outputs: Sequence[Any]) -> list[np.ndarray]:
    """Weights to sum outputs with, so that faults in different elements do not cancel.

    A lone scalar gets 1. The weights have the outputs' dtypes, so every run gets the same values.
    """
    rng, is_scalar = np.random.default_rng(0), [output.shape for output in outputs] == [()]
    return [
        (np.ones(()) if is_scalar else away_from_zero(rng, output.shape)).astype(output.dtype)
        for output in outputs
    ]


def nearby(leaves: Leaves, distance: float, seed: int = 0) -> list[np.ndarray]:
    """The leaves, with each element moved at random by about `distance` times its own size.

    An element that is 0 moves by `distance` times the typical size in its leaf.
    """
    rng = np.random.default_rng(seed)

    def move(leaf: np.ndarray) -> np.ndarray:
        moved = away_from_zero(rng, leaf.shape)
        moved *= leaf if leaf.all() else np.where(leaf == 0, typical_size(leaf), leaf)
        moved *= distance
        moved += leaf
        return moved

    return list(map(move, leaves))


def less_saturated(point: Leaves) -> list[Leaves]:
    """Two points nearer to 0, where a gradient shows the size of terms that cancel at `point`."""
    return [[leaf / by for leaf in point] for by in (8, 512)]
