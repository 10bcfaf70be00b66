"""Reverse mode, forward mode, second order and `vmap`, as programs that an audit can call."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck.allow import run_exempting
from nnlab.gradcheck.audit import branches
from nnlab.gradcheck.audit.points import Point
from nnlab.gradcheck.audit.prefilter import Outcome, Prefilter
from nnlab.gradcheck.errors import TRACE_ERRORS
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.jaxpr.dtypes import narrowest_dtype
from nnlab.gradcheck.jaxpr.executables import FLOAT64, Executable
from nnlab.gradcheck.jaxpr.loops import FEWEST_ITERATIONS
from nnlab.gradcheck.jaxpr.tracing import TracedFunction, trace
from nnlab.gradcheck.jaxpr.widening import Widening
from nnlab.gradcheck.judge import judge
from nnlab.gradcheck.numerics import (
    as_float64,
    eps_of,
    largest,
    random_weights,
    scale_of,
    worst_error,
)
from nnlab.gradcheck.origins.origin import Origin
from nnlab.gradcheck.rounded_constants import resolution
from nnlab.gradcheck.user_code import UserCode
from nnlab.gradcheck.verdicts import LeafCheck

Mode = Literal["reverse", "forward", "second order", "vmap"]
MODES: tuple[Mode, ...] = ("reverse", "forward", "second order", "vmap")

_CALLS = 100  # about how often an audit calls each of its programs


def transform(f: Callable[[Any], Any], mode: Mode, start: Any) -> Callable[[Any], Any]:
    """The function whose first derivative is checked in `mode`. `f` takes a list of arrays.

    At second order it is a gradient of `f`. For "vmap" it is `f` in a batch with the point `start`.
    """
    if mode == "second order":
        return jax.grad(lambda point: _weighted_sum(f(point))[0])
    if mode == "vmap":

        def first_of_two(point: Point) -> Any:
            pairs = zip(point, start, strict=True)
            batch = [jnp.stack([x, jnp.asarray(y, x.dtype)]) for x, y in pairs]
            return jax.tree.map(lambda both: both[0], jax.vmap(f)(batch))

        return first_of_two
    return f


def _weighted_sum(outputs: list[Any]) -> tuple[Any, Any]:
    """The randomly weighted sum of the outputs, and the size of its terms."""
    terms = [y * weight for y, weight in zip(outputs, random_weights(outputs), strict=True)]
    return sum(t.sum() for t in terms), sum(abs(t).sum() for t in terms)


class Modes:
    """One function in every mode, in float64, compiled once for all points if JAX can trace it.

    Each program takes two points, `base` and `point`. It is evaluated at `point`, with the
    operations in `allow` fixed at `base`. See `run_exempting`.

    Attributes:
        traced: The function's trace, if it has one.
        settings: The JAX settings of that trace.
        start: The starting point, in float64.
    """

    def __init__(
        self, code: UserCode, traced: TracedFunction | None, allow: frozenset[str]
    ) -> None:
        self._code, self.traced, self._allow = code, traced, allow
        self.settings = traced.settings if traced else code.settings
        given = traced.closed.in_avals if traced else code.parameters.values
        self._dtypes = [each.dtype for each in given]
        self.start = as_float64(self.as_given(code.parameters.values))
        self._program = functools.cache(self._make_program)
        self._program_as_given = functools.cache(self._make_program_as_given)
        self._usual: dict[Mode, float] = {}

    def as_given(self, point: Point) -> Point:
        """The point in the dtypes that the function is given."""
        return list(map(np.asarray, point, self._dtypes))

    def outputs(self, point: list[Any]) -> list[Any]:
        """The function's outputs, for a point in the dtypes given."""
        if self.traced:
            return self.traced(point)
        return self._code.outputs([jnp.asarray(leaf) for leaf in point])

    def compile(self, function: Callable[..., Any], *args: Any) -> Executable:
        """Trace a function that calls `outputs`, and compile it in float64."""
        traced = trace(function, *args, settings=self.settings)
        widening = Widening(eps_of(self._dtype))
        return Executable(traced, widening, calls=_CALLS, max_iterations=FEWEST_ITERATIONS)

    def refusal(self, mode: Mode) -> str | None:
        """JAX's reason, if it refuses the mode. Some refusals come only on compiling."""
        try:
            points = [self.start] * (3 if mode == "forward" else 2)
            jax.device_get(self._program(mode, "derivative")(*points))
        except TRACE_ERRORS as error:
            return str(error).strip().splitlines()[0].rstrip(".") if str(error) else repr(error)
        return None

    @functools.cached_property
    def can_vmap(self) -> bool:
        """Whether JAX can map the function itself, whatever it says of its derivative."""
        try:
            self._program("vmap", "outputs")(self.start, self.start)
        except TRACE_ERRORS:
            return False
        return True

    def prefilter(self, mode: Mode, point: Point) -> Prefilter:
        """The finite differences at a point. They are the same for all modes but second order."""
        value, eps = self._value_near(mode, point)
        floor = min(resolution(self._dtype) / 2, 0.02)
        prefilter = Prefilter(value, point, eps, floor)
        if eps < prefilter.rounding_jump:
            return Prefilter(value, point, prefilter.rounding_jump, floor)
        return prefilter

    def screen(self, mode: Mode, point: Point, prefilter: Prefilter) -> Outcome:
        """Compare the mode's derivative with the finite differences in `prefilter`."""
        if prefilter.doubt:
            return prefilter.doubt
        usual = self._usual_size(mode, prefilter)
        run = functools.partial(self._program(mode, "derivative"), point, point)
        if mode != "forward":
            return prefilter.screen(prefilter.along(as_float64(run())), usual)
        return prefilter.screen([float(run(each)) for each in prefilter.directions], usual)

    def wrong_special_case(
        self, mode: Mode, point: Point, prefilter: Prefilter, in_rules: bool
    ) -> Origin | None:
        """Search a smooth point with `branches.find`, in reverse mode or at second order.

        With `in_rules`, the comparison may also be in a rule for the first derivative.
        """
        if self.traced is None or not (in_rules or self._has_thresholds):
            return None
        value, eps = self._value_near(mode, point)
        if eps > eps_of(np.float64):
            return None

        def moved(t: float) -> Point:
            return [
                np.asarray(x + t * v) for x, v in zip(point, prefilter.directions[1], strict=True)
            ]

        def derivative(t: float) -> float:
            gradient = self._program(mode, "derivative")(point, moved(t))
            return prefilter.along(as_float64(gradient))[1]

        usual = self._usual_size(mode, prefilter)
        function = self._program(mode, "outputs").as_traced if in_rules else self.traced
        base = point if in_rules else []  # a mode's program takes the point twice
        try:
            return branches.find(
                function,
                lambda t: [*base, *moved(t)],
                lambda t: value(moved(t))[0],
                derivative,
                usual,
            )
        except TRACE_ERRORS:  # f may refuse the points that far away
            return None

    def value_under_vmap(self, point: Point) -> tuple[float, float] | None:
        """An element of the value with and without `vmap`, if the two differ."""
        both = (self._program(mode, "outputs")(point, point) for mode in ("vmap", "reverse"))
        for mapped, plain in zip(*map(as_float64, both), strict=True):
            allowed = max(1e-4, resolution(self._dtype)) * scale_of(plain) + 1e-12
            if (is_wrong := np.isfinite(plain) & ~(abs(mapped - plain) <= allowed)).any():
                worst = is_wrong.argmax()
                return float(mapped.flat[worst]), float(plain.flat[worst])
        return None

    def is_suspect_as_given(self, point: Point, also_if_inexact: bool) -> bool:
        """Whether the gradient in the given dtypes has a NaN or an error that float64 hides."""
        if self._dtype == np.float64:
            return False
        narrow = self._run_as_given("derivative", point)
        has_nan = any(
            (np.isnan(g) & np.isfinite(x)).any() for g, x in zip(narrow, point, strict=True)
        )
        if not (has_nan or also_if_inexact):
            return False
        outputs, wide = (
            as_float64(self._program("reverse", what)(point, point))
            for what in ("outputs", "derivative")
        )
        # No code can do better if the true values do not fit the type.
        fits = max(map(largest, (*outputs, *wide))) < float(jnp.finfo(self._dtype).max)
        return fits and (has_nan or worst_error(narrow, wide) > 0.01)

    def overflows(self, point: Point) -> bool:
        """Whether the value is infinite in the dtypes given."""
        return any(np.isinf(output).any() for output in self._run_as_given("outputs", point))

    def judge_forward(self, point: Point, prefilter: Prefilter) -> list[LeafCheck]:
        """The verdict on forward mode, in the plane of the prefilter's first two directions."""
        base, (u, v) = self.as_given(point), map(self.as_given, prefilter.directions[:2])

        def in_plane(t: Any) -> Any:
            rays = zip(base, u, v, strict=True)
            moved = [(x + t[0] * a + t[1] * b).astype(x.dtype) for x, a, b in rays]
            return _weighted_sum(self._run(base, moved))[0]

        def by_jvp(t: Any) -> Any:
            units = jnp.eye(2, dtype=t.dtype)
            return jnp.stack([jax.jvp(in_plane, (t,), (unit,))[1] for unit in units])

        start = jnp.zeros(2, min(self._dtypes, key=eps_of))
        return judge(FunctionUnderTest(UserCode(in_plane, start, by_jvp, settings=self.settings)))

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        """The narrowest float type that the function computes in."""
        if self.traced is None:
            return max(self._dtypes, key=eps_of)
        return narrowest_dtype(Executable(self.traced).as_traced.closed.jaxpr)[0]

    def _run_as_given(self, what: Literal["outputs", "derivative"], point: Point) -> Point:
        with self.settings.applied():
            return as_float64(self._program_as_given(what)(*[self.as_given(point)] * 2))

    def _make_program_as_given(self, what: Literal["outputs", "derivative"]) -> Callable[..., Any]:
        program = self._program("reverse", what)
        if not isinstance(program, Executable):
            return self._function("reverse", what)
        return Executable(program.as_traced, calls=_CALLS, max_iterations=FEWEST_ITERATIONS)

    @functools.cached_property
    def _has_thresholds(self) -> bool:
        eqns = equations(self.traced.closed.jaxpr) if self.traced else ()
        return any(eqn.primitive.name in branches.THRESHOLDS for eqn in eqns)

    def _usual_size(self, mode: Mode, prefilter: Prefilter) -> float:
        """The size of the mode's derivative at the start, or else at the first smooth point."""
        if mode not in self._usual:
            at_start = self.prefilter(mode, self.start)
            self._usual[mode] = at_start.size or prefilter.size
        return self._usual[mode]

    def _value_near(self, mode: Mode, point: Point) -> tuple[Callable[[Point], Any], float]:
        """The scalar function that a mode differentiates, and the epsilon that it computes with.

        The function returns its value, and the sum of the absolute values of its terms.
        """
        program = self._program(mode if mode == "second order" else "reverse", "outputs")
        outputs = program(point, point)
        weights = as_float64(random_weights(program.as_traced.shapes if self.traced else outputs))

        def value(moved: Point) -> tuple[float, float]:
            terms = list(map(np.multiply, as_float64(program(point, moved)), weights))
            return sum(t.sum() for t in terms), sum(abs(t).sum() for t in terms)

        dtypes = [program.narrowest[0]] if self.traced else [y.dtype for y in outputs]
        return value, max(map(eps_of, dtypes))

    def _run(self, base: Point, point: Point) -> list[Any]:
        if self.traced is None:
            return self.outputs(point)
        return run_exempting(self.traced, self._allow, base, point)

    def _function(self, mode: Mode, what: str) -> Callable[..., Any]:
        def outputs(base: Point, point: Point) -> list[Any]:
            return transform(functools.partial(self._run, base), mode, self.start)(point)

        def value(base: Point, point: Point) -> Any:
            return _weighted_sum(outputs(base, point))[0]

        def along(base: Point, point: Point, direction: Point) -> Any:
            return jax.jvp(functools.partial(value, base), (point,), (direction,))[1]

        return outputs if what == "outputs" else along if mode == "forward" else jax.grad(value, 1)

    def _make_program(self, mode: Mode, what: Literal["outputs", "derivative"]) -> Any:
        function = self._function(mode, what)
        if self.traced is None:
            return functools.partial(self._call_eagerly, function)
        count = 3 if (mode, what) == ("forward", "derivative") else 2
        return self.compile(function, *[list(self.traced.closed.in_avals)] * count)

    def _call_eagerly(self, function: Callable[..., Any], *points: Point) -> Any:
        if self._runs_in_float64:
            return function(*points)
        with self.settings.applied():
            return function(*map(self.as_given, points))

    @functools.cached_property
    def _runs_in_float64(self) -> bool:
        try:
            with FLOAT64.applied():
                self.outputs(self.start)
        except TRACE_ERRORS:
            return False
        return True
