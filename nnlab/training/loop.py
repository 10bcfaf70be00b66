"""The compiled part of training: scans over batches, and the decisions at the end of an epoch.

The loop never sees a model or an optimiser, only the programs traced from them. Everything is
written for one run. For a stack of runs, `for_members` maps each piece, and the scans stay outside.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.devices import constrained, placed
from nnlab.tracing.cache import bounded_jit
from nnlab.tracing.members import for_members, moved
from nnlab.tracing.programs import Program
from nnlab.training.data import Feed, Rows, mean, shuffled
from nnlab.training.job import Job, Member
from nnlab.training.learner import OVER, Metrics, settled
from nnlab.training.step import State, noise_key

History: TypeAlias = dict[str, Any]  # by name, one entry an epoch

BLOW_UP = 1e6  # a loss that grew by this factor has diverged, even if it is still finite


class Status(enum.IntEnum):
    RUNNING = 0
    OUT_OF_PATIENCE = 1
    DIVERGED = 2


class Best(NamedTuple):
    """The epoch with the lowest validation loss so far; -1 before the first."""

    params: Any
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

    @property
    def running(self) -> np.ndarray:
        """On the host: which members go on."""
        return np.asarray(self.status) == Status.RUNNING

    @property
    def diverged(self) -> np.ndarray:
        """On the host: which members blew up."""
        return np.asarray(self.status) == Status.DIVERGED

    @property
    def position(self) -> tuple[int, int]:
        """On the host: the finished epochs and batches of the members that got furthest."""
        return int(np.asarray(self.epoch).max()), int((np.asarray(self.batch) * self.running).max())


class Standing(NamedTuple):
    """On the host: a job, where its run stands, and the metrics so far."""

    job: Job
    run: Run
    history: History
    steps: tuple[History, ...] = ()
    """If the plan keeps them, each step's metrics, as (steps, members...) for each call."""

    def every_step(self) -> dict[str, np.ndarray]:
        """Those end to end, with NaN for a member that had stopped."""
        shape = self.run.epoch.shape
        taken = (
            np.asarray(self.run.epoch) * self.job.plan.steps
            + np.asarray(self.run.batch) * self.run.running
        )
        counted = np.arange(taken.max()).reshape(-1, *(1 for _ in shape)) < taken
        found = {}
        for name in _shown(_trained_metrics(self.job)) if self.job.plan.every_step else ():
            whole = np.concatenate([np.zeros((0, *shape)), *(part[name] for part in self.steps)])
            found[name] = np.where(counted, whole[: len(counted)], np.nan)
        return found

    def finished(self) -> dict[str, np.ndarray]:
        """The history as (epochs, members...). An interrupted `advance` may have added to it."""
        shape = (self.run.position[0], *self.run.epoch.shape)
        return {k: np.array(v[: shape[0]], float).reshape(shape) for k, v in self.history.items()}

    def latest(self) -> Any:
        """The latest parameters, as the optimiser wants them evaluated."""
        job, state = self.job, self.run.state
        if job.programs.evaluated is None:
            return state.params
        return _for_each(job.programs.evaluated, (job.member, state), stacked=job.plan.stacked)

    def params(self) -> Any:
        """The best epoch's with patience, else the latest."""
        best = self.run.best
        if best is None or not self.job.patience or np.max(np.asarray(best.epoch)) < 0:
            return self.latest()
        return best.params


def start(job: Job, state: State, baseline: float) -> Standing:
    """A run that is about to take its first step from `state`.

    The ceiling allows for the baseline too, or any step from a perfect fit would be divergence.
    """
    own = job.member, state.params
    first = _for_each(job.programs.watch, own, job.probe, stacked=job.plan.stacked)
    loss = np.asarray(first["loss"])
    with np.errstate(over="ignore"):
        ceiling = BLOW_UP * np.maximum(abs(loss), max(abs(baseline), 1))
    ceiling = np.minimum(ceiling, np.finfo(loss.dtype).max).astype(loss.dtype)
    zero: Any = np.zeros(loss.shape, np.int32)
    best = None
    if job.validation is not None:
        best = Best(state.params, zero.astype(loss.dtype) + np.inf, zero - 1)
    means = dict.fromkeys(_trained_metrics(job), zero.astype(loss.dtype))
    run = Run(state, zero, zero, zero, means, ceiling, best)
    history: History = {name: [] for name in _metric_names(job)}
    return Standing(job, placed(run, job.plan.mesh, job.plan.stacked), history)


