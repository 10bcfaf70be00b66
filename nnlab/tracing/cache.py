"""Compiled programs, in a cache of bounded size."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from nnlab.tracing.jaxprs import equations

# A compiled program holds memory and memory maps roughly in proportion to its equations, and a
# Linux process dies at 65,530 maps. A small network's training loop has about 800 equations.
_CAPACITY = 32_000
_LEAST_SIZE = 250
_ALWAYS_KEPT = 8  # the latest programs, however large: one run needs a few

_programs: collections.OrderedDict[Hashable, tuple[Callable[..., Any], int]] = (
    collections.OrderedDict()
)
_lock = threading.Lock()


def bounded_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, except that the least recently used compilations are freed.

    Keyword arguments are static. As under `jax.jit`, `function` is traced once for given shapes,
    so it must reach users' code only through the `Program`s among its arguments.
    """

    @functools.wraps(function)
    def call(*args: Any, **static: Hashable) -> Any:
        leaves, tree = jax.tree.flatten(args)
        key = function, tree, tuple(map(jax.typeof, leaves)), tuple(static.items())
        with _lock:
            if entry := _programs.get(key):
                _programs.move_to_end(key)
        if entry is None:
            entry = _new(functools.partial(function, **static), tree, leaves)
            _keep(key, entry)
        return entry[0](*leaves)

    return call


def _new(function: Any, tree: Any, leaves: list[Any]) -> tuple[Callable[..., Any], int]:
    """JAX keeps a compilation for as long as its function lives, so each gets a new function."""

    def flat(*leaves: Any) -> Any:
        return function(*tree.unflatten(leaves))

    flat.__name__ = function.func.__name__
    jitted = jax.jit(flat)
    size = sum(1 for _ in equations(jitted.trace(*leaves).jaxpr.jaxpr))
    return jitted, max(size, _LEAST_SIZE)


def _keep(key: Hashable, entry: tuple[Callable[..., Any], int]) -> None:
    with _lock:
        _programs[key] = entry
        total = sum(size for _, size in _programs.values())
        while total > _CAPACITY and len(_programs) > _ALWAYS_KEPT:
            total -= _programs.popitem(last=False)[1][1]
