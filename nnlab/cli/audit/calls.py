"""Find ordinary arguments with which a function runs under `jit` and returns finite floats."""

import dataclasses
import functools
import inspect
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from nnlab.cli.audit.candidates import (
    Floats,
    Range,
    candidates,
    draw,
    is_in_range,
    may_be_infinite,
    meaning_of,
    range_of,
)
from nnlab.gradcheck.numerics import are_finite

# For the function's main array. Vectors come first: a softmax or a norm of a scalar shows nothing.
_SHAPES = [(3,), (4,), (3, 3), (), (2, 3), (6,), (2,), (4, 4), (4, 4, 3), (2, 4, 4, 3)]
_RANGES: tuple[Range, ...] = ("real", "positive", "above one", "probability")
_MOST_TRACES = 600
_MOST_COMPILATIONS = 12


class NotCallableError(Exception):
    """No ordinary arguments suit the function."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A function with its arguments.

    Attributes:
        function: The function.
        arguments: The value of each argument that is passed, by name, in the signature's order.
        positional: How many of them are passed by position.
        differentiated: The names of the float arguments that the audit varies.
    """

    function: Callable[..., Any]
    arguments: dict[str, Any]
    positional: int
    differentiated: tuple[str, ...]

    @property
    def params(self) -> dict[str, Any]:
        """The arguments that are differentiated."""
        return {name: jnp.asarray(self.arguments[name]) for name in self.differentiated}

    @functools.cached_property
    def outputs(self) -> Callable[[dict[str, Any]], list[Any]]:
        """The function from `params` to the floating-point arrays in the result.

        A reproducer copies its source and what it refers to, so it must not refer to `self`.
        """
        function, names = self.function, list(self.arguments)
        positional, keywords = names[: self.positional], names[self.positional :]
        fixed = {
            name: jnp.asarray(value) if isinstance(value, np.ndarray) else value
            for name, value in self.arguments.items()
            if name not in self.differentiated
        }

        def float_outputs(params: dict[str, Any]) -> list[Any]:
            values = fixed | params
            result = function(*(values[k] for k in positional), **{k: values[k] for k in keywords})
            arrays = [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)]
            return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]

        return float_outputs

    @functools.cached_property
    def ranges(self) -> dict[str, Range]:
        """The range of each argument whose name implies one, and whose value is in it."""
        implied = {key: range_of(_meaning(key, self.function)) for key in self.differentiated}
        return {
            name: range_
            for name, range_ in implied.items()
            if range_ and is_in_range(self.arguments[name], range_)
        }

    def is_in_domain(self, params: dict[str, Any]) -> bool:
        """Return whether a point has only values that the arguments' names allow."""
        finite = [name for name in params if not may_be_infinite(name.lower())]
        return all(np.isfinite(params[name]).all() for name in finite) and all(
            is_in_range(np.asarray(params[name]), range_) for name, range_ in self.ranges.items()
        )

    def source(self, name: str, params: dict[str, Any]) -> str:
        """Return the call at `params` as Python source, for a function called `name`."""
        parts = [
            ("" if i < self.positional else f"{key}=") + value_source(value)
            for i, (key, value) in enumerate((self.arguments | params).items())
        ]
        return f"{name}({', '.join(parts)})"


def _meaning(parameter: str, function: Callable[..., Any]) -> str:
    return meaning_of(parameter, str(getattr(function, "__name__", "")))


def value_source(value: Any) -> str:
    """Return an expression for an argument, which needs only `jax` and `jnp`."""
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        return repr(value)
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return "jax.random.key(0)"
    is_default = value.dtype.name in ("float32", "int32", "bool")
    dtype = "" if is_default else f", {value.dtype.name!r}"
    # NumPy prints the shortest digits that give the same value in the array's own dtype.
    text = str(np.asarray(value).astype(str).tolist()).replace("'", "")
    return f"jnp.array({text.replace('inf', 'jnp.inf').replace('nan', 'jnp.nan')}{dtype})"


def describe_error(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:300]


def find_call(function: Callable[..., Any], deadline: float) -> Call:
    """Return the first call that runs under `jit`, indexes within bounds and gives finite floats.

    Parameters with defaults keep them. If all have defaults, the float ones are differentiated.

    Args:
        function: Any callable.
        deadline: The value of `time.monotonic()` at which to give up.

    Raises:
        NotCallableError: With the problem of the attempt that got furthest.
        TimeoutError: If the deadline passes first.
    """
    problems: dict[int, str] = {}  # the first one at each stage
    compilations = 0
    for variants in itertools.islice(_calls(function), _MOST_TRACES):
        if time.monotonic() > deadline:
            raise TimeoutError("the time ran out in the search for arguments")
        first, stage = variants[0], 0
        try:
            if not jax.eval_shape(first.outputs, first.params):
                problem = "it returns no floating-point JAX array"
            else:
                stage, compilations = 1, compilations + 1
                found = _first_finite(variants)
                if isinstance(found, Call):
                    return found
                problem = found
        except BaseException as error:  # such as SystemExit; Ctrl-C does not reach the worker
            problem = f"it raises {describe_error(error)}"
        problems.setdefault(stage, f"no arguments tried suit it; with {_shapes(first)}, {problem}")
        if compilations == _MOST_COMPILATIONS:
            break
    raise NotCallableError(problems[max(problems)] if problems else "it takes no float argument")


