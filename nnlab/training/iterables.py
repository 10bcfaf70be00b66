"""The data source of a user's iterable of batches."""

import contextlib
import dataclasses
import itertools
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nnlab._support.arrays import aligned_empty
from nnlab.networks.batch import Batch, layout_of
from nnlab.networks.data import split_item, to_arrays
from nnlab.networks.padded import count_rows, take_rows
from nnlab.training import batches
from nnlab.training.batches import Check
from nnlab.training.chunk import Chunk, Config
from nnlab.training.options import DEFAULT_BATCH_SIZE, Options
from nnlab.training.placement import read_under
from nnlab.training.sources import (
    NextChunk,
    Position,
    count_steps,
    end_of_epoch,
    max_length,
    read_ahead,
)
from nnlab.training.target_use import TargetCheck

_MAX_READ_AHEAD = 64  # batches of an iterable in one chunk


class IterableSource:
    """A user's iterable of batches. Batches of one shape in a row are stacked into a chunk.

    Attributes:
        rows: 0, since the number of rows is not known.
        batch_size: The number of rows in the first batch.
        streamed: True.
        first: The first batch, checked.
        checksum: Of the batches read so far. It is only computed for a checkpoint.
    """

    rows, streamed = 0, True

    def __init__(self, first: Batch, rest: Iterator[Any], check: Check, options: Options) -> None:
        """Take the first item of `read_epochs`, and the iterator of its other items."""
        self._check, self._options, self.checksum = check, options, 0
        # A copy, since the validation data is read next, and may come in the same buffers.
        first = jax.tree.map(np.array, to_arrays("data", first))
        self._batches = itertools.chain([first], rest)
        self.first = check("data, batch 0 of epoch 0", first)
        self.batch_size = count_rows(self.first)
        if options.batch_size not in (DEFAULT_BATCH_SIZE, None, self.batch_size):
            raise ValueError("batch_size is for arrays; an iterable has its own batches")

    def check_targets(self, check: TargetCheck) -> None:
        """Apply `check` to the first batch now, and to each later one when it is read."""

        def convert_and_check(name: str, batch: Batch) -> Batch:
            check(name, checked := convert(name, batch))
            return checked

        check("data, batch 0 of epoch 0", self.first)
        convert, self._check = self._check, convert_and_check

    def blocks(self) -> Iterator[Batch]:
        """Yield the first batch. A checkpoint knows the others by `checksum`."""
        yield self.first

    def sample(self, seed: int) -> Batch:
        """Return the first batch, for a gradient check."""
        return self.first

    def skip(self, position: Position) -> None:
        """Read and drop the batches before `position`, which a resumed run has trained on."""
        for count in [None] * position[0] + [position[1]]:
            for batch in itertools.islice(itertools.takewhile(bool, self._batches), count):
                self._add_to_checksum(batch)

    @contextlib.contextmanager
    def open(self, config: Config, position: Position, step: int, seed: Any) -> Iterator[NextChunk]:
        """Yield a function that returns the next chunk, as `ArraySource.open` does."""

        def chunks(start: int, index: int) -> Iterator[Chunk]:
            for epoch in range(start, self._options.epochs):
                own = itertools.takewhile(lambda b: b and not stop.is_set(), self._batches)
                for _, alike in itertools.groupby(own, layout_of):
                    for first in alike:
                        for chunk in self._stack(config, first, alike, epoch, index):
                            index += count_steps(chunk)
                            yield chunk
                yield Chunk(end_of_epoch(config), None, None, self.checksum)
                index = 0

        stop, has_callback = threading.Event(), self._options.callback is not None
        with read_ahead(chunks(*position), stop, has_callback) as next_chunk:
            yield next_chunk

    def _stack(
        self, config: Config, first: Batch, others: Iterator[Batch], epoch: int, index: int
    ) -> Iterator[Chunk]:
        """Read `first` and as many `others` as fit, and yield them as a chunk.

        Each batch is copied at once, since an iterable may reuse its buffers. If the iterable
        raises or a batch is bad, the batches before that are yielded first.
        """
        size, checksums, failure = count_rows(first), list[int](), None
        room = min(config.length, _MAX_READ_AHEAD, max_length(first, size))
        buffers = jax.tree.map(lambda a: aligned_empty((room, *a.shape), a.dtype), first)
        leaves = jax.tree.leaves(buffers)
        try:
            for i, batch in enumerate(itertools.chain([first], itertools.islice(others, room - 1))):
                for buffer, array in zip(leaves, jax.tree.leaves(batch), strict=True):
                    buffer[i] = array
                checksums.append(self._add_to_checksum(batch))
        except Exception as error:
            failure = error

        def check_first(count: int) -> Chunk:
            """Check so many batches together, which is much faster than checking each."""
            length = room if count > 2 else min(room, 2)  # shapes may change with every batch

            def join(buffer: np.ndarray) -> Any:
                buffer[count:length] = buffer[0]  # the room that is left must pass the check too
                buffer = buffer if length == room else buffer[:length].copy()
                rows = buffer.reshape(length * buffer.shape[1], *buffer.shape[2:])
                return jax.device_put(rows) if rows.dtype == np.float32 else rows

            checked = self._check("data", jax.tree.map(join, buffers))
            if layout_of(checked)[0] != layout_of(self.first)[0]:
                raise ValueError(
                    f"data, batch {index} of epoch {epoch}, has other parts than the first"
                )
            own = dataclasses.replace(config, batch_size=size, length=length)
            rows = batches.put_rows(checked, config.placement)
            return Chunk(own, rows, np.int32(count), checksums[count - 1])

        try:
            yield check_first(len(checksums))
        except ValueError:
            for i in range(len(checksums)):
                try:
                    self._check(f"data, batch {index + i} of epoch {epoch}", take_rows(buffers, i))
                except ValueError:  # which names the batch, and the row within it
                    yield from [check_first(i)] if i else []
                    raise
            raise
        if failure:
            raise failure

    def _add_to_checksum(self, batch: Batch) -> int:
        for array in jax.tree.leaves(batch) if self._options.checkpoint else ():
            self.checksum = zlib.crc32(np.asarray(array).tobytes(), self.checksum)
        return self.checksum


def read_epochs(data: Any, options: Options, context: Any) -> Iterator[Any]:
    """Yield an iterable's batches without end, and None after each epoch.

    All but the first are converted to arrays. The iterable runs under the mesh of `context`.
    """
    first: Batch | None = None

    def one_pass() -> Iterator[Batch]:
        nonlocal first
        batch = None
        for item in read_under(context, data):
            if first is None:
                first = batch = split_item("a batch of data", item, None)
            elif type(item) in (tuple, list) and len(item) in (2, 3) and all(map(_is_plain, item)):
                batch = Batch(*item)  # the usual case, which needs no conversion
            else:
                batch = to_arrays("a batch of data", split_item("a batch of data", item, first))
            yield batch
        if batch is None:
            raise ValueError("data ran out of batches; it needs enough for all the epochs")

    if isinstance(data, Iterator) and options.epochs > 1 and not options.steps_per_epoch:
        raise ValueError(
            "data is an iterator, which gives only one pass; pass steps_per_epoch=, or an iterable "
            "that can be read again, such as a list or a DataLoader"
        )
    steps, stream = options.steps_per_epoch, (b for _ in itertools.count() for b in one_pass())
    while True:
        yield from itertools.islice(stream, steps) if steps else one_pass()
        yield None


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and array.ndim > 0 and array.dtype.kind in "fiub"
