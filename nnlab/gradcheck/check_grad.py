"""Check the gradient of any function."""

from collections.abc import Callable
from typing import Any

from nnlab.gradcheck.judge import GradReport, judged


def check_grad(
    f: Callable[[Any], Any], params: Any, grad: Callable[[Any], Any] | None = None
) -> GradReport:
    """Check the gradient of `f` at `params`, leaf by leaf, with no tolerance to tune.

    Args:
        f: A JAX or NumPy function of `params`, with a scalar, an array or a pytree as its value.
        params: Any pytree. Leaves that are not floating point are passed over.
        grad: The gradient on trial, as a function of `params`; by default JAX's. If `f` returns an
            array, `grad` returns the Jacobian or the gradient of the sum.

    >>> import jax.numpy as jnp
    >>> check_grad(lambda x: jnp.sum(x**2), jnp.arange(3.0)).verdict
    'pass'
    >>> report = check_grad(lambda x: jnp.sum(x**2), jnp.arange(3.0), grad=lambda x: x)
    >>> report.rows[0].mismatch.cause
    'a constant factor of 0.5 (a ½, or the 2 from a square)'
    """
    return judged(f, params, grad)
