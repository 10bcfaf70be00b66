"""A network's forward pass, which records a tape, and its hand-written backward pass.

Both are the walk in layers/tree.py. This module adds what only a network knows: ties, frozen
layers, declared shapes, the batch's weights and edits.

Here e is one example's loss, and a layer's δ is ∂e/∂(its output). All arguments have already been
checked. `x` is an array, a `Padded` or a dict of them; the tape holds its values and masks apart.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params, nest
from nnlab.compilation.explicit_axes import call_with_auto_axes
from nnlab.compilation.programs import call_compiled, call_compiled_if_cached
from nnlab.layers.masks import zero_padding
from nnlab.layers.protocol import BackwardShapeError as BackwardShapeError
from nnlab.layers.protocol import Context, asks_for
from nnlab.layers.shapes import map_shapes
from nnlab.layers.tree import Cotangents as Cotangents
from nnlab.layers.tree import Tape as Tape
from nnlab.layers.tree import TapeEntry as TapeEntry
from nnlab.layers.tree import walk_backward, walk_forward
from nnlab.networks.batch import Batch
from nnlab.networks.layout import root_for
from nnlab.networks.nodes import Node, nodes_with_params, root_node
from nnlab.networks.padded import count_rows, masks_of, values_of
from nnlab.networks.weighting import layer_weights

if TYPE_CHECKING:
    from nnlab.networks.network import Network

# By path, what to add to a layer's input and to its output, with None in the place of tokens.
Perturbations: TypeAlias = Mapping[str, tuple[Any, Any]]
# By path, a function that returns the activation to use in place of the one that it is given.
Edits: TypeAlias = Mapping[str, Callable[[Any], Any]]


class OutputShapeError(ValueError):
    """A layer's `forward` returned another shape than its `init` declared."""


def run_pass(function: Callable[..., Any], params: Params, *args: Any) -> Any:
    """Call `function(params, *args)` for a public method, on arguments that it has checked.

    A user's layer, loss or edit may print or branch on values, so only shipped code is compiled.
    """
    return call_compiled_if_cached(functools.partial(call_with_auto_axes, function), params, *args)


def run_compiled(function: Callable[..., Any], params: Params, *args: Any) -> Any:
    """Like `run_pass`, but users' code is compiled too, as in `fit`."""
    return call_compiled(functools.partial(call_with_auto_axes, function), params, *args)


def forward_pass(
    root: Node,
    params: Params,
    x: Any,
    key: jax.Array | None = None,
    training: bool = False,
    *,
    weights: Any = None,
    perturbations: Perturbations | None = None,
    edits: Edits | None = None,
) -> Tape:
    """Run every layer, and record what each one received and computed.

    Args:
        root: The network's root node, for inputs shaped like `x`.
        params: The whole network's parameters.
        x: The inputs, (N, ...).
        key: A random key, which turns on noise and training mode, or None.
        training: Whether the layers are in training mode even if there is no key.
        weights: The batch's weights. Where they are 0, `BatchNorm` leaves the values out.
        perturbations: Arrays that are added to each layer's input and output. The gradient with
            respect to them, at zero, is how autodiff finds each layer's `dx` and `delta`.
        edits: Functions that replace activations. The tape is then of no use to `backward_pass`.

    Returns:
        The tape. `tape[""].output` is the network's output.
    """
    nodes, edits = {node.name: node for node in (*root.descendants(), root)}, edits or {}

    def enter(path: str, entry: TapeEntry) -> TapeEntry:
        node, context = nodes[path], entry.context
        if perturbations:
            x = _perturb(entry.x, perturbations[path][0])
            entry = entry._replace(x=zero_padding(x, context.mask))
        if node.frozen and node.layer.buffers:  # it uses its running statistics, as at inference
            entry, context = entry._replace(key=None), dataclasses.replace(context, training=False)
        if weights is not None and asks_for(node.layer, "counted"):
            context = dataclasses.replace(context, counted=layer_weights(root, path, weights) != 0)
        inner = zip(node.layer.inner_paths, node.inner_paths, strict=True)
        if own := tuple((name, edits[full]) for name, full in inner if full in edits):
            context = dataclasses.replace(context, edits=own)
        return entry._replace(params=node.layer_params(params), context=context)

    def leave(path: str, output: Any) -> Any:
        _check_output_shape(nodes[path], output, count_rows(x))
        if path in edits:
            output = edits[path](output)
        return _perturb(output, perturbations[path][1]) if perturbations else output

    context = Context(masks_of(x), training=training or key is not None)
    return walk_forward(root.layer, values_of(x), key, context, enter, leave)


