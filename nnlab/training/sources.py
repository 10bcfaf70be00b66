"""The data source of arrays, which cuts them into chunks, and the thread that reads ahead.

Where a chunk ends depends on shapes and never on the clock, so a resumed run makes the same cuts.
"""

import contextlib
import dataclasses
import math
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from nnlab._support.arrays import on_host
from nnlab._support.devices import memory_of_device
from nnlab.compilation.cache import bounded_jit
from nnlab.networks.batch import Batch
from nnlab.networks.data import is_one_array, to_arrays
from nnlab.networks.padded import count_rows, take_rows
from nnlab.training import batches
from nnlab.training.batches import Check, Rows
from nnlab.training.chunk import Chunk, Config
from nnlab.training.options import Options
from nnlab.training.placement import Placement
from nnlab.training.shuffle import shuffle_rows
from nnlab.training.target_use import TargetCheck

Position: TypeAlias = tuple[int, int]  # finished epochs, and finished batches of the next
NextChunk: TypeAlias = Callable[[Position], Chunk]

_MAX_ELEMENTS = 1 << 22  # of the data that is read at once
_STOP_SECONDS = 5.0  # how long the end of a run waits for an iterable that is busy


class ArraySource:
    """A data set of arrays. It stays on the device, or on the host if it is streamed.

    Attributes:
        rows: The number of rows.
        batch_size: The number of rows in a full batch.
        streamed: Whether each chunk's rows are sent to the device when they are needed.
        first: The first `batch_size` rows, checked.
    """

    def __init__(self, data: Batch, check: Check, options: Options, placement: Placement) -> None:
        self._check, self._options, self._placement = check, options, placement
        can_stream = not placement.stacked and not placement.spans_processes
        if options.stream and not can_stream:
            raise ValueError("stream works for fit in one process only; leave it out")
        self.streamed = can_stream and bool(
            _should_stream(data, options.validation) if options.stream is None else options.stream
        )
        if self.streamed:
            arrays = batches.map_once(np.asarray, to_arrays("data", data))
            self._data = Rows(batches.check_equal_rows(arrays, "data"))
        else:
            self._data = batches.check_rows(check, "data", data, placement)
        self.rows = len(self._data)
        self.batch_size = min(options.batch_size or self.rows, self.rows)
        for _ in self.blocks() if self.streamed else ():
            pass  # bad data is refused before the first step
        self.first = self._take(slice(0, self.batch_size))

    def check_targets(self, check: TargetCheck) -> None:
        """Apply `check` to all the data."""
        check("data", self._data.arrays)

    def blocks(self) -> Iterator[Batch]:
        """Yield all the rows in order, checked, without holding many at once."""
        size = max_length(self._data.arrays, 1)
        for start in range(0, self.rows, size):
            yield self._take(slice(start, start + size), f"data, counting rows from {start}")

    def sample(self, seed: int) -> Batch:
        """Return a random batch, for a gradient check."""
        rows = np.random.default_rng(seed).choice(self.rows, self.batch_size, replace=False)
        return self._take(np.sort(rows))

    @contextlib.contextmanager
    def open(self, config: Config, position: Position, step: int, seed: Any) -> Iterator[NextChunk]:
        """Yield a function that returns the chunk at a position, from `position` on.

        `step` is the number of steps taken so far, and `seed` that of the shuffling.
        """
        if not self.streamed:
            yield lambda position: self._plan(config, position)
            return

        def chunks(epoch: int, batch: int, step: int) -> Iterator[Chunk]:
            while epoch < self._options.epochs:
                chunk = self._plan(config, (epoch, batch))
                own, in_pass = chunk.config, _index_in_pass(config, (epoch, batch))
                if count := own.length * own.batch_size + own.last_rows:
                    rows = (in_pass * own.batch_size + np.arange(count, dtype=np.int32)) % self.rows
                    if config.shuffle:  # in NumPy, since the device is busy with the chunk before
                        rows = shuffle_rows(seed, np.array([step - in_pass]), rows, self.rows)
                    chunk = chunk._replace(
                        data=batches.put_rows(self._take(rows), config.placement)
                    )
                yield chunk
                steps = count_steps(chunk)
                epoch, batch = (epoch + 1, 0) if own.ends_epoch else (epoch, batch + steps)
                step += steps

        with read_ahead(chunks(*position, step), threading.Event(), False) as next_chunk:
            yield next_chunk

    def _plan(self, config: Config, position: Position) -> Chunk:
        """Return the chunk at `position`, with the whole data set as its data."""
        left, in_pass = config.steps_per_epoch - position[1], _index_in_pass(config, position)
        full, rest = divmod(self.rows - in_pass * self.batch_size, self.batch_size)
        changes: dict[str, Any] = {"max_repeats": 1}
        steps = None
        if left <= 0:
            return Chunk(end_of_epoch(config), None)
        if config.steps_per_epoch != config.steps_per_pass:  # epochs end anywhere in a pass
            steps = np.int32(min(config.length, full, left)) if full else None
            changes |= {} if full else {"length": 0, "last_rows": rest}
        elif left <= config.length + bool(rest):
            changes |= {"length": full, "last_rows": rest, "ends_epoch": True}
            changes |= {} if in_pass else {"max_repeats": config.max_repeats}
        else:
            changes = {}
        return Chunk(dataclasses.replace(config, **changes), self._data, steps)

    def _take(self, rows: Any, name: str = "data") -> Batch:
        if self.streamed:
            return self._check(name, batches.map_once(lambda array: array[rows], self._data.arrays))
        return read_rows(self._data, rows, self._placement)


