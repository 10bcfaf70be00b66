"""Users' layers, right and wrong, and small problems that several tests share."""

import dataclasses
import linecache
import math

import jax
import jax.numpy as jnp
import numpy as np

import nnlab
from nnlab._support.arrays import nest
from nnlab.networks.nodes import nodes_with_params, root_node, token_limit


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


class Centring(nnlab.Layer):
    """It mixes the examples, and does not say so."""

    def forward(self, params, x, key):
        return x - x.mean(0, keepdims=True), None

    def backward(self, params, cache, delta):
        return {}, delta - delta.mean(0, keepdims=True)


def stacked(params, count):
    """A stack of different members near `params`, made in NumPy, which compiles nothing."""
    rng = np.random.default_rng(2)

    def stack(leaf):
        factors = rng.uniform(0.5, 1.5, (count, *leaf.shape))
        return (np.asarray(leaf) * factors).astype(leaf.dtype)

    return jax.tree.map(stack, params)


def problem(layers, inputs=4, loss=None, penalty=None, rows=6, dtype=jnp.float32, ties=()):
    """(objective, params, x, y), with no parameter at 0 or 1."""
    net = nnlab.Network(layers, inputs, ties)
    rng, draws = np.random.default_rng(0), np.random.default_rng(1)

    def start(node):
        """Shipped layers' in NumPy, since `init` compiles anew for each shape."""
        layer = node.layer
        if not type(layer).__module__.startswith("nnlab") or getattr(layer, "initializer", None):
            return layer.init(jax.random.key(0), node.in_shape, jnp.float32)[0]
        return {
            name: (spec.ndim > 1)
            * draws.uniform(-1.7, 1.7, spec.shape)
            / math.prod(spec.shape[:-1]) ** 0.5
            + (name in ("scale", "variance"))
            for name, spec in node.stored_shapes.items()
        }

    params = jax.tree.map(
        lambda leaf: jax.device_put(
            (np.asarray(leaf) + 0.1 * rng.standard_normal(leaf.shape)).astype(dtype)
        ),
        nest({node.name: start(node) for node in nodes_with_params(net)}),
    )
    x = rng.standard_normal((rows, *net.input_shape))
    x = rng.integers(token_limit(net), size=x.shape) if root_node(net).takes_tokens else x
    y = rng.dirichlet(np.ones(net.output_shape[-1]), (rows, *net.output_shape[:-1]))
    return nnlab.Objective(net, loss or nnlab.SquaredError(), penalty), params, x, y


def random_chain(rng, depth, leaves):
    """Every layer keeps a shape (T, 4), so any can follow any."""

    def chain():
        return random_chain(rng, depth - 1, leaves)

    containers = [
        lambda: [nnlab.Sequential(chain())],
        lambda: [nnlab.Residual(chain())],
        lambda: [nnlab.Residual(chain(), chain())],
        lambda: [nnlab.Parallel([chain(), chain(), []], rng.choice(["sum", "product"]))],
        lambda: [nnlab.Parallel([chain(), []]), nnlab.Dense(4)],
    ]
    if not depth:
        return [next(leaves)]
    return [*containers[rng.integers(5)](), *[next(leaves)] * rng.integers(2)]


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


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def with_rule(forward, backward, name="ruled"):
    """`forward` of one argument, with backward(x, cotangent) as its custom rule."""

    def function(x):
        return forward(x)

    function.__name__ = function.__qualname__ = name
    ruled = jax.custom_vjp(function)
    ruled.defvjp(lambda x: (forward(x), x), lambda x, dy: (backward(x, dy),))
    return ruled


def source_of(place):
    """The text of the line that an origin, or its `defined_at`, points at."""
    return linecache.getline(place.file, place.line)
