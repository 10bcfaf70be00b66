"""The training data as the loop gets it: all on the device, or streamed from the host."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from nnlab._support.arrays import as_array, row_blocks
from nnlab.networks.objective import Objective
from nnlab.training.metrics import as_pair, check_pair, loss_of_zero_scores
from nnlab.training.placement import Rows, constrained, place_rows, placed
from nnlab.training.shuffle import shuffled

_BLOCK = 1 << 23  # elements checked at once in data that will stream
_order = jax.jit(shuffled, static_argnames="rows")


def should_stream(x: Any, dtype: np.dtype) -> bool:
    """For a memory-mapped file, and for data that would take half of the device's memory."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    size = math.prod(getattr(x, "shape", ())) * dtype.itemsize
    return not isinstance(x, jax.Array) and (isinstance(x, np.memmap) or size > limit / 2)


class Resident:
    """Data that stays on the device."""

    def __init__(self, data: Any, objective: Objective, dtype: np.dtype, mesh: Mesh | None) -> None:
        self.data = place_rows(*check_pair("data", data, objective, dtype), mesh)
        self.rows, self._mesh = len(self.data), mesh
        self.target_scale = loss_of_zero_scores(
            objective.loss, objective.net.output_shape, self.data
        )

    def take(self, rows: np.ndarray) -> tuple[jax.Array, jax.Array]:
        """These rows, on every device."""
        return take_rows(self.data, rows, self._mesh)

    def chunk(self, start: int, positions: range) -> Rows:
        """The data for the call that covers `positions` of the epoch begun at step `start`."""
        return self.data


@functools.partial(jax.jit, static_argnames="mesh")
def take_rows(data: Rows, rows: Any, mesh: Mesh | None) -> tuple[jax.Array, jax.Array]:
    """These rows, on every device."""
    return constrained(data.take(rows), mesh, split=False)


class Streamed:
    """Data that stays on the host, all checked first. The device holds two chunks at most."""

    def __init__(
        self, data: Any, objective: Objective, dtype: np.dtype, mesh: Mesh | None, seed: Any
    ) -> None:
        x, y = as_pair("data", data)
        self._x = as_array("x", x)
        self._y = self._x if y is x else as_array("y", y)
        self._objective, self._dtype, self._mesh, self._seed = objective, dtype, mesh, seed
        self.rows = len(self._x)
        if len(self._y) != self.rows or not self.rows:
            raise ValueError(
                f"data: x has {self.rows} rows and y has {len(self._y)}; give one target an example"
            )
        self.target_scale = dtype.type(sum(self._target_scales()))
        self.chunk = functools.lru_cache(maxsize=1)(self._chunk)

    def _target_scales(self) -> Iterator[float]:
        for block in row_blocks(self._x, _BLOCK):
            rows = Rows(*self._checked(block, f"data, counting rows from {block.start}"))
            loss, shape = self._objective.loss, self._objective.net.output_shape
            yield float(loss_of_zero_scores(loss, shape, rows)) * len(rows) / self.rows

    def _checked(self, rows: Any, name: str = "data") -> tuple[jax.Array, jax.Array]:
        x = self._x[rows]
        pair = x, x if self._y is self._x else self._y[rows]
        return check_pair(name, pair, self._objective, self._dtype)

    def take(self, rows: np.ndarray) -> tuple[jax.Array, jax.Array]:
        """These rows, on every device."""
        return placed(self._checked(rows), self._mesh)

    def _chunk(self, start: int, positions: range) -> Rows:
        rows = np.arange(positions.start, positions.stop, dtype=np.int32)
        if self._seed is not None:
            rows = np.asarray(_order(self._seed, np.int32(start), rows, rows=self.rows))
        return Rows(*self.take(rows))
