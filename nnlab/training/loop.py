"""The compiled part of `fit`: scans over batches, and the decisions at the end of an epoch."""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnlab.arrays import Params
from nnlab.objective import Objective
from nnlab.training.metrics import Data, Metrics, mean_by_blocks, mean_metrics
from nnlab.training.plan import Plan
from nnlab.training.shuffle import shuffled
from nnlab.training.step import State, step

BLOW_UP = 1e6  # a loss that grew by this factor has diverged, even if it is still finite
_PROBE_ROWS = 8  # the rows on which that growth is watched
_SHUFFLE_STREAM = 0xFFFFFFFF  # folded into the key; no step has this number


class Status(enum.IntEnum):
    RUNNING = 0
    OUT_OF_PATIENCE = 1
    DIVERGED = 2


class Task(NamedTuple):
    """What stays the same through a run. These are arguments, so new values compile nothing."""

    objective: Objective
    data: Data
    validation: Data | None
    key: jax.Array
    patience: Any  # 0 for none


class Best(NamedTuple):
    """The epoch with the lowest validation loss so far; -1 before the first."""

    params: Params
    loss: jax.Array
    epoch: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Run:
    """Training as it stands between two compiled calls. `state` is always a sound one."""

    state: State
    status: jax.Array
    epoch: jax.Array  # finished epochs
    batch: jax.Array  # finished batches of the current epoch
    means: Metrics  # those batches' share of the epoch's means
    ceiling: jax.Array
    best: Best | None


def begin(task: Task, state: State) -> Run:
    """A run that is about to take its first step from `state`."""
    ceiling, means = _ceiling_and_zeros(task, state.params)
    zero = jnp.zeros((), jnp.int32)
    best = None
    if task.validation is not None:
        best = Best(state.params, jnp.full((), jnp.inf, ceiling.dtype), zero - 1)
    return Run(state, zero, zero, zero, means, ceiling, best)


def metric_names(task: Task, run: Run) -> list[str]:
    """The names of an epoch's metrics, the loss first."""
    prefixes = [""] if task.validation is None else ["", "val_"]
    return [prefix + name for prefix in prefixes for name in sorted(run.means, reverse=True)]


@functools.partial(jax.jit, static_argnames="plan")
def run_window(plan: Plan, task: Task, run: Run) -> Run:
    """Advance by one window of full batches."""
    return _if_sound(task, _train(plan, task, run, plan.window, plan.batch_size), run)


@functools.partial(jax.jit, static_argnames="plan")
def run_epochs(plan: Plan, task: Task, run: Run, count: Any) -> tuple[Run, Metrics]:
    """Close `count` epochs, or fewer if the run stops. The metrics have a row for each."""
    first = run.epoch
    log = {k: jnp.zeros(plan.epochs_at_once, run.ceiling.dtype) for k in metric_names(task, run)}

    def unfinished(carry: tuple[Run, Metrics]) -> jax.Array:
        return (carry[0].status == Status.RUNNING.value) & (carry[0].epoch - first < count)

    def close_epoch(carry: tuple[Run, Metrics]) -> tuple[Run, Metrics]:
        run, log = carry
        closed, metrics = _close_epoch(plan, task, run)
        return closed, {name: log[name].at[run.epoch - first].set(metrics[name]) for name in log}

    return jax.lax.while_loop(unfinished, close_epoch, (run, log))


def _close_epoch(plan: Plan, task: Task, before: Run) -> tuple[Run, Metrics]:
    full, rest = divmod(plan.rows - plan.windows * plan.window * plan.batch_size, plan.batch_size)
    run = _train(plan, task, before, full, plan.batch_size) if full else before
    run = _train(plan, task, run, 1, rest) if rest else run
    metrics = dict(run.means)
    if task.validation is not None and run.best is not None:
        held_out = mean_metrics(task.objective, run.state.params, task.validation)
        metrics |= {f"val_{name}": value for name, value in held_out.items()}
        now = Best(run.state.params, held_out["loss"], run.epoch)
        best = _select(now.loss < run.best.loss, now, run.best)
        spent = (task.patience > 0) & (run.epoch - best.epoch >= task.patience)
        status = jnp.where(spent, Status.OUT_OF_PATIENCE.value, run.status)
        run = dataclasses.replace(run, best=best, status=status)
    run = _if_sound(task, dataclasses.replace(run, epoch=run.epoch + 1), before)
    batch, means = jax.tree.map(jnp.zeros_like, (run.batch, run.means))
    return dataclasses.replace(run, batch=batch, means=means), metrics


def _train(plan: Plan, task: Task, run: Run, count: int, size: int) -> Run:
    """Scan over the epoch's next `count` batches, of `size` rows each."""
    rows = run.batch * plan.batch_size + jnp.arange(count * size, dtype=jnp.int32)
    if plan.shuffle:
        stream = jax.random.fold_in(task.key, jnp.uint32(_SHUFFLE_STREAM))
        rows = shuffled(jax.random.fold_in(stream, run.state.step - run.batch), rows, plan.rows)

    def one_step(state: State, rows: jax.Array) -> tuple[State, Metrics]:
        x, y = task.data if size == plan.rows else (_take(array, rows) for array in task.data)
        return step(task.objective, plan.optimizer, state, x, y, task.key, plan.method)

    state, metrics = jax.lax.scan(one_step, run.state, rows.reshape(count, size))
    means = {name: run.means[name] + (metrics[name] * (size / plan.rows)).sum() for name in metrics}
    return dataclasses.replace(run, state=state, batch=run.batch + count, means=means)


def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def _if_sound(task: Task, run: Run, before: Run) -> Run:
    """`run`, unless it has diverged: then `before`, marked so."""
    params = run.state.params
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((params, run.means))]
    sound = jnp.stack(finite).all() & (_probe(task, params)["loss"] <= run.ceiling)
    return _select(sound, run, dataclasses.replace(before, status=jnp.int32(Status.DIVERGED.value)))


def _probe(task: Task, params: Params) -> Metrics:
    """The metrics on a few fixed rows. Unlike a batch's, they see the latest update."""
    x, y = task.data
    stride = -(-len(x) // _PROBE_ROWS)
    return mean_metrics(task.objective, params, (x[::stride], y[::stride]))


@jax.jit
def _ceiling_and_zeros(task: Task, params: Params) -> tuple[jax.Array, Metrics]:
    """The probe's loss past which the run has diverged, and empty means.

    The ceiling also allows for the size of the targets, or a run that starts from a perfect fit
    would count as diverged after any step.
    """

    def of_zero_scores(x: jax.Array, y: jax.Array) -> Metrics:
        scores = jnp.zeros((len(x), *task.objective.net.output_shape), x.dtype)
        return {"loss": task.objective.loss.value(scores, y).mean()}

    probe, silent = _probe(task, params), mean_by_blocks(of_zero_scores, task.data)
    scale = jnp.maximum(jnp.maximum(abs(probe["loss"]), abs(silent["loss"])), 1)
    ceiling = jnp.minimum(BLOW_UP * scale, jnp.finfo(scale.dtype).max)
    return ceiling, jax.tree.map(jnp.zeros_like, probe)
