"""Building a network's tree of nodes: every path and shape, worked out without any arrays."""

import functools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params, named_leaves, nest
from nnlab.compilation.cache import LRUCache
from nnlab.layers.base import Layer
from nnlab.layers.containers import Container, Sequential, only_routes
from nnlab.layers.dense import Dense
from nnlab.layers.embedding import Embedding
from nnlab.layers.inheritance import is_shipped
from nnlab.layers.normalization import BatchNorm
from nnlab.layers.protocol import mask_after, match_mask
from nnlab.layers.reshape import Flatten, Reshape, Select
from nnlab.layers.shapes import Shapes, check_shapes, map_shapes
from nnlab.layers.tree import join_path, run_chains
from nnlab.networks.dataflow import list_entries, map_entries, propagate
from nnlab.networks.frozen import is_frozen
from nnlab.networks.nodes import Node, nodes_by_path, root_node
from nnlab.networks.padded import shapes_of

if TYPE_CHECKING:
    from nnlab.networks.network import Network

_resized_roots = LRUCache(64)


def build_tree(
    root: Container, input_shape: Shapes, ties: Mapping[str, str], frozen: Collection[str]
) -> Node:
    """Build the node of `root`, and those of all the layers inside it.

    Args:
        root: The container that holds the whole network.
        input_shape: The shape of one example, or a dict of shapes.
        ties: For the path of each tied layer, the path of the layer whose weight it uses.
        frozen: The paths of what is frozen, or patterns for them.

    Returns:
        The root node, whose name is "".

    Raises:
        ValueError: If a layer does not accept its input, or a tie is invalid.
    """
    # The cache lasts for this call only, because a layer's code may be edited between calls.
    inferred: dict[tuple[Layer, str], tuple[Params, Shapes]] = {}

    def build(path: str, layer: Layer, in_shape: Shapes, in_tokens: Any) -> Node:
        children: dict[str, Node] = {}

        # What flows along a chain here is a shape, and whether the values are still tokens.
        def build_child(name: str, child: Layer, given: tuple[Shapes, Any]) -> tuple[Shapes, Any]:
            children[name] = build(join_path(path, name), child, *given)
            return children[name].out_shape, children[name].out_tokens

        # This is outside the `try`, because a child's error has its own path.
        chain_outputs = run_chains(layer, (in_shape, in_tokens), build_child)
        try:
            if isinstance(layer, Container):
                out_shape, out_tokens = _join(layer, chain_outputs)
                used = Params()
                stored = nest({name: child.stored_shapes for name, child in children.items()})
            else:
                _check_input(layer, in_tokens)
                if (layer, repr(in_shape)) not in inferred:
                    inferred[layer, repr(in_shape)] = _infer_shapes(layer, in_shape)
                used, out_shape = inferred[layer, repr(in_shape)]
                no_tokens = map_shapes(lambda _: False, out_shape)
                out_tokens = in_tokens[layer.name] if isinstance(layer, Select) else no_tokens
                stored = {k: v for k, v in used.items() if k != "w" or path not in ties}
        except ValueError as error:
            raise ValueError(f"{path}, on inputs of shape {in_shape}: {error}") from error
        arrays = set(named_leaves(stored) if used and frozen else ())
        frozen_arrays = frozenset(name for name in arrays if is_frozen(f"{path}.{name}", frozen))
        return Node(
            name=path,
            layer=layer,
            in_shape=in_shape,
            out_shape=out_shape,
            stored_shapes=stored,
            used_shapes=used,
            in_tokens=in_tokens,
            out_tokens=out_tokens,
            frozen=is_frozen(path, frozen) or (bool(arrays) and frozen_arrays == arrays),
            frozen_arrays=frozen_arrays,
            tied_to=ties.get(path),
            children=children,
        )

    limits = _token_limits(root, input_shape)
    tree = build("", root, input_shape, map_entries(lambda limit: limit is not None, limits))
    if any(jax.tree.leaves(tree.out_tokens)):
        raise ValueError("the network would pass tokens on to its output; embed them first")
    _check_ties({node.name: node for node in tree.descendants()}, ties)
    return tree


def root_for(net: "Network", x: Any) -> Node:
    """Return the network's root node for the checked inputs `x`, or for their shapes."""
    return root_for_shape(net, shapes_of(x))


def root_for_shape(net: "Network", shape: Shapes) -> Node:
    """Return the network's root node for examples of `shape`.

    A network may be given sequences or images of other sizes than it was built for. The layers'
    shapes then differ too, so the tree is built again.

    Raises:
        ValueError: If a layer would need parameters of other shapes at this size.
    """
    if shape == net.input_shape:
        return root_node(net)
    return _resized_roots.get((root_node(net), repr(shape)), lambda: (_resize(net, shape), 1))


