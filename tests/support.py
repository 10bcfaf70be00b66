"""Users' layers, right and wrong, and small problems that several tests share."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import nnlab


@dataclasses.dataclass(frozen=True)
class Gain(nnlab.Layer):
    """Right when both factors are 1."""

    grad_factor: float = 1.0
    delta_factor: float = 1.0

    def init(self, key, in_shape, dtype):
        return {"g": jnp.ones(in_shape, dtype)}, in_shape

    def forward(self, params, x, key):
        return x * params["g"][None], x

    def backward(self, params, cache, delta):
        grads = {"g": self.grad_factor * (cache * delta).sum(0)}
        return grads, self.delta_factor * delta * params["g"][None]


def problem(layers, inputs=4, loss=None, penalty=None, rows=6, dtype=jnp.float32, ties=()):
    """(objective, params, x, y), with no parameter at 0 or 1."""
    net = nnlab.Network(layers, inputs, ties)
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: jnp.asarray(np.asarray(leaf) + 0.1 * rng.standard_normal(leaf.shape), dtype),
        net.init(jax.random.key(0)),
    )
    x = rng.standard_normal((rows, *net.input_shape))
    y = rng.dirichlet(np.ones(net.output_shape[-1]), (rows, *net.output_shape[:-1]))
    return nnlab.Objective(net, loss or nnlab.SquaredError(), penalty), params, x, y


def assert_close(actual, expected, tolerance):
    """Leaf by leaf, relative to the leaf's largest element."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        assert abs(a - b).max() <= tolerance * abs(b).max()


def assert_same_bits(actual, expected):
    assert_close(actual, expected, 0)


def all_finite(tree):
    return all(np.isfinite(np.asarray(leaf, np.float64)).all() for leaf in jax.tree.leaves(tree))
