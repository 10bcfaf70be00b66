"""The names and shapes of a network's layers, worked out without allocating anything."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape
from nnlab.layers.base import Layer
from nnlab.layers.dense import Dense
from nnlab.tracing.programs import Code, traced


class Slot(NamedTuple):
    """A layer in its place in a network."""

    name: str
    layer: Layer
    in_shape: Shape
    out_shape: Shape
    params: Params
    """The shapes of what is stored under `name`."""
    used: Params
    """The shapes of what the layer computes with: those, and a tied weight."""
    tied_to: str | None = None
    """The layer whose weight this one uses, transposed."""

    @property
    def size(self) -> int:
        """The number of stored parameters."""
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.params))

    @property
    def products(self) -> int:
        """Multiply-adds for one example: each weight once at each position or time step."""
        weights = jax.tree.leaves(self.weights_in(self.used))
        places = self.out_shape if len(self.out_shape) == len(self.in_shape) else self.in_shape
        return sum(math.prod(w.shape) for w in weights) * math.prod(places[:-1])

    @property
    def is_random(self) -> bool:
        """Whether the layer does anything with a key."""
        params = self.used
        x = jax.ShapeDtypeStruct((2, *self.in_shape), jnp.float32)

        def code(key: jax.Array | None) -> Code:
            return traced(lambda p, x: self.layer.forward(p, x, key)[0], params, x).code

        return code(jax.random.key(0)) is not code(None)

    def weights_in(self, own: Params) -> Params:
        """The layer's own parameters with None for each bias, at any depth."""

        def weight(path: tuple[Any, ...], leaf: Any) -> Any:
            names = (jax.tree_util.keystr((part,), simple=True) for part in path)
            return leaf if set(self.layer.biases).isdisjoint(names) else None

        return jax.tree.map_with_path(weight, own)

    def params_in(self, params: Params) -> Params:
        """What this layer computes with, out of the network's `params`."""
        own = params.get(self.name, {})
        return own | {"w": params[self.tied_to]["w"].T} if self.tied_to else own


def lay_out(layers: Sequence[Layer], shape: Shape, ties: Mapping[str, str]) -> tuple[Slot, ...]:
    """A slot for each layer, for inputs of `shape`."""
    counts: collections.Counter[str] = collections.Counter()
    slots: dict[str, Slot] = {}
    shapes = functools.cache(_shapes)  # for this network alone: a layer's code may change
    for position, layer in enumerate(layers):
        arguments.spec(f"layers[{position}]", layer, Layer, "nnlab.Dense(10)")
        kind = type(layer).__name__.lower()
        counts[kind] += 1
        name = f"{kind}{counts[kind]}"
        if name in slots:
            raise ValueError(f"two layers are both named {name}; rename one of their classes")
        try:
            params, out_shape = shapes(layer, shape)
        except ValueError as error:
            raise ValueError(f"{name}, on inputs of shape {shape}: {error}") from error
        slots[name] = Slot(name, layer, shape, out_shape, params, params)
        shape = out_shape
    for name, source in ties.items():
        dense = {k for k, slot in slots.items() if isinstance(slot.layer, Dense)}
        if not {name, source} <= dense or source in ties:
            raise ValueError(
                f"ties pairs {name} with {source}, but a tie joins two of the dense layers "
                f"{sorted(dense)}, and the second must have a weight of its own"
            )
        own = dict(slots[name].params)
        if (needed := own.pop("w").shape) != (offered := slots[source].params["w"].shape[::-1]):
            raise ValueError(f"ties gives {name} a weight of shape {offered}; it needs {needed}")
        slots[name] = slots[name]._replace(params=own, tied_to=source)
    return tuple(slots.values())


def _shapes(layer: Layer, in_shape: Shape) -> tuple[Params, Shape]:
    out_shapes = []

    def init() -> Params:
        params, out_shape = layer.init(jax.random.key(0), in_shape, jnp.float32)
        out_shapes.append(arguments.shape("the output's shape", out_shape))
        return params or {}

    params = jax.eval_shape(init)
    floats = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(params))
    if not isinstance(params, dict) or not floats:
        raise ValueError(f"init must return a dict of floating-point arrays, got {params}")
    return params, out_shapes[0]
