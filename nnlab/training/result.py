"""What `fit` and `fit_many` return, and what they raise."""

import dataclasses
import math
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from nnlab._support.arrays import Params
from nnlab.gradcheck.report import Report
from nnlab.training.function_task import take_member
from nnlab.training.step import State

StopReason: TypeAlias = Literal[
    "epochs", "patience", "callback", "check", "diverged", "interrupted", "error"
]
RECORD_COLUMNS = ("member", "stop_reason", "epochs", "best_epoch")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The outcome of `fit`.

    Attributes:
        params: The trained parameters: the best epoch's if `patience` was given, and otherwise the
            last. With `ema`, they are that epoch's moving average.
        state: The last `State`. Pass it to `fit` in place of `params` to continue training.
        history: The metrics by name, each of shape (epochs,). They are "loss", a classifier's
            "accuracy", "loss_per_position" for an output (N, T, C), each activity term, what a
            loss function logs, and each of your metrics. With validation data, they appear again
            as "val_loss" and so on.
        stop_reason: Why training ended: "epochs", "patience" or "callback". In the result that an
            exception carries, it is "check", "diverged", "interrupted" or "error".
        best_epoch: The index in `history` of the lowest "val_loss", or None if there is none.
        step_history: With `every_step`, the training metrics by name, each of shape (steps,).
            Otherwise it is empty.
    """

    params: Params
    state: State
    history: dict[str, np.ndarray]
    stop_reason: StopReason
    best_epoch: int | None
    step_history: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def epochs(self) -> int:
        """The number of epochs that were finished."""
        return len(self.history["loss"])

    def __repr__(self) -> str:
        last = "".join(f", {k}={v[-1]:.4g}" for k, v in self.history.items() if len(v))
        return f"Result(stop_reason={self.stop_reason!r}, epochs={self.epochs}{last})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The outcome of `fit_many` for M members. `len(results)` is M.

    Attributes:
        params: The trained parameters, with a leading axis of members.
        state: The last `State`, with a leading axis of members. Pass it to `fit_many` in place of
            `stacked_params` to continue training.
        history: The metrics by name, as in `Result`, each (M, epochs). A member has NaN after it
            has stopped.
        stop_reason: Why each member stopped, as strings, (M,).
        best_epoch: The epoch of each member's lowest "val_loss", or -1 if there is none, (M,).
        epochs: The number of epochs that each member finished, (M,).
        keys: The key with which `fit` reproduces each member, (M,).
        swept: The hyperparameters by name, each (M,): the entries of `hyperparams`, "learning_rate"
            if `learning_rates` was given, and the penalties' strengths. If a name is already taken,
            as by a metric, a strength gets the suffix ".strength", and an argument of the optimiser
            gets the prefix "optimizer.".
        returns_best: Whether `params` are those of the best epochs, as with `patience`, and not the
            last.
        step_history: With `every_step`, the training metrics by name, each (M, steps), with NaN
            after a member has stopped. Otherwise it is empty.
    """

    params: Params
    state: State
    history: dict[str, np.ndarray]
    stop_reason: np.ndarray
    best_epoch: np.ndarray
    epochs: np.ndarray
    keys: jax.Array
    swept: dict[str, np.ndarray]
    returns_best: bool
    step_history: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.epochs)

    def member(self, index: int) -> Result:
        """Extract one member's result.

        Args:
            index: The member's position, from 0 to M − 1.

        Returns:
            A `Result` without the member axis, whose history ends where that member stopped.
        """
        history = {name: rows[index, : self.epochs[index]] for name, rows in self.history.items()}
        params, state = take_member((self.params, self.state), index)
        best, reason = int(self.best_epoch[index]), self.stop_reason[index].item()
        steps = {name: rows[index] for name, rows in self.step_history.items()}
        count = np.flatnonzero(~np.isnan(steps.get("loss", []))).max(initial=-1) + 1
        steps = {name: row[:count] for name, row in steps.items()}
        return Result(params, state, history, reason, best if best >= 0 else None, steps)

    def records(self) -> list[dict[str, Any]]:
        """Summarise each member as a flat dict, for `pandas.DataFrame` or JSON.

        Returns:
            One dict per member. It has "member", the entries of `swept`, "stop_reason", "epochs",
            "best_epoch", and each metric at the epoch that `params` comes from. A metric with one
            of those names gets the prefix "metric.". A member that finished no epoch has losses of
            infinity, accuracies of minus infinity, and NaN for the other metrics.
        """
        records = []
        for i, (epochs, best) in enumerate(
            zip(self.epochs.tolist(), self.best_epoch.tolist(), strict=True)
        ):
            epoch = best if self.returns_best else epochs - 1
            metrics = {
                f"metric.{name}" if name in RECORD_COLUMNS else name: (
                    float(rows[i, epoch]) if epoch >= 0 else _worst_value(name)
                )
                for name, rows in self.history.items()
            }
            records.append(
                {"member": i}
                | {name: values[i].tolist() for name, values in self.swept.items()}
                | {"stop_reason": str(self.stop_reason[i]), "epochs": epochs}
                | {"best_epoch": best if best >= 0 else None, **metrics}
            )
        return records

    def __repr__(self) -> str:
        counts = zip(*np.unique(self.stop_reason, return_counts=True), strict=True)
        return f"Results({len(self)} members; {', '.join(f'{k}: {n}' for k, n in counts)})"


def _worst_value(name: str) -> float:
    """Return a metric's value for a member that finished no epoch, so that it never ranks best."""
    if name.endswith(("loss", "loss_per_position")):
        return math.inf
    return -math.inf if name.endswith("accuracy") else math.nan


class DivergedError(ArithmeticError):
    """Raised by `fit` when a loss or a parameter is not finite, or the loss has exploded.

    `fit_many` raises it only if no member could go on, and at least one of them had a validation
    loss that is not finite.

    Args:
        message: What went wrong.
        result: The value of the attribute `result`.

    Attributes:
        result: The `Result` or `Results` of the run so far, with the last finite state.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class GradientCheckError(ArithmeticError):
    """Raised by `fit` and `fit_many` when a gradient check that `check_every` asked for fails.

    Args:
        message: What went wrong.
        result: The value of the attribute `result`.
        report: The value of the attribute `report`.

    Attributes:
        result: The `Result` or `Results` of the run at the time of the check.
        report: The check's `Report`, which says where the gradient is wrong.
    """

    def __init__(self, message: str, result: Any = None, report: Report | None = None) -> None:
        super().__init__(message)
        self.result, self.report = result, report
