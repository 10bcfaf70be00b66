"""The leaves of a user's arguments and results that have a gradient, as flat real arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from nnlab._support.arrays import is_traced

_TORCH = (
    "nnlab does not take torch tensors. Give params as NumPy arrays, and wrap the torch code: "
    "check_grad(nnlab.from_torch(f), x.detach().numpy()), which calls f(torch.tensor(x))"
)


def parts_of(leaf: Any) -> tuple[str, ...]:
    """The real arrays in a leaf: "" for itself, "real" and "imag", or none if it is no float."""
    if any(kind.__module__ == "torch" for kind in type(leaf).__mro__):
        raise ValueError(_TORCH)
    dtype = type(leaf) if type(leaf) in (float, complex) else getattr(leaf, "dtype", int)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "real", "imag"
    return ("",) if isinstance(leaf, float) or jnp.issubdtype(dtype, jnp.floating) else ()


def real_outputs(result: Any) -> list[Any]:
    """The float leaves of a function's result, with a complex one as its two parts."""
    leaves = jax.tree.leaves(result)
    return [_part(replicate(leaf), part) for leaf in leaves for part in parts_of(leaf)]


def output_labels(tree: Any) -> list[tuple[str, str]]:
    """The path and the part of each array that `real_outputs` finds."""
    leaves = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path), part) for path, leaf in leaves for part in parts_of(leaf)]


def replicate(value: Any) -> Any:
    """`value`, whole on every device if its type says that it is split over explicit mesh axes."""
    sharding = jax.typeof(value).sharding if isinstance(value, jax.Array) else None
    if sharding is None or not any(sharding.spec):
        return value
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.reshard(value, jax.P())


