"""The backend's convolution, and the forms of it that XLA computes fastest on a CPU."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import Shape, at_least_float32
from nnlab.compilation.materialize import materialize

_MAX_DEPTHWISE_PIXELS = 49  # in a kernel whose products are written out one by one
_EIGEN_CHANNELS = 16  # up to this many, XLA gives a convolution to Eigen by itself

_convolve: Any = functools.partial(
    jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC")
)


def correlate(
    x: jax.Array,
    w: jax.Array,
    stride: Shape,
    pads: Any,
    lhs_dilation: Shape = (1, 1),
    rhs_dilation: Shape = (1, 1),
    *,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    flip: bool = False,
) -> jax.Array:
    """Return `jax.lax.conv_general_dilated` with the channels last, in x, w and the result.

    With `flip`, the kernel is first turned upside down and left to right. XLA calls cuDNN's kernel
    for an input's gradient only if that is the last thing done to w.
    """
    sizes = stride, pads, lhs_dilation, rhs_dilation
    groups = feature_group_count * batch_group_count

    def direct(x: jax.Array, w: jax.Array) -> jax.Array:
        counts = {
            "feature_group_count": feature_group_count,
            "batch_group_count": batch_group_count,
        }
        return _convolve(x, jax.lax.rev(w, (0, 1)) if flip else w, *sizes, **counts)

    def on_cpu(x: jax.Array, w: jax.Array) -> jax.Array:
        w = jax.lax.rev(w, (0, 1)) if flip else w
        if groups == 1:
            return _one_group(x, w, *sizes)
        if batch_group_count == w.shape[2] == 1 and math.prod(w.shape[:2]) <= _MAX_DEPTHWISE_PIXELS:
            return _depthwise(x, w, *sizes)
        return _map_groups(x, w, sizes, groups, x_axis=3 if batch_group_count == 1 else 0)

    return jax.lax.platform_dependent(x, w, cpu=on_cpu, default=direct)


def _one_group(
    x: jax.Array, w: jax.Array, stride: Shape, pads: Any, lhs_dilation: Shape, rhs_dilation: Shape
) -> jax.Array:
    """Choose the form of a convolution without groups."""
    is_pointwise = w.shape[:2] == (1, 1)
    if lhs_dilation != (1, 1):
        if stride == rhs_dilation == (1, 1) and not is_pointwise:
            return _by_phase(x, w, pads, lhs_dilation)
    elif is_pointwise and not np.any(pads):
        return x[:, :: stride[0], :: stride[1]] @ w[0, 0]
    elif x.dtype == jnp.float32 and x.shape[3] >= 4 and max(w.shape[2:]) > _EIGEN_CHANNELS:
        return _through_eigen(x, w, stride, pads, rhs_dilation)
    return _convolve(x, w, stride, pads, lhs_dilation, rhs_dilation)


def _through_eigen(
    x: jax.Array, w: jax.Array, stride: Shape, pads: Any, dilation: Shape
) -> jax.Array:
    """Make XLA call Eigen's convolution, which is up to twice as fast as its default, YNNPACK's.

    Eigen gets what YNNPACK lacks, such as a dilated input. Doubling every vertical distance makes
    x one, and changes neither the result nor the amount of arithmetic.
    """
    if x.shape[3] < _EIGEN_CHANNELS:  # it reads the channels four at a time
        more = 0, -x.shape[3] % 4
        x = jnp.pad(x, [(0, 0), (0, 0), (0, 0), more])
        w = jnp.pad(w, [(0, 0), (0, 0), more, (0, 0)])
    pads = [(2 * pads[0][0], 2 * pads[0][1]), pads[1]]
    return _convolve(x, w, (2 * stride[0], stride[1]), pads, (2, 1), (2 * dilation[0], dilation[1]))


def _by_phase(x: jax.Array, w: jax.Array, pads: Any, dilation: Shape) -> jax.Array:
    """Convolve a dilated x without multiplying by the zeros between its pixels.

    Output pixels whose positions are equal modulo the dilation meet the real pixels with the same
    part of the kernel. These parts become the channels of one plain convolution with a smaller
    kernel, and the channels are then interleaved. This is also called a sub-pixel convolution.
    """
    step, (low, high) = np.array(dilation), np.transpose(pads)
    size = (np.array(x.shape[1:3]) - 1) * step + low + high + 2 - w.shape[:2]
    kernel = -(-np.array(w.shape[:2]) // step)
    extra = (step - 1 - low) % step  # so many more outputs in front keep the kernel that small
    before, count = (low + extra) // step, -(-(size + extra) // step)
    after = count + kernel - 1 - before - x.shape[1:3]

    w = jnp.pad(w, [*((0, n) for n in kernel * step - w.shape[:2]), (0, 0), (0, 0)])
    parts = w.reshape(kernel[0], step[0], kernel[1], step[1], *w.shape[2:])[:, ::-1, :, ::-1]
    parts = parts.transpose(0, 2, 4, 1, 3, 5).reshape(*kernel, w.shape[2], -1)
    y = _one_group(x, parts, (1, 1), np.transpose([before, after]).tolist(), (1, 1), (1, 1))
    y = y.reshape(len(x), *count, step[0], step[1] * w.shape[3]).swapaxes(2, 3)
    y = y.reshape(len(x), *count * step, w.shape[3])
    return y[:, extra[0] : extra[0] + size[0], extra[1] : extra[1] + size[1]]


def _map_groups(x: jax.Array, w: jax.Array, sizes: Any, groups: int, x_axis: int) -> jax.Array:
    """Convolve one group at a time. The groups of x lie along `x_axis`."""

    def split(array: jax.Array, axis: int) -> jax.Array:
        shape = (*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])
        return jnp.moveaxis(array.reshape(shape), axis, 0)

    results = jax.lax.map(lambda pair: _one_group(*pair, *sizes), (split(x, x_axis), split(w, 3)))
    return jnp.moveaxis(results, 0, 3).reshape(*results.shape[1:4], w.shape[3])


def _depthwise(
    x: jax.Array, w: jax.Array, stride: Shape, pads: Any, lhs_dilation: Shape, rhs_dilation: Shape
) -> jax.Array:
    """With one input channel in each group, add an elementwise product for each kernel pixel."""
    edges = [(low, high, step - 1) for (low, high), step in zip(pads, lhs_dilation, strict=True)]
    padded = jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
    padded = materialize(jnp.repeat(padded, w.shape[3] // x.shape[3], 3))
    height, width = padded.shape[1:3] - np.subtract(w.shape[:2], 1) * rhs_dilation
    wide = at_least_float32(x.dtype)

    def product(index: Shape) -> jax.Array:
        i, j = np.multiply(index, rhs_dilation)
        pixels = padded[:, i : i + height : stride[0], j : j + width : stride[1]]
        return pixels.astype(wide) * w[index][None, None].astype(wide)

    return functools.reduce(jnp.add, map(product, np.ndindex(w.shape[:2]))).astype(x.dtype)
