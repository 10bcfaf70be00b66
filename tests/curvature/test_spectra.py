import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from support import problem

import nnlab
from nnlab import curvature

SIZE = 60
SPECTRA = {
    "spread": np.linspace(-1, 1, SIZE) ** 3,
    "repeated": np.r_[5.0, 5, 5, 2, 2, np.linspace(-9, 1, SIZE - 5)],
    "low rank": np.r_[3.0, 1, np.zeros(SIZE - 2)],
    "negative": -np.geomspace(1, 30, SIZE),
    "identity": np.full(SIZE, 2.0),
    "zero": np.zeros(SIZE),
}


def operator_with(values):
    vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
    matrix = jnp.asarray(vectors * values @ vectors.T)
    return lambda tree: {"v": matrix @ tree["v"]}


@pytest.mark.parametrize("name", SPECTRA)
def test_known_spectra(name, key):
    values, like = np.sort(SPECTRA[name])[::-1], {"v": np.zeros(SIZE, np.float32)}
    operator, scale = operator_with(values), abs(values).max()
    found = curvature.eigenvalues(operator, like, 6)
    np.testing.assert_allclose(found, values[:6], rtol=0, atol=1e-5 * scale)
    grid, density = map(np.asarray, curvature.spectral_density(operator, like, key, probes=64))
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    assert np.trapezoid(grid * density, grid) == pytest.approx(
        values.mean(), abs=0.03 * scale + 1e-6
    )
    assert grid[0] < values[-1] <= values[0] < grid[-1]


def test_small_eigenvalues_beside_one_far_larger():
    values = jnp.array([1000, 0.2, 0.6, 0.4, 0.3, 0.7])
    found = curvature.eigenvalues(lambda v: values * v, values, len(values))
    np.testing.assert_allclose(found, np.sort(values)[::-1], rtol=0, atol=0.01)


def test_all_the_eigenvalues_of_a_hessian_under_jit(x64):
    layers = [nnlab.Dense(3), nnlab.Tanh(), nnlab.Dense(2)]
    objective, params, x, y = problem(layers, dtype=jnp.float64)
    point, unflatten = ravel_pytree(params)
    matrix = jax.jit(jax.hessian(lambda point: objective.value(unflatten(point), x, y)))(point)
    operator = curvature.hessian(objective, params, (x, y))
    found = jax.jit(lambda operator: curvature.eigenvalues(operator, params, len(point)))(operator)
    np.testing.assert_allclose(found, np.linalg.eigvalsh(matrix)[::-1], rtol=0, atol=1e-10)


def test_an_operator_that_is_not_symmetric_or_too_small_is_refused():
    with pytest.raises(ValueError, match="did not converge"):
        curvature.eigenvalues(lambda v: jnp.cumsum(v), np.zeros(SIZE, np.float32), 1)
    with pytest.raises(ValueError, match="did not converge"):  # its squares round to 0
        curvature.eigenvalues(operator_with(1e-25 * SPECTRA["spread"]), {"v": np.zeros(SIZE)}, 1)
    with pytest.raises(ValueError, match="has only 3 eigenvalues"):
        curvature.eigenvalues(lambda v: v, np.zeros(3), 4)
