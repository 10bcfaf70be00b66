import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Gain, all_finite, assert_close, problem, stacked

import nnlab


def stack_of(count, width=5, rows=23):
    layers = [nnlab.Dense(width), nnlab.Tanh(), nnlab.Dropout(0.2), Gain(), nnlab.Dense(3)]
    objective, one, x, y = problem(layers, 4, nnlab.SoftmaxCrossEntropy(), nnlab.L2(0.0), rows + 9)
    params = stacked(one, count)
    return objective, params, (x[:rows], y[:rows].argmax(1)), (x[rows:], y[rows:].argmax(1))


# On a CPU, the narrow networks have their members on the last axis.
@pytest.mark.parametrize(
    ("width", "method", "rows"), [(5, "backprop", 23), (5, "autodiff", 20), (300, "backprop", 23)]
)
def test_each_member_is_what_fit_gives_with_its_key(width, method, rows, key):
    objective, params, data, validation = stack_of(3, width, rows)
    strengths, rates = np.array([0, 0.01, 0.1]), np.array([0.002, 0.3, 0.05])
    settings = {
        "epochs": 9,
        "batch_size": 5,
        "validation": validation,
        "patience": 2,
        "method": method,
    }
    swept = dataclasses.replace(objective, penalty=nnlab.L2(strengths))
    results = nnlab.fit_many(
        swept, params, data, optimizer=optax.sgd, learning_rates=rates, key=key, **settings
    )
    assert len(set(results.epochs)) > 1
    tunable = optax.inject_hyperparams(optax.sgd)(0.0)  # one compilation for all the rates
    for i, record in enumerate(json.loads(json.dumps(results.records()))):
        state = nnlab.init_state(jax.tree.map(lambda leaf, i=i: leaf[i], params), tunable)
        state.opt_state.hyperparams["learning_rate"] = jnp.float32(rates[i])
        own = dataclasses.replace(objective, penalty=nnlab.L2(strengths[i]))
        alone, member = (
            nnlab.fit(own, state, data, optimizer=tunable, key=results.keys[i], **settings),
            results.member(i),
        )
        assert (member.stop_reason, member.best_epoch) == (alone.stop_reason, alone.best_epoch)
        assert_close((member.params, member.history), (alone.params, alone.history), 1e-4)
        assert np.isnan(results.history["loss"][i, alone.epochs :]).all()
        expected = rates[i], strengths[i], alone.history["val_loss"].min()
        assert (record["learning_rate"], record["l2"], record["val_loss"]) == pytest.approx(
            expected, rel=1e-4
        )


@pytest.mark.defaults
def test_one_member_diverges_alone_and_a_second_call_compiles_nothing(compilations):
    objective, params, data, _ = stack_of(3)
    settings = {"optimizer": optax.sgd, "epochs": 3, "batch_size": 23}
    calm = nnlab.fit_many(objective, params, data, learning_rates=[0.1] * 3, **settings)
    with compilations() as seen:
        mixed = nnlab.fit_many(objective, params, data, learning_rates=[0.1, 1e30, 0.1], **settings)
    assert seen == []
    assert mixed.stop_reason.tolist() == ["epochs", "diverged", "epochs"]
    assert all_finite(mixed.params)
    np.testing.assert_array_equal(mixed.history["loss"][::2], calm.history["loss"][::2])


def test_equal_starts_differ_by_their_keys_alone(key):
    objective, params, data, _ = stack_of(3)
    same = jax.tree.map(lambda leaf: leaf[np.zeros(3, int)], params)
    keys = jax.random.split(key)[np.array([0, 1, 0])]
    seen = []
    results = nnlab.fit_many(
        objective,
        same,
        data,
        optimizer=optax.adam(0.01),
        epochs=2,
        key=keys,
        check_every=2,
        callback=lambda epoch, params, metrics: seen.append(metrics["loss"]),
    )
    first, second, third = results.history["loss"][:, -1]
    assert first == pytest.approx(third, rel=1e-6) != second
    np.testing.assert_array_equal(np.transpose(seen), results.history["loss"])


def test_bad_stacks_are_named(key):
    objective, params, data, _ = stack_of(3)
    sgd = optax.sgd(0.1)
    for start, options, message in [
        (objective.net.init(key), {"optimizer": sgd}, "leading axis"),
        (params, {"optimizer": sgd, "learning_rates": [1, 2, 3]}, "function of the rate"),
        (params, {"optimizer": optax.sgd, "learning_rates": [1, 2]}, "each of 3 members"),
        (params, {"optimizer": sgd, "key": jax.random.split(key)}, "2 keys"),
        (params, {"optimizer": sgd, "stream": True}, "stream"),
    ]:
        with pytest.raises(ValueError, match=message):
            nnlab.fit_many(objective, start, data, epochs=1, **options)


