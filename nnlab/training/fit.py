"""The host loop of training. Progress, callbacks and Ctrl-C happen between its compiled calls."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from nnlab import arguments
from nnlab.arrays import Params, cast, dtype_of
from nnlab.checking.cross_check import cross_check
from nnlab.objective import METHODS, Method, Objective
from nnlab.training import loop
from nnlab.training.loop import Run, Status, Task
from nnlab.training.metrics import check_pair
from nnlab.training.plan import Plan, make_plan
from nnlab.training.progress import progress_bar
from nnlab.training.result import DivergedError, GradientCheckError, Result, StopReason
from nnlab.training.step import State, check_optimizer, init_state

Callback: TypeAlias = Callable[[int, Params, dict[str, float]], Any]

_CHECKED_ROWS = 32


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
    check_every: int | None = None,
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
        check_every: Run `cross_check` on a batch before training and after every so many epochs.
        progress: Show a progress bar.

    Raises:
        DivergedError: The loss or a parameter is no longer finite, or the loss grew a millionfold.
            This error, and the KeyboardInterrupt from Ctrl-C, carry the last finite state as
            `.result`.
        GradientCheckError: A `check_every` check failed. It carries `.report` and `.result`.
    """
    if not isinstance(objective, Objective):
        raise ValueError(
            f"objective must be an nnlab.Objective(net, loss), got a {type(objective).__name__}"
        )
    epochs = arguments.count("epochs", epochs, minimum=0)
    arguments.choice("method", method, METHODS)
    check_every = None if check_every is None else arguments.count("check_every", check_every)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of (epoch, params, metrics): {callback!r}")
    state = _starting_state(objective, params, optimizer)
    task = _task(objective, dtype_of(state.params), data, validation, key, patience)
    rows = len(task.data[0])
    batch_size = rows if batch_size is None else arguments.count("batch_size", batch_size)
    validation_rows = 0 if task.validation is None else len(task.validation[0])
    plan = make_plan(objective.net, optimizer, method, shuffle, rows, batch_size, validation_rows)
    return _drive(plan, task, loop.begin(task, state), epochs, callback, check_every, progress)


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
    if len({jax.tree.structure(state.opt_state) for state in (start, fresh)}) > 1:
        raise ValueError("params is another optimizer's state; pass its .params to start afresh")
    return dataclasses.replace(start, params=fresh.params)


def _task(
    objective: Objective, dtype: np.dtype, data: Any, validation: Any, key: Any, patience: Any
) -> Task:
    if patience is not None and validation is None:
        raise ValueError("patience watches the validation loss; pass validation=(x, y) as well")
    task = Task(
        cast(objective, dtype),
        check_pair("data", data, objective, dtype),
        None if validation is None else check_pair("validation", validation, objective, dtype),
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
    plan: Plan,
    task: Task,
    run: Run,
    epochs: int,
    callback: Callback | None,
    check_every: int | None,
    progress: bool,
) -> Result:
    history: dict[str, list[float]] = {name: [] for name in loop.metric_names(task, run)}
    at_once = plan.epochs_at_once if callback is None else 1
    done = 0
    reason: StopReason | None = None
    try:
        with progress_bar(progress, epochs, plan.steps) as show:
            if check_every:
                _check(plan, task, run, history)
            while reason is None and done < epochs:
                closed = 0
                if int(run.batch) < plan.windows * plan.window:
                    run = jax.block_until_ready(loop.run_window(plan, task, run))
                else:
                    until_check = check_every - done % check_every if check_every else epochs
                    count = min(at_once, until_check, epochs - done)
                    after, log = loop.run_epochs(plan, task, run, count)
                    closed = int(after.epoch) - done
                    for name, values in history.items():
                        values += np.asarray(log[name])[:closed].tolist()
                    run, done = after, done + closed
                show(done, int(run.batch), history)
                if closed and check_every and done % check_every == 0:
                    _check(plan, task, run, history)
                if closed and callback is not None:
                    latest = {name: values[-1] for name, values in history.items()}
                    if _says_stop(callback(done - 1, run.state.params, latest)):
                        reason = "callback"
                reason = _REASONS.get(Status(int(run.status)), reason)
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


def _check(plan: Plan, task: Task, run: Run, history: dict[str, list[float]]) -> None:
    """Cross-check on other rows and other noise each time. Only a failure stops training."""
    epoch = int(run.epoch)
    size = min(plan.rows, _CHECKED_ROWS)
    rows = np.random.default_rng(epoch).choice(plan.rows, size, replace=False)
    x, y = (array[rows] for array in task.data)
    report = cross_check(
        task.objective, run.state.params, x, y, jax.random.fold_in(task.key, epoch)
    )
    if report.verdict == "fail":
        message = f"the gradient check failed after {epoch} epochs\n{report}"
        raise GradientCheckError(message, _result(task, run, history, "check"), report)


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
