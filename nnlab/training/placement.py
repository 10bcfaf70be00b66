"""Where the data and the state lie: on one device, on several, or spread over processes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_AXIS = "split"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Checked data on the device.

    With several processes, x and y are their parts end to end, each padded to the same length,
    and `parts` counts the real rows of each.
    """

    x: jax.Array
    y: jax.Array
    parts: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __len__(self) -> int:
        return sum(self.parts) or len(self.x)

    def take(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The rows of these numbers, which skip the padding."""
        stored = rows
        for end, size in zip(np.cumsum(self.parts[:-1]), self.parts, strict=False):
            stored += (rows >= int(end)).astype(rows.dtype) * (
                len(self.x) // len(self.parts) - size
            )
        x, y = (
            array.at[stored].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for array in (self.x, self.y)
        )
        return x, y


def mesh_of(devices: Sequence[Any] | None) -> Mesh | None:
    """The devices in one line, process by process, with the compiler left to plan the traffic."""
    if devices is None:
        return None
    ordered = sorted(devices, key=lambda device: device.process_index)
    return Mesh(np.array(ordered), (_AXIS,), axis_types=(AxisType.Auto,))


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and len(mesh.local_devices) < mesh.size


def sharding(mesh: Mesh, split: bool) -> NamedSharding:
    """Split along the first axis, or else a copy on each device."""
    return NamedSharding(mesh, PartitionSpec(_AXIS) if split else PartitionSpec())


def placed(tree: Any, mesh: Mesh | None, split: bool = False) -> Any:
    """`tree` on the mesh. Every process must pass the same values, which JAX verifies."""
    if mesh is None:
        return tree

    def place(leaf: Any) -> jax.Array:
        if not spans_processes(mesh) or not getattr(leaf, "is_fully_addressable", True):
            return jax.device_put(leaf, sharding(mesh, split))
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = place(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return jax.device_put(np.asarray(leaf), sharding(mesh, split))

    return jax.tree.map(place, tree)


def constrained(tree: Any, mesh: Mesh | None, split: bool) -> Any:
    """Inside a compiled function: lay `tree` out so."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, sharding(mesh, split))


def place_rows(x: jax.Array, y: jax.Array, mesh: Mesh | None) -> Rows:
    """One process's data is copied to each device. Several processes each keep their own part."""
    if mesh is None or not spans_processes(mesh):
        on_device = placed(x, mesh)
        return Rows(on_device, on_device if y is x else placed(y, mesh))
    if mesh.size != len(mesh.local_devices) * jax.process_count():
        raise ValueError("devices must hold equally many of every process; pass jax.devices()")
    parts = tuple(multihost_utils.process_allgather(np.int32(len(x))).tolist())
    padding = max(parts) + -max(parts) % len(mesh.local_devices) - len(x)

    def spread(array: jax.Array) -> jax.Array:
        local = np.pad(np.asarray(array), [(0, padding)] + [(0, 0)] * (array.ndim - 1))
        return jax.make_array_from_process_local_data(sharding(mesh, split=True), local)

    return Rows(spread(x), spread(y), parts)
