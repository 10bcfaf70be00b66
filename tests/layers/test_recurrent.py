import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, problem

import nnlab


@pytest.mark.parametrize("steps", [1, 9])
def test_stacked_rnns_follow_the_recurrence_and_autodiff(steps, x64):
    layers = [nnlab.RNN(4, return_sequences=True), nnlab.RNN(3, bias=False)]
    objective, params, x, y = problem(layers, (steps, 2), penalty=nnlab.L2(0.1), dtype=jnp.float64)
    first, second = jax.device_get(list(params.values()))
    low, high = np.zeros((6, 4)), np.zeros((6, 3))
    for t in range(steps):
        low = np.tanh(x[:, t] @ first["w"] + low @ first["u"] + first["b"])
        high = np.tanh(low @ second["w"] + high @ second["u"])
    squares = sum((own[k] ** 2).sum() for own in (first, second) for k in "wu")
    run = jax.jit(objective.trace, static_argnames="method")
    trace = run(params, x, y)
    assert_close(trace.value, ((high - y) ** 2).sum() / 12 + 0.1 * squares, 1e-13)
    assert_close(trace, run(params, x, y, method="autodiff"), 1e-12)


def test_it_learns_to_remember_the_first_step(key):
    x = np.random.default_rng(0).choice([-1, 1], (256, 8, 1))
    net = nnlab.Network([nnlab.RNN(16), nnlab.Dense(1)], (8, 1))
    objective = nnlab.Objective(net, nnlab.SigmoidCrossEntropy())
    result = nnlab.fit(
        objective, net.init(key), (x, x[:, 0] > 0), optimizer=optax.adam(0.02), epochs=20
    )
    assert result.history["accuracy"][-1] == 1
