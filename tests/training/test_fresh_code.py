"""Each call runs the code as it is now, and compiles only what is new."""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close

import nnlab
from nnlab.layers import activations

GAIN, LOSS_WEIGHT, COST, RATE = 1.0, 1.0, 0.0, 0.1
TABLE = np.ones(1, np.float32)
HERE = sys.modules[__name__]
PARAMS, DATA = {"dense1": {"w": np.ones((1, 1), "f4")}}, (np.full(3, 2.0), np.zeros(3))


def helper(s):
    return GAIN * TABLE[None] * s


@dataclasses.dataclass(frozen=True)
class Scaled(nnlab.Activation):
    def function(self, s):
        return helper(s)

    def derivative(self, s, x):
        return helper(jnp.ones_like(s))


@dataclasses.dataclass(frozen=True)
class Weighted(nnlab.SquaredError):
    def value(self, scores, y):
        return LOSS_WEIGHT * super().value(scores, y)

    def delta(self, scores, y):
        return LOSS_WEIGHT * super().delta(scores, y)


@dataclasses.dataclass(frozen=True)
class Priced(nnlab.Penalty):
    def cost(self, w):
        return COST * w

    def derivative(self, w):
        return jnp.full_like(w, COST)


def line(activation, loss=nnlab.SquaredError(), penalty=None):  # noqa: B008
    return nnlab.Objective(
        nnlab.Network([nnlab.Dense(1, bias=False), activation], 1), loss, penalty
    )


OBJECTIVE, SGD = line(Scaled(), Weighted(), Priced(1.0)), optax.sgd(lambda step: RATE)


def one_step(objective=OBJECTIVE, optimizer=SGD, **options):
    result = nnlab.fit(objective, PARAMS, DATA, optimizer=optimizer, epochs=1, **options)
    return result.params["dense1"]["w"].item()


@pytest.mark.parametrize(
    ("name", "value", "gain", "weight", "cost", "rate"),
    [
        ("GAIN", 0.5, 0.5, 1, 0, 0.1),
        ("helper", lambda s: s + s, 2, 1, 0, 0.1),
        ("TABLE", np.full(1, 0.25, np.float32), 0.25, 1, 0, 0.1),
        ("LOSS_WEIGHT", 3.0, 1, 3, 0, 0.1),
        ("COST", 2.0, 1, 1, 2, 0.1),
        ("RATE", 0.2, 1, 1, 0, 0.2),
    ],
)
def test_a_change_is_seen(name, value, gain, weight, cost, rate, monkeypatch):
    """At w = 1 the loss is 2 · weight · gain², and its slope twice that."""

    def answers():
        stack = {"dense1": {"w": np.ones((2, 1, 1), "f4")}}
        many = nnlab.fit_many(OBJECTIVE, stack, DATA, optimizer=SGD, epochs=1)
        return [
            one_step(),
            many.params["dense1"]["w"][1].item(),
            nnlab.evaluate(OBJECTIVE, PARAMS, DATA)["loss"],
            OBJECTIVE.per_example_grad_norms(PARAMS, *DATA)[0].item(),
            OBJECTIVE.per_example_grads(PARAMS, *DATA)["dense1"]["w"][0].item(),
        ]

    assert answers() == pytest.approx([0.6, 0.6, 2, 4, 4])
    monkeypatch.setattr(HERE, name, value)
    slope = 4 * weight * gain**2
    moved = 1 - rate * (slope + cost)
    assert answers() == pytest.approx([moved, moved, slope / 2, slope, slope], abs=1e-6)


def test_an_array_changed_in_place_is_seen_and_compiles_nothing(monkeypatch, compilations):
    monkeypatch.setattr(HERE, "TABLE", table := np.ones(1, np.float32))
    assert one_step() == pytest.approx(0.6)
    table *= 0.5
    with compilations() as seen:
        assert one_step() == pytest.approx(0.9)
    assert seen == []


def test_a_change_that_only_the_short_last_batch_meets_is_seen(monkeypatch):
    assert one_step(batch_size=2) == pytest.approx(0.36)
    monkeypatch.setattr(HERE, "helper", lambda s: s * (len(s) > 1))
    assert one_step(batch_size=2) == pytest.approx(0.6)


