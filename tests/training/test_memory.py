"""A compiled call updates the run in place, and stays short."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.backend import get_backend
from support import assert_same_bits, problem

import nnlab


def test_the_callers_arrays_and_the_callbacks_stay_as_they_are():
    (objective, params, *data), seen = problem([nnlab.Dense(3)]), []
    settings = {"optimizer": optax.sgd(0.1, momentum=0.9), "epochs": 3, "ema": 0.5}
    first = nnlab.fit(objective, params, data, **settings)
    before = jax.tree.map(np.array, (first.state, first.params))
    settings["callback"] = lambda _, p, m: seen.append((p, jax.tree.map(np.array, p)))
    for start in (first.state, first.params):
        nnlab.fit(objective, start, data, **settings)
    assert_same_bits((first.state, first.params), before)
    assert_same_bits(*zip(*seen, strict=True))


@pytest.mark.defaults
@pytest.mark.parametrize(("validates", "most"), [(False, 4.2), (True, 5.2)])
def test_adam_plans_a_few_times_the_parameters(validates, most):
    net, data = nnlab.mlp((700, 700, 700, 3)), (np.ones((7, 700)), np.ones((7, 3)))
    objective = nnlab.Objective(net, nnlab.SquaredError())
    params = jax.tree.map(lambda spec: np.zeros(spec.shape, "f4"), net.shapes)
    settings = {"epochs": 2, "batch_size": 2, "validation": data if validates else None}
    earlier = get_backend().live_executables()
    nnlab.fit(objective, params, data, optimizer=optax.adam(0.01), **settings)
    new = [each for each in get_backend().live_executables() if each not in earlier]
    planned = max(
        (plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes)
        + plan.temp_size_in_bytes
        for plan in (each.get_compiled_memory_stats() for each in new)
        if plan.alias_size_in_bytes  # it updates the run in place
    )
    assert 3 < planned / (4 * net.size) < most


def test_a_costly_loss_of_few_parameters_gets_one_step_per_chunk():
    """A run that fails goes back to the start of its chunk, which shows the chunk's length."""

    def loss(w, x, y, key):
        def costly():
            square = w * jnp.ones((4096, 4096))
            return (square @ square).sum()

        return jax.lax.cond(x[0] < 0, costly, lambda: w * jnp.sqrt(5 - x[0]))

    settings = {"optimizer": optax.sgd(0.1), "epochs": 1, "batch_size": 1, "shuffle": False}
    with pytest.raises(nnlab.DivergedError) as caught:
        nnlab.fit(loss, 1.0, (np.arange(9.0), None), **settings)
    assert caught.value.result.state.step == 6


def test_the_data_leaves_the_device_when_fit_returns():
    data, settings = (np.ones((37, 11)), None), {"optimizer": optax.sgd(0.1), "epochs": 1}
    gc.disable()
    try:
        nnlab.fit(lambda w, x, y, key: w * x.mean(), jnp.ones(()), data, **settings)
        assert (37, 11) not in [array.shape for array in jax.live_arrays()]
    finally:
        gc.enable()
