"""Each example's own gradient, and its norm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params, at_path
from nnlab.networks import sweep
from nnlab.networks.layout import Slot
from nnlab.networks.network import Network
from nnlab.networks.sweep import Sources, Visit, Visits


def gradients(net: Network, visits: Visits, sources: Sources) -> Params:
    """From a forward sweep and the δ that enter it, gradients with a leading axis of examples."""
    if not _keeps_rows_apart(net, visits):
        return _one_at_a_time(net, visits, sources, net.stored)
    visits, _ = sweep.backward(net.root, visits, sources)
    return net.stored({slot.name: _formed(slot, visits[slot.name]) for slot in net.leaves})


def norms(net: Network, visits: Visits, sources: Sources, with_frozen: bool = True) -> jax.Array:
    """‖gradient‖ for each example. Only tied layers, and those with no shorter way, form theirs."""
    counted = {slot.name for slot in net.leaves if with_frozen or not slot.frozen}

    def square(grads: dict[str, Params]) -> Any:
        stored = net.stored(grads)
        own = jax.tree.leaves([at_path(stored, name) for name in sorted(counted)])
        return sum((grad**2).sum() for grad in own)

    delta = sources[0][1]
    total, formed = jnp.zeros(len(delta), delta.dtype), {}
    if not _keeps_rows_apart(net, visits):
        return jnp.sqrt(total + _one_at_a_time(net, visits, sources, square))
    visits, _ = sweep.backward(net.root, visits, sources)
    tied = {name for pair in net.ties for name in pair}
    for slot in net.leaves:
        visit = visits[slot.name]
        squares = None if slot.name in tied else slot.layer.example_squares(visit.x, visit.delta)
        if squares is None:
            formed[slot.name] = _formed(slot, visit)
        elif slot.name in counted:
            total += squares
    return jnp.sqrt(total + jax.vmap(square)(formed) if formed else total)


def refuse_mixing(net: Network, visits: Visits) -> None:
    """An example has no gradient of its own where a layer declares that it mixes them."""
    for name, slot in net.slots.items():
        mixes = slot.layer.mixes_examples
        if mixes is True or (mixes == "in training" and visits[name].key is not None):
            remedy = "or freeze it" if mixes == "in training" else "or leave it out"
            raise ValueError(
                f"{name} mixes the examples of a batch, so none has a gradient of its own; use "
                f"LayerNorm in its place, {remedy}"
            )


def _keeps_rows_apart(net: Network, visits: Visits) -> bool:
    """Whether each layer with parameters can be run on one example alone."""
    if any(s.layer.mixes_examples is None for s in net.slots.values() if not s.children):
        return False
    return not any(visits[slot.name].key is not None and slot.uses_key for slot in net.leaves)


def _one_at_a_time(net: Network, visits: Visits, sources: Sources, keep: Callable[..., Any]) -> Any:
    """The slow way, which is right for any layer: the whole batch back, with one example's δ."""

    def one(row: jax.Array) -> Any:
        own = [(path, jnp.zeros_like(delta).at[row].set(delta[row])) for path, delta in sources]
        return keep(sweep.backward(net.root, visits, own)[1])

    return jax.lax.map(one, jnp.arange(len(sources[0][1])))


def _formed(slot: Slot, visit: Visit) -> Params:
    def gradient(x: jax.Array, delta: jax.Array) -> Params:
        alone = Visit(visit.params, None, x, *slot.layer.forward(visit.params, x, None))
        return sweep.backward_of(slot, alone, delta)[0]

    return jax.vmap(gradient)(visit.x[:, None], visit.delta[:, None])