def advance(now: Standing, feed: Feed, epochs: int) -> Standing:
    """One compiled call, of at most so many epochs. It adds to the lists of `now.history`."""
    (job, run, history, _), (epoch, batch), plan = now, now.run.position, now.job.plan
    seed = job.member.seed if plan.shuffle else None
    chunk = functools.partial(feed.chunk, seed, int(np.asarray(run.state.step).max()) - batch)
    data = chunk(plan.rows_from(batch))
    if batch < plan.windows * plan.window:
        run, steps = run_window(job, data, run)
        chunk(plan.rows_from(batch + plan.window))  # read ahead while the device works
        run, steps = jax.block_until_ready(run), jax.device_get(steps)
    else:
        run, log, steps = run_epochs(job, data, run, np.int32(min(epochs, plan.epochs_at_once)))
        closed = slice(run.position[0] - epoch)
        for name, values in history.items():
            values.extend(np.asarray(log[name])[closed])
        steps = {k: np.asarray(v)[closed].reshape(-1, *v.shape[2:]) for k, v in steps.items()}
    return Standing(job, run, history, (*now.steps, steps) if steps else ())


def _shown(means: Metrics) -> list[str]:
    """The loss comes first."""
    return sorted((k for k in means if not k.endswith(OVER)), key=lambda name: name != "loss")


def _metric_names(job: Job) -> list[str]:
    """The names of an epoch's metrics, the validation's last."""
    measured: Metrics = next((program.code.shapes for program in job.programs.measure.values()), {})
    return [*_shown(_trained_metrics(job)), *(f"val_{name}" for name in _shown(measured))]


@bounded_jit
def run_window(job: Job, data: Rows, run: Run) -> tuple[Run, Metrics]:
    """Advance by one window of full batches. If the plan keeps them, there are their metrics."""
    job, before = _entering(job, run)
    after, steps = _train(job, data, before, 0, job.plan.window, job.plan.batch_size)
    run = _leaving(job, _each(job, _if_sound, after, before))
    return run, constrained(steps, job.plan.mesh, split=False)


@bounded_jit
def run_epochs(job: Job, data: Rows, run: Run, count: Any) -> tuple[Run, Metrics, Metrics]:
    """Close `count` epochs, or fewer if every run stops.

    The epochs' metrics have a row for each, and so have those of their steps.
    """
    (job, run), plan = _entering(job, run), job.plan
    full, rest = divmod(len(plan.rows_from(plan.windows * plan.window)), plan.batch_size)

    def blank(names: list[str], *shape: int) -> Metrics:
        zeros = jnp.zeros((plan.epochs_at_once, *shape, *run.ceiling.shape), run.ceiling.dtype)
        return dict.fromkeys(names, zeros)

    def unfinished(carry: tuple[Run, Any, jax.Array]) -> jax.Array:
        run, _, done = carry
        return (run.status == Status.RUNNING.value).any() & (done < count)

    def epoch(carry: tuple[Run, Any, jax.Array]) -> tuple[Run, Any, jax.Array]:
        (run, logs, done), before, parts = carry, carry[0], []
        for offset, batches, size in ((0, full, plan.batch_size), (full, 1, rest)):
            if batches and size:
                run, steps = _train(job, data, run, offset, batches, size)
                parts.append(steps)
        run, metrics = _each(job, _closed, run, before)
        rows = metrics, jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
        return run, jax.tree.map(lambda log, row: log.at[done].set(row), logs, rows), done + 1

    by_step = _shown(_trained_metrics(job)) if plan.every_step else []
    logs = blank(_metric_names(job)), blank(by_step, full + bool(rest))
    run, logs, _ = jax.lax.while_loop(unfinished, epoch, (run, logs, jnp.zeros((), jnp.int32)))
    log, steps = constrained(logs, plan.mesh, split=False)
    return _leaving(job, run), log, steps


@bounded_jit
def _for_each(program: Program, own: tuple[Any, ...], *shared: Any, stacked: bool) -> Any:
    return for_members(lambda own: program(own, shared), 0 if stacked else None)(own)


def _trained_metrics(job: Job) -> Metrics:
    return job.programs.gradient[job.plan.batch_size].code.shapes.metrics


