"""Network + loss + penalty. The one place that divides by N and chooses the method."""

import contextlib
import dataclasses
import functools
from collections import OrderedDict
from typing import Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import (
    Params,
    as_float_rows,
    check_column_order,
    check_row_order,
    dtype_of,
)
from nnlab.layers.activations import Linear, Sigmoid
from nnlab.layers.noise import Dropout
from nnlab.networks import per_example
from nnlab.networks.losses import Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy
from nnlab.networks.network import INPUT, Network
from nnlab.networks.penalties import Penalty
from nnlab.tracing.programs import run_as_it_is

Method: TypeAlias = Literal["backprop", "autodiff"]
METHODS: tuple[Method, ...] = ("backprop", "autodiff")

_SEALED = ("value", "value_and_grad", "trace", "sweep", "penalty_value", "penalised", "_value")
_INSTEAD = (
    "Subclass nnlab.Loss for a term on the outputs or nnlab.Penalty for one on the weights, each "
    "with its derivative"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trace:
    """Everything that one forward and one backward sweep compute."""

    value: jax.Array
    """E: the mean loss plus the penalty."""
    outputs: OrderedDict[str, jax.Array]
    """Each layer's output, in the network's order."""
    deltas: OrderedDict[str, jax.Array]
    """Each example's ∂e/∂(that layer's output), not divided by N."""
    input_delta: jax.Array
    """Each example's ∂e/∂x."""
    grads: Params
    """∂E/∂params."""


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Objective:
    """E = the mean over examples of `loss`, plus `penalty` (one or a tuple) on the weights.

    It is a pytree whose leaves are the penalties' strengths. In every method, x is
    (N, *net.input_shape), and a `key` switches the noise layers on.
    """

    net: Network
    loss: Loss
    penalty: Penalty | tuple[Penalty, ...] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        arguments.not_overridden(cls, Objective, _SEALED, _INSTEAD)
        if cls is not Objective:
            with contextlib.suppress(ValueError):  # it is registered already
                jax.tree_util.register_pytree_node_class(cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        arguments.spec("net", self.net, Network, "nnlab.mlp((64, 32, 10))")
        arguments.spec("loss", self.loss, Loss, "nnlab.SquaredError()")
        if isinstance(self.penalty, list):
            object.__setattr__(self, "penalty", tuple(self.penalty))
        for penalty in self.penalties:
            if not isinstance(penalty, Penalty):
                raise ValueError(
                    f"penalty must be one such as nnlab.L2(1e-4), or a tuple; got {penalty!r}"
                )
        _check_output(self.net, self.loss)

    def tree_flatten(self) -> tuple[tuple[Any], tuple[Network, Loss]]:
        return (self.penalty,), (self.net, self.loss)

    @classmethod
    def tree_unflatten(cls, specs: tuple[Network, Loss], children: tuple[Any]) -> "Objective":
        objective = object.__new__(cls)  # JAX passes placeholders, which __init__ would refuse
        vars(objective).update(net=specs[0], loss=specs[1], penalty=children[0])
        return objective

    @property
    def penalties(self) -> tuple[Penalty, ...]:
        """The penalties, as a tuple of any length."""
        if self.penalty is None:
            return ()
        return self.penalty if isinstance(self.penalty, tuple) else (self.penalty,)

    def value(self, params: Params, x: Any, y: Any, key: jax.Array | None = None) -> jax.Array:
        """E."""
        params, x, y = self.check_inputs(params, x, y)
        outputs, _ = self.net.forward(params, x, key)
        return self._value(params, outputs, y)

    def value_and_grad(
        self,
        params: Params,
        x: Any,
        y: Any,
        key: jax.Array | None = None,
        method: Method = "backprop",
    ) -> tuple[jax.Array, Params]:
        """E and ∂E/∂params, by the hand-written rules ("backprop") or `jax.grad` ("autodiff")."""
        trace = self.trace(params, x, y, key, method)
        return trace.value, trace.grads

    def trace(
        self,
        params: Params,
        x: Any,
        y: Any,
        key: jax.Array | None = None,
        method: Method = "backprop",
    ) -> Trace:
        """E, its gradient, and each layer's output and δ."""
        arguments.choice("method", method, METHODS)
        return self.sweep(*self.check_inputs(params, x, y), key, method)

    def sweep(
        self, params: Params, x: jax.Array, y: jax.Array, key: jax.Array | None, method: Method
    ) -> Trace:
        """`trace`, for what `check_inputs` returned."""
        both_ways = self._backprop if method == "backprop" else self._autodiff
        value, outputs, deltas, grads = both_ways(params, x, y, key)
        # JAX sorts a plain dict's keys, which would put dense10 before dense2.
        return Trace(
            value,
            OrderedDict((name, outputs[name]) for name in self.net.names),
            OrderedDict((name, deltas[name]) for name in self.net.names),
            deltas[INPUT],
            grads,
        )

    def predict(self, params: Params, x: Any, key: jax.Array | None = None) -> jax.Array:
        """The network's output through the loss's output function: probabilities or values."""
        return self.loss.predict(self.net.apply(params, x, key))

    def per_example_grads(
        self, params: Params, x: Any, y: Any, key: jax.Array | None = None
    ) -> Params:
        """Each example's ∂e/∂params, on a leading axis, by backprop and without the penalty."""
        gradients = functools.partial(per_example.gradients, self.net, self.loss)
        return run_as_it_is(gradients, *self.check_inputs(params, x, y), _checked(key))

    def per_example_grad_norms(
        self, params: Params, x: Any, y: Any, key: jax.Array | None = None
    ) -> jax.Array:
        """The norms of `per_example_grads`, (N,). Dense layers never form those gradients."""
        norms = functools.partial(per_example.norms, self.net, self.loss)
        return run_as_it_is(norms, *self.check_inputs(params, x, y), _checked(key))

    def check_inputs(self, params: Params, x: Any, y: Any) -> tuple[Params, jax.Array, jax.Array]:
        """The parameters and the data as checked JAX arrays in the parameters' dtype."""
        params = self.net.check_params(params)
        return params, *self.check_data(x, y, dtype_of(params))

    def check_data(self, x: Any, y: Any, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
        """The data as checked JAX arrays for computing in `dtype`."""
        check_row_order("y", y, x)
        check_column_order("y", y, x)
        inputs = as_float_rows("x", x, self.net.input_shape, dtype)
        if y is x and self.net.input_shape == self.net.output_shape:
            y = inputs  # an autoencoder's data needs one device copy, not two
        targets = self.loss.targets(y, self.net.output_shape, dtype)
        if len(inputs) != len(targets):
            raise ValueError(
                f"x has {len(inputs)} rows but y has {len(targets)}; give one target an example"
            )
        if not len(inputs):
            raise ValueError("x and y have no rows; give at least one example")
        return inputs, targets

    def penalty_value(self, params: Params) -> Any:
        """The penalties' part of E."""
        weights = jax.tree.leaves(self.net.weights(params))
        return sum(penalty.value(w) for penalty in self.penalties for w in weights)

    def penalised(self, grads: Params, params: Params) -> Params:
        """`grads` with the penalties' hand-written gradients added."""

        def penalised(grad: jax.Array, w: jax.Array) -> jax.Array:
            return sum((penalty.grad(w) for penalty in self.penalties), grad)

        return self.net.map_weights(penalised, grads, params)

    def _value(self, params: Params, outputs: dict[str, jax.Array], y: jax.Array) -> jax.Array:
        return self.loss.value(outputs[self.net.names[-1]], y).mean() + self.penalty_value(params)

    def _backprop(
        self, params: Params, x: jax.Array, y: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, dict[str, jax.Array], dict[str, jax.Array], Params]:
        outputs, caches = self.net.forward(params, x, key)
        delta = self.loss.delta(outputs[self.net.names[-1]], y)
        sums, deltas = self.net.backward(params, caches, delta)
        grads = self.penalised(jax.tree.map(lambda total: total / len(x), sums), params)
        return self._value(params, outputs, y), outputs, deltas, grads

    def _autodiff(
        self, params: Params, x: jax.Array, y: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, dict[str, jax.Array], dict[str, jax.Array], Params]:
        def value(params: Params, x: jax.Array, nudges: Params) -> tuple[jax.Array, Params]:
            outputs, _ = self.net.forward(params, x, key, nudges)
            return self._value(params, outputs, y), outputs

        zeros = {s.name: jnp.zeros((len(x), *s.out_shape), x.dtype) for s in self.net.slots}
        differentiated = jax.value_and_grad(value, argnums=(0, 1, 2), has_aux=True)
        (total, outputs), (grads, by_input, by_output) = differentiated(params, x, zeros)
        deltas = jax.tree.map(lambda mean: mean * len(x), by_output | {INPUT: by_input})
        return total, outputs, deltas, grads


def check_objective(objective: Any) -> None:
    """Insist on an `Objective`."""
    if not isinstance(objective, Objective):
        raise ValueError(
            f"objective must be an nnlab.Objective(net, loss), got a {type(objective).__name__}"
        )


def _checked(key: Any) -> jax.Array | None:
    return None if key is None else arguments.random_key(key)


def _check_output(net: Network, loss: Loss) -> None:
    if not isinstance(loss, SigmoidCrossEntropy | SoftmaxCrossEntropy):
        return
    shaping = [layer for layer in net.layers if type(layer) not in (Linear, Dropout)]
    if shaping and isinstance(shaping[-1], Sigmoid):
        raise ValueError(
            f"{type(loss).__name__} takes raw scores, but net ends in a Sigmoid, which would "
            "squash them twice; remove it (output=None) and get probabilities from predict"
        )
    if isinstance(loss, SoftmaxCrossEntropy) and net.output_shape[-1] == 1:
        raise ValueError(
            "net has one output, and a softmax over one score is always 1; give it one output a "
            "class, or use SigmoidCrossEntropy"
        )
