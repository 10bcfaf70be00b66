"""Points at which derivatives tend to go wrong, made from one ordinary point."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

Point: TypeAlias = list[np.ndarray]

_VALUES = (0, 1, -1, 2, -2, -3, 0.5)
_SIZES = (100, -100, 1e4, 1e-6)
_MOST_LEAVES = 6


def special_points(
    start: Point, names: Sequence[str], rng: Any, untried: list[str]
) -> Iterator[tuple[str, Point]]:
    """The points, each with a label. All leaves move together first, and then a few move alone.

    What had to be left out is appended to `untried`.
    """
    changes = [dict(_changes(leaf)) for leaf in start]
    for label in dict.fromkeys(label for each in changes for label in each):
        yield label, [each.get(label, leaf) for each, leaf in zip(changes, start, strict=True)]
    if len(start) > 1:
        yield "all leaves equal", [np.full_like(leaf, start[0].flat[0]) for leaf in start]
        if (others := len(start) - _MOST_LEAVES) > 0:
            untried.append(f"moving {others} of the {len(start)} leaves alone")
        for i in sorted(rng.permutation(len(start))[:_MOST_LEAVES]):
            for label, leaf in changes[i].items():
                yield f"{names[i]}: {label}", [*start[:i], leaf, *start[i + 1 :]]


def _changes(leaf: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    def with_first(*values: float) -> np.ndarray:
        changed = leaf.copy()
        changed.flat[: len(values)] = values
        return changed

    for value in _VALUES:
        yield f"all {value}", np.full_like(leaf, value)
    if leaf.ndim >= 2 and min(rows := leaf.shape[-2:]) > 1:
        ramp, eye = np.arange(rows[1]), np.eye(*rows)
        matrices = {
            "the identity": eye,
            "a singular diagonal": eye * ramp,
            "a diagonal with two zeros": eye * np.maximum(ramp - 1, 0),
            "rank one": leaf[..., :1] * leaf[..., :1, :],
            "a row of zeros": leaf * (np.arange(rows[0]) > 0)[:, None],
            "two equal rows": leaf[..., np.maximum(np.arange(rows[0]), 1), :],
        }
        for label, matrix in matrices.items():
            yield label, np.broadcast_to(matrix, leaf.shape).astype(leaf.dtype)
    if leaf.size > 1:
        for value in (*_VALUES, -np.inf):
            yield f"one element {value}", with_first(value)
        for value in (0, -np.inf):
            yield f"the last element {value}", np.append(leaf.flat[:-1], value).reshape(leaf.shape)
        yield "all tied", np.full_like(leaf, leaf.flat[0])
        yield "two tied", with_first(leaf.flat[1])
        yield "two tied for the largest", with_first(leaf.max(), leaf.max())
    for size in _SIZES:
        yield f"times {size:g}", np.asarray(size * leaf, leaf.dtype)
