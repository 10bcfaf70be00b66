"""One step of training, as a pure function: the gradient, then the update."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nnlab._support import arguments
from nnlab._support.arrays import Params, dtype_of, replace_leaves, widen_to_float32
from nnlab._support.printing import html_table, text_table
from nnlab.compilation.explicit_axes import call_with_auto_axes
from nnlab.compilation.precision import Precision, at_precision
from nnlab.compilation.programs import call_compiled_if_cached
from nnlab.networks.batch import Batch
from nnlab.networks.data import split_data
from nnlab.networks.display import describe_state
from nnlab.networks.objective import Key, Method, Objective, check_objective
from nnlab.training import optimizers
from nnlab.training.metrics import Metrics, add_user_metrics, divide_by_weights
from nnlab.training.objective_task import ObjectiveTask
from nnlab.training.task import LearningRule, Task, float_dtype, is_float

_AUGMENT_STREAM = 0xFFFFFFFE  # folded into a step's key, which layers split from 0 up


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class State:
    """Everything that training carries from one step to the next, as a pytree.

    It prints as a table by layer, with the number and the root mean square of the parameters.

    Attributes:
        params: The current parameters.
        opt_state: The optax optimiser's state. From `fit`, it has None in place of the arrays
            that are not trained.
        step: The number of steps taken, as an int32 scalar.
        average: With `ema`, the moving average of `params`, and otherwise None.
    """

    params: Params
    opt_state: Any
    step: jax.Array
    average: Any = None

    def _table(self, render: Callable[..., str]) -> str:
        return render(*describe_state(self.params, self.opt_state, self.step))

    def __repr__(self) -> str:
        return self._table(text_table)

    def _repr_html_(self) -> str:
        return self._table(html_table)


def init_state(params: Params, optimizer: optax.GradientTransformation) -> State:
    """Create the state before the first `step`.

    Args:
        params: The starting parameters. Those narrower than float32 are widened to it, since small
            updates would otherwise be rounded away.
        optimizer: The optax optimiser that `step` will use.

    Returns:
        A `State` with the parameters, a fresh optimiser state and a step count of 0.
    """
    params = widen_to_float32(params)
    return State(params, optimizers.initial_state(optimizer, params), jnp.zeros((), jnp.int32))


def step(
    objective: Objective,
    optimizer: optax.GradientTransformation,
    state: State,
    x: Any,
    y: Any,
    key: jax.Array | None = None,
    method: Method | LearningRule = "backprop",
    precision: Precision = "float32",
    *,
    weights: Any = None,
) -> tuple[State, dict[str, jax.Array]]:
    """Take one training step on one batch. This is the pure function that `fit` loops over.

    It is fastest under `jax.jit(nnlab.step, static_argnames="optimizer")`. If you pass `method` or
    `precision`, they must be static too. Without `jit`, code of your own, such as a layer or a
    schedule, makes it run one operation at a time.

    Args:
        objective: The `Objective` to minimise.
        optimizer: The optax optimiser that `init_state` was given.
        state: The `State` before the step.
        x: The batch's inputs, (N, *input_shape).
        y: The batch's targets, with N rows.
        key: The random key for noise. It is combined with `state.step`, so pass the same key at
            every step. With None there is no noise, but `BatchNorm` still trains.
        method: "backprop", "autodiff" or a learning rule, as in `fit`.
        precision: The precision of the matmuls and convolutions: "float32", "tensorfloat32" or
            "bfloat16".
        weights: The examples' weights, (N,), or (N, T) for a loss at each position.

    Returns:
        The new `State`, and a dict of the batch's scalar metrics before the update, such as "loss".
    """
    check_objective(objective)
    task = ObjectiveTask(objective, method, precision)
    params = task.partition(state.params)
    batch = task.convert(split_data("the batch", (x, y, weights)), dtype_of(params))
    key = None if key is None else arguments.random_key(key)
    # With the constants hoisted, a new learning rate or strength needs no new compilation.
    checked = functools.partial(_checked_step, task, optimizer)
    function = functools.partial(call_compiled_if_cached, checked, hoist_constants=True)
    return call_with_auto_axes(function, dataclasses.replace(state, params=params), batch, key)


def _checked_step(
    task: Task, optimizer: Any, state: State, batch: Batch, key: Key
) -> tuple[State, Metrics]:
    params, key = state.params, None if key is None else noise_key(key, state.step)
    # `init_state` does not know the network, so its state may cover frozen arrays and buffers.
    own = state.opt_state
    if len(jax.tree.leaves(trained := task.trainable(params))) < len(jax.tree.leaves(params)):
        like = jax.eval_shape(functools.partial(optimizers.initial_state, optimizer), trained)
        own = optimizers.restrict_state(own, like, params, trained)
    before = State(params, own, state.step)
    metrics, grads, buffers = compute_gradient(task, before, key, batch)
    after = apply_gradient(task, optimizer, before, (metrics["loss"], grads, buffers), key, batch)
    opt_state = optimizers.extend_state(state.opt_state, after.opt_state, params, trained)
    return State(after.params, opt_state, after.step, state.average), divide_by_weights(metrics)


def noise_key(key: jax.Array, step: jax.Array) -> jax.Array:
    """Return the key of the step that follows so many."""
    return jax.random.fold_in(key, step)


def compute_gradient(
    task: Task, state: State, key: Key, batch: Batch, batch_size: int = 0
) -> tuple[Metrics, Any, Any]:
    """Run the forward and the backward pass of one step.

    Args:
        task: What to differentiate.
        state: The state before the step.
        key: The step's key.
        batch: The checked batch, before augmentation.
        batch_size: The number of rows in a full batch. Per-example gradients are padded to it with
            zeros, or dpsgd would divide the noise of a short batch by a smaller number.

    Returns:
        The batch's metrics, the gradient as the optimiser takes it, and the new buffers.
    """

    def differentiate(params: Any, batch: Batch) -> tuple[Metrics, Any, Any]:
        trace, metrics, buffers = task.differentiate(params, batch, key, training=True)
        if task.metrics:
            metrics = add_user_metrics(metrics, task.metrics, task.combine(params), trace)
        if not optimizers.takes_examples(state.opt_state):
            return metrics, task.trainable(trace.grads), buffers
        if callable(task.method):
            raise ValueError("dpsgd needs one gradient per example, and a rule as method gives one")
        grads = task.trainable(task.example_gradients(params, batch, key))
        return metrics, jax.tree.map(pad, grads), buffers

    def pad(grads: jax.Array) -> jax.Array:
        return jnp.pad(grads, [(0, max(0, batch_size - len(grads)))] + [(0, 0)] * (grads.ndim - 1))

    if task.augment is not None:
        batch = _augment(task, batch, key, float_dtype(state.params))
    return at_precision(differentiate, task.precision)(state.params, batch)


def _augment(task: Any, batch: Batch, key: Any, dtype: Any) -> Batch:
    given = tuple(batch) if batch.weights is not None else batch[:2]
    found = task.augment(given, jax.random.fold_in(key, jnp.uint32(_AUGMENT_STREAM)))
    is_absent = [part is None for part in given]
    if not isinstance(found, tuple | list) or [part is None for part in found] != is_absent:
        parts = "parts, with None for y" if any(is_absent) else "arrays"
        raise ValueError(f"augment must return the batch whole, a tuple of {len(given)} {parts}")
    return task.check(dtype, "what augment returned", Batch(*found))


def apply_gradient(
    task: Task,
    optimizer: Any,
    state: State,
    gradient: tuple[jax.Array, Any, Any],
    key: Key,
    batch: Batch,
    ema: float | None = None,
) -> State:
    """Update the parameters, the buffers, the optimiser's state and the moving average.

    Args:
        task: What was differentiated.
        optimizer: The optax optimiser.
        state: The state before the step.
        gradient: The loss, the gradient and the buffers from `compute_gradient`.
        key: The step's key.
        batch: The batch. Only an optimiser that tries other points, as L-BFGS does, reads it.
        ema: The decay of `state.average`, if there is one.

    Returns:
        The state after the step.
    """

    def gradient_at(trained: Any) -> tuple[jax.Array, Any]:
        moved = dataclasses.replace(state, params=replace_leaves(state.params, trained))
        metrics, grads, _ = compute_gradient(task, moved, key, batch)
        return metrics["loss"], grads

    def next_value(new: Any, old: Any) -> Any:
        if new is not old and skipped is not None and is_float(old):
            new = jnp.where(skipped & ~jnp.isfinite(new), old, new)
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    (loss, grads, buffers), trained = gradient, task.trainable(state.params)
    updates, opt_state = optimizers.update(
        optimizer, state.opt_state, trained, loss, grads, gradient_at
    )
    skipped = optimizers.was_skipped(opt_state)
    params = jax.tree.map(next_value, replace_leaves(state.params, buffers), state.params)
    params = replace_leaves(params, optax.apply_updates(trained, updates))
    after = State(params, opt_state, state.step + 1)
    if ema is None:
        return after
    # This rate removes the bias towards the starting parameters, as `optax.ema` does.
    steps = after.step.astype(float_dtype(params))
    rate = (1 - ema) / -jnp.expm1(steps * (math.log(ema) if ema else -math.inf))
    latest = evaluation_params(after)
    average = jax.tree.map(
        lambda mean, new: mean + rate * (new - mean) if is_float(new) else new,
        task.averaged(state.average),
        task.averaged(latest),
    )
    return dataclasses.replace(after, average=replace_leaves(latest, average))


def evaluation_params(state: State) -> Any:
    """Return the parameters to validate and to return, which are usually `state.params`."""
    if state.average is not None:
        return state.average
    return optimizers.evaluation_params(state.opt_state, state.params)
