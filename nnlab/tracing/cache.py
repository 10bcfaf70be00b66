"""Compiled programs, in a cache of bounded size."""

import collections
import functools
import gc
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from nnlab.tracing.jaxprs import equations

# A compiled program holds memory and memory maps roughly in proportion to its equations, and a
# Linux process dies at 65,530 maps. A small network's training loop has about 800 equations.
_CAPACITY = 32_000
_LEAST_SIZE = 250
_SWEEP_AFTER = 256  # dropped programs
_ALWAYS_KEPT = 8  # the latest programs, however large: one run needs a few


class Recent:
    """The most recently used values, up to a total size."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self.dropped = 0
        self._entries = collections.OrderedDict[Hashable, tuple[Any, int]]()

    def get(self, key: Hashable, make: Callable[[], tuple[Any, int]]) -> Any:
        """The value for `key`. If there is none, make() returns it and its size."""
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        entry = make()
        with self._lock:
            self._entries[key] = entry
            total = sum(size for _, size in self._entries.values())
            while total > self._capacity and len(self._entries) > _ALWAYS_KEPT:
                total -= self._entries.popitem(last=False)[1][1]
                self.dropped += 1
        return entry[0]


_compiled = Recent(_CAPACITY)


def bounded_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, except that the least recently used compilations are freed.

    Keyword arguments are static. As under `jax.jit`, `function` is traced once for given shapes,
    so it must reach users' code only through the `Program`s among its arguments.
    """

    @functools.wraps(function)
    def call(*args: Any, **static: Hashable) -> Any:
        leaves, tree = jax.tree.flatten(args)
        key = function, tree, tuple(map(jax.typeof, leaves)), tuple(static.items())
        return _compiled.get(key, lambda: _new(function, static, tree, leaves))(*leaves)

    return call


def _new(function: Any, static: Any, tree: Any, leaves: list[Any]) -> tuple[Any, int]:
    """JAX keeps a compilation for as long as its function lives, so each gets a new function."""

    def flat(*leaves: Any) -> Any:
        return function(*tree.unflatten(leaves), **static)

    if _compiled.dropped >= _SWEEP_AFTER:
        _compiled.dropped = 0
        _forget_traces()
    flat.__name__ = function.__name__
    jitted = jax.jit(flat)
    size = sum(1 for _ in equations(jitted.trace(*leaves).jaxpr.jaxpr))
    return jitted, max(size, _LEAST_SIZE)


def _forget_traces() -> None:
    """JAX keeps its trace of each of its own functions for every shape, without limit.

    `jax.clear_caches` would also throw away what users have compiled.
    """
    jitted: Any = type(jax.jit(_forget_traces))
    for function in [each for each in gc.get_objects() if type(each) is jitted]:
        if str(getattr(function, "__module__", "")).startswith("jax."):
            function.clear_cache()
