"""A right gradient that explodes neither fails nor passes as zero, and wrong ones still fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlab
from nnlab import Doubt

RNG = np.random.default_rng(0)


def logistic_map(x, steps):
    for _ in range(steps):
        x = 3.9 * x * (1 - x)
    return x.sum()


def logistic_slope(x, steps):
    slope = np.ones_like(x)
    for _ in range(steps):
        x, slope = 3.9 * x * (1 - x), slope * 3.9 * (1 - 2 * x)
    return slope


@pytest.mark.parametrize("steps", [40, 45, 50, 100])
def test_a_chaotic_map_never_fails(steps):
    for x in np.random.default_rng(steps).uniform(0.1, 0.9, (10, 2)):
        report = nnlab.check_grad(
            lambda x: logistic_map(x, steps), x, lambda x: logistic_slope(x, steps)
        )
        assert report.verdict != "fail"
    if steps == 100:
        assert "exploding gradient" in report.reason


@pytest.mark.parametrize(("steps", "doubt"), [(100, Doubt.DTYPE), (200, Doubt.ROUNDING)])
def test_an_exploding_recurrence_in_float32_is_inconclusive(steps, doubt):
    def f(w):
        return jax.lax.scan(lambda h, _: (jnp.tanh(w @ h), None), jnp.ones(32), length=steps)[0]

    w = jnp.asarray(np.random.default_rng(0).normal(0, 3 / 32**0.5, (32, 32)))
    assert nnlab.check_grad(lambda w: f(w).sum(), w).rows[0].doubt is doubt


def test_an_exploding_gradient_in_bfloat16_does_not_pass_as_zero():
    report = nnlab.check_grad(lambda x: logistic_map(x, 20), jnp.bfloat16([0.3]))
    assert report.rows[0].doubt is Doubt.DTYPE


def test_a_narrow_minimum_passes_as_zero():
    nnlab.testing.assert_grad(lambda m: -jnp.exp(-((m / 3 - 100 / 3) ** 2)), jnp.float32(100))


def test_a_sine_of_large_numbers_never_fails():
    for power in np.arange(6, 20, 0.5):
        assert nnlab.check_grad(np.sin, np.array([10**power, 1]), np.cos).verdict != "fail"


@pytest.mark.parametrize(
    "grad",
    [np.ones_like, lambda x: 1.0 * (x == 0), lambda x: RNG.uniform(1, 2, 3)],
    ids=["constant", "only at the point", "random"],
)
def test_a_wrong_gradient_where_the_slope_is_zero_still_fails(grad):
    assert nnlab.check_grad(lambda x: np.cos(x).sum(), np.zeros(3), grad).verdict == "fail"


@pytest.mark.parametrize(
    ("f", "x", "grad"),
    [
        (np.linalg.det, np.arange(1, 10).reshape(3, 3) / 10, lambda a: np.linalg.inv(a).T),
        (lambda x: np.sum((x - 1.7e9) ** 2), 1.7e9 + np.array([0.3, -0.8]), lambda x: 1.7e9 - x),
        (lambda x: logistic_map(x, 35), np.array([0.3, 0.6]), lambda x: -logistic_slope(x, 35)),
    ],
    ids=["singular", "timestamp", "short map"],
)
def test_a_sensitive_wrong_gradient_fails_where_differences_still_work(f, x, grad):
    assert nnlab.check_grad(f, x, grad).verdict == "fail"
