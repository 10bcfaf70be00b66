"""Where arrays lie: on one device, on several, or spread over processes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_AXIS = "split"


def mesh_of(devices: Sequence[Any] | None) -> Mesh | None:
    """The devices in one line, process by process, with the compiler left to plan the traffic."""
    if devices is None:
        return None
    listed = list(devices) if isinstance(devices, Sequence) else []
    if not listed or len({d for d in listed if isinstance(d, jax.Device)}) != len(listed):
        raise ValueError(
            f"devices must be a list of distinct devices, such as jax.devices(); got {devices!r}"
        )
    ordered = sorted(devices, key=lambda device: device.process_index)
    return Mesh(np.array(ordered), (_AXIS,), axis_types=(AxisType.Auto,))


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and len(mesh.local_devices) < mesh.size


def sharding(mesh: Mesh, split: bool) -> NamedSharding:
    """Split along the first axis, or else a copy on each device."""
    return NamedSharding(mesh, PartitionSpec(_AXIS) if split else PartitionSpec())


def placed(tree: Any, mesh: Mesh | None, split: bool = False) -> Any:
    """`tree` on the mesh, if any. Every process must pass the same values, which JAX verifies."""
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


def writes_for(mesh: Mesh | None) -> bool:
    """Whether this process is the one that writes the files of a run on `mesh`."""
    return mesh is None or mesh.devices.flat[0].process_index == jax.process_index()
