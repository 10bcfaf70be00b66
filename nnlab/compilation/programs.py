"""Traced functions that share a compilation whenever they compute the same thing.

`jax.jit` caches by a function's identity. It therefore runs stale code after a global or a helper
has changed, and it compiles an equal closure again. A `Program` is traced anew on each call, and
its compilation is looked up by the operations that the trace found.
"""

import dataclasses
import functools
import hashlib
import math
import random
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from nnlab._support.arrays import is_traced, key_bits
from nnlab._support.devices import gather
from nnlab.compilation import hoisting, jaxprs, trace_cache
from nnlab.compilation.cache import LRUCache, bounded_jit, flat_jit
from nnlab.compilation.fingerprint import fingerprint, portable_digest


@dataclasses.dataclass(frozen=True, eq=False)
class Computation:
    """The static part of a `Program`. Programs with equal operations share one such object.

    Attributes:
        jaxpr: The operations. Its arguments are the closed-over arrays, then the function's own.
        shapes: The result, as a tree of `jax.ShapeDtypeStruct`.
        shared_indices: Which hoisted constants read the same value; see `hoisting.shared_indices`.
    """

    jaxpr: Jaxpr
    shapes: Any
    shared_indices: tuple[int, ...] = ()

    @functools.cached_property
    def operations(self) -> int:
        """An estimate of the work in one call."""
        return jaxprs.count_operations(self.jaxpr)

    @functools.cached_property
    def largest_array(self) -> int:
        """The number of elements in the largest array that it computes."""
        return jaxprs.largest_array(self.jaxpr)


_computations: weakref.WeakValueDictionary[Hashable, Computation] = weakref.WeakValueDictionary()
_repeatable: weakref.WeakSet[Computation] = weakref.WeakSet()  # traced twice, with equal results
_traces = LRUCache(64)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function, as a pytree whose leaves are the arrays and constants that it holds.

    Do not differentiate a program that has custom derivative rules. Rules do not count when
    programs are compared, so the shared jaxpr may hold those of another program.

    Attributes:
        computation: The operations, which are static under `jit`.
        consts: The arrays that the function closed over.
        hoisted: The hoisted scalar constants, as one vector for each dtype. It may be empty.
    """

    computation: Computation = dataclasses.field(metadata={"static": True})
    consts: list[Any]
    hoisted: dict[str, Any]

    def __call__(self, *args: Any) -> Any:
        """Evaluate the program on arguments shaped like those that it was traced with."""
        jaxpr, inputs = self.computation.jaxpr, [*self.consts, *jax.tree.leaves(args)]
        if self.hoisted:
            outputs = hoisting.eval_with_constants(
                jaxpr, self.hoisted, self.computation.shared_indices, inputs
            )
        else:
            outputs = jax.core.eval_jaxpr(jaxpr, [], *inputs)
        return jax.tree.unflatten(jax.tree.structure(self.computation.shapes), outputs)

    def reads_last(self, count: int) -> bool:
        """Whether it uses any of the last `count` leaves of its arguments."""
        jaxpr = self.computation.jaxpr
        operands = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
        return not set(map(id, jaxpr.invars[-count:])).isdisjoint(map(id, operands))

    def portable_digest(self) -> tuple[str, list[Any]]:
        """Return a digest of its operations that is the same in any process, and its constants."""
        digest, fixed = portable_digest(self.computation.jaxpr, hoist_constants=bool(self.hoisted))
        own = (number for _, vector in sorted(self.hoisted.items()) for number in np.array(vector))
        return digest, [*fixed, *own, *self.consts]


def trace_program(
    function: Callable[..., Any],
    *args: Any,
    hoist_constants: bool = False,
    refuse_randomness: bool = False,
) -> Program:
    """Trace `function` for arguments with the shapes and dtypes of `args`.

    The arrays that it closes over become leaves of the program, so other values for them need no
    new compilation. With `hoist_constants`, its Python numbers do too, but the compiler can then no
    longer fold them. With `refuse_randomness`, it is a ValueError if the function draws random
    numbers on the host, which the program would hold as constants.
    """

    def trace() -> Program:
        return make_program(*trace_jaxpr(function, *args), hoist_constants)

    if (key := trace_cache.cache_key(function)) is None:
        return _trace_without_randomness(trace) if refuse_randomness else trace()
    return _cached_trace(key, function, args, hoist_constants)


def _cached_trace(
    key: Hashable, function: Callable[..., Any], args: Any, hoist_constants: bool = False
) -> Program:
    def make() -> tuple[Program, int]:
        return make_program(*trace_jaxpr(function, *args), hoist_constants), 1

    leaves, tree = jax.tree.flatten(args)
    return _traces.get((key, tree, *map(jax.typeof, leaves), hoist_constants), make)


def _trace_without_randomness(trace: Callable[[], Program]) -> Program:
    """Trace, and raise if a second trace uses a global generator or finds other constants."""

    def generator_states() -> Any:
        return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]

    def constants(program: Program) -> list[bytes]:
        found = map(key_bits, program.portable_digest()[1])
        return [hashlib.sha256(gather(each).tobytes()).digest() for each in found]

    def draws_in_this_thread() -> bool:
        """A data loader's thread may be drawing too, but it does so during a pause as well."""
        states = generator_states()
        time.sleep(time.perf_counter() - start)
        if generator_states() != states:
            return False
        trace()
        return generator_states() != states

    start = time.perf_counter()
    before, program, between = generator_states(), trace(), generator_states()
    if before == between and program.computation in _repeatable and not program.consts:
        return program
    has_changed = constants(trace()) != constants(program)
    if has_changed or (before != between != generator_states() and draws_in_this_thread()):
        raise ValueError(
            "the loss, augment, method, a metric, a layer or the optimizer draws random numbers "
            "on the host, as np.random and random do, or gives other numbers each time that it is "
            "called. It is traced once, so every step would get the same ones. Draw them from its "
            "key with jax.random, or draw them in a generator that you pass as the data"
        )
    _repeatable.add(program.computation)
    return program