def _entering(job: Job, run: Run) -> tuple[Job, Run]:
    member, run = moved((job.member, run), 0, job.plan.member_axis)
    return job._replace(member=member), run


def _leaving(job: Job, run: Run) -> Run:
    return constrained(moved(run, job.plan.member_axis, 0), job.plan.mesh, job.plan.stacked)


def _each(job: Job, function: Callable[..., Any], *args: Any) -> Any:
    """function(job, *args) for each member."""

    def one(member: Member, *args: Any) -> Any:
        return function(job._replace(member=member), *args)

    return for_members(one, job.plan.member_axis)(job.member, *args)


def _train(
    job: Job, data: Rows, run: Run, offset: int, count: int, size: int
) -> tuple[Run, Metrics]:
    """Scan over the next `count` batches, of `size` rows each, `offset` batches into this call."""
    plan, gradient, update = job.plan, job.programs.gradient[size], job.programs.update[size]

    def order(job: Job, run: Run) -> jax.Array:
        first = (offset if plan.streamed else run.batch) * plan.batch_size
        rows = first + jnp.arange(count * size, dtype=jnp.int32)
        if plan.shuffle and not plan.streamed:
            rows = shuffled(job.member.seed, run.state.step - run.batch, rows, plan.rows)
        return rows.reshape(count, size)

    def one_step(job: Job, state: State, rows: jax.Array) -> tuple[State, Metrics]:
        batch = data.arrays if size == len(data) and not data.parts else data.take(rows)
        if not plan.stacked:
            batch = constrained(batch, plan.mesh, split=True)
        key = noise_key(job.member.key, state)
        slope = gradient(job.member, state, key, batch)
        return update(job.member, state, slope, key, batch), slope.metrics

    batches = _each(job, order, run)
    batches = batches.swapaxes(0, 1) if plan.member_axis == 0 else batches
    state, metrics = jax.lax.scan(functools.partial(_each, job, one_step), run.state, batches)
    means = {k: run.means[k] + (metrics[k] * (size / plan.rows)).sum(0) for k in metrics}
    run = dataclasses.replace(run, state=state, batch=run.batch + count, means=means)
    return run, settled(metrics) if plan.every_step else {}


def _closed(job: Job, run: Run, before: Run) -> tuple[Run, Metrics]:
    """The run after its epoch's last batch, and the epoch's metrics: NaN if it did not count."""
    metrics = settled(run.means)
    if job.validation is not None and run.best is not None:
        to_evaluate = job.programs.evaluated
        params = to_evaluate(job.member, run.state) if to_evaluate else run.state.params
        held_out = settled(mean(job.programs.measure, job.validation, job.member, params))
        metrics |= {f"val_{name}": value for name, value in held_out.items()}
        now = Best(params, held_out["loss"], run.epoch)
        best = _select(job, now.loss < run.best.loss, now, run.best)
        spent = (job.patience > 0) & (run.epoch - best.epoch >= job.patience)
        status = jnp.where(spent, Status.OUT_OF_PATIENCE.value, run.status)
        run = dataclasses.replace(run, best=best, status=status)
    run = _if_sound(job, dataclasses.replace(run, epoch=run.epoch + 1), before)
    batch, means = jax.tree.map(jnp.zeros_like, (run.batch, run.means))
    metrics = {k: jnp.where(run.epoch > before.epoch, v, jnp.nan) for k, v in metrics.items()}
    return dataclasses.replace(run, batch=batch, means=means), metrics


def _if_sound(job: Job, run: Run, before: Run) -> Run:
    """`run`, unless it had stopped already or has now diverged: then `before`, marked so.

    A batch's loss comes before its update, so the probe is what sees the latest one.
    """
    probe = job.programs.watch(job.member, run.state.params, job.probe)
    running, bounded = before.status == Status.RUNNING.value, probe["loss"] <= run.ceiling
    finite = [
        jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((run.state.params, run.means["loss"]))
    ]
    sound = functools.reduce(jnp.logical_and, finite, running & bounded)
    status = jnp.where(running, Status.DIVERGED.value, before.status)
    return _select(job, sound, run, dataclasses.replace(before, status=status))


def _select(job: Job, condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    if not job.plan.stacked:  # which compiles no kernel for each array
        return jax.lax.cond(condition, lambda: if_true, lambda: if_false)
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)
