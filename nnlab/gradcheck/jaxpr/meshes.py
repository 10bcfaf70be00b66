"""Running a sharded program on one device, where each device's part can be looked at."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn

from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck.jaxpr.interpreter import Runs, walk
from nnlab.gradcheck.jaxpr.sites import Site, own_line

# These only say where a value lies, or on which devices it may differ.
_ANNOTATIONS = ("reshard", "sharding_constraint", "device_put", "pvary", "pbroadcast")
# An observer gets a `shard_map` equation, the position of one output, the mesh axes over which that
# output is declared to be replicated, and its value on each device, with those axes first.
Observer = Callable[[JaxprEqn, int, tuple[str, ...], jax.Array], None]


def mapped_axes(jaxpr: Jaxpr) -> dict[str, int]:
    """The sizes, where they are above 1, of the mesh axes of every `shard_map` in the program."""
    maps = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "shard_map")
    return {axis: size for eqn in maps for axis, size in _axes(eqn).items() if size > 1}


def on_one_device(closed: Any, observer: Observer | None = None) -> Any:
    """A closed jaxpr that computes the same with no mesh. Call it where no mesh is set.

    Each `shard_map` becomes a `vmap` over the devices, under which the collectives mean the same.
    Every operation keeps its source line. The jaxpr must have no custom rules.
    """
    names = {eqn.primitive.name for eqn in equations(closed.jaxpr)}
    if not names & {"shard_map", *_ANNOTATIONS} and not any(map(_is_on_a_mesh, closed.consts)):
        return closed
    local = closed.replace(consts=list(map(_gather, closed.consts)))

    def run(*args: Any) -> list[Any]:
        shard_map = functools.partial(_as_vmap, observer)
        return [y for (y,) in walk(local, [(arg,) for arg in args], _without_mesh, shard_map)]

    return jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in closed.in_avals))


def _axes(eqn: JaxprEqn) -> dict[str, int]:
    sizes = eqn.params["mesh"].shape
    return {axis: size for axis, size in sizes.items() if axis in eqn.params["newly_manual_axes"]}


def _gather(const: Any) -> Any:
    if not _is_on_a_mesh(const):
        return const
    if jnp.issubdtype(const.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(
            jnp.asarray(np.asarray(jax.random.key_data(const))), dtype=const.dtype
        )
    return np.asarray(const)


def _is_on_a_mesh(const: Any) -> bool:
    return isinstance(getattr(const, "sharding", None), jax.NamedSharding)


def _without_mesh(site: Site, operands: list[Runs], step: Any) -> list[Runs]:
    eqn, values = site[-1], [value for (value,) in operands]
    name = eqn.primitive.name
    if name in _ANNOTATIONS:
        return operands
    # The calls around the operation are inlined, so it takes over their lines and scopes.
    with_a_line = next((each for each in reversed(site) if own_line((each,))), eqn)
    scopes = functools.reduce(lambda a, b: a + b, (each.source_info.name_stack for each in site))
    with source_info_util.user_context(with_a_line.source_info.traceback, name_stack=scopes):
        if name == "psum_invariant":
            return [(jax.lax.psum(value, eqn.params["axes"]),) for value in values]
        params = {
            key: None if isinstance(value, jax.sharding.NamedSharding) else value
            for key, value in eqn.params.items()
        }
        if name == "all_gather_invariant":
            settings: dict[str, Any] = {
                "axis": params["all_gather_dimension"],
                "tiled": params["tiled"],
            }
            return [(jax.lax.all_gather(values[0], params["axis_name"], **settings),)]
        results = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(params))
    return [(y,) for y in (results if eqn.primitive.multiple_results else [results])]


def _as_vmap(
    observer: Observer | None, eqn: JaxprEqn, body: Any, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    axes = _axes(eqn)
    for axis, size in reversed(axes.items()):
        body = jax.vmap(body, axis_name=axis, axis_size=size)

    def run(*args: Any) -> list[Any]:
        pairs = zip(args, in_specs, strict=True)
        blocks = (jax.tree.map(functools.partial(_split, axes, spec), x) for x, spec in pairs)
        results = zip(body(*blocks), out_specs, strict=True)
        return [
            (_join(axes, spec, y, observer and functools.partial(observer, eqn, k)),)
            for k, ((y,), spec) in enumerate(results)
        ]

    return run


def _by_dimension(axes: dict[str, int], spec: Any, rank: int) -> list[list[str]]:
    """For each dimension of an array, the mapped axes that it is split over."""
    entries = [*spec, *[None] * (rank - len(spec))]
    listed = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return [[axis for axis in entry if axis in axes] for entry in listed]


def _split(axes: dict[str, int], spec: Any, array: Any) -> jax.Array:
    """Each device's block, with one leading axis for each mesh axis."""
    shape: list[int] = []
    labels: list[str | int] = []
    for dimension, own in enumerate(_by_dimension(axes, spec, jnp.ndim(array))):
        sizes = [axes[axis] for axis in own]
        shape += [*sizes, array.shape[dimension] // int(np.prod(sizes))]
        labels += [*own, dimension]
    unused = [axis for axis in axes if axis not in labels]
    whole = jnp.broadcast_to(jnp.reshape(array, shape), (*map(axes.__getitem__, unused), *shape))
    order = [*axes, *range(jnp.ndim(array))]
    return whole.transpose([[*unused, *labels].index(label) for label in order])


def _join(axes: dict[str, int], spec: Any, blocks: jax.Array, observer: Any) -> jax.Array:
    """The inverse of `_split`. Over an axis that `spec` leaves out, the first device counts."""
    rank = blocks.ndim - len(axes)
    by_dimension = _by_dimension(axes, spec, rank)
    order = [label for dimension, own in enumerate(by_dimension) for label in (*own, dimension)]
    unused = tuple(axis for axis in axes if axis not in order)
    labels = [*axes, *range(rank)]
    whole = blocks.transpose([labels.index(label) for label in (*unused, *order)])
    if observer and unused:
        observer(unused, whole)
    sizes = zip(blocks.shape[len(axes) :], by_dimension, strict=True)
    shape = [size * int(np.prod([axes[axis] for axis in own])) for size, own in sizes]
    return whole[(0,) * len(unused)].reshape(shape)