def trace_jaxpr(function: Callable[..., Any], *args: Any) -> tuple[Jaxpr, list[Any], Any]:
    """Return the jaxpr of `function`, its closed-over arrays, and the shapes of its result.

    A new lambda is traced, so that JAX cannot answer from its cache with stale code.
    """
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    return closed.jaxpr, list(closed.consts), shapes


def make_program(
    jaxpr: Jaxpr, consts: list[Any], shapes: Any, hoist_constants: bool = False
) -> Program:
    """Build a `Program` from what `trace_jaxpr` returned."""
    # Constants become leading arguments. Otherwise the shared jaxpr could keep the arrays of its
    # first caller alive.
    inputs, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    jaxpr = jaxpr.replace(constvars=[], invars=inputs, debug_info=names)
    shared_indices = hoisting.shared_indices(jaxpr) if hoist_constants else ()
    key = fingerprint(jaxpr, hoist_constants), jax.tree.structure(shapes), shared_indices
    computation = _computations.setdefault(key, Computation(jaxpr, shapes, shared_indices))
    with jax.ensure_compile_time_eval():  # under a user's `jit`, a tracer would reach the cache
        consts = [jax.device_put(c) if isinstance(c, np.ndarray) else c for c in consts]
    return Program(computation, consts, hoisting.read_constants(jaxpr) if hoist_constants else {})


@bounded_jit
def run(program: Program, *args: Any) -> Any:
    """Compile `program` if need be, and call it on `args`."""
    return program(*args)


def run_once(program: Program, *args: Any) -> Any:
    """Like `run`, but with the compiler options for a program that is called only once."""
    return compile_program(program, args, expected_calls=1)(*jax.tree.leaves(args))


def run_without_excess_precision(program: Program, *args: Any) -> Any:
    """Like `run`, but fused code may not keep a 16-bit intermediate result in float32."""
    options = (("xla_allow_excess_precision", False),)
    flat = flat_jit(Program.__call__, (program, *args), {}, None, math.inf, options)
    return flat(*jax.tree.leaves((program, args)))


def compile_program(program: Program, args: Any, expected_calls: float) -> Callable[..., Any]:
    """Return `program` compiled, as a function of the leaves of arguments shaped like `args`."""
    flat = flat_jit(Program.__call__, (program, *jax.tree.leaves(args)), {}, None, expected_calls)
    return functools.partial(flat, *jax.tree.leaves(program))


def call_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """Trace, compile and call `function`. Under `jit`, `vmap` or `grad`, just call it."""
    if not any(map(is_traced, jax.tree.leaves(args))):
        program = trace_program(function, *args)
        if not any(map(is_traced, program.consts)):
            return run(program, *args)
    return function(*args)


def call_compiled_if_cached(
    function: Callable[..., Any], *args: Any, hoist_constants: bool = False
) -> Any:
    """Like `call_compiled` if `function` has a key in the trace cache. Otherwise just call it."""
    if any(map(is_traced, jax.tree.leaves(args))) or not (key := trace_cache.cache_key(function)):
        return function(*args)
    return run(_cached_trace(key, function, args, hoist_constants), *args)
