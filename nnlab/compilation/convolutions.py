"""Rewrites of a traced convolution that keep it in the fast libraries of XLA's CPU backend.

Any other convolution runs as plain loops, which can be tens of times slower.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, primitives

from nnlab.compilation.jaxprs import bind, equations, replace_by_call, rewrite


def with_channels_last(function: Callable[..., Any], traced: Any) -> Callable[..., Any]:
    """Return `function` of arrays, with its convolutions in the axis order that the libraries take.

    XLA reorders them by itself, but not inside a loop and not in float64. Autodiff's convolutions
    have other orders, and so do all of Equinox's. `traced` is the result of `jit`'s `trace`. If
    this release of JAX rejects the rewrite, the function is returned as it is.
    """
    closed, tree = traced.jaxpr, jax.tree.structure(traced.out_info)
    if not any(map(_has_other_order, equations(closed.jaxpr))):
        return function
    try:
        jaxpr = rewrite(closed.jaxpr, _reorder)
    except Exception:
        return function

    @functools.wraps(function)
    def reordered(*arrays: Any) -> Any:
        return jax.tree.unflatten(tree, jax.core.eval_jaxpr(jaxpr, closed.consts, *arrays))

    return reordered


def _channels_last(eqn: JaxprEqn) -> jax.lax.ConvDimensionNumbers:
    last = len(eqn.params["dimension_numbers"].lhs_spec) - 1
    images = (0, last, *range(1, last))
    return jax.lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)


def _has_other_order(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    order = eqn.params["dimension_numbers"]
    return eqn.params["out_sharding"] is None and order != _channels_last(eqn)


def _reorder(eqn: JaxprEqn) -> JaxprEqn:
    def move(array: jax.Array, before: Any, after: Any) -> jax.Array:
        return array.transpose(np.array(before)[np.argsort(after)].tolist())

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        old, new = eqn.params["dimension_numbers"], _channels_last(eqn)
        x, w = move(x, old.lhs_spec, new.lhs_spec), move(w, old.rhs_spec, new.rhs_spec)
        (output,) = bind(eqn.replace(params=eqn.params | {"dimension_numbers": new}), x, w)
        return move(output, new.out_spec, old.out_spec)

    return replace_by_call(eqn, convolve) if _has_other_order(eqn) else eqn


def without_needless_dilation(params: dict[str, Any]) -> dict[str, Any]:
    """Divide the distances along each axis of a convolution by their common factor.

    `layers/backend_convolution.py` doubles them in float32, but no library takes that in float64.
    """
    names = "window_strides", "lhs_dilation", "rhs_dilation"
    lows = (low for low, _ in params["padding"])
    factors = list(map(math.gcd, lows, *(params[name] for name in names)))
    divided = {name: tuple(np.floor_divide(params[name], factors).tolist()) for name in names}
    pads = zip(params["padding"], factors, strict=True)
    return params | divided | {"padding": tuple((low // n, high // n) for (low, high), n in pads)}
