"""The integer and boolean outputs of a function, which the checks of gradients pass over."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlab.gradcheck.runners import Runner
from nnlab.gradcheck.traced_program import TracedProgram
from nnlab.gradcheck.user_code import UserCode


def integer_outputs(code: UserCode, runner: Runner) -> dict[str, np.ndarray]:
    """Run the function in the dtypes given, and return its integers and booleans by their paths."""

    def run(values: Sequence[Any]) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(code.f(code.parameters.rebuild(values)))
        return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if _is_integer(leaf)}

    if not code.other_outputs:
        return {}
    if isinstance(runner, TracedProgram):
        with runner.traced.settings.applied():
            found = jax.jit(run)(code.parameters.values)
    else:
        found = run(list(map(jnp.array, code.parameters.values)))
    return {path: np.asarray(leaf) for path, leaf in found.items()}


def _is_integer(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", int if isinstance(leaf, int) else object)
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_)