def record_tape(net: "Network", params: Params, x: Any, key: jax.Array | None = None) -> Tape:
    """Run `forward_pass` on inputs that have no weights, at the sizes of `x`."""
    return forward_pass(root_for(net, x), params, x, key)


def record_batch(
    net: "Network", params: Params, batch: Batch, key: jax.Array | None, training: bool = False
) -> Tape:
    """Run `forward_pass` on a batch. Whatever computes a loss uses this, for the weights' sake."""
    root = root_for(net, batch.x)
    return forward_pass(root, params, batch.x, key, training, weights=batch.weights)


def network_output(
    net: "Network", params: Params, x: Any, key: jax.Array | None = None, edits: Edits | None = None
) -> Any:
    """Return what `net.apply` does, without checking the arguments or compiling."""
    return forward_pass(root_for(net, x), params, x, key, edits=edits)[""].output


def backward_pass(
    net: "Network", tape: Tape, cotangents: Cotangents
) -> tuple[Tape, dict[str, Params]]:
    """Run `walk_backward` on the network: it returns the tape with δ, and the summed gradients."""
    return walk_backward(root_node(net).layer, tape, cotangents)


def next_buffers(net: "Network", tape: Tape) -> Params:
    """Return the values of all the buffers after the training step that recorded `tape`."""
    buffers = {}
    for node in nodes_with_params(net):
        if node.layer.buffers:
            entry = tape[node.name]
            buffers[node.name] = {name: entry.params[name] for name in node.layer.buffers}
            if entry.context.training:
                updated = node.layer.next_buffers(entry.params, entry.cache)
                buffers[node.name] |= {k: v for k, v in updated.items() if not node.is_frozen(k)}
    return nest(buffers)


def strip_tape(root: Node, tape: Tape) -> Tape:
    """Return a copy of the tape that a function under `jit` or `grad` can return.

    The parameters are dropped, since the caller has them. So are the caches, which need not be
    arrays, except those of containers and of layers with buffers, which are read later.
    """
    stripped = collections.OrderedDict[str, TapeEntry]()  # JAX would sort a plain dict's keys
    for node in (*root.descendants(), root):
        entry = tape[node.name]
        cache = entry.cache if node.layer.buffers or node.children else None
        stripped[node.name] = entry._replace(params={}, cache=cache)
    return stripped


def zero_perturbations(root: Node, batch_size: int, dtype: Any) -> Perturbations:
    """Return zeros shaped like every layer's input and output, to pass to `forward_pass`."""

    def zeros(shape: tuple[int, ...], is_tokens: bool) -> jax.Array | None:
        return None if is_tokens else jnp.zeros((batch_size, *shape), dtype)

    return {
        node.name: (
            map_shapes(zeros, node.in_shape, node.in_tokens),
            map_shapes(zeros, node.out_shape, node.out_tokens),
        )
        for node in (*root.descendants(), root)
    }


def _perturb(x: Any, perturbation: Any) -> Any:
    return jax.tree.map(
        lambda array, zeros: array if zeros is None else array + zeros, x, perturbation
    )


def _check_output_shape(node: Node, output: Any, batch_size: int) -> None:
    actual = jax.tree.map(jnp.shape, output)
    if actual != (expected := map_shapes(lambda shape: (batch_size, *shape), node.out_shape)):
        raise OutputShapeError(
            f"{node.name}'s forward returned shape {actual}, but its init declared "
            f"{expected}; make the two agree"
        )
