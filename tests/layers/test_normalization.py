import dataclasses

import jax
import numpy as np
import optax
import pytest
from support import assert_close, assert_same_bits, problem

import nnlab

SGD = optax.sgd(0.1)


def test_against_numpy(key, x64):
    x = np.random.default_rng(0).normal(1e4, 2, (5, 3, 4))
    p = {"scale": np.arange(1.0, 5), "bias": np.arange(4.0), "mean": x[0, 0], "variance": x[0, 1]}
    scale, bias = p["scale"], p["bias"]

    def standard(axes):
        spread = np.sqrt(x.var(axes, keepdims=True) + 0.5)
        return (x - x.mean(axes, keepdims=True)) / spread * scale + bias

    cases = [
        (nnlab.LayerNorm(0.5), None, standard(2)),
        (nnlab.RMSNorm(0.5), None, x / np.sqrt((x * x).mean(2, keepdims=True) + 0.5) * scale),
        (nnlab.BatchNorm(epsilon=0.5), key, standard((0, 1))),
        (nnlab.BatchNorm(epsilon=0.5), None, (x - x[0, 0]) / np.sqrt(x[0, 1] + 0.5) * scale + bias),
    ]
    for layer, own_key, expected in cases:
        assert_close(jax.jit(layer.forward)(p, x, own_key)[0], expected, 1e-11)


@pytest.fixture(scope="module")
def normed():
    """The norm comes first, so its statistics are those of the data."""
    layers = [nnlab.Sequential([nnlab.BatchNorm(0.25), nnlab.Dropout(0.5)]), nnlab.Dense(3)]
    objective, params, x, y = problem(layers, penalty=nnlab.L2(0.1), rows=7)
    return objective, params, 3 * x + 5, y


def buffers(params):
    return [np.asarray(params["sequential1"]["batchnorm1"][k]) for k in ("mean", "variance")]


def followed(start, *batches):
    mean, variance = buffers(start)
    for x in batches:
        mean, variance = 0.75 * mean + 0.25 * x.mean(0), 0.75 * variance + 0.25 * x.var(0, ddof=1)
    return [mean, variance]


@pytest.mark.parametrize("method", ["backprop", "autodiff"])
def test_step_trains_it_without_a_key_and_no_optimiser_touches_the_buffers(method, normed):
    objective, params, x, y = normed
    decay = optax.chain(optax.add_decayed_weights(5.0), optax.clip_by_global_norm(1.0), SGD)
    step = jax.jit(lambda state: nnlab.step(objective, decay, state, x, y, method=method))
    state, metrics = step(nnlab.init_state(params, decay))
    assert_close(buffers(state.params), followed(params, x), 1e-6)

    own = jax.device_get(params["sequential1"]["batchnorm1"])
    hidden = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * own["scale"] + own["bias"]
    w, b = (np.asarray(params["dense1"][k]) for k in "wb")
    expected = ((hidden @ w + b - y) ** 2).sum() / 14 + 0.1 * (w**2).sum()  # with no dropout
    assert metrics["loss"] == pytest.approx(expected, rel=1e-5)

    other = jax.tree.map(lambda leaf: leaf, params)
    other["sequential1"]["batchnorm1"]["mean"] = params["sequential1"]["batchnorm1"]["mean"] + 99
    assert_same_bits(
        step(nnlab.init_state(other, decay))[0].params["dense1"], state.params["dense1"]
    )


@pytest.mark.parametrize("options", [{"devices": jax.devices()}, {"stream": True}])
def test_fit_follows_each_whole_batch_and_a_last_row_does_no_harm(options, normed):
    objective, params, x, y = normed
    settings = {"optimizer": SGD, "epochs": 2, "batch_size": 6, "shuffle": False}
    result = nnlab.fit(objective, params, (x, y), **settings, **options)
    assert_close(buffers(result.params), followed(params, x[:6], x[:6]), 1e-6)


def test_buffers_go_with_each_members_best_epoch_and_through_a_checkpoint(normed, tmp_path):
    objective, params, x, y = normed
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), params)
    settings = {"optimizer": optax.sgd(0.0), "batch_size": None, "patience": 2, "resume": True}
    settings |= {"validation": (0 * x, y), "checkpoint": tmp_path / "run"}
    for epochs in (2, 9):
        result = nnlab.fit_many(objective, stacked, (x, y), epochs=epochs, **settings).member(1)
    assert result.best_epoch + 3 == result.epochs
    assert_close(buffers(result.params), followed(params, *[x] * (result.best_epoch + 1)), 1e-6)
    assert_close(buffers(result.state.params), followed(params, *[x] * result.epochs), 1e-6)


def test_a_frozen_one_goes_by_its_buffers_and_leaves_them_alone(key):
    objective, params, x, y = problem([nnlab.Sequential([nnlab.BatchNorm()]), nnlab.Dense(3)])
    net = dataclasses.replace(objective.net, frozen=["sequential1"])
    objective = dataclasses.replace(objective, net=net)
    state, _ = jax.jit(nnlab.step, static_argnums=1)(
        objective, SGD, nnlab.init_state(params, SGD), x, y, key
    )
    assert_same_bits(state.params["sequential1"], params["sequential1"])
    assert_same_bits(net.apply(params, x, key), net.apply(params, x))


def test_what_has_no_meaning_when_examples_mix_is_refused(normed, key):
    objective, params, x, y = normed
    private = optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)
    attempts = [
        lambda: objective.per_example_grads(params, x, y, key),
        lambda: objective.per_example_grad_norms(params, x, y, key),
        lambda: nnlab.fit(objective, params, (x, y), optimizer=private, epochs=1),
        lambda: nnlab.fit(
            objective, params, (x, y), optimizer=private, epochs=1, method="autodiff"
        ),
        lambda: nnlab.fit(objective, params, (x, y), optimizer=SGD, epochs=1, batch_size=1),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match=r"sequential1\.batchnorm1 .*LayerNorm"):
            attempt()