def test_patches_to_shipped_code_are_seen(monkeypatch):
    shipped = functools.partial(one_step, line(nnlab.Linear()), optax.sgd(0.1))
    assert shipped() == pytest.approx(0.6)
    monkeypatch.setattr(nnlab.Linear, "derivative", lambda self, s, x: helper(jnp.ones_like(s)))
    assert shipped() == pytest.approx(0.6)
    monkeypatch.setattr(HERE, "GAIN", 0.5)
    assert shipped() == pytest.approx(0.8)
    monkeypatch.undo()
    assert shipped() == pytest.approx(0.6)

    softplus = line(nnlab.Softplus())
    assert nnlab.evaluate(softplus, PARAMS, DATA)["loss"] == pytest.approx(
        np.logaddexp(0, 2) ** 2 / 2
    )
    with monkeypatch.context() as patch:  # as a notebook's autoreload does
        patch.setattr(activations.softplus, "__code__", (lambda s: 3 * s).__code__)
        assert nnlab.evaluate(softplus, PARAMS, DATA)["loss"] == pytest.approx(18)
    monkeypatch.setattr(activations, "softplus", lambda s: s)
    assert nnlab.evaluate(softplus, PARAMS, DATA)["loss"] == pytest.approx(2)


def test_a_layers_changed_shape_is_seen(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Wide(Scaled):
        def init(self, key, in_shape, dtype):
            return {}, (int(GAIN),)

    assert nnlab.Network([Wide()], 1).output_shape == (1,)
    monkeypatch.setattr(HERE, "GAIN", 3.0)
    assert nnlab.Network([Wide()], 1).output_shape == (3,)


@pytest.mark.parametrize(
    "build",
    [
        optax.adam,
        lambda rate: optax.adamw(
            optax.cosine_decay_schedule(float(rate), int(9 + 9 * rate)), b1=float(rate) / 2
        ),
        lambda rate: optax.MultiSteps(optax.sgd(rate / 9), 1 + int(rate)),
        lambda rate: optax.inject_hyperparams(optax.sgd)(rate / 9),
    ],
)
def test_new_optimisers_share_a_compilation_and_keep_their_own_numbers(build, compilations):
    objective, rates = line(nnlab.Linear()), (0.3, 0.3, 1.0, np.float64(0.01), 0.0)
    settings = {"batch_size": 1, "shuffle": False}
    one_step(objective, build(0.5), **settings)
    with compilations() as seen:
        found = [one_step(objective, build(rate), **settings) for rate in rates]
    assert seen == []
    for rate, result in zip(rates, found, strict=True):
        optimizer, w = build(rate), jnp.ones(())
        state = optimizer.init(w)
        for _ in range(3):
            update, state = optimizer.update(4 * w, state, w)
            w += update
        assert result == pytest.approx(float(w), rel=1e-5, abs=1e-6)


def test_a_setting_of_jax_that_changes_the_noise_is_seen(key):
    objective = line(nnlab.GaussianNoise(1.0))

    def both():
        with jax.disable_jit():
            _, grads = objective.value_and_grad(PARAMS, *DATA, key)
        return objective.per_example_grads(PARAMS, *DATA, key)["dense1"]["w"].mean(0), grads[
            "dense1"
        ]["w"]

    first = both()
    with jax.threefry_partitionable(False):
        second = both()
    assert_close(*first, 1e-6)
    assert_close(*second, 1e-6)
    assert first[0] != second[0]


def test_an_array_changed_in_place_inside_a_users_jit_is_seen(monkeypatch):
    table = np.ones((1, 1), np.float32)
    monkeypatch.setattr(HERE, "helper", lambda s: jax.jit(lambda s: table * s)(s))
    assert nnlab.evaluate(OBJECTIVE, PARAMS, DATA)["loss"] == 2
    table[:] = 2
    assert nnlab.evaluate(OBJECTIVE, PARAMS, DATA)["loss"] == 8


def test_a_subclass_of_objective_that_only_adds_trains():
    extended = type("Extended", (nnlab.Objective,), {"describe": lambda self: "mine"})
    assert one_step(extended(OBJECTIVE.net, Weighted(), Priced(1.0))) == pytest.approx(0.6)
