"""How an epoch is cut into compiled scans that are short enough to interrupt."""

import dataclasses
import math
from typing import Any

from jax.sharding import Mesh

from nnlab.networks.network import Network
from nnlab.networks.objective import Method
from nnlab.tracing.precision import Precision
from nnlab.training.placement import mesh_of
from nnlab.training.settings import Settings

_MAX_EPOCHS = 512  # in one compiled call
_MAX_STEPS = 4096  # in one compiled call
_MAX_WORK = 1 << 35  # forward multiply-adds in one compiled call: about a second on a CPU
_MAX_CHUNK = 1 << 23  # elements of streamed data, or row numbers, in one compiled call
_UPDATE_ROWS = 16  # updating the parameters costs about as much as this many examples
_TINY = 2048  # multiply-adds in a member's step, up to which the members go on the last axis


@dataclasses.dataclass(frozen=True)
class Plan:
    """The settings that a compiled loop is specialised to.

    An epoch is `windows` scans of `window` full batches, then a closing scan over the full batches
    that remain, and a last smaller batch. An epoch with no windows is short, and one call runs
    `epochs_at_once` of them. All of this follows from the shapes alone.
    """

    optimizer: Any
    method: Method
    precision: Precision
    shuffle: bool
    streamed: bool
    mesh: Mesh | None
    member_axis: int | None
    """Where the loop keeps a stack's members: None for a single run, else 0 or -1."""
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

    def closes(self, batch: int) -> bool:
        """Whether the call that starts at this batch of an epoch is its closing one."""
        return batch >= self.windows * self.window

    def rows_from(self, batch: int) -> range:
        """The positions in the epoch's order that the call starting at `batch` trains on."""
        return range(self.rows)[batch * self.batch_size : (batch + self.window) * self.batch_size]


def make_plan(
    net: Network,
    settings: Settings,
    rows: int,
    validation_rows: int,
    members: int | None,
    streamed: bool,
) -> Plan:
    """Size the scans from an estimate of the work in a step."""
    batch_size, work = min(settings.batch_size or rows, rows), _work_per_example(net)
    step_work = work * (batch_size + _UPDATE_ROWS) * (members or 1)
    held = batch_size * (math.prod(net.input_shape) if streamed else members or 1)
    window = max(1, min(_MAX_STEPS, _MAX_WORK // step_work, _MAX_CHUNK // held))
    epoch_steps = math.ceil(rows / batch_size) + validation_rows // batch_size
    return Plan(
        settings.optimizer,
        settings.method,
        settings.precision,
        settings.shuffle and batch_size < rows,
        streamed,
        mesh_of(settings.devices),
        None if members is None else -1 if work * batch_size <= _TINY else 0,
        rows,
        batch_size,
        window,
        1 if streamed else max(1, min(_MAX_EPOCHS, window // epoch_steps)),
    )


def _work_per_example(net: Network) -> int:
    return sum(slot.products + math.prod(slot.out_shape) for slot in net.slots)