def read_rows(data: Rows, rows: Any, placement: Placement) -> Batch:
    """Return the rows that a slice or an array of numbers picks, outside any compiled call."""
    arrays = jax.tree.map(on_host, data.arrays)
    if all(isinstance(array, np.ndarray) for array in jax.tree.leaves(arrays)):
        return take_rows(arrays, rows)  # which compiles nothing
    numbers = np.arange(*rows.indices(len(data))) if isinstance(rows, slice) else rows
    return _take_replicated(data, numbers.astype(np.int32), placement)


@bounded_jit
def _take_replicated(data: Rows, rows: jax.Array, placement: Placement) -> Batch:
    return placement.constrain_rows(data.take(rows), split=False)


def count_steps(chunk: Chunk) -> int:
    """Return the number of steps in a chunk."""
    return sum(n for n, _ in chunk.config.loops) if chunk.steps is None else int(chunk.steps)


def max_length(batch: Batch, rows: int) -> int:
    """Return how many batches of so many rows like these may be sent to the device at once."""
    elements = sum(array.size for array in jax.tree.leaves(batch))
    return max(1, _MAX_ELEMENTS * count_rows(batch) // max(1, rows * elements))


def _index_in_pass(config: Config, position: Position) -> int:
    return (position[0] * config.steps_per_epoch + position[1]) % config.steps_per_pass


def end_of_epoch(config: Config) -> Config:
    """Return the static part of a chunk that takes no step, and ends the epoch."""
    return dataclasses.replace(config, length=0, ends_epoch=True, max_repeats=1)


def _should_stream(data: Batch, validation: Any) -> bool:
    """Stream a memory-mapped file, and data that would take half of the device's memory."""
    own = jax.tree.leaves(data, is_one_array)
    arrays = {id(array): array for array in own + jax.tree.leaves(validation, is_one_array)}
    elements = sum(math.prod(getattr(array, "shape", ())) for array in arrays.values())
    is_large = (
        elements * jax.dtypes.canonicalize_dtype(float).itemsize
        > (memory_of_device() or math.inf) / 2
    )
    is_on_device = all(isinstance(array, jax.Array) for array in own)
    return any(isinstance(array, np.memmap) for array in own) or (is_large and not is_on_device)


@contextlib.contextmanager
def read_ahead(
    chunks: Iterator[Chunk], stop: threading.Event, pauses_after_epoch: bool
) -> Iterator[NextChunk]:
    """Read `chunks` in a thread, one ahead of the function that this yields.

    Args:
        chunks: What to read. Its exceptions are raised when their chunk is asked for.
        stop: It is set at the end of the block.
        pauses_after_epoch: Whether an epoch is not read before it is asked for, so that a callback
            can change the iterable between epochs.
    """
    ready, may_read = queue.SimpleQueue[Any](), threading.Semaphore(0)
    x64, device = (jax.config.values[name] for name in ("jax_enable_x64", "jax_default_device"))
    is_reading = False

    def read() -> None:
        try:
            with jax.enable_x64(x64), jax.default_device(device):  # a thread inherits neither
                while may_read.acquire() and not stop.is_set():
                    ready.put(next(chunks))
        except BaseException as error:
            ready.put(error)

    def next_chunk(position: Position) -> Chunk:
        nonlocal is_reading
        if not is_reading:
            may_read.release()
        if isinstance(chunk := ready.get(), BaseException):
            raise chunk
        if is_reading := not (pauses_after_epoch and chunk.config.ends_epoch):
            may_read.release()
        return chunk

    thread = threading.Thread(target=read, name="nnlab data", daemon=True)
    thread.start()
    try:
        yield next_chunk
    finally:
        stop.set()
        may_read.release()
        thread.join(_STOP_SECONDS)
