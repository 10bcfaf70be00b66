"""The tree of a network's layers: one `Node` for each layer, and functions that look nodes up."""

import dataclasses
import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax

from nnlab._support.arrays import Params, at_path
from nnlab.compilation.programs import Computation, trace_program
from nnlab.layers.base import Layer
from nnlab.layers.containers import Container
from nnlab.layers.protocol import Context, call_forward
from nnlab.layers.reshape import Flatten, Reshape
from nnlab.layers.shapes import Shapes, list_shapes, map_shapes

if TYPE_CHECKING:
    from nnlab.networks.network import Network


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A layer at its place in a network. It holds shapes, never arrays.

    Attributes:
        name: The layer's path, such as "residual2.dense1". The root's is "".
        layer: The layer itself.
        in_shape: The shape of one example's input, or a dict of shapes.
        out_shape: The shape of one example's output, or a dict of shapes.
        stored_shapes: A `jax.ShapeDtypeStruct` for each parameter that is stored under `name`.
            For a container, these are the parameters of all the layers inside it.
        used_shapes: The same for the parameters that the layer's `forward` receives: the stored
            ones and a tied weight. It is empty for a container.
        in_tokens: Whether the input is integer tokens, which have no gradient. For a dict of
            inputs, it is a dict of such flags.
        out_tokens: The same for the output, since `Select` and containers can hand tokens on.
        frozen: Whether the whole layer is frozen, on its own or with something around it.
        frozen_arrays: The dotted names of the layer's stored arrays that are frozen.
        tied_to: The path of the layer whose transposed weight this one uses, if any.
        children: For a container, the nodes directly inside it, by their path from here.
    """

    name: str
    layer: Layer
    in_shape: Shapes
    out_shape: Shapes
    stored_shapes: Params
    used_shapes: Params
    in_tokens: Any
    out_tokens: Any
    frozen: bool
    frozen_arrays: frozenset[str]
    tied_to: str | None = None
    children: Mapping[str, "Node"] = dataclasses.field(default_factory=dict)

    def descendants(self, parents_first: bool = False) -> Iterator["Node"]:
        """Yield the nodes inside this one, at any depth, from the input to the output.

        A container comes after its contents, as its output does, unless `parents_first`.
        """
        for child in self.children.values():
            inner = child.descendants(parents_first)
            yield from (child, *inner) if parents_first else (*inner, child)

    @property
    def takes_tokens(self) -> bool:
        """Whether all of the input is tokens, so that the layer has no ∂e/∂x."""
        return all(jax.tree.leaves(self.in_tokens))

    @property
    def inner_paths(self) -> list[str]:
        """The full paths of the activations inside the layer, such as "attention1.pattern"."""
        return [f"{self.name}.{name}" for name in self.layer.inner_paths]

    def is_frozen(self, array: str) -> bool:
        """Return whether the layer's array of this dotted name is frozen."""
        return array in self.frozen_arrays

    @property
    def size(self) -> int:
        """The number of stored parameters."""
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.stored_shapes))

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds in one example's forward pass, for a layer that is not a container.

        Unless the layer declares a count, each weight is taken to be used once at each position.
        """
        if (declared := self.layer.multiply_adds(self.in_shape)) is not None:
            return declared
        weights = jax.tree.leaves(self.select_weights(self.used_shapes))
        # A layer that drops an axis, as a recurrent one may, still works at every input position.
        shapes = list_shapes(self.out_shape)[0], list_shapes(self.in_shape)[0]
        positions = math.prod(shapes[len(shapes[0]) != len(shapes[1])][:-1])
        return sum(math.prod(w.shape) for w in weights) * positions

    @property
    def uses_key(self) -> bool:
        """Whether the layer computes something different in training than at inference."""
        if isinstance(self.layer, Container):
            return any(child.uses_key for child in self.children.values())

        def example(shape: tuple[int, ...], is_tokens: bool) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((2, *shape), "int32" if is_tokens else "float32")

        def computation(key: jax.Array | None) -> Computation:
            return trace_program(
                lambda p, x: call_forward(self.layer, p, x, key, Context())[0],
                self.used_shapes,
                map_shapes(example, self.in_shape, self.in_tokens),
            ).computation

        # Equal programs share one `Computation` object.
        return computation(jax.random.key(0)) is not computation(None)

    @property
    def is_noise(self) -> bool:
        """Whether the layer is random in training and has no parameters, as dropout is."""
        return not self.stored_shapes and self.uses_key

    def layer_params(self, params: Params) -> Params:
        """Pick what the layer's `forward` receives out of the whole network's `params`."""
        own = at_path(params, self.name) if self.used_shapes else {}
        if self.tied_to:
            return own | {"w": at_path(params, self.tied_to)["w"].T}
        return own

    def without_buffers(self, layer_params: Params) -> Params:
        """Return this layer's parameters, or their gradients, without its buffers."""
        return {k: value for k, value in layer_params.items() if k not in self.layer.buffers}

    def select_weights(self, layer_params: Params) -> Params:
        """Return this layer's parameters without its buffers and biases.

        A bias inside a nested dict is replaced by None, which is an empty pytree.
        """

        def none_if_bias(path: tuple[object, ...], leaf: object) -> object:
            names = (jax.tree_util.keystr((part,), simple=True) for part in path)
            return leaf if set(self.layer.biases).isdisjoint(names) else None

        weights = jax.tree.map_with_path(none_if_bias, self.without_buffers(layer_params))
        return {name: value for name, value in weights.items() if value is not None}


def root_node(net: "Network") -> Node:
    """Return the node of the `Sequential` that holds all of the network's layers."""
    return net._root


def nodes_by_path(net: "Network") -> dict[str, Node]:
    """Return every node but the root, in the order in which their outputs are computed."""
    return net._nodes


def top_level_nodes(net: "Network") -> list[Node]:
    """Return the nodes of `net.layers`, without the nodes inside containers."""
    return list(net._root.children.values())


def nodes_with_params(net: "Network") -> list[Node]:
    """Return the nodes of the layers that have parameters. Containers are left out."""
    return [node for node in net._nodes.values() if node.used_shapes]


def reads_sequences(net: "Network") -> bool:
    """Return whether an example's first axis is time, whose length may vary between calls."""
    return any(node.layer.reads_sequences for node in net._nodes.values())


def takes_any_size(net: "Network") -> bool:
    """Return whether the network may be given other sizes on all axes but the last.

    That is so if it reads sequences, or if every layer works alike at each position or pixel.
    """
    layers = [node.layer for node in net._nodes.values() if not node.children]
    return reads_sequences(net) or all(
        layer._takes_any_size or (layer.positionwise and not isinstance(layer, Flatten | Reshape))
        for layer in layers
    )


def token_limit(net: "Network") -> int:
    """For a network that takes tokens, return a number below which any token is valid."""
    return min(n.layer.token_limit() for n in net._nodes.values() if n.layer.takes_integers)


def closest_names(name: Any, names: Collection[str]) -> str:
    """Return a sentence for an error message that lists the names most like `name`."""
    return f"The closest are {', '.join(difflib.get_close_matches(str(name), names, 5, 0))}"


def all_layers_declare_mixing(net: "Network") -> bool:
    """Return whether every layer has said if it mixes the examples of a batch."""
    layers = (node.layer for node in nodes_by_path(net).values() if not node.children)
    return all(layer.mixes_examples is not None for layer in layers)
