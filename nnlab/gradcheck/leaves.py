"""Which leaves of a user's arguments and results have a gradient."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import is_traced

Leaves: TypeAlias = Sequence[np.ndarray]

_TORCH = (
    "nnlab does not take torch tensors. Give params as NumPy arrays, and wrap the torch code: "
    "check_grad(lambda x: f(torch.tensor(x)).numpy(), x.detach().numpy(), "
    "grad=lambda x: torch.func.grad(f)(torch.tensor(x)).numpy())"
)


def eps_of(dtype: Any) -> float:
    """The spacing of floats at 1."""
    return float(jnp.finfo(dtype).eps)


def as_float64(arrays: Sequence[Any]) -> list[np.ndarray]:
    """The arrays on the host, in float64."""
    return [np.asarray(array, np.float64) for array in arrays]


def parts_of(leaf: Any) -> tuple[str, ...]:
    """The real arrays in a leaf: "" for itself, "real" and "imag", or none if it has no slope."""
    if any(kind.__module__ == "torch" for kind in type(leaf).__mro__):
        raise ValueError(_TORCH)
    dtype = type(leaf) if type(leaf) in (float, complex) else getattr(leaf, "dtype", int)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "real", "imag"
    return ("",) if isinstance(leaf, float) or jnp.issubdtype(dtype, jnp.floating) else ()


def _part(leaf: Any, part: str) -> Any:
    return getattr(leaf, part) if part else leaf


def real_outputs(result: Any) -> list[Any]:
    """The float leaves of a function's result, with a complex one as its two parts."""
    return [_part(leaf, part) for leaf in jax.tree.leaves(result) for part in parts_of(leaf)]


def labels(tree: Any) -> list[tuple[str, str]]:
    """The path and the part of each array that `real_outputs` finds."""
    leaves = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path), part) for path, leaf in leaves for part in parts_of(leaf)]


def _is_module(node: Any) -> bool:
    return callable(node) or any(kind.__name__ == "Module" for kind in type(node).__mro__)


def _settings(params: Any) -> list[bool]:
    """For each leaf, whether it is a Python float inside a module, such as a dropout rate."""
    nodes = jax.tree.leaves(params, is_leaf=_is_module)
    return [_is_module(n) and type(leaf) is float for n in nodes for leaf in jax.tree.leaves(n)]


class Parameters:
    """A user's `params` as a flat list of real arrays, and the way back."""

    def __init__(self, params: Any) -> None:
        self._tree: Any
        with_paths, self._tree = jax.tree.flatten_with_path(params)
        paths = [jax.tree_util.keystr(path) for path, _ in with_paths]
        self._all = [leaf for _, leaf in with_paths]
        if any(map(is_traced, self._all)):
            raise ValueError("params is traced; call the check outside jit, vmap and grad")
        floats = [i for i, leaf in enumerate(self._all) if parts_of(leaf) and np.size(leaf)]
        if not floats:
            raise ValueError("params has no floating-point leaf to check; write 1.0 for 1")
        is_setting = _settings(params)
        checked = [i for i in floats if not is_setting[i]] or floats
        self.settings = [paths[i] for i in sorted({*floats} - {*checked})]
        """The names of the Python floats that are held fixed."""
        self._where = [(i, part) for i in checked for part in parts_of(self._all[i])]
        self.parts = [part for _, part in self._where]
        self.names = [paths[i] + (part and f".{part}") for i, part in self._where]
        self.values = [_part(np.asarray(self._all[i]), part) for i, part in self._where]
        """In the dtypes given."""
        self.on_device = any(isinstance(leaf, jax.Array) for leaf in self._all)

    def cast(self, dtype: Any = None) -> list[np.ndarray]:
        """`values` in `dtype`, or as JAX takes them."""
        return [x.astype(jax.dtypes.canonicalize_dtype(dtype or x.dtype)) for x in self.values]

    def rebuilt(self, values: Sequence[Any]) -> Any:
        """`params` with these in the place of `values`."""
        leaves = list(self._all)
        for (i, part), value in zip(self._where, values, strict=True):
            if part != "imag":
                leaves[i] = value
            elif isinstance(value, jax.Array) or isinstance(leaves[i], jax.Array):
                leaves[i] = jax.lax.complex(leaves[i], value)
            else:
                leaves[i] = leaves[i] + 1j * value
        return self._tree.unflatten(leaves)

    def values_in(self, params: Any) -> list[Any]:
        """The inverse of `rebuilt`."""
        leaves = self._tree.flatten_up_to(params)
        return [_part(leaves[i], part) for i, part in self._where]

    def of_gradient(self, found: Any) -> list[Any]:
        """The leaves of a user's gradient that stand for `values`. Slopes are their real parts.

        That is JAX's convention: the gradient by x + iy is ∂/∂x − i ∂/∂y.
        """
        try:
            leaves = self._tree.flatten_up_to(found)
        except ValueError as error:
            raise ValueError(
                f"grad must return the structure of params, {self._tree}, but it returned "
                f"{jax.tree.structure(found)}"
            ) from error
        picked = ((leaves[i], part) for i, part in self._where)
        return [1j * leaf if parts_of(leaf) and part == "imag" else leaf for leaf, part in picked]
