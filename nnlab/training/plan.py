"""How an epoch is cut into compiled scans that are short enough to interrupt."""

import dataclasses
import math

import optax

from nnlab.network import Network
from nnlab.objective import Method

MAX_EPOCHS = 512  # in one compiled call
_MAX_STEPS = 4096  # in one compiled call
_MAX_WORK = 1 << 35  # forward multiply-adds in one compiled call: about a second on a CPU
_UPDATE_ROWS = 16  # updating the parameters costs about as much as this many examples


@dataclasses.dataclass(frozen=True)
class Plan:
    """The settings that a compiled loop is specialised to.

    An epoch is `windows` scans of `window` full batches, then a closing scan over the full batches
    that remain, and a last smaller batch. An epoch with no windows is short, and one call runs
    `epochs_at_once` of them. All of this follows from the shapes alone.
    """

    optimizer: optax.GradientTransformation
    method: Method
    shuffle: bool
    rows: int
    batch_size: int
    window: int
    epochs_at_once: int

    @property
    def steps(self) -> int:
        """Steps in an epoch."""
        return math.ceil(self.rows / self.batch_size)

    @property
    def windows(self) -> int:
        return (self.steps - 1) // self.window


def make_plan(
    net: Network,
    optimizer: optax.GradientTransformation,
    method: Method,
    shuffle: bool,
    rows: int,
    batch_size: int,
    validation_rows: int,
) -> Plan:
    """Size the scans from an estimate of the work in a step."""
    batch_size = min(batch_size, rows)
    step_work = _work_per_example(net) * (batch_size + _UPDATE_ROWS)
    window = max(1, min(_MAX_STEPS, _MAX_WORK // step_work))
    epoch_steps = math.ceil(rows / batch_size) + validation_rows // batch_size
    epochs_at_once = max(1, min(MAX_EPOCHS, window // epoch_steps))
    shuffle = shuffle and batch_size < rows
    return Plan(optimizer, method, shuffle, rows, batch_size, window, epochs_at_once)


def _work_per_example(net: Network) -> int:
    """Each parameter is used once at every position of an image or a sequence."""
    return sum(
        slot.size * math.prod(slot.in_shape[:-1]) + math.prod(slot.out_shape) for slot in net.slots
    )
