"""New networks from parts of trained ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from nnlab._support import arguments
from nnlab._support.arrays import Params, nest
from nnlab.compilation.cache import LRUCache
from nnlab.networks.network import Network
from nnlab.networks.nodes import Node, nodes_by_path, root_node, top_level_nodes
from nnlab.networks.parameters import check_params

NetAndParams = tuple[Network, Params]

_networks = LRUCache(16)  # building one takes longer than `encode` takes to run it


def stack(front: NetAndParams, back: NetAndParams, freeze: bool = False) -> NetAndParams:
    """Join two networks and their parameters into one that runs `front` and then `back`.

    Args:
        front: A pair (net, params), such as `encoder` returns.
        back: A pair (net, params) whose input shape is the output shape of `front`.
        freeze: Whether training leaves the front's parameters unchanged. To fine-tune them later,
            use `dataclasses.replace(net, frozen=())` with the same parameters.

    Returns:
        The pair (net, params) of the joined network. Its layers are numbered anew from the front.

    Raises:
        ValueError: If the shapes do not meet, or `back` takes tokens.
    """
    for name, pair in (("front", front), ("back", back)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{name} must be a pair (net, params), got a {type(pair).__name__}")
        arguments.spec(f"{name}[0]", pair[0], Network, "nnlab.mlp((64, 32, 10))")
    if any(jax.tree.leaves(root_node(back[0]).in_tokens)):
        raise ValueError("back takes tokens, so nothing can come before it")
    if front[0].output_shape != back[0].input_shape:
        raise ValueError(
            f"front gives outputs of shape {front[0].output_shape} but back takes "
            f"{back[0].input_shape}; build back for that input"
        )
    if freeze:
        front = dataclasses.replace(front[0], frozen=list(root_node(front[0]).children)), front[1]
    return assemble([(net, params, top_level_nodes(net)) for net, params in (front, back)])


def assemble(parts: Sequence[tuple[Network, Params, Sequence[Node]]]) -> NetAndParams:
    """Chain the chosen nodes of each network into a new network, and rename their parameters.

    A tie is kept if both of its layers are chosen. Otherwise the layer gets its own copy of the
    weight.
    """
    nodes = [node for _, _, chosen in parts for node in chosen]
    plain = _chain(nodes)
    new_paths = iter(nodes_by_path(plain))
    result, ties, frozen = {}, [], []
    for net, params, chosen in parts:
        params = check_params(net, params)
        old_nodes = [node for outer in chosen for node in (*outer.descendants(), outer)]
        renamed = {node.name: next(new_paths) for node in old_nodes}
        for node in old_nodes:
            result[renamed[node.name]] = own = dict(node.layer_params(params))
            if node.tied_to in renamed:
                ties.append((renamed[node.name], renamed[node.tied_to]))
                del own["w"]
        for outer, dot, inner in (path.partition(".") for path in net.frozen):
            if outer in renamed:
                frozen.append(renamed[outer] + dot + inner)
    return _chain(nodes, tuple(ties), tuple(frozen)), nest(result)


def _chain(
    nodes: Sequence[Node], ties: tuple[Any, ...] = (), frozen: tuple[str, ...] = ()
) -> Network:
    """Build the network of these nodes' layers, or find it among those that were built last."""
    layers, in_shape = [node.layer for node in nodes], nodes[0].in_shape
    key = tuple(map(id, layers)), repr(in_shape), ties, frozen  # the network keeps the ids in use
    return _networks.get(key, lambda: (Network(layers, in_shape, ties=ties, frozen=frozen), 1))
