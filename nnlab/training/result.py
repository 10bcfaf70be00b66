"""What `fit` and `fit_many` return, and what they raise."""

import dataclasses
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from nnlab._support.arrays import Params
from nnlab.gradcheck.report import Report
from nnlab.training.learner import Learner
from nnlab.training.loop import Standing, Status
from nnlab.training.step import State

StopReason: TypeAlias = Literal[
    "epochs", "patience", "callback", "check", "diverged", "interrupted", "error"
]
FIND_A_NAN = (
    "For the line where a NaN starts, call nnlab.check_grad(lambda p: objective.value(p, x, y), "
    "error.result.state.params); nnlab.cross_check names a layer whose backward makes one"
)
_OWN_REASONS: dict[int, StopReason] = {
    Status.OUT_OF_PATIENCE: "patience",
    Status.DIVERGED: "diverged",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The outcome of `fit`."""

    params: Params
    """The best epoch's parameters if `patience` was given, else the last."""
    state: State
    """The last state. Pass it to `fit` in place of `params` to go on."""
    history: dict[str, np.ndarray]
    """One value an epoch: "loss", a classifier's "accuracy", each activity term and each of your
    metrics; and with validation data the same again, from "val_loss" on."""
    stop_reason: StopReason
    best_epoch: int | None
    """The index in `history` of the lowest "val_loss", if there is one."""
    step_history: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """With `every_step`, the training metrics with one value a step."""

    @property
    def epochs(self) -> int:
        """The number of epochs finished."""
        return len(self.history["loss"])

    def __repr__(self) -> str:
        last = "".join(f", {k}={v[-1]:.4g}" for k, v in self.history.items() if len(v))
        return f"Result(stop_reason={self.stop_reason!r}, epochs={self.epochs}{last})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The outcome of `fit_many`: `Result`'s fields with a leading axis of members."""

    params: Params
    state: State
    history: dict[str, np.ndarray]
    """(members, epochs), with NaN after a member has stopped."""
    stop_reason: np.ndarray
    best_epoch: np.ndarray
    """-1 where there is none."""
    epochs: np.ndarray
    keys: jax.Array
    """The key with which `fit` reproduces each member."""
    swept: dict[str, np.ndarray]
    """Each member's penalty strengths, and its learning rate if those were given. Where
    `history` has the name too, as of an activity term, it ends in ".strength"."""
    returns_best: bool
    """Whether `params` are those of the best epochs."""
    step_history: dict[str, np.ndarray]
    """With `every_step`, (members, steps), with NaN after a member has stopped."""

    def __len__(self) -> int:
        return len(self.epochs)

    def member(self, index: int) -> Result:
        """One member's own result."""
        history = {name: rows[index, : self.epochs[index]] for name, rows in self.history.items()}
        params, state = jax.tree.map(
            lambda leaf: leaf[index] if hasattr(leaf, "shape") else leaf, (self.params, self.state)
        )
        best, reason = int(self.best_epoch[index]), self.stop_reason[index].item()
        steps = {name: rows[index] for name, rows in self.step_history.items()}
        steps = {name: row[~np.isnan(steps["loss"])] for name, row in steps.items()}
        return Result(params, state, history, reason, best if best >= 0 else None, steps)

    def records(self) -> list[dict[str, Any]]:
        """One flat dict a member, for pandas or JSON, with the metrics that go with `params`."""
        records = []
        for i, (epochs, best) in enumerate(
            zip(self.epochs.tolist(), self.best_epoch.tolist(), strict=True)
        ):
            epoch = best if self.returns_best else epochs - 1
            metrics = {
                k: float(v[i, epoch]) if epoch >= 0 else None for k, v in self.history.items()
            }
            records.append(
                {"member": i}
                | {name: float(values[i]) for name, values in self.swept.items()}
                | {"stop_reason": str(self.stop_reason[i]), "epochs": epochs}
                | {"best_epoch": best if best >= 0 else None, **metrics}
            )
        return records

    def __repr__(self) -> str:
        counts = zip(*np.unique(self.stop_reason, return_counts=True), strict=True)
        return f"Results({len(self)} members; {', '.join(f'{k}: {n}' for k, n in counts)})"


def stop_reasons(now: Standing, otherwise: StopReason) -> list[StopReason]:
    """Each member's own reason to stop, or else the whole run's."""
    statuses = np.asarray(now.run.status).ravel().tolist()
    return [_OWN_REASONS.get(status, otherwise) for status in statuses]


def result_of(learner: Learner, now: Standing, reason: StopReason) -> Result:
    """The result of a single run."""
    best = -1 if now.run.best is None else int(now.run.best.epoch)
    (reason,) = stop_reasons(now, reason)
    params, state = whole(learner, now.params(), now.run.state)
    return Result(
        params, state, now.finished(), reason, best if best >= 0 else None, now.every_step()
    )


def whole(learner: Learner, params: Any, state: State) -> tuple[Any, State]:
    """What training carried, as the user's kind of parameters."""
    return learner.whole(params), dataclasses.replace(state, params=learner.whole(state.params))


class DivergedError(ArithmeticError):
    """Training blew up. `result` holds the last finite state."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class GradientCheckError(ArithmeticError):
    """A check during training failed. `report` says where, and `result` holds the state then."""

    def __init__(self, message: str, result: Any = None, report: Report | None = None) -> None:
        super().__init__(message)
        self.result, self.report = result, report
