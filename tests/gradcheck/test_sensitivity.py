"""The sensitivity that a pass states holds: errors planted just above it fail."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlab


def network(xp, a, scale, shift, p):
    return scale * (xp.tanh(a @ p["w"]) * p["gain"]).sum() + shift


@pytest.mark.parametrize("seed", range(40))
def test_an_error_just_above_the_stated_sensitivity_fails(seed):
    """In any leaf: in one element, in all at random, or as a factor."""
    rng, xp = np.random.default_rng(seed), jnp if seed % 4 == 0 else np
    a, scale = rng.standard_normal((5, 12)), 10 ** rng.uniform(-6, 6)
    shift = scale * 10 ** rng.uniform(-1, 6)
    params = {
        "gain": rng.standard_normal(()),
        "w": rng.standard_normal(12) * 10 ** rng.uniform(-3, 0),
    }
    f = functools.partial(network, xp, a, np.array([scale]), np.array([shift]))

    def grad(errors, p):
        s = a @ p["w"]
        true = {"gain": xp.tanh(s).sum(), "w": p["gain"] / xp.cosh(s) ** 2 @ a}
        return {name: np.array([scale]).reshape(()) * true[name] + errors[name] for name in true}

    none = jax.tree.map(np.zeros_like, params)
    report = nnlab.check_grad(f, params, functools.partial(grad, none))
    assert report.verdict == "pass"
    assert report.sensitivity < 1e-3
    with jax.enable_x64(True):
        true = jax.tree.map(np.asarray, grad(none, params))
    for row, (name, leaf) in zip(report.rows, true.items(), strict=True):
        one = np.eye(1, leaf.size, rng.integers(leaf.size)).reshape(leaf.shape)
        for shape in (one, rng.standard_normal(leaf.shape), leaf):
            error = 1.1 * row.sensitivity * np.linalg.norm(leaf) * shape / np.linalg.norm(shape)
            spoilt = functools.partial(grad, none | {name: np.asarray(error)})
            assert nnlab.check_grad(f, params, spoilt).failures == [row.name]


@pytest.mark.parametrize("seed", range(12))
def test_the_sensitivity_holds_for_a_peaked_or_saturated_gradient(seed):
    """The error is spread evenly, where an element-wise comparison is weakest."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(7, 10, 400)
    x[: seed % 2] = 0
    true = 1 / np.cosh(x) ** 2

    def check(gradient):
        return nnlab.check_grad(lambda x: jnp.tanh(x).sum(), x, lambda x: jnp.asarray(gradient))

    report = check(true)
    assert report.verdict == "pass"
    error = 1.1 * report.sensitivity * np.linalg.norm(true) * rng.choice([-1, 1], 400) / 20
    assert check(true + error).verdict == "fail"
