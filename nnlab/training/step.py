"""One step of training, as a pure function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nnlab._support import arguments
from nnlab._support.arrays import Params, cast
from nnlab.networks.network import Network
from nnlab.networks.objective import Method, Objective
from nnlab.tracing.precision import Precision, at_precision
from nnlab.training.metrics import accuracy_metric


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """All that training carries from one step to the next."""

    params: Params
    opt_state: Any
    step: jax.Array
    """The number of steps taken."""


def check_optimizer(optimizer: Any) -> None:
    """Insist on an optax gradient transformation."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ValueError(
            "optimizer must be an optax optimiser, such as optax.adam(1e-3) or "
            f"optax.sgd(schedule); got {optimizer!r}"
        )


def init_state(params: Params, optimizer: optax.GradientTransformation) -> State:
    """The state before the first step.

    Parameters narrower than float32 are widened to it, since they would round small steps away.
    """
    check_optimizer(optimizer)
    with jax.numpy_dtype_promotion("standard"):
        params = cast(params, jnp.result_type(jnp.float32, *jax.tree.leaves(params)))
    opt_state = optimizer.init(params)
    if isinstance(opt_state, optax.LookaheadState):
        raise ValueError(
            "optimizer is optax.lookahead, which needs two sets of parameters; drive it with "
            "objective.value_and_grad in a loop of your own"
        )
    # A Python number in the state would change type after one step and force a second compile.
    opt_state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), opt_state)
    return State(params, opt_state, jnp.zeros((), jnp.int32))


def step(
    objective: Objective,
    optimizer: optax.GradientTransformation,
    state: State,
    x: Any,
    y: Any,
    key: jax.Array | None = None,
    method: Method = "backprop",
    precision: Precision = "float32",
) -> tuple[State, dict[str, jax.Array]]:
    """Update `state` on one batch. Returns the new state, and the batch's metrics before it.

    Noise derives from `key` and `state.step`, so pass the same key at every step.
    """
    params, x, y = objective.check_inputs(state.params, x, y)
    if key is not None:
        key = jax.random.fold_in(arguments.random_key(key), state.step)
    gradient = at_precision(functools.partial(objective.trace, method=method), precision)
    trace = gradient(params, x, y, key)
    grads = _without_frozen(objective.net, trace.grads)
    with jax.default_matmul_precision("highest"):
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grads,
            state.opt_state,
            params,
            value=trace.value,
            grad=grads,
            value_fn=_for_line_search(objective, x, y, key, method),
        )
    opt_state = jax.tree.map(
        lambda new, old: jnp.asarray(new, old.dtype), opt_state, state.opt_state
    )
    scores = trace.outputs[objective.net.names[-1]]
    metrics = {"loss": trace.value} | accuracy_metric(objective.loss, scores, y)
    params = optax.apply_updates(params, _without_frozen(objective.net, updates))
    return State(params, opt_state, state.step + 1), metrics


def _without_frozen(net: Network, tree: Params) -> Params:
    """Zeros for frozen layers. Weight decay moves a layer even when its gradient is 0."""
    return tree | {name: optax.tree.zeros_like(tree[name]) for name in net.frozen if name in tree}


def _for_line_search(
    objective: Objective, x: jax.Array, y: jax.Array, key: jax.Array | None, method: Method
) -> Callable[[Params], jax.Array]:
    """E as a function of the parameters, for optimisers such as L-BFGS.

    Those differentiate it themselves, so under backprop it answers with the hand-written gradient.
    """
    net = objective.net

    def value(params: Params) -> jax.Array:
        held = {name: jax.lax.stop_gradient(params[name]) for name in net.frozen if name in params}
        return objective.value(params | held, x, y, key)

    def hand_slope(primals: tuple[Params], tangents: tuple[Params]) -> tuple[jax.Array, jax.Array]:
        total, grads = objective.value_and_grad(primals[0], x, y, key)
        return total, optax.tree.vdot(_without_frozen(net, grads), tangents[0])

    if method == "autodiff":
        return value
    by_hand = jax.custom_jvp(value)
    by_hand.defjvp(hand_slope)
    return by_hand
