"""The host's state between two compiled calls."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnlab._support import arguments, devices
from nnlab._support.interrupts import defer_interrupts
from nnlab.compilation.cache import bounded_jit
from nnlab.networks.data import holds_batches, split_data
from nnlab.training import host_copy, optimizers, sources, step
from nnlab.training.chunk import Chunk, Run, Status, history_names, train_chunk
from nnlab.training.evaluation import make_task, place_task, prepare_validation
from nnlab.training.iterables import IterableSource, read_epochs
from nnlab.training.metrics import public_names
from nnlab.training.objective_task import ObjectiveTask
from nnlab.training.options import Options
from nnlab.training.placement import read_under
from nnlab.training.sources import Position
from nnlab.training.start import check_finite, count_members, first_run, first_state, make_config
from nnlab.training.step import State
from nnlab.training.target_use import make_target_check
from nnlab.training.task import STEP_ARGUMENTS, float_dtype, is_float, widen_floats
from nnlab.training.tracing import StepPrograms

_CALL_SECONDS = 0.5  # the length of a compiled call, which is how long Ctrl-C waits
_COPY_SHARE = 0.01  # of the time, at most, goes into the host's copies of the run
_MAX_KEPT_BYTES = 1 << 27  # of streamed chunks, which are kept from one such copy to the next
_KEPT_SHARE = 1 / 16  # of an accelerator's memory may hold them, if that is more


class Trainer:
    """One run, or a stack of runs, with its data, its programs and its metrics so far.

    A call updates the run in place, so the device holds it only once. The host keeps a recent copy,
    or at first the user's own arrays, and the calls made since. If a run diverges, repeating those
    leads to its last finite state.

    Attributes:
        options: The user's arguments.
        context: The mesh that the user has set with `jax.set_mesh`, or None.
        task: What a step computes.
        placement: The devices, and how the run is split over them.
        members: The number of runs in a stack, or None for a single run.
        member: The keys and hyperparameters, as `chunk` describes them.
        strength_names: The names of `member["strengths"]`.
        source: The training data.
        programs: The traced step.
        validation: The validation data with its programs, which may be empty.
        config: The static part that all chunks start from.
        run: The run on the device. Copies of the first members may fill the devices evenly.
        status: Each member's `Status`, on the host.
        position: The finished epochs and batches of the members that got furthest.
        logs: The metrics of the epochs and of the steps, as one pair of dicts for each call.
        checksum: Of the batches from an iterable that have been trained on.
        failed_steps: If a single run has failed, the metrics of the steps in its last chunk.
    """

    def __init__(
        self,
        objective: Any,
        start: Any,
        data: Any,
        optimizer: Any,
        member: Any,
        given: Any,
        context: Any,
    ) -> None:
        """Check the user's arguments, trace the step, and create the run before its first step.

        Args:
            objective: The user's objective or loss function.
            start: The user's model, or an earlier `State`.
            data: The user's arrays or iterable.
            optimizer: An optimiser, or a function of the member's hyperparameters.
            member: The member's entries other than "strengths".
            given: The other keyword arguments of `fit`, by name.
            context: The value of the attribute `context`.
        """
        self.options = options = Options(**{k: given[k] for k in given if k not in STEP_ARGUMENTS})
        self.context, members = context, count_members(member)
        epochs = read_epochs(data, options, context) if holds_batches(data) else None
        first = next(epochs) if epochs else split_data("data", data)
        own = {k: given[k] for k in STEP_ARGUMENTS if k in given}
        users_arrays = {id(leaf) for leaf in jax.tree.leaves(start)}
        start = start if isinstance(start, State) else State(start, None, None)  # type: ignore[arg-type]
        task = make_task(objective, start.params, first, **own)
        params = widen_floats(task.partition(start.params, stacked=bool(members)))
        average = None if start.average is None else task.partition(start.average, bool(members))
        start = State(params, start.opt_state, start.step, average)
        given_arrays = params, start.opt_state, first
        task, placement = place_task(task, options.devices, context, given_arrays, bool(members))
        if placement.spans_processes and (members or epochs):
            raise ValueError(
                "fit_many and an iterable as data work in one process only; pass "
                "devices=jax.local_devices()"
            )
        self.members, self.placement = members, placement
        dtype, self.strength_names = float_dtype(params), list(task.strengths())
        strengths = [_per_member(each, members, dtype) for each in task.strengths().values()]
        self.member = jax.tree.map(
            lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, member
        ) | {"strengths": strengths}
        self.task = task = task.with_strengths([0.0] * len(strengths))  # one trace serves them all
        param_limit = check_finite(params)

        check = functools.partial(task.check, dtype)
        self.source: sources.ArraySource | IterableSource
        if epochs:
            self.source = IterableSource(first, epochs, check, options)
        else:
            self.source = sources.ArraySource(first, check, options, placement)
        if isinstance(task, ObjectiveTask):
            task.check_batch_size(self.source.first)

        def make_state() -> State:
            has_average = options.ema is not None
            return first_state(task, optimizer, has_average, self.member, start, placement)

        state, size = make_state(), self.source.batch_size
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[bool(members) :], leaf.dtype),
            (self.member, state),
        )
        self.programs = StepPrograms(task, optimizer, options.ema, size, *shapes, placement)  # type: ignore[call-arg]
        programs = self.programs.for_batch(self.source.first, size)
        last_rows = self.source.rows % size or size
        self.programs.for_batch(self.source.first, last_rows)  # so that it fails now, if at all
        if not isinstance(task, ObjectiveTask):
            self.source.check_targets(make_target_check(programs[0], self.source.first))
        self.validation = []
        if options.validation is not None:
            args = shapes[0]["strengths"], shapes[1].params
            held_out = options.validation
            held_out = read_under(context, held_out) if holds_batches(held_out) else held_out
            rest = held_out, first, options.validation_batch_size, members or 1
            self.validation = prepare_validation(task, args, *rest, placement)
        self.config = make_config(
            options, self.source, members, programs, placement, state, param_limit
        )
        patience = np.int32(min(options.patience or 0, 2**31 - 1))
        self._arguments = self._place(self.member), self.validation, patience

        def make_run(state: State) -> Run:
            best = devices.copy_arrays(state.params) if self.validation else None
            metrics = programs[0].computation.shapes[0]
            return self._place(first_run(state, metrics, self.source.first.y, best))

        self._set_run(run := make_run(state))
        empty = np.zeros((0, *run.rows.shape))
        by_step = dict.fromkeys(public_names(run.sums) if options.every_step else (), empty)
        self.logs = [(dict.fromkeys(history_names(run.sums, self.validation), empty), by_step)]
        self.checksum, self.failed_steps = 0, dict[str, Any]()
        self._steps_per_call, self._is_in_call = 0.0, False
        self._keep(lambda: make_run(make_state()))
        if not all(id(leaf) in users_arrays for leaf in jax.tree.leaves(params)):
            self._copy_after = 0.0  # the device should not also hold these converted parameters

    def advance(self, chunk: Chunk, last_epoch: int) -> None:
        """Make one compiled call, which starts with `chunk` and ends by `last_epoch` epochs."""
        config, (epoch, batch), steps = chunk.config, self.position, sources.count_steps(chunk)
        # An epoch's last full batch belongs to its last chunk, however long the calls are.
        left = config.rows // config.batch_size - batch - 1
        most = last_epoch - epoch if config.ends_epoch else left // steps
        repeats = int(max(1, min(config.max_repeats, most, self._steps_per_call / max(steps, 1))))
        programs = {
            n: self.programs.placed(chunk.data.arrays, n) for _, n in config.loops if chunk.data
        }
        call = chunk._replace(checksum=None), programs
        if self._copy_after <= 0:
            self._keep_copy(host_copy.copy_to_host(self.run))
        with defer_interrupts():
            start, self._is_in_call = time.perf_counter(), True
            run, *logs = self._call(call, repeats)
            done, by_epoch, by_step = jax.tree.map(np.array, logs)
            seconds, done = time.perf_counter() - start, int(done)
            kept = {k: v[:done, :steps] for k, v in by_step.items() if config.every_step}
            kept = {k: v.reshape(-1, *v.shape[2:]) for k, v in kept.items()}
            if by_epoch or kept:
                self.logs.append(({k: v[:done] for k, v in by_epoch.items()}, kept))
            self._calls.append((call, done))
            self._set_run(run)
            if not self.members and self.status >= Status.DIVERGED:
                row = done if config.every_step else 0
                self.failed_steps = {k: v[row, :steps] for k, v in by_step.items()}
                self._undo_failure()
            self.checksum, self._is_in_call = chunk.checksum or 0, False
        seconds = self.placement.agree(seconds)  # all processes must make the same calls
        self._copy_after -= seconds
        if config.streamed:
            self._kept_bytes += sum(array.nbytes for array in jax.tree.leaves(chunk.data))
            room = max(_MAX_KEPT_BYTES, _KEPT_SHARE * (devices.memory_of_device() or 0))
            if self._kept_bytes >= room:
                self._copy_after = 0.0
        if config.max_repeats > 1:
            self._steps_per_call = done * steps * _CALL_SECONDS / max(seconds, 1e-6)

    def recover(self) -> None:
        """After an exception, go back to the host's copy if a call has used up the run."""
        if self._is_in_call:
            self._restore_copy()

    def close(self) -> None:
        """Drop the host's copy, whose reference to this object would delay freeing the data."""
        del self._copy

    def load(self, saved: Run) -> None:
        """Replace the run by one of NumPy arrays, in which random keys are their bits."""
        self._keep_copy(self._fill_devices(saved))
        self._restore_copy()

    def history(self, by_step: bool = False) -> dict[str, np.ndarray]:
        """Return each metric as (epochs,), or as (steps,), with a last axis for any members."""
        logs = [pair[by_step] for pair in self.logs if pair[by_step]]
        names = dict.fromkeys(name for log in logs for name in log)
        own = np.s_[:, : self.members] if self.members else np.s_[:]
        # A resumed run may have a metric in only some of its epochs.
        parts = {
            k: [(log[k] if k in log else log["loss"] * np.nan)[own] for log in logs] for k in names
        }
        return {name: np.concatenate(each, dtype=float) for name, each in parts.items()}

    def latest_params(self) -> Any:
        """Return the latest parameters to evaluate. They may share the run's buffers."""
        state = self.run.state
        if state.average is not None or not optimizers.has_iterates(state.opt_state):
            return self.drop_copies(step.evaluation_params(state))
        return self.drop_copies(_evaluation_params(state, stacked=bool(self.members)))

    def final_params(self) -> Any:
        """Return the best epoch's parameters with `patience`, and otherwise the latest."""
        best = self.run.best
        if best is None or not self.options.patience or np.max(np.asarray(best["epoch"])) < 0:
            return self.latest_params()
        return self.drop_copies(best["params"])

    def drop_copies(self, tree: Any) -> Any:
        """Return `tree` without the members that only fill the devices."""
        return _resize(tree, self.members) if self.members else tree

    def _fill_devices(self, tree: Any) -> Any:
        members, mesh = self.members, self.placement.given
        return _resize(tree, members + -members % mesh.size) if members and mesh else tree

    def _place(self, tree: Any) -> Any:
        return self.placement.put(self._fill_devices(tree))

    def _call(self, call: Any, repeats: int) -> Any:
        with self.placement.scope():
            return train_chunk(self.run, *call, *self._arguments, np.int32(repeats))

    def _set_run(self, run: Run) -> None:
        status, epoch, batch = map(np.array, (run.status, run.epoch, run.batch))
        self.run, self.status = run, self.drop_copies(status)
        self.position: Position = int(epoch.max()), int((batch * (status == Status.RUNNING)).max())

    def _keep(self, make_run: Callable[[], Run]) -> None:
        """Remember a function that makes the run again as it is now."""
        self._copy = make_run, len(self.logs), self.checksum
        self._calls: list[Any] = []
        self._kept_bytes, self._copy_after = 0, host_copy.seconds_to_copy(self.run) / _COPY_SHARE

    def _keep_copy(self, saved: Run) -> None:
        self._keep(lambda: host_copy.copy_to_devices(saved, self.run))

    def _remake_run(self) -> None:
        for leaf in jax.tree.leaves(self.run.state):
            leaf.delete()  # first, so that the device never holds the state twice
        self._set_run(self._copy[0]())

    def _restore_copy(self) -> None:
        _, count, self.checksum = self._copy
        del self.logs[count:]
        self._remake_run()

    def _undo_failure(self) -> None:
        """Repeat the chunks before the one that failed, starting from the host's copy."""
        failure = self.status
        self._remake_run()
        for call, done in self._calls:
            self._set_run(self._call(call, done)[0])
        if self.status != Status.RUNNING:  # a GPU may round another way, and fail sooner
            self._restore_copy()
        self.status = failure


@functools.partial(bounded_jit, expected_calls=8)
def _evaluation_params(state: State, *, stacked: bool) -> Any:
    return (jax.vmap(step.evaluation_params) if stacked else step.evaluation_params)(state)


def _per_member(strength: Any, members: int | None, dtype: Any) -> Any:
    if members:
        return arguments.one_per_member("strength", strength, members, dtype)
    return jax.device_put(np.asarray(strength, dtype))


def _resize(tree: Any, count: int) -> Any:
    """Return the first `count` members of a stack, going round again if it has fewer."""
    return jax.tree.map(lambda a: a if len(a) == count else a[np.arange(count) % len(a)], tree)
