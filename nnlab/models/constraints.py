"""Pruning, and optax transformations that make weights exactly zero or keep them bounded.

Like the penalties, they leave biases and frozen layers alone.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnlab._support import arguments
from nnlab._support.arrays import Params, nest, replace_leaves, widen_to_float32
from nnlab.layers.embedding import Embedding, Positions
from nnlab.networks.network import Network
from nnlab.networks.nodes import nodes_with_params
from nnlab.networks.parameters import check_params, map_weights, select_weights


def proximal_l1(
    net: Network, strength: float, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    """Make an optax transformation that soft-thresholds the weights after each step.

    Each weight moves towards 0 by `learning_rate * strength`, and stops at 0. Chain this after the
    optimiser, and put no `L1` in the objective. After `optax.sgd` it minimises the objective plus
    strength · Σ|w|. After Adam it is a decoupled decay.

    Args:
        net: The network. Its biases and frozen layers are left alone.
        strength: The coefficient of the L1 penalty.
        learning_rate: The optimiser's own learning rate or schedule.

    Returns:
        A transformation for `optax.chain(optimizer, ...)`.
    """
    strength = arguments.number("strength", strength)
    if not callable(learning_rate):
        learning_rate = optax.constant_schedule(arguments.number("learning_rate", learning_rate))

    def shrink(w: jax.Array, count: jax.Array, is_embedding: bool) -> jax.Array:
        threshold = jnp.asarray(strength * learning_rate(count), w.dtype)
        return w - jnp.clip(w, -threshold, threshold)

    return _projection(net, shrink)


def max_norm(net: Network, limit: float) -> optax.GradientTransformation:
    """Make an optax transformation that bounds the norm of each unit's incoming weights.

    After each step, weights whose norm exceeds `limit` are scaled down to it. In an `Embedding` and
    in `Positions`, the bound applies to each row.

    Args:
        net: The network. Its biases and frozen layers are left alone.
        limit: The largest L2 norm that is allowed.

    Returns:
        A transformation for `optax.chain(optimizer, ...)`.
    """
    limit = arguments.positive("limit", limit)

    def bound(w: jax.Array, count: jax.Array, is_embedding: bool) -> jax.Array:
        axes = 1 if is_embedding else tuple(range(w.ndim - 1))
        wide = widen_to_float32(w)  # in float16, the square of 256 overflows
        norms = jnp.sqrt((wide * wide).sum(axes, keepdims=True))
        return (wide * (limit / jnp.maximum(norms, limit))).astype(w.dtype)

    return _projection(net, bound)


def keep_zeros(net: Network) -> optax.GradientTransformation:
    """Make an optax transformation that keeps at 0 the weights that are 0 when training starts.

    Use it to retrain a network after `prune`.

    Args:
        net: The network. Its biases and frozen layers are left alone.

    Returns:
        A transformation for `optax.chain(optimizer, ...)`.
    """
    _check_net(net)

    def init(params: Params) -> Params:
        return jax.tree.map(lambda w: w == 0, params)

    def update(updates: Params, is_zero: Params, params: Any = None) -> tuple[Params, Params]:
        return map_weights(net, lambda u, zero: jnp.where(zero, 0, u), updates, is_zero), is_zero

    return optax.GradientTransformation(init, update)


def prune(net: Network, params: Params, share: float) -> Params:
    """Set the weights of smallest magnitude to 0, with one threshold for all layers.

    Args:
        net: The network. Its biases and frozen layers are left alone.
        params: The network's parameters.
        share: The fraction of the weights to set to 0, from 0 to 1.

    Returns:
        New parameters, shaped like `params`.

    Examples:
        >>> import nnlab
        >>> net = nnlab.mlp((2, 2), bias=False)
        >>> prune(net, {"dense1": {"w": [[1.0, -4.0], [3.0, -2.0]]}}, 0.5)["dense1"]["w"].tolist()
        [[0.0, -4.0], [3.0, 0.0]]
    """
    if arguments.number("share", share) > 1:
        raise ValueError(f"share must be from 0 to 1, got {share}")
    params, magnitudes = _params_and_magnitudes(net, params)
    is_pruned = _are_smallest(magnitudes, round(share * len(magnitudes)))
    ends = np.cumsum([w.size for w in jax.tree.leaves(select_weights(net, params))])
    masks = iter(np.split(is_pruned, ends))
    return map_weights(net, lambda w: jnp.where(next(masks).reshape(w.shape), 0, w), params)


def _are_smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Mark the `count` smallest values. Of equal ones, the first are marked."""
    values = np.where(np.isnan(values), np.inf, values)
    threshold = np.partition(values, count - 1)[count - 1] if count else -np.inf
    marked = values < threshold
    marked[np.flatnonzero(values == threshold)[: count - marked.sum()]] = True
    return marked


def sparsity(net: Network, params: Params, below: float = 0.0) -> float:
    """Measure the fraction of the weights that are 0.

    Args:
        net: The network. Its biases and frozen layers are not counted.
        params: The network's parameters.
        below: Weights of at most this magnitude count as 0.

    Returns:
        A fraction from 0 to 1.
    """
    _, magnitudes = _params_and_magnitudes(net, params)
    return float(np.mean(magnitudes <= arguments.number("below", below)))


def _check_net(net: Network) -> None:
    arguments.spec("net", net, Network, "nnlab.mlp((64, 32, 10))")


def _params_and_magnitudes(net: Network, params: Params) -> tuple[Params, np.ndarray]:
    """Return the checked parameters, and the magnitudes of all their weights as one vector."""
    _check_net(net)
    params = check_params(net, params)
    if not (weights := jax.tree.leaves(select_weights(net, params))):
        raise ValueError("net has no weights outside its frozen layers")
    return params, abs(np.concatenate([np.ravel(w) for w in weights]))


def _projection(
    net: Network, project: Callable[[jax.Array, jax.Array, bool], jax.Array]
) -> optax.GradientTransformation:
    """Make a transformation that changes the updates so that the new weights are projected.

    `project(w, count, is_embedding)` gets a weight after the optimiser's update, the number of
    steps so far, and whether the weight belongs to an `Embedding` or to `Positions`.
    """
    _check_net(net)
    embeddings = nest(
        {
            node.name: {"w": True}
            for node in nodes_with_params(net)
            if isinstance(node.layer, Embedding | Positions)
        }
    )
    are_embeddings = replace_leaves(jax.tree.map(lambda _: False, net.shapes), embeddings)

    def update(
        updates: Params, count: jax.Array, params: Params | None = None
    ) -> tuple[Params, jax.Array]:
        if params is None:
            raise ValueError(
                "this transformation needs the parameters: update(grads, state, params)"
            )
        projected = map_weights(
            net,
            lambda u, w, is_embedding: project(w + u, count, is_embedding) - w,
            updates,
            params,
            are_embeddings,
        )
        return projected, optax.safe_increment(count)

    return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)
