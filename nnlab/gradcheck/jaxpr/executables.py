"""Compiling and running traced functions, as they were traced or in float64.

Everything that the checker runs goes through here, so every while loop that it runs is bounded.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from nnlab._support.devices import to_float64_device
from nnlab.compilation import programs
from nnlab.compilation.cache import bounded_jit
from nnlab.compilation.compiler_options import is_repetitive
from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck import time_limit
from nnlab.gradcheck.errors import describe_error
from nnlab.gradcheck.jaxpr import loops
from nnlab.gradcheck.jaxpr.custom_rules import remove_rules
from nnlab.gradcheck.jaxpr.dtypes import is_float, narrowest_dtype
from nnlab.gradcheck.jaxpr.interpreter import inline_calls
from nnlab.gradcheck.jaxpr.primitives import is_known
from nnlab.gradcheck.jaxpr.sites import Site
from nnlab.gradcheck.jaxpr.tracing import Settings, TracedFunction
from nnlab.gradcheck.jaxpr.widening import Widening
from nnlab.gradcheck.user_code import reverse_mode

FLOAT64 = Settings(x64=True, matmul_precision="highest")

_CALLS_PER_ARGUMENT = 8  # a check calls a function about so often for each of its arguments
_UNCOMPILED_CALLS = 6  # a long, repetitive program runs eagerly so often before it is compiled


class Executable:
    """A traced function without its custom rules, compiled on the first call.

    A call takes float arrays of any type, and casts them to the types of the program.

    Args:
        function: The function to run.
        widening: If given, the function runs in float64 as far as it can. Where the widened
            program does not compile or run, less of it is widened, and at last none.
        calls: About how often it will be called, which decides how hard the compiler tries.
        max_iterations: The most that a while loop may take. It then returns NaN.
    """

    def __init__(
        self,
        function: TracedFunction,
        widening: Widening | None = None,
        *,
        calls: float | None = None,
        max_iterations: int = loops.MOST_ITERATIONS,
    ) -> None:
        with function.settings.applied():
            self.as_traced = dataclasses.replace(function, closed=remove_rules(function.closed))
        self._calls = calls or _CALLS_PER_ARGUMENT * len(function.closed.in_avals)
        self._widening, self._max_iterations = widening, max_iterations
        self._run: _Compiled | None = None
        # After the first call: the program that runs, and why it is not wholly widened.
        self.function, self.widening, self.refusal = self.as_traced, widening, ""

    def __call__(self, *args: Any) -> Any:
        """The function's result for arguments with the shapes that it was traced for."""
        if self._run is not None:
            return self._run(*args)
        for widening in self._widenings():
            self.widening = widening
            try:
                return self._first_call(widen(self.as_traced, widening), args)
            except Exception as error:  # the compiler and other libraries raise their own types
                self.refusal = self.refusal or describe_error(error)
        self.widening = None
        return self._first_call(self.as_traced, args)

    def pull_back(self, arguments: Any, cotangents: list[Any]) -> list[jax.Array]:
        """After the first call, JAX's gradient of Σ cotangents · outputs for float arguments."""
        assert self._run is not None
        return self._run.pull_back(arguments, cotangents)

    def ensure_run(self, *args: Any) -> None:
        """Make the first call, which settles how much is widened, unless it has been made."""
        if self._run is None:
            self(*args)

    @functools.cached_property
    def narrowest(self) -> tuple[np.dtype, Site]:
        """After the first call, the narrowest float type that it computes in, and where."""
        assert self._run is not None
        return narrowest_dtype(self.function.closed.jaxpr)

    def typed(self, arguments: Any) -> list[Any]:
        """After the first call, the leaves of `arguments` in the dtypes that the program takes."""
        return list(map(_cast, jax.tree.leaves(arguments), _float_dtypes(self.function)))

    def variant(self, change: Callable[[Any], Any]) -> "Executable":
        """After the first call, a copy that runs `change(closed jaxpr)` in place of its program."""
        with self.function.settings.applied():
            closed = change(self.function.closed)
        return Executable(dataclasses.replace(self.function, closed=closed), calls=1)

    def with_jitter(self, seed: int) -> "Executable":
        """After the first call, a copy whose rounded constants are moved. See `Widening`."""
        if self.widening is None:
            return self
        widening = dataclasses.replace(self.widening, jitter=seed)
        return Executable(self.as_traced, widening, calls=1)

    def _widenings(self) -> Iterator[Widening]:
        if self._widening is not None:
            yield self._widening
            if not all(map(is_known, equations(self.as_traced.closed.jaxpr))):
                yield dataclasses.replace(self._widening, with_unknown=False)

    def _first_call(self, function: TracedFunction, args: tuple[Any, ...]) -> Any:
        run = _Compiled(function, self._calls, self._max_iterations)
        result = jax.block_until_ready(run(*args))
        self.function, self._run = function, run
        return result


