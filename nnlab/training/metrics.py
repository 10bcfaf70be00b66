"""The loss and the accuracy over a whole data set."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab.arrays import Params, dtype_of
from nnlab.losses import Loss
from nnlab.objective import Objective

Metrics: TypeAlias = dict[str, jax.Array]
Data: TypeAlias = tuple[jax.Array, jax.Array]

_BLOCK_ROWS = 1024  # evaluated at once, so that memory does not grow with the data


def evaluate(objective: Objective, params: Params, data: tuple[Any, Any]) -> dict[str, float]:
    """The "loss" on `data` without the penalty, and a classifier's "accuracy", at inference."""
    params = objective.net.check_params(params)
    metrics = mean_metrics(objective, params, check_pair("data", data, objective, dtype_of(params)))
    return {name: float(value) for name, value in metrics.items()}


def check_pair(name: str, pair: Any, objective: Objective, dtype: DTypeLike) -> Data:
    """The argument called `name` as checked (x, y) on the device."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"{name} must be a pair (x, y), got a {type(pair).__name__}")
    try:
        return objective.check_data(pair[0], pair[1], dtype)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def accuracy_metric(loss: Loss, scores: jax.Array, y: jax.Array) -> Metrics:
    """{"accuracy": the batch's mean} for a classifier, else nothing."""
    right = loss.accuracy(scores, y)
    return {} if right is None else {"accuracy": right.astype(scores.dtype).mean()}


@jax.jit
def mean_metrics(objective: Objective, params: Params, data: Data) -> Metrics:
    """`evaluate` on checked arrays."""

    def measure(x: jax.Array, y: jax.Array) -> Metrics:
        with jax.default_matmul_precision("highest"):
            scores = objective.net.apply(params, x)
        loss = objective.loss
        return {"loss": loss.value(scores, y).mean()} | accuracy_metric(loss, scores, y)

    return mean_by_blocks(measure, data)


def mean_by_blocks(measure: Callable[[jax.Array, jax.Array], Metrics], data: Data) -> Metrics:
    """The mean over all rows of what `measure` averages over a block of them."""
    total = len(data[0])

    def share(start: Any, size: int) -> Metrics:
        metrics = measure(*(jax.lax.dynamic_slice_in_dim(array, start, size) for array in data))
        return {name: value * (size / total) for name, value in metrics.items()}

    blocks = (total - 1) // _BLOCK_ROWS
    last = share(blocks * _BLOCK_ROWS, total - blocks * _BLOCK_ROWS)
    if not blocks:
        return last
    starts = jnp.arange(blocks) * _BLOCK_ROWS
    shares = jax.lax.map(functools.partial(share, size=_BLOCK_ROWS), starts)
    return {name: last[name] + shares[name].sum() for name in last}
