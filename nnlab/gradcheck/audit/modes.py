"""The ways to differentiate a function. Each turns it into slopes that differences can test."""

import functools
from collections.abc import Callable, Collection
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from nnlab.gradcheck.audit.points import Point
from nnlab.gradcheck.audit.screen import Seen, Slopes
from nnlab.gradcheck.origins import stops
from nnlab.gradcheck.origins.origin import Traced
from nnlab.gradcheck.probes import away_from_zero
from nnlab.tracing import programs

Mode = Literal["reverse", "forward", "second order", "vmap"]
MODES: tuple[Mode, ...] = ("reverse", "forward", "second order", "vmap")


def transformed(f: Callable[[Any], Any], mode: Mode, start: Any) -> Callable[[Any], Any]:
    """For `f` of a list of arrays, the function whose first derivative is on trial in `mode`."""
    if mode == "second order":
        return jax.grad(lambda point: _summed(f(point))[0])
    if mode == "vmap":

        def first_of_two(point: Point) -> Any:
            pairs = [
                jnp.stack([x, jnp.asarray(y, x.dtype)]) for x, y in zip(point, start, strict=True)
            ]
            return jax.tree.map(lambda both: both[0], jax.vmap(f)(pairs))

        return first_of_two
    return f


def _summed(outputs: list[Any]) -> tuple[Any, Any]:
    """With random weights, so that faults do not cancel; and the size of the terms."""
    rng = np.random.default_rng(0)
    is_scalar = [jnp.shape(y) for y in outputs] == [()]
    terms = [y if is_scalar else y * away_from_zero(rng, y.shape).astype(y.dtype) for y in outputs]
    return sum(t.sum() for t in terms), sum(abs(t).sum() for t in terms)


class Trial:
    """One function in every mode, compiled once for all points.

    Each program takes the point on trial, where allowed operations are taken at their word, and
    then the point at which to run.
    """

    def __init__(self, function: Traced, allow: Collection[str]) -> None:
        self._function, self._allow = function, allow
        self.eps = function.eps
        self._program = functools.cache(self._traced)
        self._usual: dict[Mode, float] = {}  # the slopes' size at the first smooth point

    def supports(self, mode: Mode) -> str | None:
        """None, or JAX's reason for refusing the mode."""
        points = [self._function.point] * (3 if mode == "forward" else 2)
        try:
            programs.run(self._program(mode, True), *points)  # some refusals come only on compiling
        except (TypeError, ValueError, NotImplementedError) as error:
            return str(error).strip().splitlines()[0].rstrip(".") if str(error) else repr(error)
        return None

    def slopes(self, mode: Mode, point: Point) -> Slopes:
        """By differences. All modes but the second order have the same."""
        program = self._program(mode if mode == "second order" else "reverse", False)
        return Slopes(lambda moved: programs.run(program, point, moved), point, self.eps)

    def look(self, mode: Mode, point: Point, slopes: Slopes) -> Seen:
        """What those differences make of the mode's derivative."""
        if slopes.doubt:
            return slopes.doubt
        usual = self._usual.setdefault(mode, slopes.size)
        run = functools.partial(programs.run, self._program(mode, True), point, point)
        if mode != "forward":
            return slopes.judge(slopes.along(jax.device_get(run())), usual)
        directions = (
            [np.asarray(v, x.dtype) for v, x in zip(each, point, strict=True)]
            for each in slopes.directions
        )
        return slopes.judge([float(run(direction)) for direction in directions], usual)

    def _traced(self, mode: Mode, derivative: bool) -> programs.Program:
        start = self._function.point

        def value(base: Point, point: Point) -> tuple[Any, Any]:
            f = functools.partial(stops.run_allowing, self._function.closed, self._allow, base)
            return _summed(transformed(f, mode, start)(point))

        def slope(base: Point, point: Point, direction: Point) -> Any:
            return jax.jvp(lambda point: value(base, point)[0], (point,), (direction,))[1]

        if not derivative:
            return programs.traced(value, start, start)
        if mode == "forward":
            return programs.traced(slope, start, start, start)
        return programs.traced(jax.grad(lambda *both: value(*both)[0], 1), start, start)
