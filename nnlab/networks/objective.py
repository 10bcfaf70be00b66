"""`Objective`: a network, a loss and penalties, whose gradient can be computed in two ways."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, TypeAlias

import jax

from nnlab._support import arguments
from nnlab._support.arrays import Params, dtype_of
from nnlab.layers.masks import zero_padding
from nnlab.networks.activity import check_activity
from nnlab.networks.batch import Batch
from nnlab.networks.blocked import record_losses
from nnlab.networks.dataflow import map_entries
from nnlab.networks.gradients import forward_backward, gradient_pass
from nnlab.networks.inputs import check_inputs, check_key, check_x
from nnlab.networks.loss_checks import check_loss, check_output_suits_loss
from nnlab.networks.losses import Loss
from nnlab.networks.network import Network
from nnlab.networks.parameters import check_params
from nnlab.networks.passes import record_tape, run_compiled, run_pass
from nnlab.networks.penalties import Penalty
from nnlab.networks.terms import total_value, weight_penalties
from nnlab.networks.trace import Trace

Method: TypeAlias = Literal["backprop", "autodiff"]
METHODS: tuple[Method, ...] = ("backprop", "autodiff")
Key: TypeAlias = jax.Array | None

# Training does not call these methods, so it would ignore a subclass's versions.
_FINAL_METHODS = ("value", "value_and_grad", "trace")
_OVERRIDE_REMEDY = (
    "Subclass nnlab.Loss for a term on the outputs, or nnlab.Penalty for one on the weights or on "
    "a layer's activity, each with its derivative; or pass fit a plain loss function"
)


@dataclasses.dataclass(frozen=True)
class Objective:
    """What training minimises: a network's mean loss over a batch, plus any penalties.

        E = (1/N) Σᵢ wᵢ eᵢ + the penalties on the network's weights

    N is the number of examples, wᵢ is example i's weight (1 by default), and eᵢ is its loss plus
    its activity terms.

    An objective is a pytree whose leaves are the penalties' strengths, so changing a strength
    compiles nothing. Its methods work under `jax.jit`, `jax.vmap` and `jax.grad`.

    Attributes:
        net: The network.
        loss: The loss, such as `SoftmaxCrossEntropy()`. If the network's output is a dict, this is
            a dict with a loss for each entry, `y` is a dict too, and the losses are added.
        penalty: A penalty on the weights, such as `L2(1e-4)`, a tuple of them, or None. Biases,
            the scales of norms, buffers and frozen layers are never penalised.
        activity: Penalties on layers' outputs, as {path: a penalty or a tuple of them}.
            Keyword-only.

    Raises:
        ValueError: If a cross-entropy follows a `Sigmoid`, a softmax has only one class, or a
            penalty does not suit the place where it is used.

    Examples:
        >>> import nnlab, numpy as np
        >>> net = nnlab.Network([nnlab.Dense(1, bias=False)], input_shape=(1,))
        >>> objective = nnlab.Objective(net, nnlab.SquaredError())
        >>> params = {"dense1": {"w": np.float32([[3]])}}
        >>> value, grads = objective.value_and_grad(params, x=[[2.0]], y=[[5.0]])
        >>> value.item(), grads["dense1"]["w"].item()
        (0.5, 2.0)
    """

    net: Network
    loss: Any = dataclasses.field(hash=False)  # a dict has no hash
    penalty: Penalty | tuple[Penalty, ...] | None = None
    activity: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False, kw_only=True)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        arguments.check_not_overridden(cls, Objective, _FINAL_METHODS, _OVERRIDE_REMEDY)
        if cls is not Objective:
            with contextlib.suppress(ValueError):  # the subclass is already registered
                _register_pytree(cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        arguments.spec("net", self.net, Network, "nnlab.mlp((64, 32, 10))")
        object.__setattr__(self, "loss", check_loss("loss", self.loss, self.net.output_shape))
        if isinstance(self.penalty, list):
            object.__setattr__(self, "penalty", tuple(self.penalty))
        for penalty in weight_penalties(self):
            if not isinstance(penalty, Penalty):
                raise ValueError(
                    f"penalty must be one such as nnlab.L2(1e-4), or a tuple; got {penalty!r}"
                )
            if not penalty.applies_to_weights:
                raise ValueError(
                    f"{type(penalty).__name__} is a term on a layer's output, not on the weights; "
                    "pass it as activity={path: term}"
                )
        object.__setattr__(self, "activity", check_activity(self.activity, self.net))
        check_output_suits_loss(self.net, self.loss)

    def value(
        self, params: Params, x: Any, y: Any, key: Key = None, *, weights: Any = None
    ) -> jax.Array:
        """Compute the mean loss over the batch, plus the penalties.

        Args:
            params: The network's parameters.
            x: The inputs, (N, *net.input_shape): an array, a `Padded`, or a dict of them.
            y: The targets, (N, *net.output_shape). `SoftmaxCrossEntropy` also takes integer
                labels, which lack the last axis. Several outputs take a dict.
            key: A JAX random key for training mode, in which noise is on and `BatchNorm` uses the
                batch's statistics. None means inference.
            weights: A weight per example, (N,), or per position, (N, T). A weight of 0 masks its
                target, which may then be anything. Several outputs may take a dict.

        Returns:
            A scalar in the parameters' dtype.

        Raises:
            ValueError: If an argument has the wrong shape or holds an invalid value. Under `jit`,
                values cannot be inspected, and an invalid one makes the result NaN.
        """
        params, batch = check_inputs(self, params, x, y, weights)
        return _call(_value, self, params, batch, check_key(key))

    def value_and_grad(
        self,
        params: Params,
        x: Any,
        y: Any,
        key: Key = None,
        method: Method = "backprop",
        *,
        weights: Any = None,
    ) -> tuple[jax.Array, Params]:
        """Compute `value` and its gradient with respect to the parameters.

        Args:
            params: The network's parameters.
            x: The inputs, (N, *net.input_shape): an array, a `Padded`, or a dict of them.
            y: The targets, (N, *net.output_shape). `SoftmaxCrossEntropy` also takes integer
                labels, which lack the last axis. Several outputs take a dict.
            key: A JAX random key for training mode, in which noise is on and `BatchNorm` uses the
                batch's statistics. None means inference.
            method: "backprop" runs the hand-written rules, and "autodiff" runs `jax.grad`.
            weights: A weight per example, (N,), or per position, (N, T). A weight of 0 masks its
                target, which may then be anything. Several outputs may take a dict.

        Returns:
            The scalar value, and the gradient as a pytree like `params`. The gradient of a buffer,
            such as a running mean, is 0.
        """
        arguments.choice("method", method, METHODS)
        params, batch = check_inputs(self, params, x, y, weights)
        function = functools.partial(_value_and_grad, method)
        return _call(function, self, params, batch, check_key(key))

    def trace(
        self,
        params: Params,
        x: Any,
        y: Any,
        key: Key = None,
        method: Method = "backprop",
        *,
        weights: Any = None,
    ) -> Trace:
        """Compute the value and the gradient, and keep every layer's input, output and δ.

        Args:
            params: The network's parameters.
            x: The inputs, (N, *net.input_shape): an array, a `Padded`, or a dict of them.
            y: The targets, (N, *net.output_shape). `SoftmaxCrossEntropy` also takes integer
                labels, which lack the last axis. Several outputs take a dict.
            key: A JAX random key for training mode, in which noise is on and `BatchNorm` uses the
                batch's statistics. None means inference.
            method: "backprop" runs the hand-written rules, and "autodiff" runs `jax.grad`.
            weights: A weight per example, (N,), or per position, (N, T). A weight of 0 masks its
                target, which may then be anything. Several outputs may take a dict.

        Returns:
            A `Trace`. For example, `trace.outputs["dense1"]` is that layer's output, and
            `trace.deltas["dense1"]` is the derivative of each example's loss with respect to it.
        """
        arguments.choice("method", method, METHODS)
        params, batch = check_inputs(self, params, x, y, weights)
        return _call(functools.partial(_trace, method), self, params, batch, check_key(key))

    def predict(self, params: Params, x: Any, key: Key = None) -> Any:
        """Compute predictions: the network's output, passed through the loss's `predict`.

        Args:
            params: The network's parameters.
            x: The inputs, (N, *net.input_shape): an array, a `Padded`, or a dict of them.
            key: A JAX random key for training mode, or None for inference.

        Returns:
            An array (N, *net.output_shape). It holds probabilities for a cross-entropy, and the
            network's output unchanged for `SquaredError`. It is 0 at any padding. Several outputs
            give a dict of arrays.
        """
        params = check_params(self.net, params)
        inputs = check_x(self.net, x, dtype_of(params))
        return _call(_predict, self, params, inputs, check_key(key))

    def per_example_grads(
        self, params: Params, x: Any, y: Any, key: Key = None, *, weights: Any = None
    ) -> Params:
        """Compute the gradient of each example's weighted loss, by the hand-written rules.

        Activity terms are included, and the penalties on the weights are not. Without those
        penalties, the mean over the examples is the gradient that `value_and_grad` returns.

        Args:
            params: The network's parameters.
            x: The inputs, (N, *net.input_shape): an array, a `Padded`, or a dict of them.
            y: The targets, (N, *net.output_shape). `SoftmaxCrossEntropy` also takes integer
                labels, which lack the last axis. Several outputs take a dict.
            key: A JAX random key for training mode, in which noise is on and `BatchNorm` uses the
                batch's statistics. None means inference.
            weights: A weight per example, (N,), or per position, (N, T). A weight of 0 masks its
                target, which may then be anything. Several outputs may take a dict.

        Returns:
            A pytree like `params`, in which every array has an extra leading axis of size N.

        Raises:
            ValueError: If one example's loss depends on the others, as it does with `KLSparsity`,
                or with `BatchNorm` in training mode.
        """
        from nnlab.curvature import per_example  # which is built on this module

        params, batch = check_inputs(self, params, x, y, weights)
        gradients = functools.partial(per_example.gradients, self)
        return run_compiled(gradients, params, batch, check_key(key))

    def per_example_grad_norms(
        self, params: Params, x: Any, y: Any, key: Key = None, *, weights: Any = None
    ) -> jax.Array:
        """Compute the Euclidean norm of each of `per_example_grads`, over all the parameters.

        This needs much less memory, because each layer's share of the norm comes from its inputs
        and δ, and the gradients are formed only where that is cheaper.

        Args:
            params: The network's parameters.
            x: The inputs, (N, *net.input_shape): an array, a `Padded`, or a dict of them.
            y: The targets, (N, *net.output_shape). `SoftmaxCrossEntropy` also takes integer
                labels, which lack the last axis. Several outputs take a dict.
            key: A JAX random key for training mode, in which noise is on and `BatchNorm` uses the
                batch's statistics. None means inference.
            weights: A weight per example, (N,), or per position, (N, T). A weight of 0 masks its
                target, which may then be anything. Several outputs may take a dict.

        Returns:
            The norms, (N,).

        Raises:
            ValueError: If one example's loss depends on the others, as it does with `KLSparsity`,
                or with `BatchNorm` in training mode.
        """
        from nnlab.curvature import per_example  # which is built on this module

        params, batch = check_inputs(self, params, x, y, weights)
        norms = functools.partial(per_example.norms, self)
        return run_compiled(norms, params, batch, check_key(key))


def _call(function: Callable[..., Any], objective: Objective, params: Params, *args: Any) -> Any:
    """Call `function(objective, params, *args)`. The strengths are arguments of its program."""
    strengths, template = jax.tree.leaves(objective), jax.tree.map(lambda _: 0.0, objective)
    return run_pass(
        functools.partial(_with_strengths, function, template), params, strengths, *args
    )


def _with_strengths(
    function: Callable[..., Any], template: Objective, params: Params, strengths: Any, *args: Any
) -> Any:
    return function(jax.tree.unflatten(jax.tree.structure(template), strengths), params, *args)


def _value(objective: Objective, params: Params, batch: Batch, key: Key) -> jax.Array:
    return total_value(objective, params, record_losses(objective, params, batch, key), batch)


def _value_and_grad(
    method: Method, objective: Objective, params: Params, batch: Batch, key: Key
) -> tuple[jax.Array, Params]:
    result = gradient_pass(objective, params, batch, key, method)
    return result.value, result.grads


def _trace(method: Method, objective: Objective, params: Params, batch: Batch, key: Key) -> Trace:
    return forward_backward(objective, params, batch, key, method).to_trace()


def _predict(objective: Objective, params: Params, x: Any, key: Key) -> Any:
    whole = record_tape(objective.net, params, x, key)[""]
    predictions = map_entries(lambda loss, out: loss.predict(out), objective.loss, whole.output)
    return zero_padding(predictions, whole.output_mask)


def _register_pytree(cls: type[Objective]) -> None:
    """Make `cls` a pytree whose children are its penalties. The network and the loss are static."""

    def flatten(objective: Objective) -> tuple[tuple[Any, Any], tuple[Any, ...]]:
        losses, layout = jax.tree.flatten(objective.loss, lambda each: isinstance(each, Loss))
        return (objective.penalty, objective.activity), (objective.net, layout, *losses)

    def unflatten(static: tuple[Any, ...], children: Any) -> Objective:
        (net, layout, *losses), (penalty, activity) = static, children
        objective = object.__new__(cls)  # JAX passes placeholders, which __init__ would refuse
        vars(objective).update(
            net=net, loss=layout.unflatten(losses), penalty=penalty, activity=activity
        )
        return objective

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


_register_pytree(Objective)


def check_objective(objective: Any) -> None:
    """Raise a `ValueError` unless a user's argument is an `Objective`."""
    if not isinstance(objective, Objective):
        raise ValueError(
            f"objective must be an nnlab.Objective(net, loss), got a {type(objective).__name__}"
        )
