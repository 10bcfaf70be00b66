"""What to do about a NaN or an infinity, where the pattern is known."""

from typing import Any

import numpy as np

UNSELECTED = (
    "If this is in an unselected branch of `where`, that branch still gets a δ of 0, and 0 × NaN "
    "is NaN: give it a safe input with a second `where`"
)
MATRICES = {
    **dict.fromkeys(
        ("eigh", "eig", "svd"),
        "Repeated eigenvalues or singular values leave their vectors without a derivative: use the "
        "values alone, or perturb the matrix",
    ),
    **dict.fromkeys(
        ("lu", "qr", "triangular_solve", "custom_linear_solve"),
        "The matrix may be singular: add a small multiple of the identity",
    ),
    "cholesky": "The matrix is not positive definite: add a small multiple of the identity",
}
_ROOTS = ("sqrt", "rsqrt", "cbrt", "pow")
_EDGES = {
    **dict.fromkeys(("acos", "asin", "atanh", "erf_inv"), "Keep its input strictly within ±1"),
    "acosh": "Keep its input above 1",
    "atan2": "An angle has no slope at (0, 0): keep its input away from there",
    "log": "Keep its input above 0, or use a form such as jax.nn.log_softmax or xlogy",
    "log1p": "Keep its input above −1",
}
_POLES = ("lgamma", "digamma", "polygamma", "tan", "zeta")
_EXPONENTIALS = ("exp", "exp2", "expm1", "cosh", "sinh")


def for_given(operation: str, inputs: list[Any]) -> str:
    """For a value that came from outside the function."""
    if operation == "sub" and inputs == [-np.inf, -np.inf]:
        return "If a mask of −∞ covers a whole row, mask with a large finite number instead"
    return "The value came in with an argument or a constant"


def for_birth(name: str, got: list[Any], operation: str, inputs: list[Any], result: Any) -> str:
    """For the user's name(*got), where operation(*inputs) in it gave `result`. "" if unknown."""
    if name in MATRICES:
        return MATRICES[name]
    if name in _ROOTS and 0 in (*got[:1], *inputs):
        return (
            "A norm or a root has an infinite slope at 0: work with the square, or add a small "
            "constant under the root"
        )
    if name in _EDGES and (0 in inputs or operation == name or np.isnan(result)):
        return _EDGES[name]
    if name == "div" and 0 in (got[1:] or inputs):
        return "That is a division by 0: keep the divisor away from it"
    if np.isinf(result) and 0 not in inputs and operation not in _POLES:
        stable = ", or use a stable form such as jax.nn.softplus or jax.nn.logsumexp"
        return f"That is an overflow: rescale{stable * (operation in _EXPONENTIALS)}"
    return ""