def _first_finite(variants: list[Call]) -> Call | str:
    """Return the first variant that gives finite results, or else the last one's problem.

    JAX clamps an index that is out of bounds and drops its gradient, so an array that is too short
    for the function would run and then look like a fault.
    """
    first = variants[0]
    run = jax.jit(checkify.checkify(first.outputs, checkify.index_checks))
    try:
        run.trace(first.params)
    except Exception:  # checkify does not support every program that jit does
        run = jax.jit(lambda params: (None, first.outputs(params)))
    for call in variants:
        error, outputs = run(call.params)
        # A write out of bounds is dropped in the value too, and `jnp.insert` relies on that.
        cause = error and error.get_exception()
        if cause and not getattr(cause, "prim", "").startswith("scatter"):
            problem = "it indexes out of bounds"
        elif are_finite(outputs):
            return call
        else:
            problem = "its result is not finite"
    return problem


def _shapes(call: Call) -> str:
    return ", ".join(
        f"{name}: {value.dtype}{list(value.shape)}"
        if hasattr(value, "shape")
        else f"{name}={value}"
        for name, value in call.arguments.items()
    )


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the named parameters, and an `x` if there is only `*args`, or no signature."""
    unnamed = [inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)]
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return unnamed
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    has_args = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return unnamed + named if has_args and all(p.kind is p.KEYWORD_ONLY for p in named) else named


def _calls(function: Callable[..., Any]) -> Iterator[list[Call]]:
    """Yield groups of calls, likeliest first. Those in a group share their shapes and dtypes."""
    parameters = _parameters(function)
    required = [p for p in parameters if p.default is p.empty]
    if not required:
        defaults = {p.name: _as_array(p.default) for p in parameters if p.kind != p.POSITIONAL_ONLY}
        floats = {name: value for name, value in defaults.items() if value is not None}
        if floats:
            yield [Call(function, floats, 0, tuple(floats))]
        return
    positional = sum(p.kind is not p.KEYWORD_ONLY for p in required)
    options = [
        [candidates(_meaning(p.name, function), p.annotation, shape) for p in required]
        for shape in _SHAPES
    ]
    for parameter, values in zip(required, options[0], strict=True):
        if not values:
            raise NotCallableError(f"its argument {parameter.name} is not a number or an array")
    seen = set()
    for choice in itertools.islice(_choices(options), 20 * _MOST_TRACES):
        chosen = {p.name: value for p, value in zip(required, choice, strict=True)}
        varied = tuple(name for name, value in chosen.items() if isinstance(value, Floats))
        if varied and (key := repr(choice)) not in seen:
            seen.add(key)
            yield [
                Call(function, chosen | values, positional, varied)
                for values in _values({name: chosen[name] for name in varied})
            ]


def _as_array(default: Any) -> np.ndarray | None:
    """Return a finite float or float array as an array, and None for any other default."""
    if isinstance(default, float | np.ndarray | np.generic | jax.Array):
        array = jnp.asarray(default)
        if jnp.issubdtype(array.dtype, jnp.inexact) and np.isfinite(array).all():
            return np.asarray(array)
    return None


def _values(floats: dict[str, Floats]) -> Iterator[dict[str, np.ndarray]]:
    """Yield values with all arrays in each range, and then with one array above the others."""
    ranges = [dict.fromkeys(floats, range_) for range_ in _RANGES]
    ranges += [{**ranges[1], name: "above one"} for name in floats]
    for each in ranges:
        yield {name: draw(floats[name], each[name], i) for i, name in enumerate(floats)}


def _choices(options: list[list[list[Any]]]) -> Iterator[list[Any]]:
    """Yield one value for each parameter, from `options[shape][parameter]`.

    Each shape is first tried with every parameter's likeliest value. After that the order is by
    the sum of the positions in the lists, that of the shape included.
    """
    for lists in options:
        yield [values[0] for values in lists]
    for total in range(len(options) + max(sum(map(len, lists)) for lists in options)):
        for position, lists in enumerate(options[: total + 1]):
            yield from _with_sum(lists, total - position)


def _with_sum(lists: list[list[Any]], total: int) -> Iterator[list[Any]]:
    """Yield each choice of one item from every list whose positions add up to `total`."""
    if total > sum(len(values) - 1 for values in lists):
        return
    if not lists:
        yield []
        return
    for position, value in enumerate(lists[0][: total + 1]):
        for rest in _with_sum(lists[1:], total - position):
            yield [value, *rest]
