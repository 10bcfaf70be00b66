"""Each example's own gradient, and its norm."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params
from nnlab.layers.dense import Dense
from nnlab.networks.layout import Slot
from nnlab.networks.losses import Loss
from nnlab.networks.network import Network


def gradients(
    net: Network, loss: Loss, params: Params, x: jax.Array, y: jax.Array, key: jax.Array | None
) -> Params:
    """The gradients, with a leading axis of examples."""
    if not _keeps_rows_apart(net):
        return _one_at_a_time(net, loss, params, x, y, key, lambda grads: grads)
    layers = _inputs_and_deltas(net, loss, params, x, y, key)
    return net.stored({slot.name: _by_backward(slot, params, *seen) for slot, *seen in layers})


def norms(
    net: Network, loss: Loss, params: Params, x: jax.Array, y: jax.Array, key: jax.Array | None
) -> jax.Array:
    """‖gradient‖ for each example.

    A dense layer's gradient is the outer product of x and δ, so its square is ‖δ‖² (‖x‖² + 1).
    Other layers, and tied ones, form their gradients.
    """
    total, formed = jnp.zeros(len(x), x.dtype), {}
    if not _keeps_rows_apart(net):
        return jnp.sqrt(total + _one_at_a_time(net, loss, params, x, y, key, _square))
    tied = {name for pair in net.ties for name in pair}
    for slot, inputs, delta in _inputs_and_deltas(net, loss, params, x, y, key):
        if isinstance(slot.layer, Dense) and inputs.ndim == 2 and slot.name not in tied:
            total += (delta**2).sum(1) * ((inputs**2).sum(1) + int(slot.layer.bias))
        else:
            formed[slot.name] = _by_backward(slot, params, inputs, delta)
    return jnp.sqrt(total + jax.vmap(_square)(net.stored(formed)) if formed else total)


def _square(grads: Params) -> Any:
    return sum((grad**2).sum() for grad in jax.tree.leaves(grads))


def _keeps_rows_apart(net: Network) -> bool:
    """Shipped layers do. A user's may mix the examples of a batch, or draw noise for all."""
    methods = (method for layer in net.layers for method in (layer.forward, layer.backward))
    return all(method.__module__.startswith("nnlab.") for method in methods)


def _one_at_a_time(
    net: Network,
    loss: Loss,
    params: Params,
    x: jax.Array,
    y: jax.Array,
    key: jax.Array | None,
    keep: Callable[[Params], Any],
) -> Any:
    """The slow way, which is right for any layer: the whole batch back, with one example's δ."""
    outputs, caches = net.forward(params, x, key)
    delta = loss.delta(outputs[net.names[-1]], y)

    def one(row: jax.Array) -> Any:
        return keep(net.backward(params, caches, jnp.zeros_like(delta).at[row].set(delta[row]))[0])

    return jax.lax.map(one, jnp.arange(len(x)))


def _inputs_and_deltas(
    net: Network, loss: Loss, params: Params, x: jax.Array, y: jax.Array, key: jax.Array | None
) -> Iterator[tuple[Slot, jax.Array, jax.Array]]:
    """What each layer with parameters saw."""
    outputs, caches = net.forward(params, x, key)
    _, deltas = net.backward(params, caches, loss.delta(outputs[net.names[-1]], y))
    for slot, inputs in zip(net.slots, (x, *outputs.values()), strict=False):
        if slot.params or slot.tied_to:
            yield slot, inputs, deltas[slot.name]


def _by_backward(slot: Slot, params: Params, x: jax.Array, delta: jax.Array) -> Params:
    layer, own = slot.layer, slot.params_in(params)

    def gradient(x: jax.Array, delta: jax.Array) -> Params:
        return layer.backward(own, layer.forward(own, x, None)[1], delta)[0]

    return jax.vmap(gradient)(x[:, None], delta[:, None])
