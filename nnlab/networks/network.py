"""A stack of named layers: the forward sweep and the δ recursion."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape, as_float_rows, cast, dtype_of, named_leaves
from nnlab._support.printing import html_table, text_table
from nnlab.layers.activations import Activation
from nnlab.layers.base import Layer
from nnlab.layers.initializers import Affine, refuse_unsaved
from nnlab.networks.layout import Slot, lay_out

INPUT = "input"  # stands beside the layers' names for what enters the first of them


class BackwardShapeError(ValueError):
    """A layer's `backward` returned something of the wrong shape."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Network:
    """`layers` applied in order to examples of `input_shape`. It holds no arrays.

    Each pair (name, source) in `ties` makes the dense layer `name` use the transpose of
    `source`'s weight, which is stored once. Training and penalties leave the layers named in
    `frozen` alone. In an autoencoder, `code` names the layer whose output is the code.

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
    ties: Sequence[tuple[str, str]] = ()
    frozen: Sequence[str] = ()
    code: str | None = None
    slots: tuple[Slot, ...] = dataclasses.field(init=False, compare=False)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        arguments.not_overridden(cls, Network, ("apply",), "Write the change as a layer")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Sequence) or not self.layers:
            raise ValueError(f"layers must be a list of at least one layer, got {self.layers!r}")
        object.__setattr__(self, "layers", tuple(self.layers))
        object.__setattr__(self, "input_shape", arguments.shape("input_shape", self.input_shape))
        object.__setattr__(self, "ties", tuple(sorted(dict(self.ties).items())))
        object.__setattr__(self, "slots", lay_out(self.layers, self.input_shape, dict(self.ties)))
        frozen = {arguments.choice("each name in frozen", name, self.names) for name in self.frozen}
        object.__setattr__(self, "frozen", tuple(name for name in self.names if name in frozen))
        if self.code is not None:
            arguments.choice("code", self.code, self.names[:-1])

    @property
    def names(self) -> tuple[str, ...]:
        """The layers' names, from the input to the output."""
        return tuple(slot.name for slot in self.slots)

    @property
    def output_shape(self) -> Shape:
        """The shape of one example's output."""
        return self.slots[-1].out_shape

    @property
    def shapes(self) -> Params:
        """The layout of the parameters, with a `jax.ShapeDtypeStruct` for each array."""
        return {slot.name: slot.params for slot in self.slots if slot.params}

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
        for slot in self.slots:
            refuse_unsaved(slot.name, slot.layer)
        keys = jax.random.split(arguments.random_key(key), len(self.slots))
        params = {}
        for i, slot in enumerate(self.slots):
            if slot.params:
                layer = _with_suited_initializer(slot.layer, self.layers[i + 1 :])
                drawn, _ = layer.init(keys[i], slot.in_shape, dtype)
                params[slot.name] = {k: drawn[k] for k in slot.params}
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
            x, caches[slot.name] = slot.layer.forward(slot.params_in(params), x, layer_key)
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
            own = slot.params_in(params)
            grads[slot.name], delta = slot.layer.backward(own, caches[slot.name], delta)
            _check_backward(slot, own, grads[slot.name], delta, rows=len(deltas[slot.name]))
        return self.stored(grads), deltas | {INPUT: delta}

    def stored(self, grads: Params) -> Params:
        """Layers' gradients in the layout of the parameters: a tied weight's two are added."""
        grads = {name: dict(own) for name, own in grads.items() if own}
        for name, source in self.ties:
            if name in grads:
                grads[source]["w"] += grads[name].pop("w").mT
        return {name: own for name, own in grads.items() if own}

    def layer_keys(self, key: jax.Array | None) -> list[jax.Array | None]:
        """The key that each layer gets."""
        if key is None:
            return [None] * len(self.slots)
        return list(jax.random.split(arguments.random_key(key), len(self.slots)))

    def weights(self, params: Params) -> Params:
        """`params` without the biases and the frozen layers: what penalties cover."""
        marked = {
            slot.name: slot.weights_in(params[slot.name])
            for slot in self.slots
            if slot.params and slot.name not in self.frozen
        }
        return {
            name: {k: v for k, v in own.items() if v is not None} for name, own in marked.items()
        }

    def map_weights(self, function: Callable[..., Any], tree: Params, *others: Params) -> Params:
        """`tree`, laid out as the parameters, with function(leaf, *others' leaves) for weights."""
        mapped = jax.tree.map(function, *map(self.weights, (tree, *others)))
        changed = dict(jax.tree.leaves_with_path(mapped))
        return jax.tree.map_with_path(lambda path, leaf: changed.get(path, leaf), tree)

    def check_params(self, params: Params) -> Params:
        """`params` as JAX arrays of one dtype, if they have the layout that `init` gives."""
        params = self.check_layout(params, jnp.asarray)
        with jax.numpy_dtype_promotion("standard"):
            return cast(params, jnp.result_type(float, *jax.tree.leaves(params)))

    def check_layout(self, params: Params, convert: Callable[[Any], Any]) -> Params:
        """`params` with each array converted, if they have the names and shapes of `shapes`."""
        expected = self.shapes
        try:
            params = jax.tree.map(lambda _, given: convert(given), expected, params)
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
        return params

    def _table(self, render: Callable[..., str]) -> str:
        rows = [(INPUT, str(self.input_shape), "", "")]
        for slot in self.slots:
            shapes = ", ".join(f"{k} {leaf.shape}" for k, leaf in named_leaves(slot.params).items())
            if slot.tied_to:
                shapes = ", ".join(filter(None, [shapes, f"w tied to {slot.tied_to}"]))
            if slot.name in self.frozen and shapes:
                shapes += ", frozen"
            size = f"{slot.size:,}" if slot.params else ""
            rows.append((slot.name, str(slot.out_shape), shapes, size))
        rows.append(("total", "", "", f"{self.size:,}"))
        return render(("layer", "output", "parameters", "count"), rows, "<<<>")

    def __repr__(self) -> str:
        return self._table(text_table)

    def _repr_html_(self) -> str:
        return self._table(html_table)


def _with_suited_initializer(layer: Layer, following: Sequence[Layer]) -> Layer:
    if isinstance(layer, Affine) and layer.initializer is None and not layer.has_own_activation:
        fed = next((other for other in following if isinstance(other, Activation | Affine)), None)
        if isinstance(fed, Activation):
            return dataclasses.replace(layer, initializer=type(fed).suited_initializer)
    return layer


def _check_backward(slot: Slot, own: Params, grad: Params, delta: jax.Array, rows: int) -> None:
    """A result of the wrong shape would otherwise broadcast in silence."""
    expected = (own, jax.ShapeDtypeStruct((rows, *slot.in_shape), jnp.float32))
    try:
        chex.assert_trees_all_equal_shapes((grad or {}, delta), expected)
    except (AssertionError, AttributeError, ValueError) as error:
        found, needed = jax.tree.map(jnp.shape, ((grad, delta), expected))
        raise BackwardShapeError(
            f"{slot.name}'s backward returned shapes {found} but must return {needed}: the "
            "gradients summed over the batch, then a δ shaped like the layer's input"
        ) from error
