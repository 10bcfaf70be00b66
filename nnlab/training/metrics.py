"""The loss and the accuracy over a whole data set."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab._support.arrays import Params, dtype_of
from nnlab.networks.losses import Loss
from nnlab.networks.objective import Objective
from nnlab.tracing.precision import at_precision
from nnlab.training.placement import Rows

Metrics: TypeAlias = dict[str, jax.Array]

_BLOCK_ROWS = 1024  # evaluated at once, so that memory does not grow with the data


def evaluate(objective: Objective, params: Params, data: tuple[Any, Any]) -> dict[str, float]:
    """The "loss" on `data` without the penalty, and a classifier's "accuracy", at inference."""
    params = objective.net.check_params(params)
    rows = Rows(*check_pair("data", data, objective, dtype_of(params)))
    return {name: float(value) for name, value in mean_metrics(objective, params, rows).items()}


def as_pair(name: str, pair: Any) -> tuple[Any, Any]:
    """The argument called `name` as (x, y)."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"{name} must be a pair (x, y), got a {type(pair).__name__}")
    return pair[0], pair[1]


def check_pair(
    name: str, pair: Any, objective: Objective, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The argument called `name` as checked (x, y) on the device."""
    x, y = as_pair(name, pair)
    try:
        return objective.check_data(x, y, dtype)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def accuracy_metric(loss: Loss, scores: jax.Array, y: jax.Array) -> Metrics:
    """{"accuracy": the batch's mean} for a classifier, else nothing."""
    right = loss.accuracy(scores, y)
    return {} if right is None else {"accuracy": right.astype(scores.dtype).mean()}


def batch_metrics(objective: Objective, params: Params, x: jax.Array, y: jax.Array) -> Metrics:
    """`evaluate` on one checked batch."""
    scores, loss = at_precision(objective.net.apply, "float32")(params, x), objective.loss
    return {"loss": loss.value(scores, y).mean()} | accuracy_metric(loss, scores, y)


@jax.jit
def mean_metrics(objective: Objective, params: Params, data: Rows) -> Metrics:
    """`evaluate` on checked rows."""
    return _mean_by_blocks(functools.partial(batch_metrics, objective, params), data)


@functools.partial(jax.jit, static_argnums=(0, 1))
def loss_of_zero_scores(loss: Loss, shape: tuple[int, ...], data: Rows) -> jax.Array:
    """The mean loss of a network that answers 0: the scale that the targets set."""

    def measure(x: jax.Array, y: jax.Array) -> Metrics:
        return {"loss": loss.value(jnp.zeros((len(x), *shape), x.dtype), y).mean()}

    return abs(_mean_by_blocks(measure, data)["loss"])


def _mean_by_blocks(measure: Callable[[jax.Array, jax.Array], Metrics], data: Rows) -> Metrics:
    def share(start: Any, size: int) -> Metrics:
        metrics = measure(*data.take(start + jnp.arange(size, dtype=jnp.int32)))
        return {name: value * (size / len(data)) for name, value in metrics.items()}

    blocks = (len(data) - 1) // _BLOCK_ROWS
    last = share(blocks * _BLOCK_ROWS, len(data) - blocks * _BLOCK_ROWS)
    if not blocks:
        return last
    starts = jnp.arange(blocks, dtype=jnp.int32) * _BLOCK_ROWS
    shares = jax.lax.map(functools.partial(share, size=_BLOCK_ROWS), starts)
    return {name: last[name] + shares[name].sum() for name in last}
