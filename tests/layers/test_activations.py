import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlab
from nnlab.layers.activations import ACTIVATIONS

TEXTBOOK = {
    "linear": lambda s: s,
    "tanh": math.tanh,
    "sigmoid": lambda s: 1 / (1 + math.exp(-s)),
    "relu": lambda s: max(s, 0),
    "leaky_relu": lambda s: max(s, 0.01 * s),
    "elu": lambda s: s if s > 0 else math.exp(s) - 1,
    "softplus": lambda s: math.log(1 + math.exp(s)),
    "gelu": lambda s: s * (1 + math.erf(s / math.sqrt(2))) / 2,
    "silu": lambda s: s / (1 + math.exp(-s)),
}


def both_slopes(layer, s, delta=1.0):
    output, cache = layer.forward({}, s, None)
    incoming = jnp.full_like(s, delta)
    _, pull_back = jax.vjp(lambda s: layer.forward({}, s, None)[0], s)
    return output, layer.backward({}, cache, incoming)[1], pull_back(incoming)[0]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_value_and_slope_match_the_textbook(name, x64):
    s, f = np.linspace(-6, 6, 24), np.vectorize(TEXTBOOK[name], otypes=[float])
    output, by_hand, by_autodiff = both_slopes(ACTIVATIONS[name], jnp.asarray(s))
    np.testing.assert_allclose(output, f(s), atol=1e-14)
    np.testing.assert_allclose(by_hand, (f(s + 1e-5) - f(s - 1e-5)) / 2e-5, atol=1e-9)
    np.testing.assert_allclose(by_hand, by_autodiff, atol=1e-15)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_extreme_scores_stay_finite(name, dtype):
    sizes = np.array([100, 1e4, jnp.finfo(dtype).max], dtype)
    results = both_slopes(ACTIVATIONS[name], jnp.concatenate([sizes, -sizes]), delta=8.0)
    assert all(result.dtype == dtype and jnp.isfinite(result).all() for result in results)
    np.testing.assert_allclose(results[1], results[2], atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "slope"),
    [
        (nnlab.ReLU(), 0),
        (nnlab.LeakyReLU(0.25), 0.25),
        (nnlab.ELU(0.5), 0.5),
        (nnlab.Softplus(), 0.5),
    ],
)
def test_slope_at_zero(layer, slope):
    _, by_hand, by_autodiff = both_slopes(layer, jnp.array([0.0, -0.0]))
    assert by_hand.tolist() == by_autodiff.tolist() == [slope, slope]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_nan_is_not_hidden(name):
    assert jnp.isnan(ACTIVATIONS[name].forward({}, jnp.array([jnp.nan]), None)[0])
