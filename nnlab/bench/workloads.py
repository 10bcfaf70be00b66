"""A case as a call that is ready to time, with the means to check what it computes."""

import functools
import math
import time
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnlab._support.arrays import Params, cast
from nnlab.bench.cases import Case
from nnlab.bench.timing import memory_limit
from nnlab.models.pca import pca
from nnlab.networks.objective import Objective
from nnlab.tracing.precision import at_precision, full_precision
from nnlab.training.fit import fit
from nnlab.training.fit_many import fit_many
from nnlab.training.step import State, init_state, step

# Adam at a rate too small to move a weight, but not one that the compiler can drop. Its first
# moment then holds the gradient, so a timed step can be checked too.
_DECAY = 0.9
_ADAM = optax.adam(1e-30, b1=_DECAY)


class Workload(NamedTuple):
    call: Callable[[], Any]
    repeats: int
    """How many times one call does the case's work."""
    peak_bytes: int | None
    gradient_error: Callable[[Any], float | None]
    """Of what a call returned."""
    compile_seconds: float = 0.0
    """Spent ahead of the first call."""


def build(case: Case, peak: float) -> Workload:
    """With random weights and data. Raises MemoryError for a case that cannot fit."""
    flops, moved = case.cost()
    if 4 * moved > memory_limit():  # its float64 check needs twice as much again
        raise MemoryError
    rng = np.random.default_rng(0)
    if case.model == "pca":
        return _pca(rng.standard_normal((case.batch, case.width), np.float32))
    objective, stacked = case.objective(), case.mode == "vmap"
    x = jnp.asarray(rng.standard_normal((case.batch, *objective.net.input_shape), np.float32))
    y = x if case.model == "autoencoder" else jnp.asarray(rng.integers(10, size=case.batch))

    def mapped(function: Callable[..., Any], shared: int = 2) -> Callable[..., Any]:
        return jax.vmap(function, (0, *[None] * shared)) if stacked else function

    def drawn(spec: jax.ShapeDtypeStruct) -> jax.Array:
        """In NumPy, which spares each case a compilation."""
        values = rng.standard_normal((case.members,) * stacked + spec.shape, np.float32)
        return jax.device_put(
            values / math.sqrt(math.prod(spec.shape[:-1]) if spec.ndim > 1 else 100)
        )

    params = jax.tree.map(drawn, objective.net.shapes)
    start = (
        mapped(functools.partial(init_state, optimizer=_ADAM), 0)(params)
        if case.work in ("step", "fit")
        else params
    )

    def error(output: Any) -> float | None:
        if case.work == "forward":
            return None
        reference = mapped(functools.partial(_gradient, objective, "autodiff"))
        return _relative_error(_gradient_in(output), reference, (params, x, y))

    function, size = mapped(_function(case, objective)), None
    began = time.perf_counter()
    if case.mode != "eager":
        compiled = jax.jit(function).lower(start, x, y).compile()
        function, size = compiled, _peak_bytes(compiled)
        if size is not None and 3 * size > memory_limit():
            raise MemoryError
    if case.work != "fit":
        return Workload(
            functools.partial(function, start, x, y), 1, size, error, time.perf_counter() - began
        )

    # An epoch is the same batch eight times, in order, so every step has the same gradient.
    data = tuple(jnp.concatenate([array] * 8) for array in (x, y))
    epochs = int(np.clip(0.05 * peak / (8 * flops), 1, 64))
    devices = jax.local_devices()[: case.devices] if case.devices > 1 else None
    settings: dict[str, Any] = {"optimizer": _ADAM, "epochs": epochs, "batch_size": case.batch}
    settings |= {"shuffle": False, "precision": case.precision, "devices": devices}
    train: Callable[..., Any] = fit_many if stacked else fit
    size = size and size + sum(array.nbytes for array in data)
    return Workload(
        lambda: train(objective, params, data, **settings).state, 8 * epochs, size, error
    )


def _function(case: Case, objective: Objective) -> Callable[..., Any]:
    """(parameters or state, x, y) -> scores, gradient or state."""
    if case.work in ("step", "fit"):
        return lambda state, x, y: step(objective, _ADAM, state, x, y, precision=case.precision)[0]
    if case.work == "forward":
        return at_precision(lambda params, x, _: objective.net.apply(params, x), case.precision)
    return at_precision(functools.partial(_gradient, objective, case.work), case.precision)


def _gradient(objective: Objective, method: Any, params: Params, x: Any, y: Any) -> Params:
    return objective.value_and_grad(params, x, y, method=method)[1]


def _gradient_in(output: Params | State) -> Params:
    if not isinstance(output, State):
        return output
    steps = int(np.max(np.asarray(output.step)))
    return jax.tree.map(lambda moment: moment / (1 - _DECAY**steps), output.opt_state[0].mu)


def _relative_error(found: Params, reference: Callable[..., Params], inputs: tuple) -> float:
    """The worst leaf's ‖found − float64's‖ / ‖float64's‖."""

    @jax.jit
    def worst(found: Params, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        exact = reference(cast(params, jnp.float64), x, y)
        norm = jnp.linalg.vector_norm
        errors = jax.tree.map(lambda a, b: norm(a - b) / norm(b), found, exact)
        return jnp.stack(jax.tree.leaves(errors)).max()

    with full_precision():
        return float(worst(jax.device_put(found, jax.local_devices()[0]), *inputs))


def _peak_bytes(compiled: Any) -> int | None:
    """By the compiler's own plan: arguments, results and scratch space."""
    if (plan := compiled.memory_analysis()) is None:
        return None
    return plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes


def _pca(x: np.ndarray) -> Workload:
    call = functools.partial(pca, x, min(8, *x.shape))
    tracemalloc.start()
    try:
        call()
        size = x.nbytes + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return Workload(call, 1, size, lambda _: None)
