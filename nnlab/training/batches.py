"""From a user's data, or one of their batches, to checked rows on the device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from nnlab._support.devices import is_split
from nnlab.networks.batch import Batch
from nnlab.networks.data import is_one_array, to_arrays
from nnlab.networks.padded import count_rows
from nnlab.training.placement import Placement

Check: TypeAlias = Callable[[str, Batch], Batch]  # (its name in messages, a batch) -> checked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Checked data on the device.

    Attributes:
        arrays: The data. If each process gave its own rows, an array holds the devices' parts end
            to end, padded to the same length.
        parts: In that case, the number of real rows in each device's part.
    """

    arrays: Batch
    parts: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __len__(self) -> int:
        return sum(self.parts) or count_rows(self.arrays)

    def take(self, rows: jax.Array) -> Batch:
        """Return the rows with these numbers. If that is all of them, they must be in order."""
        if len(rows) == len(self) and not self.parts:
            return self.arrays
        stored = rows
        for end, size in zip(np.cumsum(self.parts[:-1]), self.parts, strict=False):
            padding = count_rows(self.arrays) // len(self.parts) - size
            stored += (rows >= int(end)).astype(rows.dtype) * padding
        options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        return jax.tree.map(lambda array: array.at[stored].get(**options), self.arrays)

    def block(self, start: Any, rows: int) -> Batch:
        """Return so many rows in order. An array with more rows than the first gives its share."""
        if self.parts:
            return self.take(start + jnp.arange(rows, dtype=jnp.int32))

        def cut(array: jax.Array) -> jax.Array:
            own = len(array) * rows // len(self)
            first = start if own == rows else start // rows * own
            return jax.lax.dynamic_slice_in_dim(array, first, own, allow_negative_indices=False)

        return jax.tree.map(cut, self.arrays)


def check_rows(check: Check, name: str, data: Batch, placement: Placement) -> Rows:
    """Check a user's arrays, and put them on the devices. Those that are split stay split."""
    arrays = jax.tree.leaves(data, is_one_array)
    is_global = any(not getattr(array, "is_fully_addressable", True) for array in arrays)
    if placement.given and (is_global or any(map(is_split, arrays))):
        return _check_shards(check, name, to_arrays(name, data), placement)
    return put_rows(check_equal_rows(check(name, data), name), placement)


def check_equal_rows(data: Batch, name: str = "") -> Batch:
    """Refuse arrays that cannot be cut into batches together."""
    counts = [len(array) for array in jax.tree.leaves(data)]
    if len(set(counts)) != 1 or not counts[0]:
        rows = " and ".join(map(str, counts)) or "no"
        raise ValueError(
            f"{name}{name and ': '}its arrays have {rows} rows; give each one row per example"
        )
    return data


def _check_shards(check: Check, name: str, data: Batch, placement: Placement) -> Rows:
    """Check each device's rows on that device, so that none holds all the data."""
    rows, mesh = count_rows(check_equal_rows(data, name)), placement.mesh
    is_even = rows % math.prod(mesh.shape[axis] for axis in placement.batch_axes) == 0
    sharding = NamedSharding(mesh, PartitionSpec(placement.batch_axes if is_even else None))
    data = map_once(lambda a: jax.device_put(a, sharding) if is_split(a) else a, data)

    def check_on(device: Any, own: slice) -> Batch:
        def shard(array: Any) -> np.ndarray:
            if not is_split(array):
                return np.asarray(array)[own]
            return np.asarray(next(s.data for s in array.addressable_shards if s.device == device))

        with jax.default_device(device):
            checked = check(f"{name}, counting rows from {own.start or 0}", map_once(shard, data))
        return jax.device_put(checked, device)

    def join(*shards: jax.Array) -> jax.Array:
        shape = rows, *shards[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, list(shards))

    indices: Any = sharding.addressable_devices_indices_map((rows,))
    return Rows(jax.tree.map(join, *(check_on(d, index[0]) for d, index in indices.items())))


def put_rows(batch: Batch, placement: Placement) -> Rows:
    """Copy checked data to each device. Several processes each keep their own part."""
    if not placement.spans_processes:
        return Rows(map_once(placement.replicate, batch))
    mesh = placement.mesh
    owners = [device.process_index for device in mesh.devices.flat]
    if len(set(owners)) < jax.process_count():
        raise ValueError("devices must hold some of every process; pass jax.devices()")
    counts = multihost_utils.process_allgather(np.int32(count_rows(batch))).tolist()
    size = max(-(-counts[owner] // owners.count(owner)) for owner in owners)
    left = (counts[owner] - size * owners[:i].count(owner) for i, owner in enumerate(owners))
    padding = size * len(mesh.local_devices) - count_rows(batch)

    def spread(array: jax.Array) -> jax.Array:
        local = np.pad(np.asarray(array), [(0, padding)] + [(0, 0)] * (array.ndim - 1))
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return jax.make_array_from_process_local_data(sharding, local)

    return Rows(map_once(spread, batch), tuple(max(0, min(size, rows)) for rows in left))


def map_once(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Like `jax.tree.map`, but an array that occurs twice, as in (x, x), stays one array."""
    distinct = {id(array): array for array in jax.tree.leaves(batch)}
    results = {number: function(array) for number, array in distinct.items()}
    return jax.tree.map(lambda array: results[id(array)], batch)
