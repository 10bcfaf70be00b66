"""The host loop of training. Progress, callbacks and Ctrl-C happen between its compiled calls."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from nnlab import arguments
from nnlab.arrays import Params, cast, dtype_of
from nnlab.objective import METHODS, Method, Objective
from nnlab.training import loop
from nnlab.training.loop import Run, Status, Task
from nnlab.training.plan import Plan, make_plan
from nnlab.training.progress import progress_bar
from nnlab.training.result import DivergedError, Result, StopReason
from nnlab.training.step import State, check_optimizer, init_state

Callback: TypeAlias = Callable[[int, Params, dict[str, float]], Any]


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
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Train `params` on `data`, an (x, y) pair, using every row once an epoch.

    Args:
        params: Starting parameters, or an earlier `result.state` to go on from.
        optimizer: Any optax optimiser. Reuse the object: a new one compiles anew.
        batch_size: Rows a step; the last batch may be smaller. None means all rows.
        key: Decides the shuffling and the noise. The default is `jax.random.key(0)`.
        method: "backprop" for the hand-written rules, or "autodiff" for `jax.grad`.
        validation: An (x, y) pair to evaluate after each epoch.
        patience: Stop after this many epochs with no new lowest validation loss, and return the
            best epoch's parameters.
        callback: Called as callback(epoch, params, metrics) after each epoch, counted from 0.
            Returning True stops training.
        progress: Show a progress bar.

    Raises:
        DivergedError: The loss or a parameter is no longer finite, or the loss grew a millionfold.
            This error, and the KeyboardInterrupt from Ctrl-C, carry the last finite state as
            `.result`.
    """
    if not isinstance(objective, Objective):
        raise ValueError(
            f"objective must be an nnlab.Objective(net, loss), got a {type(objective).__name__}"
        )
    epochs = arguments.count("epochs", epochs, minimum=0)
    arguments.choice("method", method, METHODS)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of (epoch, params, metrics): {callback!r}")
    state = _starting_state(objective, params, optimizer)
    task = _task(objective, dtype_of(state.params), data, validation, key, patience)
    rows = len(task.data[0])
    batch_size = rows if batch_size is None else arguments.count("batch_size", batch_size)
    validation_rows = 0 if task.validation is None else len(task.validation[0])
    plan = make_plan(objective.net, optimizer, method, shuffle, rows, batch_size, validation_rows)
    return _drive(plan, task, loop.begin(task, state), epochs, callback, progress)


def _starting_state(objective: Objective, start: Params | State, optimizer: Any) -> State:
    check_optimizer(optimizer)
    params = objective.net.check_params(start.params if isinstance(start, State) else start)
    for path, leaf in jax.tree.leaves_with_path(params):
        if not np.isfinite(leaf).all():
            name = jax.tree_util.keystr(path)
            raise ValueError(f"params{name} holds NaN or infinity; start from finite parameters")
    fresh = init_state(params, optimizer)
    if not isinstance(start, State):
        return fresh
    if jax.tree.structure(start.opt_state) != jax.tree.structure(fresh.opt_state):
        raise ValueError("params is another optimizer's state; pass its .params to start afresh")
    return dataclasses.replace(start, params=fresh.params)


def _task(
    objective: Objective, dtype: np.dtype, data: Any, validation: Any, key: Any, patience: Any
) -> Task:
    def checked(name: str, pair: Any) -> loop.Data:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{name} must be a pair (x, y), got a {type(pair).__name__}")
        try:
            return objective.check_data(pair[0], pair[1], dtype)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    if patience is not None and validation is None:
        raise ValueError("patience watches the validation loss; pass validation=(x, y) as well")
    task = Task(
        cast(objective, dtype),
        checked("data", data),
        None if validation is None else checked("validation", validation),
        jax.random.key(0) if key is None else arguments.random_key(key),
        np.int32(0 if patience is None else min(arguments.count("patience", patience), 2**31 - 1)),
    )
    if validation is not None:
        _check_column_order(data[0], validation[0])
    return task


def _check_column_order(x: Any, validation_x: Any) -> None:
    ours, theirs = (list(getattr(table, "columns", ())) for table in (x, validation_x))
    if ours != theirs and set(ours) == set(theirs):
        raise ValueError(
            f"validation has the columns {theirs} but data has {ours}; put them in the same order"
        )


def _drive(
    plan: Plan, task: Task, run: Run, epochs: int, callback: Callback | None, progress: bool
) -> Result:
    history: dict[str, list[float]] = {name: [] for name in loop.metric_names(task, run)}
    at_once = plan.epochs_at_once if callback is None else 1
    done, reason = 0, None
    try:
        with progress_bar(progress, epochs, plan.steps) as show:
            while reason is None and done < epochs:
                if int(run.batch) < plan.windows * plan.window:
                    run = jax.block_until_ready(loop.run_window(plan, task, run))
                else:
                    after, log = loop.run_epochs(plan, task, run, min(at_once, epochs - done))
                    closed = int(after.epoch) - done
                    for name, values in history.items():
                        values += np.asarray(log[name])[:closed].tolist()
                    run, done = after, done + closed
                    if closed and callback is not None:
                        latest = {name: values[-1] for name, values in history.items()}
                        if _says_stop(callback(done - 1, run.state.params, latest)):
                            reason = "callback"
                reason = _REASONS.get(Status(int(run.status)), reason)
                show(done, int(run.batch), history)
    except KeyboardInterrupt as interrupt:
        vars(interrupt)["result"] = _result(task, run, history, "interrupted")
        raise
    result = _result(task, run, history, reason or "epochs")
    if reason == "diverged":
        raise DivergedError(
            f"training diverged after {result.epochs} good epochs: the loss or the parameters blew "
            "up. Lower the learning rate, clip the gradient or standardise the data",
            result,
        )
    return result


_REASONS: dict[Status, StopReason] = {
    Status.OUT_OF_PATIENCE: "patience",
    Status.DIVERGED: "diverged",
}


def _says_stop(answer: Any) -> bool:
    """Only a true boolean stops: `lambda ...: file.write(...)` returns a count by accident."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)


def _result(task: Task, run: Run, history: dict[str, list[float]], reason: StopReason) -> Result:
    params, best_epoch = run.state.params, None
    if run.best is not None and int(run.best.epoch) >= 0:
        best_epoch = int(run.best.epoch)
        params = run.best.params if task.patience else params
    # Ctrl-C can fall between the writing of the history and the keeping of the run.
    columns = {name: np.array(values[: int(run.epoch)]) for name, values in history.items()}
    return Result(params, run.state, columns, reason, best_epoch)
