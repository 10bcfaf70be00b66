"""The keyword arguments of `fit` and `fit_many`, checked."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from nnlab._support import arguments
from nnlab.storage import files
from nnlab.training.placement import Devices

Callback: TypeAlias = Callable[[int, Any, dict[str, Any]], Any]
Resume: TypeAlias = bool | Literal["unchecked"]

DEFAULT_BATCH_SIZE = 32
_OPTIONAL_COUNTS = (
    "batch_size",
    "steps_per_epoch",
    "validation_batch_size",
    "patience",
    "check_every",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments that steer the loop, as `fit` describes them. A `Task` has those of a step."""

    epochs: int
    batch_size: int | None = DEFAULT_BATCH_SIZE
    steps_per_epoch: int | None = None
    validation: Any = None
    validation_batch_size: int | None = None
    patience: int | None = None
    ema: float | None = None
    shuffle: bool = True
    every_step: bool = False
    devices: Devices = None
    stream: bool | None = None
    callback: Callback | None = None
    check_every: int | None = None
    checkpoint: files.AnyPath | None = None
    checkpoint_every: int = 1
    resume: Resume = False
    progress: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "epochs", arguments.count("epochs", self.epochs, minimum=0))
        arguments.count("checkpoint_every", self.checkpoint_every)
        for name in _OPTIONAL_COUNTS:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, arguments.count(name, getattr(self, name)))
        if self.ema is not None:
            object.__setattr__(self, "ema", arguments.number("ema", self.ema, below=1))
        for name in ("patience", "validation_batch_size"):
            if getattr(self, name) is not None and self.validation is None:
                raise ValueError(f"{name} needs validation data; pass validation=(x, y) as well")
        if self.callback is not None and not callable(self.callback):
            raise ValueError(
                f"callback must be a function of (epoch, params, metrics), got {self.callback!r}"
            )
        if self.resume not in (None, False, True, "unchecked"):
            raise ValueError(f'resume must be True, False or "unchecked", got {self.resume!r}')
        if self.resume and self.checkpoint is None:
            raise ValueError("resume needs the file to resume from; pass checkpoint=path as well")
        if self.checkpoint is not None:
            files.check_writable(self.checkpoint)
            if Path(self.checkpoint).exists() and not self.resume:
                raise ValueError(
                    f"checkpoint {self.checkpoint} exists; pass resume=True to go on from it, or "
                    "remove it"
                )
