"""The settings that `fit` and `fit_many` share, checked."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from nnlab._support import arguments
from nnlab._support.arrays import Params
from nnlab.io.files import AnyPath
from nnlab.networks.objective import METHODS, Method
from nnlab.tracing.precision import PRECISIONS, Precision

Callback: TypeAlias = Callable[[int, Params, dict[str, Any]], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """See `fit`."""

    optimizer: Any
    epochs: int
    batch_size: int | None = 32
    method: Method = "backprop"
    validation: tuple[Any, Any] | None = None
    patience: int | None = None
    shuffle: bool = True
    precision: Precision = "float32"
    devices: Sequence[Any] | None = None
    stream: bool | None = None
    callback: Callback | None = None
    check_every: int | None = None
    checkpoint: AnyPath | None = None
    checkpoint_every: int = 1
    resume: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "epochs", arguments.count("epochs", self.epochs, minimum=0))
        for name in ("batch_size", "patience", "check_every", "checkpoint_every"):
            if getattr(self, name) is not None or name == "checkpoint_every":
                object.__setattr__(self, name, arguments.count(name, getattr(self, name)))
        arguments.choice("method", self.method, METHODS)
        arguments.choice("precision", self.precision, PRECISIONS)
        if self.patience is not None and self.validation is None:
            raise ValueError("patience watches the validation loss; pass validation=(x, y) as well")
        if self.callback is not None and not callable(self.callback):
            raise ValueError(
                f"callback must be a function of (epoch, params, metrics), got {self.callback!r}"
            )
        if self.resume and self.checkpoint is None:
            raise ValueError("resume needs the file to resume from; pass checkpoint=path as well")
        if self.devices is not None:
            devices = list(self.devices) if isinstance(self.devices, Sequence) else []
            distinct = {device for device in devices if isinstance(device, jax.Device)}
            if not devices or len(distinct) != len(devices):
                raise ValueError(
                    f"devices must be a list of distinct devices, such as jax.devices(); got "
                    f"{self.devices!r}"
                )
