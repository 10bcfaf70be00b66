"""What `fit` returns, and what it raises."""

import dataclasses
from typing import Literal, TypeAlias

import numpy as np

from nnlab.arrays import Params
from nnlab.checking.cross_check import CrossReport
from nnlab.training.step import State

StopReason: TypeAlias = Literal[
    "epochs", "patience", "callback", "check", "diverged", "interrupted"
]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The outcome of `fit`."""

    params: Params
    """The best epoch's parameters if `patience` was given, else the last."""
    state: State
    """The last state. Pass it to `fit` in place of `params` to go on."""
    history: dict[str, np.ndarray]
    """One value an epoch: "loss" and "accuracy", and with validation data "val_loss" and
    "val_accuracy". Only classifiers have an accuracy."""
    stop_reason: StopReason
    best_epoch: int | None
    """The index in `history` of the lowest "val_loss", if there is one."""

    @property
    def epochs(self) -> int:
        """The number of epochs finished."""
        return len(self.history["loss"])

    def __repr__(self) -> str:
        last = "".join(f", {k}={v[-1]:.4g}" for k, v in self.history.items() if len(v))
        return f"Result(stop_reason={self.stop_reason!r}, epochs={self.epochs}{last})"


class DivergedError(ArithmeticError):
    """Training blew up. `result` holds the last finite state."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class GradientCheckError(ArithmeticError):
    """A check during training failed. `report` says where, and `result` holds the state then."""

    def __init__(
        self, message: str, result: Result | None = None, report: CrossReport | None = None
    ) -> None:
        super().__init__(message)
        self.result, self.report = result, report