SEEN = []


@dataclasses.dataclass(frozen=True)
class Watched(nnlab.Linear):
    def derivative(self, s, x):
        jax.debug.callback(lambda s: SEEN.append(float(s.sum())), s)
        return jnp.ones_like(s)


@dataclasses.dataclass(frozen=True)
class InPlace(nnlab.Linear):
    def function(self, s):
        reference = jax.new_ref(s / 2)
        reference[...] += s / 2
        return reference[...]

    derivative = nnlab.Linear.derivative


@pytest.mark.parametrize("layer", [Watched(), InPlace()])
def test_tiny_members_may_have_callbacks_and_references(layer):
    objective = nnlab.Objective(
        nnlab.Network([nnlab.Dense(1, bias=False), layer], 1), nnlab.SquaredError()
    )
    stack = {"dense1": {"w": np.float32([1, 2]).reshape(2, 1, 1)}}
    results = nnlab.fit_many(objective, stack, ([1], [0]), optimizer=optax.sgd(0.5), epochs=2)
    assert results.params["dense1"]["w"].ravel().tolist() == [0.25, 0.5]
    jax.effects_barrier()
    assert layer != Watched() or sorted(SEEN) == [0.5, 1, 1, 2]


def test_any_of_the_optimisers_numbers_and_each_members_weights():
    objective, params, (x, y), _ = stack_of(3)
    swept = {"learning_rate": [0.01, 0.02, 0.03], "weight_decay": np.array([0, 0.5, 2]), "b1": 0.8}
    counts, own = np.random.default_rng(0).poisson(1, (3, 23)), np.linspace(1, 2, 23)
    settings = {"epochs": 2, "batch_size": 23, "metrics": {"epochs": lambda params, trace: 7}}
    results = nnlab.fit_many(
        objective,
        params,
        (x, y, own),
        optimizer=optax.adamw,
        hyperparams=swept | {"nesterov": True},
        member_weights=counts,
        **settings,
    )
    for i, record in enumerate(results.records()):
        numbers = {name: float(np.broadcast_to(value, 3)[i]) for name, value in swept.items()}
        start, adamw = (
            jax.tree.map(lambda leaf, i=i: leaf[i], params),
            optax.adamw(**numbers, nesterov=True),
        )
        data = x, y, own * counts[i]
        alone = nnlab.fit(objective, start, data, optimizer=adamw, key=results.keys[i], **settings)
        assert_close(
            (results.member(i).params, results.member(i).history),
            (alone.params, alone.history),
            1e-4,
        )
        assert {name: record[name] for name in numbers} == pytest.approx(numbers)
        assert (record["epochs"], record["metric.epochs"]) == (2, 7)


def test_member_weights_follow_their_rows_through_the_shuffling():
    def loss(w, x, y, key, weights):
        return (weights * w[x]).sum()

    weights, settings = 1 - np.eye(5), {"optimizer": optax.sgd(1.0), "epochs": 1, "batch_size": 2}
    data = np.arange(5), None
    results = nnlab.fit_many(loss, np.zeros((5, 5)), data, member_weights=weights, **settings)
    np.testing.assert_array_equal(results.params, -weights)
    for bad, message in ((weights[1:], "shape"), (-weights, "negative")):
        with pytest.raises(ValueError, match=f"member_weights.*{message}"):
            nnlab.fit_many(loss, np.zeros((5, 5)), data, member_weights=bad, **settings)


def test_the_best_record_is_never_a_member_that_diverged_at_once():
    objective, params, data, validation = stack_of(3)
    settings = {"optimizer": optax.sgd, "epochs": 2, "batch_size": 23, "validation": validation}
    results = nnlab.fit_many(objective, params, data, learning_rates=[1e30, 0.1, 0.1], **settings)
    assert results.epochs.tolist() == [0, 2, 2]
    assert min(results.records(), key=lambda row: row["val_loss"])["member"] > 0
    assert max(results.records(), key=lambda row: row["val_accuracy"])["member"] > 0


def test_each_member_has_its_own_private_noise():
    private = optax.contrib.dpsgd(1.0, 1.0, 1.0, key=0)
    loss, data = (lambda w, x, y, key: (w * x).sum()), (np.zeros(2), None)
    results = nnlab.fit_many(loss, np.zeros((3, 1)), data, optimizer=private, epochs=1)
    assert len(set(results.params.ravel().tolist())) == 3
