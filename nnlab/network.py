"""A stack of named layers: its shapes, the forward sweep and the δ recursion."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab import arguments
from nnlab.arrays import Params, Shape, as_float_rows, cast, dtype_of
from nnlab.layers.activations import Activation
from nnlab.layers.base import Layer
from nnlab.layers.initializers import Affine
from nnlab.tables import html_table, text_table

INPUT = "input"  # stands beside the layers' names for what enters the first of them


class Slot(NamedTuple):
    """A layer in its place in a network."""

    name: str
    layer: Layer
    in_shape: Shape
    out_shape: Shape
    params: Params  # the shapes of what is stored under `name`

    @property
    def size(self) -> int:
        """The number of stored parameters."""
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.params))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Network:
    """`layers` applied in order to examples of `input_shape`. It holds no arrays.

    >>> import nnlab
    >>> Network([nnlab.Dense(32), nnlab.Tanh(), nnlab.Dense(10)], input_shape=(64,))
    layer   output  parameters           count
    ------  ------  -------------------  -----
    input   (64,)
    dense1  (32,)   b (32,), w (64, 32)  2,080
    tanh1   (32,)
    dense2  (10,)   b (10,), w (32, 10)    330
    total                                2,410
    """

    layers: Sequence[Layer]
    input_shape: Shape
    slots: tuple[Slot, ...] = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Sequence) or not self.layers:
            raise ValueError(f"layers must be a list of at least one layer, got {self.layers!r}")
        object.__setattr__(self, "layers", tuple(self.layers))
        object.__setattr__(self, "input_shape", arguments.shape("input_shape", self.input_shape))
        object.__setattr__(self, "slots", _lay_out(self.layers, self.input_shape))

    @property
    def names(self) -> tuple[str, ...]:
        """The layers' names, from the input to the output."""
        return tuple(slot.name for slot in self.slots)

    @property
    def output_shape(self) -> Shape:
        """The shape of one example's output."""
        return self.slots[-1].out_shape

    @property
    def size(self) -> int:
        """The number of stored parameters."""
        return sum(slot.size for slot in self.slots)

    def init(self, key: jax.Array, dtype: DTypeLike = jnp.float32) -> Params:
        """Fresh parameters, as {layer name: {parameter name: array}}."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating-point type, got {dtype!r}")
        if jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype):
            raise ValueError('dtype float64 needs jax.config.update("jax_enable_x64", True) first')
        keys = jax.random.split(arguments.random_key(key), len(self.slots))
        params = {}
        for i, slot in enumerate(self.slots):
            if slot.params:
                layer = _with_suited_initializer(slot.layer, self.layers[i + 1 :])
                params[slot.name] = layer.init(keys[i], slot.in_shape, dtype)[0]
        return cast(params, dtype)

    def apply(self, params: Params, x: Any, key: jax.Array | None = None) -> jax.Array:
        """The last layer's output for `x`, (N, *input_shape). No key means inference."""
        params = self.check_params(params)
        x = as_float_rows("x", x, self.input_shape, dtype_of(params))
        outputs, _ = self.forward(params, x, key)
        return outputs[self.names[-1]]

    def forward(
        self,
        params: Params,
        x: jax.Array,
        key: jax.Array | None = None,
        nudges: dict[str, jax.Array] | None = None,
    ) -> tuple[dict[str, jax.Array], dict[str, Any]]:
        """The forward sweep over checked arrays: each layer's output and cache, by name.

        `nudges` are added to the outputs. Differentiating by them, at zero, gives autodiff's δ.
        """
        outputs, caches = {}, {}
        for slot, layer_key in zip(self.slots, self.layer_keys(key), strict=True):
            expected = (len(x), *slot.out_shape)
            x, caches[slot.name] = slot.layer.forward(params.get(slot.name, {}), x, layer_key)
            if x.shape != expected:
                raise ValueError(
                    f"{slot.name}'s forward returned shape {x.shape}, but by its init that should "
                    f"be {expected}; make the two agree"
                )
            if nudges is not None:
                x = x + nudges[slot.name]
            outputs[slot.name] = x
        return outputs, caches

    def backward(
        self, params: Params, caches: dict[str, Any], delta: jax.Array
    ) -> tuple[Params, dict[str, jax.Array]]:
        """The δ recursion, from δ at the output.

        Returns the gradients summed over the batch, and the δ of each layer's output and of INPUT.
        """
        grads, deltas = {}, {}
        for slot in reversed(self.slots):
            deltas[slot.name] = delta
            own = params.get(slot.name, {})
            grad, delta = slot.layer.backward(own, caches[slot.name], delta)
            _check_backward(slot, grad, delta, rows=len(deltas[slot.name]))
            if own:
                grads[slot.name] = grad
        return grads, deltas | {INPUT: delta}

    def layer_keys(self, key: jax.Array | None) -> list[jax.Array | None]:
        """The key that each layer gets."""
        if key is None:
            return [None] * len(self.slots)
        return list(jax.random.split(arguments.random_key(key), len(self.slots)))

    def weights(self, params: Params) -> Params:
        """`params` without the biases: what penalties cover."""
        return {
            slot.name: {k: v for k, v in params[slot.name].items() if k not in slot.layer.biases}
            for slot in self.slots
            if slot.params
        }

    def check_params(self, params: Params) -> Params:
        """`params` as JAX arrays of one dtype, if they have the layout that `init` gives."""
        expected = {slot.name: slot.params for slot in self.slots if slot.params}
        try:
            params = jax.tree.map(lambda _, given: jnp.asarray(given), expected, params)
        except (TypeError, ValueError) as error:
            layout = {name: sorted(own) for name, own in expected.items()}
            raise ValueError(
                f"params must hold the arrays {layout}, as net.init(key) returns them; got "
                f"{jax.tree.structure(params)}"
            ) from error
        leaves = jax.tree.leaves(params)
        for (path, spec), leaf in zip(jax.tree.leaves_with_path(expected), leaves, strict=True):
            if leaf.shape != spec.shape:
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has shape {leaf.shape} but the network "
                    f"needs {spec.shape}; use this network's parameters"
                )
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(float, *leaves)
        return cast(params, dtype)

    def _table(self, render: Callable[..., str]) -> str:
        rows = [(INPUT, str(self.input_shape), "", "")]
        for slot in self.slots:
            shapes = ", ".join(
                f"{jax.tree_util.keystr(path, simple=True, separator='.')} {leaf.shape}"
                for path, leaf in jax.tree.leaves_with_path(slot.params)
            )
            size = f"{slot.size:,}" if slot.params else ""
            rows.append((slot.name, str(slot.out_shape), shapes, size))
        rows.append(("total", "", "", f"{self.size:,}"))
        return render(("layer", "output", "parameters", "count"), rows, "<<<>")

    def __repr__(self) -> str:
        return self._table(text_table)

    def _repr_html_(self) -> str:
        return self._table(html_table)


