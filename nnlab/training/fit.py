"""Train one network, and evaluate it."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from nnlab._support import arguments
from nnlab._support.arrays import Params, cast, check_column_order, check_row_order, dtype_of
from nnlab.io.files import AnyPath
from nnlab.networks.objective import Method, Objective
from nnlab.tracing.precision import Precision
from nnlab.training.data import Resident, measured, shuffle_seed
from nnlab.training.host import Callback, Settings, train
from nnlab.training.job import Member, first_state
from nnlab.training.learner import Supervised
from nnlab.training.result import FIND_A_NAN, DivergedError, Result, result_of
from nnlab.training.step import State


def fit(
    objective: Objective,
    params: Params | State,
    data: tuple[Any, Any],
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None = 32,
    key: jax.Array | None = None,
    method: Method = "backprop",
    validation: tuple[Any, Any] | None = None,
    patience: int | None = None,
    shuffle: bool = True,
    precision: Precision = "float32",
    devices: Sequence[Any] | None = None,
    stream: bool | None = None,
    callback: Callback | None = None,
    check_every: int | None = None,
    checkpoint: AnyPath | None = None,
    checkpoint_every: int = 1,
    resume: bool = False,
    progress: bool = False,
) -> Result:
    """Train `params` on `data`, an (x, y) pair, using every row once an epoch.

    Args:
        params: Starting parameters, or an earlier `result.state` to go on from.
        optimizer: An optax optimiser. A new one that differs only in its numbers compiles nothing.
        batch_size: Rows a step; the last batch may be smaller. None means all rows.
        key: Decides the shuffling and the noise. The default is `jax.random.key(0)`.
        method: "backprop" for the hand-written rules, or "autodiff" for `jax.grad`.
        validation: An (x, y) pair to evaluate after each epoch.
        patience: Stop after this many epochs with no new lowest validation loss, and return the
            best epoch's parameters.
        precision: Of the products in a step: "float32", "tensorfloat32" or "bfloat16".
        devices: Split each batch over these. Across processes, each passes its own rows.
        stream: Keep the data on the host. By default, done for a memory-mapped file and for data
            that would take half of the device's memory.
        callback: Called as callback(epoch, params, metrics) after each epoch, counted from 0.
            Returning True stops training.
        check_every: Run `cross_check` on a batch before training and after every so many epochs.
        checkpoint: A file for the run, written every `checkpoint_every` epochs, at the end and on
            an exception. Short epochs are run, and so saved, several at a time.
        resume: Go on from `checkpoint` if it exists, up to `epochs` in all. Another run's file is
            refused.
        progress: Show a progress bar.

    Raises:
        DivergedError: The loss or a parameter is no longer finite, or the loss grew a millionfold.
        GradientCheckError: A `check_every` check failed. It carries `.report`.

    Any exception that ends a run, Ctrl-C included, carries the last sound state as `.result`.
    """
    learner = Supervised(objective, method, precision)
    settings = Settings(
        epochs=epochs,
        batch_size=batch_size,
        validation=validation,
        patience=patience,
        shuffle=shuffle,
        devices=devices,
        stream=stream,
        callback=callback,
        check_every=check_every,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        resume=resume,
        progress=progress,
    )
    check_pairs(data, validation)
    state = first_state(learner, params, optimizer, None, stacked=False)
    key = jax.random.key(0) if key is None else arguments.random_key(key)
    strengths = cast(jax.tree.leaves(learner), dtype_of(state.params))
    member = Member(strengths, None, key, shuffle_seed(key))
    result = train(learner, optimizer, member, state, data, settings, result_of)
    if result.stop_reason == "diverged":
        raise DivergedError(
            f"training diverged after {result.epochs} good epochs: the loss or the parameters blew "
            f"up. Lower the learning rate, clip the gradient or standardise the data. {FIND_A_NAN}",
            result,
        )
    return result


def evaluate(objective: Objective, params: Params, data: tuple[Any, Any]) -> dict[str, float]:
    """The "loss" on `data` without the penalty, and a classifier's "accuracy", at inference."""
    learner = Supervised(objective)
    params = objective.net.check_params(params)
    check_pairs(data, None)
    rows = Resident("data", data, learner, dtype_of(params), None).rows
    return measured(learner.measure, rows, params)


def check_pairs(data: Any, validation: Any) -> None:
    """Insist on (x, y) pairs whose rows and columns line up."""
    for name, pair in {"data": data, "validation": validation}.items():
        if name == "validation" and pair is None:
            continue
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{name} must be a pair (x, y), got a {type(pair).__name__}")
        check_row_order(f"{name}: y", pair[1], pair[0])
        for own, first in zip(pair, data, strict=True):
            check_column_order(name, own, first)
