"""Each example's own gradient, and its norm, from a sweep's inputs and δ."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from nnlab.arrays import Params
from nnlab.layers.dense import Dense
from nnlab.layout import Slot
from nnlab.network import Network

Sweep = tuple[Slot, jax.Array, jax.Array | None, jax.Array]  # a layer, its input, key and δ


def sweeps(
    net: Network, x: jax.Array, key: jax.Array | None, outputs: Params, deltas: Params
) -> Iterator[Sweep]:
    """What each layer with parameters saw."""
    inputs = (x, *(outputs[name] for name in net.names[:-1]))
    for slot, layer_input, layer_key in zip(net.slots, inputs, net.layer_keys(key), strict=True):
        if slot.params or slot.tied_to:
            yield slot, layer_input, layer_key, deltas[slot.name]


def gradients(net: Network, params: Params, layers: list[Sweep]) -> Params:
    """The gradients of `layers`, with a leading axis of examples."""
    return net.stored({sweep[0].name: _by_backward(params, *sweep) for sweep in layers})


def squared_norms(net: Network, params: Params, layers: list[Sweep]) -> Any:
    """‖gradient‖² for each example.

    A dense layer's gradient is the outer product of x and δ, so its square is ‖δ‖² (‖x‖² + 1).
    Other layers, and tied ones, form their gradients.
    """
    tied = {name for pair in net.ties for name in pair}
    total: Any = 0
    others = []
    for sweep in layers:
        slot, x, _, delta = sweep
        if type(slot.layer) is Dense and x.ndim == 2 and slot.name not in tied:
            total += (delta**2).sum(1) * ((x**2).sum(1) + int(slot.layer.bias))
        else:
            others.append(sweep)
    grads = jax.tree.leaves(gradients(net, params, others))
    return sum(((grad**2).reshape(len(grad), -1).sum(1) for grad in grads), total)


def _by_backward(
    params: Params, slot: Slot, x: jax.Array, key: jax.Array | None, delta: jax.Array
) -> Params:
    layer, own = slot.layer, slot.params_in(params)

    def gradient(x: jax.Array, delta: jax.Array) -> Params:
        return layer.backward(own, layer.forward(own, x, key)[1], delta)[0]

    if key is None or not slot.is_random:
        return jax.vmap(gradient)(x[:, None], delta[:, None])
    # The noise is drawn for the whole batch, so run the whole batch with one example's δ.
    return jax.lax.map(
        lambda row: gradient(x, jnp.zeros_like(delta).at[row].set(delta[row])), jnp.arange(len(x))
    )
