"""Which leaves of a user's arguments and results have a gradient."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import is_traced


def is_float(leaf: Any) -> bool:
    """Whether a leaf has a gradient."""
    return isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating)


def real_outputs(result: Any) -> list[Any]:
    """The float leaves of a function's result, with a complex one as its two parts."""
    parts = ((y.real, y.imag) if np.iscomplexobj(y) else (y,) for y in jax.tree.leaves(result))
    return [part for pair in parts for part in pair if is_float(part)]


class Parameters:
    """A user's `params` as a flat list of real arrays, and the way back."""

    def __init__(self, params: Any) -> None:
        self._tree: Any
        with_paths, self._tree = jax.tree.flatten_with_path(params)
        self._all = [leaf for _, leaf in with_paths]
        self._where = [i for i, leaf in enumerate(self._all) if is_float(leaf) and np.size(leaf)]
        if any(map(is_traced, self._all)):
            raise ValueError("params is traced; call the check outside jit, vmap and grad")
        if any(np.iscomplexobj(leaf) for leaf in self._all):
            raise ValueError("params has a complex leaf; pass its real and imaginary parts as two")
        if not self._where:
            raise ValueError("params has no floating-point leaf to check; write 1.0 for 1")
        self.names = [jax.tree_util.keystr(with_paths[i][0]) for i in self._where]
        self.values = [np.asarray(self._all[i]) for i in self._where]
        """In the dtypes given."""
        self.on_device = any(isinstance(leaf, jax.Array) for leaf in self._all)

    def rebuilt(self, values: Sequence[Any]) -> Any:
        """`params` with these in the place of `values`."""
        replaced = dict(zip(self._where, values, strict=True))
        return self._tree.unflatten(replaced.get(i, leaf) for i, leaf in enumerate(self._all))

    def of_gradient(self, found: Any) -> list[Any]:
        """The leaves of a user's gradient that stand for `values`."""
        try:
            leaves = self._tree.flatten_up_to(found)
        except ValueError as error:
            raise ValueError(
                f"grad must return the structure of params, {self._tree}, but it returned "
                f"{jax.tree.structure(found)}"
            ) from error
        return [leaves[i] for i in self._where]
