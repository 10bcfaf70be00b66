import jax
import numpy as np
import optax
import pytest
from support import assert_same_bits, problem

import nnlab

LAYERS = [nnlab.Dense(10), nnlab.Tanh(), nnlab.Dense(6)]


@pytest.mark.parametrize("rate", [0.5, optax.linear_schedule(0.9, 0.3, 50)])
def test_proximal_l1_solves_the_lasso(rate, key):
    """With orthonormal inputs, the lasso's answer is the true weights, soft-thresholded."""
    net, x, true = nnlab.mlp((4, 1), bias=False), 2 * np.eye(4), np.array([2, -1, 0.2, -0.05])
    optimizer = optax.chain(optax.sgd(rate), nnlab.proximal_l1(net, 0.3, rate))
    objective = nnlab.Objective(net, nnlab.SquaredError())
    params = nnlab.fit(
        objective, net.init(key), (x, x @ true), optimizer=optimizer, epochs=60
    ).params
    np.testing.assert_allclose(params["dense1"]["w"][:, 0], [1.7, -0.7, 0, 0], rtol=1e-5)
    assert nnlab.sparsity(net, params) == 0.5


def test_pruned_weights_stay_zero_and_the_rest_train():
    objective, params, x, y = problem(LAYERS)
    net = objective.net
    pruned = nnlab.prune(net, params, 0.7)
    sizes, kept = (np.concatenate([abs(p[k]["w"]).ravel() for k in p]) for p in (params, pruned))
    assert nnlab.sparsity(net, pruned) == 0.7
    assert sizes[kept == 0].max() < sizes[kept > 0].min()
    assert_same_bits(pruned["dense1"]["b"], params["dense1"]["b"])
    optimizer = optax.chain(optax.adamw(0.05), nnlab.keep_zeros(net), nnlab.max_norm(net, 1.0))
    trained = nnlab.fit(objective, pruned, (x, y), optimizer=optimizer, epochs=20).params
    for name, own in pruned.items():
        np.testing.assert_array_equal(trained[name]["w"] == own["w"], own["w"] == 0)


@pytest.mark.parametrize("count", [0, 1, 7, 12])
def test_of_equal_weights_the_first_are_pruned(count):
    w = np.random.default_rng(0).choice(np.float32([-2, -1, 1, 2]), (3, 4))
    pruned = nnlab.prune(nnlab.mlp((3, 4), bias=False), {"dense1": {"w": w}}, count / 12)
    smallest = np.argsort(abs(w).ravel(), kind="stable")[:count]
    assert np.flatnonzero(pruned["dense1"]["w"] == 0).tolist() == sorted(smallest)


def test_max_norm_bounds_each_unit_and_leaves_the_rest():
    net = nnlab.Network([nnlab.Conv2D(3, (2, 1))], (2, 1, 1))
    params = {
        "conv2d1": {"w": np.reshape([[3, 0.3, 0], [4, 0.4, 0]], (2, 1, 1, 3)), "b": np.full(3, 9.0)}
    }
    bound, params = nnlab.max_norm(net, 1.0), jax.device_put(params)
    updates, _ = bound.update(optax.tree.zeros_like(params), bound.init(params), params)
    after = optax.apply_updates(params, updates)["conv2d1"]
    np.testing.assert_allclose(after["w"].reshape(2, 3), [[0.6, 0.3, 0], [0.8, 0.4, 0]], rtol=1e-6)
    assert (after["b"] == 9).all()


def test_bad_settings_are_named():
    objective, params, *_ = problem(LAYERS)
    with pytest.raises(ValueError, match="share"):
        nnlab.prune(objective.net, params, 90)
    with pytest.raises(ValueError, match="limit"):
        nnlab.max_norm(objective.net, 0)
    with pytest.raises(ValueError, match="net must be"):
        nnlab.keep_zeros(params)


def test_max_norm_in_float16_where_the_squares_would_overflow():
    params = jax.device_put({"dense1": {"w": np.float16([[300], [400]])}})
    bound = nnlab.max_norm(nnlab.mlp((2, 1), bias=False), 250.0)
    updates, _ = bound.update(optax.tree.zeros_like(params), bound.init(params), params)
    assert optax.apply_updates(params, updates)["dense1"]["w"].tolist() == [[150], [200]]
