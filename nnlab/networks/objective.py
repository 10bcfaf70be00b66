"""Network + loss + penalty. The one place that divides by N and chooses the method."""

import contextlib
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import (
    Params,
    check_column_order,
    check_row_order,
    dtype_of,
    nested,
    replaced,
)
from nnlab.layers.activations import Linear, Sigmoid
from nnlab.layers.containers import flattened
from nnlab.layers.noise import Dropout
from nnlab.networks import per_example, sweep
from nnlab.networks.losses import Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy
from nnlab.networks.network import Network, checked_key
from nnlab.networks.penalties import Penalty
from nnlab.networks.sweep import Visits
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
    input_delta: jax.Array | None
    """Each example's ∂e/∂x; None for tokens."""
    grads: Params
    """∂E/∂params."""
    inputs: OrderedDict[str, jax.Array]
    """Each layer's input."""


class Sweep(NamedTuple):
    """A trace with all that each layer saw, which the studies and training read."""

    value: jax.Array
    visits: Visits
    grads: Params

    def trace(self) -> Trace:
        """The part that is arrays alone."""

        def each(field: str) -> OrderedDict[str, jax.Array]:
            # JAX sorts a plain dict's keys, which would put dense10 before dense2.
            return OrderedDict((k, getattr(v, field)) for k, v in self.visits.items() if k)

        handed_back = self.visits[""].handed_back
        return Trace(self.value, each("output"), each("delta"), handed_back, self.grads, each("x"))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Objective:
    """E = the mean over examples of `loss`, plus `penalty` (one or a tuple) on the weights.

    It is a pytree whose leaves are the penalties' strengths. In every method, x is
    (N, *net.input_shape), and a `key` means training: noise, and the batch's own statistics.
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
        return self._value(params, self.net.forward(params, x, checked_key(key)), y)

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
        return self.sweep(*self.check_inputs(params, x, y), checked_key(key), method).trace()

    def sweep(
        self,
        params: Params,
        x: jax.Array,
        y: jax.Array,
        key: jax.Array | None,
        method: Method,
        training: bool = False,
    ) -> Sweep:
        """Forward and backward, for what `check_inputs` returned."""
        both_ways = self._backprop if method == "backprop" else self._autodiff
        return both_ways(params, x, y, key, training)

    def next_buffers(self, visits: Visits) -> Params:
        """All the buffers after a training step, laid out as the parameters."""
        moved = {}
        for slot in (slot for slot in self.net.leaves if slot.layer.buffers):
            visit = visits[slot.name]
            moved[slot.name] = {name: visit.params[name] for name in slot.layer.buffers}
            if visit.key is not None:
                moved[slot.name] |= slot.layer.next_buffers(visit.params, visit.cache)
        return nested(moved)

    def predict(self, params: Params, x: Any, key: jax.Array | None = None) -> jax.Array:
        """The network's output through the loss's output function: probabilities or values."""
        return self.loss.predict(self.net.apply(params, x, key))

    def per_example_grads(
        self, params: Params, x: Any, y: Any, key: jax.Array | None = None
    ) -> Params:
        """Each example's ∂e/∂params, on a leading axis, by backprop and without the penalty."""
        return self._by_example(per_example.gradients, params, x, y, key)

    def per_example_grad_norms(
        self, params: Params, x: Any, y: Any, key: jax.Array | None = None
    ) -> jax.Array:
        """The norms of `per_example_grads`, (N,). Dense layers never form those gradients."""
        return self._by_example(per_example.norms, params, x, y, key)

    def check_inputs(self, params: Params, x: Any, y: Any) -> tuple[Params, jax.Array, jax.Array]:
        """The parameters and the data as checked JAX arrays in the parameters' dtype."""
        params = self.net.check_params(params)
        return params, *self.check_data(x, y, dtype_of(params))

    def check_data(self, x: Any, y: Any, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
        """The data as checked JAX arrays for computing in `dtype`."""
        check_row_order("y", y, x)
        check_column_order("y", y, x)
        inputs = self.net.check_x(x, dtype)
        shape = self.net.laid_out(inputs.shape[1:]).out_shape
        if y is x and inputs.shape[1:] == shape and inputs.dtype == dtype:
            y = inputs  # an autoencoder's data needs one device copy, not two
        targets = self.loss.targets(y, shape, dtype)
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

    def _by_example(
        self, read: Callable[..., Any], params: Params, x: Any, y: Any, key: Any
    ) -> Any:
        def run(objective: Objective, *inputs: Any) -> Any:
            return read(objective.net, objective._backprop(*inputs, False).visits)  # type: ignore[call-arg]

        bare = Objective(self.net, self.loss)
        inputs = *self.check_inputs(params, x, y), checked_key(key)
        return run_as_it_is(functools.partial(run, bare), *inputs)

    def _value(self, params: Params, visits: Visits, y: jax.Array) -> jax.Array:
        return self.loss.value(visits[""].output, y).mean() + self.penalty_value(params)

    def _backprop(
        self, params: Params, x: jax.Array, y: jax.Array, key: jax.Array | None, training: bool
    ) -> Sweep:
        root = self.net.laid_out(x.shape[1:])
        visits = sweep.forward(root, params, x, key, training)
        visits, sums = sweep.backward(root, visits, self.loss.delta(visits[""].output, y))
        grads = jax.tree.map(lambda total: total / len(x), self.net.stored(sums))
        return Sweep(self._value(params, visits, y), visits, self.penalised(grads, params))

    def _autodiff(
        self, params: Params, x: jax.Array, y: jax.Array, key: jax.Array | None, training: bool
    ) -> Sweep:
        root, buffers = self.net.laid_out(x.shape[1:]), self.net.buffers(params)

        def value(params: Params, nudges: Any) -> tuple[jax.Array, Any]:
            params = replaced(params, buffers)
            visits = sweep.forward(root, params, x, key, training, nudges)
            return self._value(params, visits, y), sweep.arrays_of(root, visits)

        zeros = sweep.zero_nudges(root, len(x), dtype_of(params))
        (total, visits), (grads, means) = jax.value_and_grad(value, (0, 1), True)(params, zeros)
        deltas = jax.tree.map(lambda mean: mean * len(x), means)
        for slot in (*root.below(), root):
            handed_back, delta = deltas[slot.name]
            own = slot.params_in(params)
            visits[slot.name] = visits[slot.name]._replace(
                params=own, delta=delta, handed_back=handed_back
            )
        return Sweep(total, visits, grads)


def check_objective(objective: Any) -> None:
    """Insist on an `Objective`."""
    if not isinstance(objective, Objective):
        raise ValueError(
            f"objective must be an nnlab.Objective(net, loss), got a {type(objective).__name__}"
        )


def _check_output(net: Network, loss: Loss) -> None:
    if not isinstance(loss, SigmoidCrossEntropy | SoftmaxCrossEntropy):
        return
    shaping = [layer for layer in flattened(net.layers) if type(layer) not in (Linear, Dropout)]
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
