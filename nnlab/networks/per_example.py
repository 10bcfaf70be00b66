"""Each example's own gradient, and its norm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params
from nnlab.networks import sweep
from nnlab.networks.layout import Slot
from nnlab.networks.network import Network
from nnlab.networks.sweep import Visit, Visits


def gradients(net: Network, visits: Visits) -> Params:
    """From the visits of a sweep, the gradients with a leading axis of examples."""
    if not _keeps_rows_apart(net, visits):
        return _one_at_a_time(net, visits, lambda grads: grads)
    return net.stored({slot.name: _formed(slot, visits[slot.name]) for slot in net.leaves})


def norms(net: Network, visits: Visits) -> jax.Array:
    """‖gradient‖ for each example. Only tied layers, and those with no shorter way, form theirs."""
    output = visits[""].output
    total, formed = jnp.zeros(len(output), output.dtype), {}
    if not _keeps_rows_apart(net, visits):
        return jnp.sqrt(total + _one_at_a_time(net, visits, _square))
    tied = {name for pair in net.ties for name in pair}
    for slot in net.leaves:
        visit = visits[slot.name]
        squares = None if slot.name in tied else slot.layer.example_squares(visit.x, visit.delta)
        if squares is None:
            formed[slot.name] = _formed(slot, visit)
        else:
            total += squares
    return jnp.sqrt(total + jax.vmap(_square)(net.stored(formed)) if formed else total)


def refuse_mixing(net: Network, visits: Visits) -> None:
    """An example has no gradient of its own where a layer declares that it mixes them."""
    for name, slot in net.slots.items():
        mixes = slot.layer.mixes_examples
        if mixes is True or (mixes == "in training" and visits[name].key is not None):
            remedy = "freeze it, or pass no key" if mixes == "in training" else "leave it out"
            raise ValueError(
                f"{name} mixes the examples of a batch, so none has a gradient of its own; use "
                f"LayerNorm in its place, {remedy}"
            )


def _square(grads: Params) -> Any:
    return sum((grad**2).sum() for grad in jax.tree.leaves(grads))


def _keeps_rows_apart(net: Network, visits: Visits) -> bool:
    """Whether each layer with parameters can be run on one example alone."""
    refuse_mixing(net, visits)
    if any(s.layer.mixes_examples is None for s in net.slots.values() if not s.children):
        return False
    return not any(visits[slot.name].key is not None and slot.uses_key for slot in net.leaves)


def _one_at_a_time(net: Network, visits: Visits, keep: Callable[[Params], Any]) -> Any:
    """The slow way, which is right for any layer: the whole batch back, with one example's δ."""
    delta = visits[""].delta

    def one(row: jax.Array) -> Any:
        own = jnp.zeros_like(delta).at[row].set(delta[row])
        return keep(net.stored(sweep.backward(net.root, visits, own)[1]))

    return jax.lax.map(one, jnp.arange(len(delta)))


def _formed(slot: Slot, visit: Visit) -> Params:
    def gradient(x: jax.Array, delta: jax.Array) -> Params:
        alone = Visit(visit.params, None, x, *slot.layer.forward(visit.params, x, None))
        return sweep.backward_of(slot, alone, delta)[0]

    return jax.vmap(gradient)(visit.x[:, None], visit.delta[:, None])
