"""Forward passes on a block of rows at a time, with the noise that the whole batch would get."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params
from nnlab.curvature import blocks
from nnlab.layers.noise import Noise
from nnlab.layers.protocol import call_forward
from nnlab.networks.batch import Batch
from nnlab.networks.layout import root_for
from nnlab.networks.network import Network
from nnlab.networks.nodes import all_layers_declare_mixing, nodes_by_path
from nnlab.networks.objective import Key
from nnlab.networks.padded import count_rows
from nnlab.networks.passes import Tape, forward_pass, record_batch

# The gain and the offset of each `Noise` layer, by its path. Both are shaped like its input.
Draws: TypeAlias = dict[str, tuple[jax.Array, jax.Array]]


def map_tapes(
    function: Callable[[Batch, Tape], Any], net: Network, params: Params, batch: Batch, key: Key
) -> Any:
    """Like `map_blocks`, but call `function(block, the tape of its forward pass)`.

    The batch stays whole if a layer may mix the examples, or if it is random and not a `Noise`.
    """
    size = blocks.block_capacity(blocks.elements_per_example(net, batch.x))
    can_split = size < count_rows(batch) and all_layers_declare_mixing(net)
    if not can_split or (draws := _draw_noise(net, params, batch, key)) is None:
        return function(batch, record_batch(net, params, batch, key))

    def of_block(rows: tuple[Batch, Draws]) -> Any:
        block, own = rows
        return function(block, _record_with_noise(net, params, block, own, key is not None))

    return blocks.map_blocks(of_block, (batch, draws), size)


def _draw_noise(net: Network, params: Params, batch: Batch, key: Key) -> Draws | None:
    """Return the noise of a forward pass with `key`, or None if another kind of layer needs it."""
    if key is None:
        return {}
    tape = record_batch(net, params, batch, key)  # of which `jit` computes only the keys and masks
    draws, others = {}, {}
    for path, node in nodes_by_path(net).items():
        entry = tape[path]
        if type(node.layer).forward is Noise.forward:
            zeros = jnp.zeros_like(entry.x)
            offset, gain = call_forward(node.layer, {}, zeros, entry.key, entry.context)
            draws[path] = zeros + gain, offset
        elif entry.key is not None and not node.children:
            others[node.layer, repr(node.in_shape)] = node  # `uses_key` is slow, so ask it once
    return None if any(node.uses_key for node in others.values()) else draws


def _record_with_noise(
    net: Network, params: Params, batch: Batch, draws: Draws, training: bool
) -> Tape:
    """Run the network without a key, and apply `draws` where the noise layers would."""

    def add_noise(gain: jax.Array, offset: jax.Array, x: jax.Array) -> jax.Array:
        return x * gain + offset

    edits = {path: functools.partial(add_noise, *pair) for path, pair in draws.items()}
    root = root_for(net, batch.x)
    tape = forward_pass(root, params, batch.x, None, training, weights=batch.weights, edits=edits)
    return tape | {path: tape[path]._replace(cache=gain) for path, (gain, _) in draws.items()}