def widen(function: TracedFunction, widening: Widening) -> TracedFunction:
    """The function, which must have no custom rules, rewritten to compute in float64."""
    with FLOAT64.applied():
        closed = widening.apply(function.closed)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.out_avals]
    return TracedFunction(
        closed, jax.tree.unflatten(jax.tree.structure(function.shapes), shapes), FLOAT64
    )


def run_uncached(function: TracedFunction, *args: Any) -> Any:
    """Run it once as it was traced, and keep nothing. This suits a program with new callbacks."""
    with function.settings.applied():
        closed = loops.bound_loops(remove_rules(function.closed))
        result = jax.jit(dataclasses.replace(function, closed=closed).__call__)(*args)
    jax.block_until_ready(result)
    jax.effects_barrier()
    return result


class _Compiled:
    """A traced function with no custom rules, with its loops bounded, in the cache of programs."""

    def __init__(self, function: TracedFunction, calls: float, max_iterations: int) -> None:
        closed, self._x64, self._calls = function.closed, function.settings.x64, calls
        with function.settings.applied():
            if loops.count_while_loops(closed.jaxpr):
                closed = loops.bound_loops(closed, max_iterations)
            is_eager = calls <= _UNCOMPILED_CALLS and is_repetitive(closed.jaxpr)
            if is_eager:  # each call has its own copy of its body, which would be compiled anew
                closed = inline_calls(closed)
            consts = to_float64_device(list(closed.consts))
            self._program = programs.make_program(closed.jaxpr, consts, function.shapes)
        self._dtypes = _float_dtypes(function)
        self._uncompiled = _UNCOMPILED_CALLS if is_eager else 0
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        leaves = self._leaves(args)
        with jax.enable_x64(self._x64):
            if self._uncompiled:
                self._uncompiled -= 1
                return self._program(*jax.device_put(leaves))
            if self._compiled is None:
                self._compiled = programs.compile_program(self._program, leaves, self._calls)
            return self._compiled(*leaves)

    def pull_back(self, args: Any, cotangents: list[Any]) -> list[jax.Array]:
        gradient = bounded_jit(_pull_back, expected_calls=_UNCOMPILED_CALLS)
        with jax.enable_x64(self._x64):
            return gradient(self._program, self._leaves(args), cotangents)

    def _leaves(self, args: Any) -> list[Any]:
        time_limit.check()
        return to_float64_device(list(map(_cast, jax.tree.leaves(args), self._dtypes)))


def _pull_back(program: programs.Program, leaves: list[Any], cotangents: list[Any]) -> Any:
    return reverse_mode(lambda leaves: jax.tree.leaves(program(leaves)), leaves, cotangents)[1]


def _float_dtypes(function: TracedFunction) -> list[Any]:
    return [aval.dtype if is_float(aval) else None for aval in function.closed.in_avals]


def _cast(value: Any, dtype: Any) -> Any:
    is_ready = dtype is None or getattr(value, "dtype", None) == dtype
    return value if is_ready else np.asarray(value).astype(dtype)