def _resize(net: "Network", shape: Shapes) -> Node:
    root = build_tree(Sequential(net.layers), shape, dict(net.ties), net.frozen)
    is_length = not isinstance(shape, dict) and shape[1:] == net.input_shape[1:]
    given, built = (
        f"{each[0]} steps" if is_length else f"examples of shape {each}"
        for each in (shape, net.input_shape)
    )
    for node in root.descendants():
        original = nodes_by_path(net)[node.name]
        stored, needed = original.used_shapes, node.used_shapes
        if not node.layer.accepts_shapes(stored, needed):
            raise ValueError(
                f"x has {given}, for which {node.name} would need parameters of "
                f"shapes {jax.tree.map(jnp.shape, needed)}. It has "
                f"{jax.tree.map(jnp.shape, stored)}, for {built}"
            )
        is_rearranged = node.in_shape != original.in_shape and node.out_shape == original.out_shape
        if isinstance(node.layer, Flatten | Reshape) and is_rearranged:
            raise ValueError(
                f"x has {given}, whose values {node.name} would put in other places than it does "
                f"for {built}; see whether two axes are swapped"
            )
    return root


def output_mask(node: Node, mask: Any) -> Any:
    """Return the mask of a node's output, given that of its input, without running any layer."""
    if mask is None:
        return None
    if not isinstance(node.layer, Container):
        return mask_after(node.name, node.layer, mask, node.in_shape, node.out_shape)
    masks = run_chains(node.layer, mask, lambda name, _, m: output_mask(node.children[name], m))
    return match_mask(node.name, node.layer._join_masks(masks), node.out_shape)


@functools.lru_cache(64)
def token_limits(root: Node) -> Any:
    """Return, laid out like the network's input, each one's vocabulary size, or None for floats."""
    return _token_limits(root.layer, root.in_shape)


def _token_limits(root: Layer, input_shape: Shapes) -> Any:
    """Follow each input through the layers that only route it, to those that take integers."""
    limits = map_entries(lambda _: set(), input_shape)

    def compute(path: str, layer: Layer, inputs: list[Any]) -> None:
        for _, found in list_entries(inputs[0]) if layer.takes_integers else ():
            if found is not None:
                found.add(layer.token_limit())

    propagate(root, limits, compute)
    return map_entries(lambda found: min(found, default=None), limits)


def _join(container: Container, chain_outputs: list[tuple[Shapes, Any]]) -> tuple[Shapes, Any]:
    """Return the shape of a container's output and whether it is tokens, given its chains'."""
    shapes, tokens = map(list, zip(*chain_outputs, strict=True))
    if only_routes(container):
        return container.joined_shape(shapes), container.join(tokens)
    if any(isinstance(shape, dict) for shape in shapes):
        raise ValueError(f"it cannot join dicts, and gets {shapes}; use Select in each branch")
    if any(tokens):
        raise ValueError("it would pass tokens on as numbers; embed them first")
    return container.joined_shape(shapes), False


def _check_input(layer: Layer, in_tokens: Any) -> None:
    if isinstance(layer, Select):
        return
    if isinstance(in_tokens, dict) and is_shipped(type(layer).forward):
        raise ValueError("it takes one array; put Select(name) before it")
    if layer.takes_integers and not all(jax.tree.leaves(in_tokens)):
        raise ValueError("it takes tokens, so no other layer can come before it but Select")
    if in_tokens is True and not layer.takes_integers:
        raise ValueError("the input is tokens, so this branch must begin with an Embedding too")


def _check_ties(nodes: Mapping[str, Node], ties: Mapping[str, str]) -> None:
    dense = {name for name, node in nodes.items() if isinstance(node.layer, Dense)}
    embeddings = {name for name, node in nodes.items() if isinstance(node.layer, Embedding)}
    for name, source in ties.items():
        if name not in dense or source not in dense | embeddings or source in ties:
            raise ValueError(
                f"ties pairs {name} with {source}, but a tie joins one of the dense layers "
                f"{sorted(dense)} to another, or to an embedding, with a weight of its own"
            )
        needed = nodes[name].used_shapes["w"].shape
        offered = nodes[source].used_shapes["w"].shape[::-1]
        if needed != offered:
            raise ValueError(f"ties gives {name} a weight of shape {offered}; it needs {needed}")


def _infer_shapes(layer: Layer, in_shape: Shapes) -> tuple[Params, Shapes]:
    """Run the layer's `init` abstractly, and return its parameters' shapes and its output's."""
    out_shapes = []  # `eval_shape` can only return arrays, so the shape leaves through this list

    def init() -> Params:
        params, out_shape = layer.init(jax.random.key(0), in_shape, jnp.float32)
        out_shapes.append(check_shapes("the output's shape", out_shape))
        return params or {}

    params = jax.eval_shape(init)
    are_floats = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(params))
    if not isinstance(params, dict) or not are_floats:
        raise ValueError(f"init must return a dict of floating-point arrays, got {params}")
    if missing := set(layer.buffers) - set(params):
        raise ValueError(f"it declares the buffers {sorted(missing)}, which init must return")
    if not layer.buffers and _contains_batch_norm(params):
        raise ValueError(
            "it holds a BatchNorm, whose running statistics training cannot update inside a "
            "custom layer; build it from Sequential, Residual and Parallel"
        )
    return params, out_shapes[0]


def _contains_batch_norm(params: Any) -> bool:
    """Return whether any dict in `params` has exactly the keys of a `BatchNorm`'s parameters."""
    names = {*BatchNorm._initial_values, *BatchNorm.buffers}

    def is_batch_norm(subtree: Any) -> bool:
        return isinstance(subtree, dict) and set(subtree) == names

    return any(map(is_batch_norm, jax.tree.leaves(params, is_batch_norm)))
