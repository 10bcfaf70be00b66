"""Calls outside `jit` compile once, check their inputs, and run users' code as it is written."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from support import assert_close, problem

import nnlab

LSTM = nnlab.LSTM(3, initializer=jax.nn.initializers.he_normal())


def test_each_method_compiles_once_whatever_the_strength(compilations):
    objective, params, x, y = problem([LSTM, nnlab.Dense(2)], (7, 2), penalty=nnlab.L2(0.1))
    x = x[:, :5]  # not the length that the network was built for

    def call_all(objective, x):
        net = objective.net
        outputs = net.apply(params, x), net.trace(params, x), objective.predict(params, x)
        methods = objective.value, objective.value_and_grad, objective.trace
        return [*(method(params, x, y) for method in methods), *outputs]

    with compilations() as seen:
        weak = call_all(objective, x)[0].item()
    assert len(seen) <= 6 + 2  # and two empty programs, which try the compiler's options
    with compilations() as seen:
        strong = call_all(dataclasses.replace(objective, penalty=nnlab.L2(1.1)), x)[0].item()
    assert seen == []
    weights = params["lstm1"]["w"], params["lstm1"]["u"], params["dense1"]["w"]
    assert strong - weak == pytest.approx(sum(np.square(w).sum() for w in map(np.array, weights)))
    with pytest.raises(ValueError, match="x holds nan at row 0"):
        objective.value_and_grad(params, x * np.nan, y)


def test_a_first_call_on_constants_under_jit_leaves_no_tracer_behind():
    objective, *args = problem([nnlab.Conv2D(2, 3), nnlab.GlobalAvgPool()], (8, 8, 1), rows=2)
    args = jax.device_put(args)
    inside = jax.jit(lambda: objective.value_and_grad(*args))()
    assert_close(objective.value_and_grad(*args), inside, 1e-5)


def test_a_users_layer_sees_values_and_the_loops_beside_it_compile_once(compilations):
    class Spy(nnlab.Linear):
        def function(self, s):
            seen_by_layer.append(np.array(s))
            return s

        derivative = nnlab.Linear.derivative

    layers, seen_by_layer = [LSTM, Spy(), nnlab.Dense(512)], []
    objective, params, x, y = problem(layers, (5, 2), nnlab.SoftmaxCrossEntropy())
    objective.value_and_grad(params, x, y.argmax(1))
    with compilations() as seen:
        objective.value_and_grad(params, x, y.argmax(1))
    assert seen == []
    assert_close(seen_by_layer[-1], objective.net.trace(params, x).outputs["lstm1"], 1e-6)


def test_a_step_compiles_once_whatever_the_rate_and_the_strength(compilations):
    objective, params, x, y = problem([nnlab.Dense(2)], penalty=nnlab.L2(0.1))
    state = nnlab.init_state(params, optax.sgd(0.5))
    nnlab.step(objective, optax.sgd(0.5), state, x, y)
    stronger = dataclasses.replace(objective, penalty=nnlab.L2(0.3))
    with compilations() as seen:
        after, _ = nnlab.step(stronger, optax.sgd(0.25), state, x, y)
    assert seen == []
    grads = jax.grad(stronger.value)(params, x, y)
    assert_close(after.params, jax.tree.map(lambda p, g: p - 0.25 * g, params, grads), 1e-6)


def test_a_repeated_precision_study_compiles_nothing(compilations):
    objective, params, x, y = problem([nnlab.Dense(2)])
    first = nnlab.precision_study(objective, params, x, y, precisions=["bfloat16"])
    with compilations() as seen:
        second = nnlab.precision_study(objective, params, x / 3, y, precisions=["bfloat16"])
    assert seen == []
    assert first.rows[0].error != second.rows[0].error
