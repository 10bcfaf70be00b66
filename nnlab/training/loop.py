"""The compiled part of training: scans over batches, and the decisions at the end of an epoch.

Everything is written for one run. For a stack of runs, `for_members` maps each piece, and the
scans stay outside it.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params
from nnlab.networks.objective import Objective
from nnlab.tracing.members import for_members, moved
from nnlab.training.metrics import Metrics, batch_metrics, mean_metrics
from nnlab.training.placement import Rows, constrained
from nnlab.training.plan import Plan
from nnlab.training.shuffle import shuffled
from nnlab.training.step import State, step

BLOW_UP = 1e6  # a loss that grew by this factor has diverged, even if it is still finite


class Status(enum.IntEnum):
    RUNNING = 0
    OUT_OF_PATIENCE = 1
    DIVERGED = 2


class Member(NamedTuple):
    """What may differ between the runs of a stack."""

    objective: Objective
    key: jax.Array
    seed: jax.Array  # of the shuffling
    rate: jax.Array | None  # if set, the plan's optimizer is a function of it


class Task(NamedTuple):
    """What stays the same through a run. These are arguments, so new values compile nothing."""

    member: Member
    data: Rows  # when streaming, just the rows of this call, in order
    probe: tuple[jax.Array, jax.Array]  # a few fixed rows, on which divergence is watched
    validation: Rows | None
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
    ceiling: jax.Array  # of the probe's loss
    best: Best | None


@functools.partial(jax.jit, static_argnames="plan")
def begin(plan: Plan, task: Task, state: State, target_scale: jax.Array) -> Run:
    """A run that is about to take its first step from `state`.

    The ceiling allows for the targets' scale too, or a run that starts from a perfect fit would
    count as diverged after any step.
    """

    def one(member: Member, state: State) -> Run:
        probe = batch_metrics(member.objective, state.params, *task.probe)
        scale = jnp.maximum(jnp.maximum(abs(probe["loss"]), target_scale), 1)
        ceiling = jnp.minimum(BLOW_UP * scale, jnp.finfo(scale.dtype).max)
        zero, best = jnp.zeros((), jnp.int32), None
        if task.validation is not None:
            best = Best(state.params, jnp.full((), jnp.inf, scale.dtype), zero - 1)
        return Run(state, zero, zero, zero, jax.tree.map(jnp.zeros_like, probe), ceiling, best)

    stacked = plan.member_axis is not None
    return constrained((jax.vmap(one) if stacked else one)(task.member, state), plan.mesh, stacked)


def metric_names(task: Task, run: Run) -> list[str]:
    """The names of an epoch's metrics, the loss first."""
    prefixes = [""] if task.validation is None else ["", "val_"]
    return [prefix + name for prefix in prefixes for name in sorted(run.means, reverse=True)]


@functools.partial(jax.jit, static_argnames="plan")
def run_window(plan: Plan, task: Task, run: Run) -> Run:
    """Advance by one window of full batches."""
    task, before = _entering(plan, task, run)
    after = _train(plan, task, before, 0, plan.window, plan.batch_size)
    return _leaving(plan, _each(plan, task, _if_sound, after, before))


@functools.partial(jax.jit, static_argnames="plan")
def run_epochs(plan: Plan, task: Task, run: Run, count: Any) -> tuple[Run, Metrics]:
    """Close `count` epochs, or fewer if every run stops. The metrics have a row for each."""
    task, run = _entering(plan, task, run)
    blank = jnp.zeros((plan.epochs_at_once, *run.ceiling.shape), run.ceiling.dtype)
    full, rest = divmod(len(plan.rows_from(plan.windows * plan.window)), plan.batch_size)

    def unfinished(carry: tuple[Run, Metrics, jax.Array]) -> jax.Array:
        run, _, done = carry
        return (run.status == Status.RUNNING.value).any() & (done < count)

    def epoch(carry: tuple[Run, Metrics, jax.Array]) -> tuple[Run, Metrics, jax.Array]:
        before, log, done = carry
        run = _train(plan, task, before, 0, full, plan.batch_size) if full else before
        run = _train(plan, task, run, full, 1, rest) if rest else run
        run, metrics = _each(plan, task, _closed, run, before)
        return run, {name: log[name].at[done].set(metrics[name]) for name in log}, done + 1

    start = run, dict.fromkeys(metric_names(task, run), blank), jnp.zeros((), jnp.int32)
    run, log, _ = jax.lax.while_loop(unfinished, epoch, start)
    return _leaving(plan, run), constrained(log, plan.mesh, split=False)


