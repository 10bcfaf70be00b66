"""XLA's compiler options for a program on the CPU. Other backends keep their defaults."""

import functools
import math
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from nnlab._support import devices
from nnlab.compilation.jaxprs import equations

# Optimising one operation takes about as long as it saves on computing this many elements.
_BREAK_EVEN = 1 << 18
_LONG = 1000  # a program with this many operations is long
_REPEATS = 40  # it is repetitive if each kind of operation occurs this often, on average
_SMALL = 1 << 16  # computing this many elements takes less time than waking another thread
_SINGLE_THREADED: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_WIDE_VECTORS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # where the processor has them
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}


def compiles_for_cpu() -> bool:
    """Whether the backend is the CPU, or a check has moved its float64 work there."""
    host = devices.float64_device()
    is_moved_to_cpu = host is not None and jax.config.values["jax_default_device"] == host
    return jax.default_backend() == "cpu" or is_moved_to_cpu


def options_for(jaxpr: Jaxpr, expected_calls: float) -> dict[str, Any]:
    """Return the options for a program, or none if this release of XLA rejects any of them."""
    options = _preferred_options(jaxpr, expected_calls)
    return options if options and _are_accepted(tuple(options.items())) else {}


@functools.cache
def _are_accepted(options: tuple[tuple[str, Any], ...]) -> bool:
    """Whether XLA compiles an empty program with these options."""
    try:
        jax.jit(lambda: None, compiler_options=dict(options)).lower().compile()
    except Exception:
        return False
    return True


def _preferred_options(jaxpr: Jaxpr, expected_calls: float) -> dict[str, Any]:
    """Return the options for a program, with optimisation off if its calls would not repay it."""
    if not compiles_for_cpu():
        return {}
    size = sum(1 for _ in equations(jaxpr))
    if expected_calls * _total_elements(jaxpr) > _BREAK_EVEN * size:
        is_small = max(map(_output_elements, equations(jaxpr)), default=0) <= _SMALL
        return _WIDE_VECTORS | (_SINGLE_THREADED if is_small else {})
    # jax 0.10's older emitters compile faster, except in long programs with many equal kernels.
    is_older = jax.__version_info__ < (0, 11) and size < _LONG
    return {"xla_backend_optimization_level": 0} | (_OLDER_EMITTERS if is_older else {})


def is_repetitive(jaxpr: Jaxpr) -> bool:
    """Whether the program is long but has few kinds of operation.

    If such a program runs only a few times, it is faster to run it eagerly than to compile it,
    because each kind of operation is then compiled only once.
    """
    if len(jaxpr.eqns) < _LONG or any(e.primitive is primitives.scan_p for e in equations(jaxpr)):
        return False
    kinds = {(eqn.primitive, *(atom.aval for atom in eqn.invars)) for eqn in jaxpr.eqns}
    return len(kinds) * _REPEATS < len(jaxpr.eqns) and _total_elements(jaxpr) < math.inf


def _total_elements(jaxpr: Jaxpr) -> float:
    """Count the elements that one call computes. With a while loop, that is infinity."""
    total = 0.0
    for eqn in jaxpr.eqns:
        if eqn.primitive is primitives.while_p:
            return math.inf
        iterations = eqn.params["length"] if eqn.primitive is primitives.scan_p else 1
        total += max(1, iterations) * sum(map(_total_elements, jaxprs_in_params(eqn.params)))
        total += _output_elements(eqn)
    return total


def _output_elements(eqn: JaxprEqn) -> int:
    return sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
