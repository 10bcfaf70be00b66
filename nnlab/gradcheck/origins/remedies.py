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
_NOT_BY_CLIPPING = ", but not by clipping, which gives a gradient of 0"
_EDGES = {
    **dict.fromkeys(
        ("acos", "asin"),
        "Its slope is infinite at ±1, and clipping its input would give a gradient of 0 there. "
        "Compute the angle with arctan2 of its sine and its cosine instead",
    ),
    **dict.fromkeys(("atanh", "erf_inv"), f"Keep its input strictly within ±1{_NOT_BY_CLIPPING}"),
    "acosh": f"Keep its input above 1{_NOT_BY_CLIPPING}",
    "atan2": "An angle has no slope at (0, 0): keep its input away from there",
    "log": f"Use log_softmax or xlogy, or keep its input above 0{_NOT_BY_CLIPPING}",
    "log1p": f"Keep its input above −1{_NOT_BY_CLIPPING}",
}
_POLES = ("lgamma", "digamma", "polygamma", "tan", "zeta")
_EXPONENTIALS = ("exp", "exp2", "expm1", "cosh", "sinh")


def for_given(operation: str, inputs: list[Any]) -> str:
    """The advice for a NaN or an infinity that came from outside the function."""
    if operation == "sub" and inputs == [-np.inf, -np.inf]:
        return "If a mask of −∞ covers a whole row, mask with a large finite number instead"
    return "The value came in with an argument or a constant"


def for_operation(name: str, got: list[Any], operation: str, inputs: list[Any], result: Any) -> str:
    """The advice for a `result` that is not finite, or "" if none is known.

    The user's code called `name(*got)`. In it or in its derivative, `operation(*inputs)` gave
    `result`.
    """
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
