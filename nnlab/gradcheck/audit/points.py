"""Points at which derivatives tend to go wrong, made from one ordinary point."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnlab.gradcheck.origins.kinks import COMPARISONS
from nnlab.tracing import programs
from nnlab.tracing.jaxprs import WITH_RULE
from nnlab.tracing.sites import Site
from nnlab.tracing.walk import CALLS, Lanes, as_it_is, walk

Point: TypeAlias = list[np.ndarray]

_VALUES = (0, 1, -1, 2, -2, -3, 0.5)
_SIZES = (100, -100, 1e4, 1e-6)
_MOST_LEAVES, _MOST_GAPS = 6, 24
_NEWTON_STEPS = 12


def special(start: Point, names: Sequence[str], rng: Any) -> Iterator[tuple[str, Point]]:
    """With a few words on each. All leaves move together first, and then a few move alone."""
    changes = [dict(_changes(leaf)) for leaf in start]
    for label in dict.fromkeys(label for each in changes for label in each):
        yield label, [each.get(label, leaf) for each, leaf in zip(changes, start, strict=True)]
    if len(start) > 1:
        yield "all leaves equal", [np.full_like(leaf, start[0].flat[0]) for leaf in start]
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
        yield "all tied", np.full_like(leaf, leaf.flat[0])
        yield "two tied", with_first(leaf.flat[1])
        yield "two tied for the largest", with_first(leaf.max(), leaf.max())
    for size in _SIZES:
        yield f"times {size:g}", np.asarray(size * leaf, leaf.dtype)


def at_comparisons(
    function: Callable[..., Any], start: Point, rng: Any, untried: list[str]
) -> Iterator[tuple[str, Point]]:
    """Points on the boundary of each comparison that `function` makes, and on both sides of it.

    Newton's method moves `start` until the two operands differ by as much as wanted.
    """
    closed = jax.make_jaxpr(function)(*start)
    chosen: list[Site] = []
    inside_loops: set[Site] = set()

    def gaps(point: Point) -> jax.Array:
        found = []

        def visit(site: Site, operands: list[Lanes], step: Any) -> list[Lanes]:
            name, sides = site[-1].primitive.name, [each[0] for each in operands]
            is_test = name in (*COMPARISONS, "max", "min", "abs", "sign")
            if is_test and jnp.issubdtype(jax.typeof(sides[0]).dtype, jnp.floating):
                if any(outer.primitive.name not in CALLS for outer in site[:-1]):
                    inside_loops.add(site)
                elif jnp.size(gap := jnp.subtract(*sides) if len(sides) > 1 else sides[0]):
                    chosen.append(site)
                    found.append(jnp.ravel(gap)[0].astype(float))
            if site[-1].primitive in WITH_RULE:  # whose own code makes comparisons too
                body = site[-1].params["call_jaxpr"]
                return walk(body, operands, lambda inner, *rest: visit((*site[:-1], *inner), *rest))
            return as_it_is(site, operands)

        walk(closed, [(leaf,) for leaf in point], visit)
        return jnp.stack([*found, jnp.zeros((), float)])

    def newton(point: Point, number: Any, target: Any) -> tuple[Any, Point]:
        gap, slopes = jax.value_and_grad(lambda point: gaps(point)[number])(point)
        slopes = [jnp.where(jnp.isfinite(slope), slope, 0) for slope in slopes]
        length = (gap - target) / sum((slope**2).sum() for slope in slopes)
        return gap - target, [
            x - (length * g).astype(x.dtype) for x, g in zip(point, slopes, strict=True)
        ]

    try:
        step = programs.traced(newton, start, 0, 0.0)
    except (ValueError, NotImplementedError):  # a solver's loop, which has no reverse mode
        untried.append("the boundaries of comparisons, since the bare code has no gradient")
        return
    if inside_loops:
        untried.append(
            f"the boundaries of {len(inside_loops)} comparisons inside loops or branches"
        )
    solved = 0
    for number in rng.permutation(len(chosen)).tolist():
        if solved == _MOST_GAPS:
            untried.append(f"the boundaries of comparisons after the first {_MOST_GAPS}")
            return
        if (boundary := _solved(step, start, number, 0.0)) is not None:
            solved, name = solved + 1, chosen[number][-1].primitive.name
            yield f"the boundary of `{name}`", boundary
            for side in (0.05, -0.05):
                if (beside := _solved(step, boundary, number, side)) is not None:
                    yield f"beside the boundary of `{name}`", beside


def _solved(step: programs.Program, point: Point, number: int, target: float) -> Point | None:
    for _ in range(_NEWTON_STEPS):
        miss, moved = jax.device_get(programs.run(step, point, number, target))
        if not all(np.isfinite(leaf).all() for leaf in moved):
            return None
        if abs(miss) < 1e-6:  # rounding lands exactly on a boundary such as x = 4
            return [np.asarray(np.round(leaf, 10)) for leaf in moved]
        point = moved
    return None
