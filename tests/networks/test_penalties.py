from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import problem

import nnlab

SIZES = np.float32([0, 1e-30, 1e-10, 0.3, 1, 3, 1e3, 1e4, 1e10, 1e20, 3e38])
WEIGHTS = np.concatenate([SIZES, -SIZES])


def exact_elimination(w, c):
    u = w / c
    return u**2 / (1 + u**2), 2 * u / (1 + u**2) ** 2 / c


@pytest.mark.parametrize(
    ("penalty", "exact"),
    [
        (nnlab.L1(1.0), lambda w: (abs(w), (w > 0) - (w < 0))),
        (nnlab.WeightElimination(1.0), lambda w: exact_elimination(w, 1)),
        (nnlab.WeightElimination(1.0, 1 / 64), lambda w: exact_elimination(w, Fraction(1, 64))),
        (nnlab.WeightElimination(1.0, 2.0**40), lambda w: exact_elimination(w, 2**40)),
    ],
)
def test_accurate_over_the_whole_float32_range_by_both_methods(penalty, exact):
    values, slopes = np.array([exact(Fraction(float(w))) for w in WEIGHTS], float).T
    close = {"rtol": 2e-6, "atol": 2e-38}  # below which float32 has no normal numbers
    for transform in (jax.vmap, lambda f: jax.jit(jax.vmap(f))):
        np.testing.assert_allclose(transform(penalty.value)(jnp.asarray(WEIGHTS)), values, **close)
        for gradient in (penalty.grad, jax.grad(penalty.value)):
            np.testing.assert_allclose(transform(gradient)(jnp.asarray(WEIGHTS)), slopes, **close)


def test_penalties_add_up_and_skip_biases():
    both = (nnlab.L1(0.1), nnlab.WeightElimination(0.2, scale=0.5))
    objective, params, x, y = problem([nnlab.Dense(3)], penalty=both)
    w = np.asarray(params["dense1"]["w"])
    extra = objective.value(params, x, y) - problem([nnlab.Dense(3)])[0].value(params, x, y)
    assert extra == pytest.approx(0.1 * abs(w).sum() + 0.2 * (w**2 / (0.25 + w**2)).sum(), rel=1e-5)
