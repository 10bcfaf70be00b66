"""A cache of compiled programs whose size is bounded, unlike that of `jax.jit`."""

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from nnlab.compilation.compiler_options import compiles_for_cpu, options_for
from nnlab.compilation.convolutions import with_channels_last
from nnlab.compilation.jaxprs import equations

# A compiled program holds memory and memory maps roughly in proportion to its equations, and a
# Linux process dies at 65,530 maps. A small network's training loop has about 800 equations.
_CAPACITY = 32_000
_MIN_SIZE = 250
_ALWAYS_KEPT = 8  # the latest programs stay, however large, since one run needs several


class LRUCache:
    """A cache that evicts the least recently used values once their sizes exceed a capacity."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self._entries = collections.OrderedDict[Hashable, tuple[Any, int]]()

    def get(self, key: Hashable, make: Callable[[], tuple[Any, int]]) -> Any:
        """Return the value for `key`. On a miss, `make()` returns the value and its size."""
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        entry = make()
        with self._lock:
            self._entries[key] = entry
            # An OrderedDict's own iterator would hash each key again, and they are large.
            total = sum(size for _, size in dict.values(self._entries))
            while total > self._capacity and len(self._entries) > _ALWAYS_KEPT:
                total -= self._entries.popitem(last=False)[1][1]
        return entry[0]


_compilations = LRUCache(_CAPACITY)
_planned: list[list[Any]] = []
_timed: list[list[Any]] = []


def bounded_jit(
    function: Callable[..., Any], donate_argnum: int | None = None, expected_calls: float = math.inf
) -> Callable[..., Any]:
    """Like `jax.jit`, except that the least recently used compilations are freed.

    As under `jax.jit`, `function` is traced only once for given shapes. So it must reach users'
    code, which may change, only through `Program`s among its arguments.

    Args:
        function: The function to compile. Its keyword arguments are static.
        donate_argnum: The position of an argument whose buffers each call may overwrite.
        expected_calls: About how often one compilation will be called, which decides how much the
            compiler optimises it.

    Returns:
        The compiled function.
    """

    @functools.wraps(function)
    def call(*args: Any, **static: Hashable) -> Any:
        jitted = flat_jit(function, args, static, donate_argnum, expected_calls)
        leaves = jax.tree.leaves(args)
        if donate_argnum is None or not (_planned or _timed):
            return jitted(*leaves)
        for recorded in _planned:
            recorded.append(planned_bytes(jitted.lower(*leaves).compile()))
        jax.block_until_ready(leaves)
        start = time.perf_counter()
        result = jax.block_until_ready(jitted(*leaves))
        for recorded in _timed:
            recorded.append(time.perf_counter() - start)
        return result

    return call


def record_planned_bytes() -> contextlib.AbstractContextManager[list[int]]:
    """Yield a list that collects `planned_bytes` of each call that donates, as training's do."""
    return _new_list_in(_planned)


def record_seconds() -> contextlib.AbstractContextManager[list[float]]:
    """Yield a list that collects the time that each call that donates takes to finish."""
    return _new_list_in(_timed)


@contextlib.contextmanager
def _new_list_in(lists: list[list[Any]]) -> Iterator[list[Any]]:
    lists.append([])
    try:
        yield lists[-1]
    finally:
        lists.pop()


def planned_bytes(compiled: Any) -> int:
    """Return the memory that XLA plans for arguments, results and scratch, or 0 if unknown."""
    if (plan := compiled.memory_analysis()) is None:
        return 0
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def flat_jit(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    static: dict[str, Hashable],
    donate_argnum: int | None,
    expected_calls: float,
    compiler_options: tuple[tuple[str, Any], ...] = (),
) -> Any:
    """Return the cached `jax.jit` of `function`, as a function of the leaves of `args`."""
    leaves, tree = jax.tree.flatten(args)
    trace_state = get_opaque_trace_state()
    with jax.core.eval_context():  # inside another transformation, JAX refuses compiler options
        is_nested = trace_state != get_opaque_trace_state()

    def make() -> tuple[Any, int]:
        """Wrap a new function, since JAX frees a compilation only when its function dies."""

        def flat(*leaves: Any) -> Any:
            return function(*jax.tree.unflatten(tree, leaves), **static)

        flat.__name__ = function.__name__
        owners = [i for i, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
        donated = [k for k, i in enumerate(owners) if i == donate_argnum]
        traced = jax.jit(flat, donate_argnums=donated).trace(*leaves)
        jaxpr = traced.jaxpr.jaxpr
        tuned = with_channels_last(flat, traced) if compiles_for_cpu() else flat
        options = {} if is_nested else options_for(jaxpr, expected_calls) | dict(compiler_options)
        size = max(sum(1 for _ in equations(jaxpr)), _MIN_SIZE)
        return jax.jit(tuned, donate_argnums=donated, compiler_options=options), size

    shapes = tuple(map(jax.typeof, leaves))
    settings = tuple(static.items()), expected_calls, compiler_options, is_nested
    return _compilations.get((function, tree, shapes, settings), make)
