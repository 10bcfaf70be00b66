"""The one walk through a network: forward, then the δ recursion, with a visit for each layer."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params
from nnlab.layers.containers import Container
from nnlab.networks.layout import Slot


class Visit(NamedTuple):
    """What one layer saw and made. The δ are each example's, and `backward` fills them in."""

    params: Params
    key: jax.Array | None
    x: Any
    output: Any
    cache: Any
    """A container's is the outputs of its chains."""
    delta: Any = None
    """∂e/∂output."""
    handed_back: Any = None
    """∂e/∂x through this layer; None for tokens."""


Visits: TypeAlias = dict[str, Visit]  # by path, in the order of the outputs; "" is the whole
Sources: TypeAlias = list[tuple[str, jax.Array]]  # paths, each with a δ that enters at its output


class BackwardShapeError(ValueError):
    """A layer's `backward` returned something of the wrong shape."""


def forward(
    root: Slot,
    params: Params,
    x: jax.Array,
    key: jax.Array | None,
    training: bool = False,
    nudges: Mapping[str, tuple[Any, Any]] | None = None,
) -> Visits:
    """The forward sweep. With `training` and no key, layers with buffers train and noise is off.

    `nudges` are added to each layer's input and output. Differentiating by them, at zero, gives
    autodiff's δ.
    """
    visits: Visits = {}

    def visit(slot: Slot, x: jax.Array, key: jax.Array | None) -> jax.Array:
        layer, own = slot.layer, slot.params_in(params)
        before, after = nudges[slot.name] if nudges else (None, None)
        x = x if before is None else x + before
        if isinstance(layer, Container):
            keys = layer.keys(key)
            cache = layer.through(x, lambda name, _, x: visit(slot.children[name], x, keys[name]))
            output = layer.join(cache)
        else:
            if layer.buffers:  # a frozen layer goes by its buffers, as at inference
                key = jax.random.key(0) if training and key is None else key
                key = None if slot.frozen else key
            output, cache = layer.forward(own, x, key)
            _check_forward(slot, output, len(x))
        output = output if after is None else output + after
        visits[slot.name] = Visit(own, key, x, output, cache)
        return output

    visit(root, x, key)
    return visits


def backward(root: Slot, visits: Visits, sources: Sources) -> tuple[Visits, dict[str, Params]]:
    """The δ recursion. The `sources` put δ in: the first at the output, and others on the way.

    Returns the visits with their δ, and by path each leaf's gradients, summed over the batch.
    """
    visits, grads = dict(visits), {}

    def visit(slot: Slot, delta: jax.Array) -> Any:
        layer, seen = slot.layer, visits[slot.name]
        delta = sum((more for path, more in sources[1:] if path == slot.name), delta)
        if isinstance(layer, Container):
            handed_back = layer.back(
                seen.cache, delta, lambda name, _, delta: visit(slot.children[name], delta)
            )
        else:
            grads[slot.name], handed_back = backward_of(slot, seen, delta)
        visits[slot.name] = seen._replace(delta=delta, handed_back=handed_back)
        return handed_back

    visit(root, sources[0][1])
    return visits, grads


def backward_of(slot: Slot, visit: Visit, delta: jax.Array) -> tuple[Params, Any]:
    """One leaf's rule, with its results checked. Its buffers get a gradient of 0."""
    grads, handed_back = slot.layer.backward(visit.params, visit.cache, delta)
    grads = slot.trained_in(grads) if isinstance(grads, dict) else grads or {}
    found = grads, None if slot.takes_tokens else handed_back
    expected = slot.trained_in(visit.params), None if slot.takes_tokens else visit.x
    try:  # a result of the wrong shape would otherwise broadcast in silence
        chex.assert_trees_all_equal_shapes(found, expected)
    except (AssertionError, AttributeError, ValueError) as error:
        found, expected = jax.tree.map(jnp.shape, (found, expected))
        raise BackwardShapeError(
            f"{slot.name}'s backward returned shapes {found} but must return {expected}: the "
            "gradients summed over the batch, then a δ shaped like the layer's input"
        ) from error
    return grads | {k: jnp.zeros_like(visit.params[k]) for k in slot.layer.buffers}, found[1]


def arrays_of(root: Slot, visits: Visits) -> Visits:
    """`visits`, in order, without what a transformed function should not return.

    That is the parameters, and the caches, which may hold anything. Containers and layers with
    buffers keep theirs.
    """
    kept = collections.OrderedDict[str, Visit]()
    for slot in (*root.below(), root):
        visit, keeps = visits[slot.name], slot.layer.buffers or slot.children
        kept[slot.name] = visit._replace(params={}, cache=visit.cache if keeps else None)
    return kept


def zero_nudges(root: Slot, rows: int, dtype: Any) -> dict[str, tuple[Any, Any]]:
    """For `forward`."""
    return {
        slot.name: (
            None if slot.takes_tokens else jnp.zeros((rows, *slot.in_shape), dtype),
            jnp.zeros((rows, *slot.out_shape), dtype),
        )
        for slot in (*root.below(), root)
    }


def _check_forward(slot: Slot, output: jax.Array, rows: int) -> None:
    if output.shape != (expected := (rows, *slot.out_shape)):
        raise ValueError(
            f"{slot.name}'s forward returned shape {output.shape}, but by its init that should be "
            f"{expected}; make the two agree"
        )