class Parameters:
    """A user's `params` as a flat list of real arrays, and the way back.

    Attributes:
        values: The arrays on the host, in the dtypes given. A complex leaf gives two.
        names: Their paths in `params`.
        parts: For each, "real", "imag", or "" if its leaf is real.
        positions: For each, the position of its leaf in `jax.tree.leaves(params)`.
        held_fixed: The paths of the Python floats in modules, which are held fixed.
        omitted: The positions in `values` of those that a user's gradient leaves out.
        on_device: Whether any leaf is a JAX array.
    """

    def __init__(self, params: Any) -> None:
        self._tree: Any
        with_paths, self._tree = jax.tree.flatten_with_path(params)
        self._paths = [path for path, _ in with_paths]
        self._all = [leaf for _, leaf in with_paths]
        if any(map(is_traced, self._all)):
            raise ValueError("params is traced; call the check outside jit, vmap and grad")
        floats = [i for i, leaf in enumerate(self._all) if parts_of(leaf) and np.size(leaf)]
        if not floats:
            raise ValueError("params has no floating-point leaf to check; write 1.0 for 1")
        self._in_module = _in_module(params)
        is_setting = [
            m and type(x) is float for m, x in zip(self._in_module, self._all, strict=True)
        ]
        checked = [i for i in floats if not is_setting[i]] or floats
        paths = list(map(jax.tree_util.keystr, self._paths))
        self.held_fixed = [paths[i] for i in sorted({*floats} - {*checked})]
        self._where = [(i, part) for i in checked for part in parts_of(self._all[i])]
        self.positions = [i for i, _ in self._where]
        self.parts = [part for _, part in self._where]
        self.names = [paths[i] + (part and f".{part}") for i, part in self._where]
        self.values = [_part(np.asarray(self._all[i]), part) for i, part in self._where]
        self.omitted: set[int] = set()
        self.on_device = any(isinstance(leaf, jax.Array) for leaf in self._all)

    def are_float64(self) -> bool:
        """Whether all `values` are float64, and some by choice: a Python float has no dtype."""
        has_dtype = any(hasattr(self._all[position], "dtype") for position in self.positions)
        return has_dtype and all(value.dtype == np.float64 for value in self.values)

    def abstract(self) -> list[jax.ShapeDtypeStruct]:
        """The types that JAX gives `values` under the current settings."""

        def of(value: np.ndarray, position: int) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(value.dtype)
            is_weak = dtype != np.float64 and jax.typeof(self._all[position]).weak_type
            return jax.ShapeDtypeStruct(value.shape, dtype, weak_type=is_weak)

        return list(map(of, self.values, self.positions))

    def rebuild(self, values: Sequence[Any]) -> Any:
        """`params` with these arrays in the place of `values`, sharded as the originals are."""
        leaves = list(self._all)
        for (i, part), value in zip(self._where, values, strict=True):
            value = _shard_like(value, self._all[i])
            if part != "imag":
                leaves[i] = value
            elif isinstance(value, jax.Array) or isinstance(leaves[i], jax.Array):
                leaves[i] = jax.lax.complex(leaves[i], value)
            else:
                leaves[i] = leaves[i] + 1j * value
        return self._tree.unflatten(leaves)

    def values_in(self, params: Any) -> list[Any]:
        """The inverse of `rebuild`."""
        leaves = self._tree.flatten_up_to(params)
        return [_part(leaves[i], part) for i, part in self._where]

    def gradient_leaves(self, gradient: Any) -> list[Any]:
        """The leaves of a user's gradient that belong to `values`.

        The derivatives are their real parts. That is JAX's convention, in which the gradient by
        x + iy is ∂/∂x − i ∂/∂y.
        """
        try:
            leaves = self._tree.flatten_up_to(gradient)
        except ValueError as error:
            if (leaves := self._match_by_path(gradient)) is None:
                raise ValueError(
                    f"grad must return the structure of params, {self._tree}, but it returned "
                    f"{jax.tree.structure(gradient)}"
                ) from error
        picked = ((leaves[i], part) for i, part in self._where)
        return [1j * leaf if parts_of(leaf) and part == "imag" else leaf for leaf, part in picked]

    def is_gradient(self, candidate: Any) -> bool:
        """Whether `candidate` has the structure of `params`, with an array for each of `values`."""
        try:
            leaves = self._tree.flatten_up_to(candidate)
        except ValueError:
            return False
        return all(parts_of(leaves[i]) for i in self.positions)

    def _match_by_path(self, gradient: Any) -> list[Any] | None:
        """Flax NNX returns a module's gradient as another type, and only for what it trains."""
        found = {_plain_path(path): leaf for path, leaf in jax.tree.leaves_with_path(gradient)}
        paths = list(map(_plain_path, self._paths))
        missing = {k for k, i in enumerate(self.positions) if paths[i] not in found}
        if not all(self._in_module[self.positions[k]] for k in missing):
            return None
        if not any(self._in_module) or not found or not set(found) <= set(paths):
            return None
        self.omitted = missing
        return [
            found.get(path, np.zeros(np.shape(leaf), getattr(leaf, "dtype", float)))
            if parts_of(leaf)
            else None
            for path, leaf in zip(paths, self._all, strict=True)
        ]


def _part(leaf: Any, part: str) -> Any:
    return getattr(leaf, part) if part else leaf


def _plain_path(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_module(node: Any) -> bool:
    return callable(node) or any(kind.__name__ == "Module" for kind in type(node).__mro__)


def _in_module(params: Any) -> list[bool]:
    """For each leaf, whether it is inside a module of Equinox, Flax or the like."""
    nodes = jax.tree.leaves(params, is_leaf=_is_module)
    return [_is_module(node) for node in nodes for _ in jax.tree.leaves(node)]


def _shard_like(value: Any, original: Any) -> Any:
    """Explicit mesh axes are part of an array's type, so the function must see them."""
    sharding = getattr(original, "sharding", None)
    if not isinstance(value, jax.Array) or not isinstance(sharding, NamedSharding):
        return value
    return jax.device_put(value, sharding) if sharding.mesh.explicit_axes else value