def _entering(plan: Plan, task: Task, run: Run) -> tuple[Task, Run]:
    member, run = moved((task.member, run), 0, plan.member_axis)
    return task._replace(member=member), run


def _leaving(plan: Plan, run: Run) -> Run:
    return constrained(moved(run, plan.member_axis, 0), plan.mesh, plan.member_axis is not None)


def _each(plan: Plan, task: Task, function: Callable[..., Any], *args: Any) -> Any:
    """function(task, *args) for each member."""

    def one(member: Member, *args: Any) -> Any:
        return function(task._replace(member=member), *args)

    return for_members(one, plan.member_axis)(task.member, *args)


def _train(plan: Plan, task: Task, run: Run, offset: int, count: int, size: int) -> Run:
    """Scan over the next `count` batches, of `size` rows each, `offset` batches into this call."""

    def order(task: Task, run: Run) -> jax.Array:
        first = (offset if plan.streamed else run.batch) * plan.batch_size
        rows = first + jnp.arange(count * size, dtype=jnp.int32)
        if plan.shuffle and not plan.streamed:
            rows = shuffled(task.member.seed, run.state.step - run.batch, rows, plan.rows)
        return rows.reshape(count, size)

    def one_step(task: Task, state: State, rows: jax.Array) -> tuple[State, Metrics]:
        (objective, key, _, rate), data = task.member, task.data
        whole = size == len(data.x) and not data.parts
        x, y = (data.x, data.y) if whole else data.take(rows)
        if plan.member_axis is None:
            x, y = constrained((x, y), plan.mesh, split=True)
        optimizer = plan.optimizer if rate is None else plan.optimizer(rate)
        return step(objective, optimizer, state, x, y, key, plan.method, plan.precision)

    batches = _each(plan, task, order, run)
    batches = batches.swapaxes(0, 1) if plan.member_axis == 0 else batches
    state, metrics = jax.lax.scan(
        functools.partial(_each, plan, task, one_step), run.state, batches
    )
    means = {k: run.means[k] + (metrics[k] * (size / plan.rows)).sum(0) for k in metrics}
    return dataclasses.replace(run, state=state, batch=run.batch + count, means=means)


def _closed(task: Task, run: Run, before: Run) -> tuple[Run, Metrics]:
    """The run after its epoch's last batch, and the epoch's metrics: NaN if it did not count."""
    metrics = dict(run.means)
    if task.validation is not None and run.best is not None:
        held_out = mean_metrics(task.member.objective, run.state.params, task.validation)
        metrics |= {f"val_{name}": value for name, value in held_out.items()}
        now = Best(run.state.params, held_out["loss"], run.epoch)
        best = _select(now.loss < run.best.loss, now, run.best)
        spent = (task.patience > 0) & (run.epoch - best.epoch >= task.patience)
        status = jnp.where(spent, Status.OUT_OF_PATIENCE.value, run.status)
        run = dataclasses.replace(run, best=best, status=status)
    run = _if_sound(task, dataclasses.replace(run, epoch=run.epoch + 1), before)
    batch, means = jax.tree.map(jnp.zeros_like, (run.batch, run.means))
    metrics = {k: jnp.where(run.epoch > before.epoch, v, jnp.nan) for k, v in metrics.items()}
    return dataclasses.replace(run, batch=batch, means=means), metrics


def _if_sound(task: Task, run: Run, before: Run) -> Run:
    """`run`, unless it had stopped already or has now diverged: then `before`, marked so.

    A batch's loss comes before its update, so the probe is what sees the latest one.
    """
    params, running = run.state.params, before.status == Status.RUNNING.value
    probe = batch_metrics(task.member.objective, params, *task.probe)["loss"]
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((params, run.means))]
    sound = functools.reduce(jnp.logical_and, finite, running & (probe <= run.ceiling))
    status = jnp.where(running, Status.DIVERGED.value, before.status)
    return _select(sound, run, dataclasses.replace(before, status=status))


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)
