"""The host loop: progress, checks, checkpoints, callbacks and Ctrl-C, between compiled calls."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnlab._support.arrays import Params
from nnlab.studies.cross_check import cross_check
from nnlab.training import loop
from nnlab.training.checkpoint import Checkpoint, History
from nnlab.training.feed import Resident, Streamed
from nnlab.training.loop import Run, Status, Task
from nnlab.training.plan import Plan
from nnlab.training.progress import progress_bar
from nnlab.training.result import GradientCheckError, StopReason
from nnlab.training.settings import Settings

_CHECKED_ROWS = 32
_REASONS: dict[int, StopReason] = {Status.OUT_OF_PATIENCE: "patience", Status.DIVERGED: "diverged"}


class Driver:
    """One run, or one stack of runs, from where it stands to its end."""

    def __init__(
        self, settings: Settings, plan: Plan, task: Task, feed: Resident | Streamed, run: Run
    ) -> None:
        self.settings, self.plan, self.task, self.run = settings, plan, task, run
        self._feed, self._checkpoint = feed, None
        self._history: History = {name: [] for name in loop.metric_names(task, run)}
        if settings.checkpoint is not None:
            self._checkpoint = Checkpoint(settings, plan, task, feed, run.state)
            self.plan, self.run, self._history = self._checkpoint.restore(run, self._history)
        self._done = self._saved = len(self._history["loss"])
        self._batch = int(np.max(np.asarray(self.run.batch) * self._running()))
        self._step = int(np.max(np.asarray(self.run.state.step)))

    def drive(self, outcome: Callable[["Driver", StopReason], Any]) -> Any:
        """Train, and return outcome(self, why it ended). Exceptions carry that as `.result`."""
        settings = self.settings
        reason: StopReason = "epochs"
        try:
            with progress_bar(settings.progress, settings.epochs, self.plan.steps) as show:
                self._check(outcome)
                while self._done < settings.epochs and self._running().any():
                    closed = self._advance()
                    latest = {k: v[-1] for k, v in self._history.items() if v}
                    show(self._done, self._batch, latest)
                    if closed and self._after_epoch(latest, outcome):
                        reason = "callback"
                        break
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["result"] = outcome(self, "interrupted")
            self._save()
            raise
        if self._saved < self._done:
            self._save()
        return outcome(self, reason)

    def history(self) -> dict[str, np.ndarray]:
        """(epochs, members...) for the epochs that `run` has finished."""
        # Ctrl-C can fall between the writing of the history and the keeping of the run.
        epochs, shape = int(np.max(np.asarray(self.run.epoch))), self.run.epoch.shape
        return {
            k: np.array(v[:epochs], float).reshape(epochs, *shape) for k, v in self._history.items()
        }

    def params(self) -> Params:
        """The best epoch's with `patience`, else the last."""
        best = self.run.best
        if best is None or not self.settings.patience or np.max(np.asarray(best.epoch)) < 0:
            return self.run.state.params
        return best.params

    def reasons(self, otherwise: StopReason) -> list[StopReason]:
        """Each member's own reason to stop, or else the whole run's."""
        return [_REASONS.get(status, otherwise) for status in np.ravel(self.run.status).tolist()]

    def _running(self) -> np.ndarray:
        return np.asarray(self.run.status) == Status.RUNNING

    def _advance(self) -> bool:
        """One compiled call. Returns whether it finished an epoch."""
        plan, settings, start = self.plan, self.settings, self._step - self._batch
        task = self.task._replace(data=self._feed.chunk(start, plan.rows_from(self._batch)))
        if not plan.closes(self._batch):
            run = loop.run_window(plan, task, self.run)
            self._batch, self._step = self._batch + plan.window, self._step + plan.window
            self._feed.chunk(
                start, plan.rows_from(self._batch)
            )  # read ahead while the device works
            self.run = jax.block_until_ready(run)
            return False

        count = min(1 if settings.callback else plan.epochs_at_once, settings.epochs - self._done)
        if settings.check_every:
            count = min(count, settings.check_every - self._done % settings.check_every)
        run, log = loop.run_epochs(plan, task, self.run, count)
        closed = int(np.max(np.asarray(run.epoch))) - self._done
        for name, values in self._history.items():
            values.extend(np.asarray(log[name])[:closed])
        self.run, self._done = run, self._done + closed
        self._batch, self._step = 0, start + closed * plan.steps
        return closed > 0

    def _after_epoch(self, latest: dict[str, Any], outcome: Callable[..., Any]) -> bool:
        """Returns whether the callback asked to stop."""
        self._check(outcome)
        if self._done - self._saved >= self.settings.checkpoint_every:
            self._save()
        if self.settings.callback is None:
            return False
        metrics = {name: value if value.ndim else float(value) for name, value in latest.items()}
        answer = self.settings.callback(self._done - 1, self.run.state.params, metrics)
        # Only a true boolean stops: `lambda ...: file.write(...)` returns a count by accident.
        is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
        return is_boolean and bool(answer)

    def _save(self) -> None:
        if self._checkpoint and set(self.reasons("epochs")) != {"diverged"}:
            self._checkpoint.save(self.run, dict(self.history()), self.params())
        self._saved = self._done

    def _check(self, outcome: Callable[..., Any]) -> None:
        """Cross-check on other rows, noise and members each time. Only a failure stops training."""
        every, done, rows = self.settings.check_every, self._done, self.plan.rows
        if not every or done % every:
            return
        chosen = np.random.default_rng(done).choice(rows, min(rows, _CHECKED_ROWS), replace=False)
        subject = jax.device_get((self.task.member.objective, self.run.state.params))
        if self.plan.member_axis is not None:
            subject = jax.tree.map(lambda leaf: leaf[done // every % len(leaf)], subject)
        x, y = jax.device_get(self._feed.take(chosen))
        report = cross_check(subject[0], subject[1], x, y, jax.random.key(done))
        if report.verdict == "fail":
            message = f"the gradient check failed after {done} epochs\n{report}"
            raise GradientCheckError(message, outcome(self, "check"), report)
