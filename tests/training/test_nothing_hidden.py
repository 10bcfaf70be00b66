"""A user's function runs on the batches that were asked for, and sees the data that was given."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, problem

import nnlab

STILL = {"optimizer": optax.sgd(0.0), "epochs": 1}
IDENTITY = nnlab.Objective(nnlab.mlp((1, 1), bias=False), nnlab.SquaredError())
ONE = {"dense1": {"w": np.ones((1, 1), "f4")}}


def test_the_loss_runs_once_on_each_batch_and_on_nothing_else():
    sizes, calls = set(), []

    def loss(w, x, y, key):
        sizes.add(len(x))
        jax.debug.callback(lambda x: calls.append(x.tolist()), x)
        return (w * x).mean()

    data = np.arange(25), None
    nnlab.fit(loss, 1.0, data, batch_size=20, shuffle=False, validation=([7], None), **STILL)
    jax.effects_barrier()
    assert sizes == {20, 5, 1}
    assert sorted(calls) == [[*range(20)], [7], [*range(20, 25)]]


def test_a_model_of_the_whole_graph_trains_and_is_checked():
    edges, x = np.eye(30, k=1, dtype="f4"), np.linspace(1, 2, 30)

    def loss(w, x, y, key):
        return ((edges @ x * w - y) ** 2).mean()

    settings = {"optimizer": optax.sgd(0.2), "epochs": 20, "batch_size": None, "check_every": 99}
    assert nnlab.fit(loss, 0.0, (x, 3 * edges @ x), **settings).params == pytest.approx(3)


def test_a_metric_sees_all_the_rows_however_wide_they_are():
    def wide(params, trace):
        return (trace.x * trace.x.T).max()  # 36 million products

    x = np.arange(6000.0)[:, None]
    found = nnlab.evaluate(IDENTITY, ONE, (x, x), {"wide": wide})
    assert found["wide"] == pytest.approx(5999**2)


def test_a_layer_that_may_mix_the_examples_sees_all_the_rows():
    class Centred(nnlab.Layer):
        def forward(self, params, x, key):
            return x - x.mean(), None

        def backward(self, params, cache, delta):
            return {}, delta - delta.mean()

    net, x = nnlab.Network([nnlab.Dense(1, bias=False), Centred()], 1), np.arange(2048.0)[:, None]
    objective = nnlab.Objective(net, nnlab.SquaredError())
    for data in ((x, 0 * x), [(half, 0 * half) for half in np.split(x, 2)]):
        assert nnlab.evaluate(objective, ONE, data)["loss"] == pytest.approx(x.var() / 2, rel=1e-4)


def test_what_cannot_fit_in_memory_names_the_batch_size():
    def loss(w, x, y, key):
        return jnp.sort(w * x[:, None] * x[None], 1)[:, ::7].mean()

    data = np.ones(2_000_000, "f4"), None
    with pytest.raises(ValueError, match=r"GiB.* batch_size="):
        nnlab.evaluate(loss, 1.0, data)
    with pytest.raises(ValueError, match="validation_batch_size="):
        nnlab.fit(loss, 1.0, ([1.0], None), validation=data, **STILL)


def test_an_objective_is_evaluated_in_blocks_that_shrink_with_the_members():
    sizes = []

    class Watched(nnlab.Linear):
        def function(self, s):
            jax.debug.callback(lambda: sizes.append(s.size))
            return s

        derivative = nnlab.Linear.derivative

    net = nnlab.Network([nnlab.Dense(8192, bias=False), Watched(), nnlab.Dense(1, bias=False)], 1)
    objective, x = nnlab.Objective(net, nnlab.SquaredError()), np.arange(1000.0)
    stack = jax.tree.map(lambda spec: np.zeros((8, *spec.shape), "f4"), net.shapes)
    results = nnlab.fit_many(objective, stack, ([0], [0]), validation=(x, x), **STILL)
    jax.effects_barrier()
    assert 8 * max(sizes) <= 2**24
    assert results.history["val_loss"][:, 0] == pytest.approx((x**2).mean() / 2, rel=1e-5)


def test_an_error_at_inference_is_not_retried_with_a_key():
    def loss(w, x, y, key):
        return (w * (x.reshape(7) if key is None else x)).sum()

    with pytest.raises(TypeError, match=r"(?s)reshape.*key is None"):
        nnlab.evaluate(loss, 1.0, (np.ones(4), None))


@pytest.mark.parametrize("plain", [False, True])
def test_a_metric_sees_masked_targets_as_they_were_given(plain):
    def loss(params, x, y, key, weights):
        return (weights * (x - y) ** 2).mean()

    metrics = {"missing": lambda params, trace: jnp.isnan(trace.y).sum()}
    data, objective = ([1.0, 2, 50], [1, 2, np.nan], [1, 1, 0]), loss if plain else IDENTITY
    assert nnlab.evaluate(objective, ONE, data, metrics) == {"loss": 0, "missing": 1}
    result = nnlab.fit(objective, ONE, data, metrics=metrics, **STILL)
    assert (result.history["missing"], result.params["dense1"]["w"]) == (1, 1)


def test_a_vector_by_unit_is_refused_even_if_it_is_as_long_as_the_batch():
    objective, params, x, y = problem([nnlab.Dense(6)], rows=6)
    with pytest.raises(ValueError, match=r"'by_unit'.*shape \(6,\)"):
        nnlab.evaluate(objective, params, (x, y), {"by_unit": lambda p, t: t.y.mean(0)})
    by_row = nnlab.evaluate(objective, params, (x, y), {"by_row": lambda p, t: t.y.sum(1)})
    assert by_row["by_row"] == pytest.approx(1)


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.normal(size=(1, 1)),
        lambda: float(random.random() < 2),
        lambda: RNG.normal(),
        lambda: RNG.normal(size=(1, 1)),
    ],
)
def test_randomness_on_the_host_is_refused(draw):
    with pytest.raises(ValueError, match="random numbers on the host"):
        nnlab.fit(IDENTITY, ONE, ([1], [1]), augment=lambda b, k: (b[0] + draw(), b[1]), **STILL)


def test_pytrees_of_inputs_and_a_dict_to_log():
    def loss(w, x, y, key):
        a, named = x
        return (w * a * named["b"]).mean(), {"a": a.mean(), "rows": len(a)}

    data = (np.arange(100.0), {"b": np.full(100, 2)}), None
    result = nnlab.fit(loss, 1.0, data, batch_size=50, validation=data, **STILL)
    expected = {"loss": 99, "a": 49.5, "rows": 50, "val_loss": 99, "val_a": 49.5, "val_rows": 100}
    assert {name: values.item() for name, values in result.history.items()} == pytest.approx(
        expected
    )
    with pytest.raises(ValueError, match="100 and 99 rows"):
        nnlab.evaluate(loss, 1.0, ((np.ones(100), {"b": np.ones(99)}), None))
    for log, message in (({"loss": 1}, "has already"), ({"x": np.ones(2)}, "one number")):
        with pytest.raises(ValueError, match=message):
            nnlab.evaluate(lambda w, x, y, key, log=log: (w, log), 1.0, data)


def test_the_loss_per_position_counts_only_real_positions():
    objective, params, x, _ = problem([nnlab.Dense(5)], (4, 3), nnlab.SoftmaxCrossEntropy(), rows=3)
    mask, y = np.arange(4) < np.array([[4], [1], [2]]), np.arange(12).reshape(3, 4) % 5
    logits = np.asarray(objective.net.apply(params, x))
    losses = np.log(np.exp(logits).sum(2)) - np.take_along_axis(logits, y[..., None], 2)[..., 0]
    for data, real in (((x, y), losses), ((nnlab.Padded(x, mask), y), losses[mask])):
        found = nnlab.evaluate(objective, params, data)["loss_per_position"]
        assert found == pytest.approx(real.mean(), rel=1e-5)
    history = nnlab.fit(objective, params, (x, y, mask), batch_size=2, **STILL).history
    assert_close(history["loss_per_position"], losses[mask].mean()[None], 1e-5)


def test_a_masked_nan_is_zero_for_a_loss_that_reads_its_weights_and_refused_for_another():
    def by_position(w, x, y, key, weights):
        return (weights.T * (w * x.T - y.T) ** 2).sum()

    @jax.jit
    def unweighted(w, x, y, key, weights):
        return jnp.nanmean((w * x - y) ** 2)

    data = [[1.0, 2, 50]], [[1, 4, np.nan]], [[1, 1, 0]]
    assert nnlab.evaluate(by_position, 1.0, data) == {"loss": 4}
    with pytest.raises(ValueError, match=r"y holds nan at row 0.*never reads its weights"):
        nnlab.fit(unweighted, 1.0, data, **STILL)


@pytest.mark.parametrize(
    "mean",
    [
        lambda losses, y: jnp.nanmean(losses),
        lambda losses, y: jnp.nanmean(losses, 1).mean(),
        lambda losses, y: losses.sum() / (~jnp.isnan(y)).sum(),
        lambda losses, y: losses.sum() / jnp.isfinite(y).sum(),
        lambda losses, y: losses.sum() / (3 - jnp.isinf(y).sum()),
    ],
)
def test_a_masked_nan_is_refused_for_a_loss_that_counts_them(mean):
    def loss(w, x, y, key, weights):
        return mean(weights * (w * x - y) ** 2, y)

    data = [[1.0, 2, 50]], [[1, 4, np.nan]], [[1, 1, 0]]
    with pytest.raises(ValueError, match=r"y holds nan at row 0.*weights == 0"):
        nnlab.evaluate(loss, 1.0, data)
    with pytest.raises(ValueError, match=r"y holds nan at row 0.*weights == 0"):
        nnlab.fit(loss, 1.0, data, **STILL)


def test_a_test_for_nan_that_the_weights_mask_is_accepted():
    def loss(w, x, y, key, weights):
        error = w * x - jnp.nan_to_num(y)
        return (weights * (jnp.logaddexp(error, -error) + error**2).sum(1)).sum()

    data = [[1.0, 2], [3, 4]], [[1, 2], [np.nan, np.inf]], [1, 0]
    history = nnlab.fit(loss, 1.0, data, validation=data, **STILL).history
    assert (history["loss"], history["val_loss"]) == pytest.approx([2 * np.log(2)] * 2)


def test_a_negative_label_is_refused_under_a_weight_and_in_a_later_batch():
    def loss(logits, x, y, key, weights):
        return (weights * logits[x, y]).sum()

    logits, x, y = np.ones((1, 3), "f4"), np.zeros(2, int), np.array([2, -1])
    batches = [(x, y, np.array([1, 0])), (x, y, np.array([1, 1]))]
    with pytest.raises(ValueError, match="batch 1 of epoch 0: y holds -1 at row 1") as caught:
        nnlab.fit(loss, logits, batches, **STILL)
    assert caught.value.result.state.step == 1


def test_a_negative_label_that_would_count_as_a_class_is_refused():
    def bare(logits, x, y, key):
        return optax.softmax_cross_entropy_with_integer_labels(logits[x], y).mean()

    def masked(logits, x, y, key):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[x], y)
        return jnp.where(y == -100, 0, losses).sum()

    logits, data = np.zeros((1, 200), "f4"), ([0, 0], [5, -100])
    with pytest.raises(ValueError, match="y holds -100 at row 1"):
        nnlab.fit(bare, logits, data, batch_size=1, **STILL)
    with pytest.raises(ValueError, match="y holds -100 at row 1"):
        nnlab.evaluate(bare, logits, data)
    assert nnlab.evaluate(masked, logits, data)["loss"] == pytest.approx(np.log(200))


def test_a_list_that_could_be_rows_or_inputs_is_refused():
    with pytest.raises(ValueError, match=r"np.stack\(x\) for rows, or tuple\(x\)"):
        nnlab.evaluate(lambda w, x, y, key: w, 1.0, ([np.ones(100), np.ones(100)], None))