def _lay_out(layers: Sequence[Layer], shape: Shape) -> tuple[Slot, ...]:
    """Name each layer and work out its shapes, without allocating anything."""
    counts: collections.Counter[str] = collections.Counter()
    slots: dict[str, Slot] = {}
    for position, layer in enumerate(layers):
        arguments.spec(f"layers[{position}]", layer, Layer, "nnlab.Dense(10)")
        kind = type(layer).__name__.lower()
        counts[kind] += 1
        name = f"{kind}{counts[kind]}"
        if name in slots:
            raise ValueError(f"two layers are both named {name}; rename one of their classes")
        try:
            params, out_shape = _shapes(layer, shape)
        except ValueError as error:
            raise ValueError(f"{name}, on inputs of shape {shape}: {error}") from error
        slots[name] = Slot(name, layer, shape, out_shape, params)
        shape = out_shape
    return tuple(slots.values())


@functools.lru_cache(maxsize=1024)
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


def _with_suited_initializer(layer: Layer, following: Sequence[Layer]) -> Layer:
    if isinstance(layer, Affine) and layer.initializer is None:
        fed = next((other for other in following if isinstance(other, Activation | Affine)), None)
        if isinstance(fed, Activation):
            return dataclasses.replace(layer, initializer=type(fed).suited_initializer)
    return layer


def _check_backward(slot: Slot, grad: Params, delta: jax.Array, rows: int) -> None:
    """A result of the wrong shape would otherwise broadcast in silence."""
    expected = (slot.params, jax.ShapeDtypeStruct((rows, *slot.in_shape), jnp.float32))
    try:
        chex.assert_trees_all_equal_shapes((grad or {}, delta), expected)
    except (AssertionError, AttributeError, ValueError) as error:
        found, needed = jax.tree.map(jnp.shape, ((grad, delta), expected))
        raise ValueError(
            f"{slot.name}'s backward returned shapes {found} but must return {needed}: the "
            "gradients summed over the batch, then a δ shaped like the layer's input"
        ) from error
