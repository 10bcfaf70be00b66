"""The three products of a convolution, by two routes that give the same numbers.

x is (N, H, W, in), w is (height, width, in, out), and δ is (N, rows, columns, out).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import Shape

_FEW_CHANNELS, _NARROW = 8, 32  # up to these, the banded route is the faster on a CPU


class Geometry(NamedTuple):
    """Each field has an entry for the vertical and the horizontal axis."""

    image: Shape
    kernel: Shape
    stride: Shape
    pads: tuple[tuple[int, int], ...]
    """The zeros before and after the image."""

    @property
    def output(self) -> Shape:
        room = np.add(self.image, np.sum(self.pads, 1)) - self.kernel
        return tuple((room // self.stride + 1).tolist())

    @property
    def span(self) -> Shape:
        """From the first window's start to the last window's start, inclusive."""
        return tuple((n - 1) * step + 1 for n, step in zip(self.output, self.stride, strict=True))


def forward(g: Geometry, x: jax.Array, w: jax.Array) -> jax.Array:
    """x correlated with w."""
    return _by_the_faster(banded_forward, direct_forward, g, x, w)


def backward(g: Geometry, x: jax.Array, w: jax.Array, delta: jax.Array) -> tuple[Any, Any]:
    """∂e/∂w and ∂e/∂x."""
    return _by_the_faster(banded_backward, direct_backward, g, x, w, delta)


def _by_the_faster(banded: Any, direct: Any, g: Geometry, x: jax.Array, *others: jax.Array) -> Any:
    if x.shape[3] > _FEW_CHANNELS or x.shape[2] > _NARROW:
        return direct(g, x, *others)
    banded, direct = functools.partial(banded, g), functools.partial(direct, g)
    return jax.lax.platform_dependent(x, *others, cpu=banded, default=direct)


def _correlate(x: jax.Array, w: jax.Array, stride: Shape, pads: Any, **dilation: Any) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, stride, pads, dimension_numbers=layout, **dilation)


def direct_forward(g: Geometry, x: jax.Array, w: jax.Array) -> jax.Array:
    """By the backend's own convolution."""
    return _correlate(x, w, g.stride, g.pads)


def direct_backward(
    g: Geometry, x: jax.Array, w: jax.Array, delta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """∂e/∂w and ∂e/∂x as two more convolutions, all in the one layout that is fast in a scan."""
    # The last rows and columns may lie past every window, which the far-side padding allows for.
    for_w, for_x = [], []
    for size, k, span, (before, _) in zip(g.image, g.kernel, g.span, g.pads, strict=True):
        for_w.append((before, span + k - 1 - size - before))
        for_x.append((k - 1 - before, size + before - span))
    # With the examples in the place of the channels, the sum over them is a correlation too.
    images, filters = x.swapaxes(0, 3), delta.transpose(1, 2, 0, 3)
    by_w = _correlate(images, filters, (1, 1), for_w, rhs_dilation=g.stride)
    flipped = jnp.flip(w, (0, 1)).swapaxes(2, 3)
    by_x = _correlate(delta, flipped, (1, 1), for_x, lhs_dilation=g.stride)
    return by_w.transpose(1, 2, 0, 3), by_x


def banded_forward(g: Geometry, x: jax.Array, w: jax.Array) -> jax.Array:
    """Each output row as one product: the image rows under it, times a band matrix made of w.

    The band is mostly zeros. But the CPU's convolution vectorises over channels, and with only a
    few of them a dense matmul is several times faster all the same.
    """
    return (_strips(g, x) @ _band(g, w)).reshape(len(x), *g.output, w.shape[3])


def banded_backward(
    g: Geometry, x: jax.Array, w: jax.Array, delta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A dense layer's rule; then each band entry goes back to w, and each strip back to x."""
    (n, height, width, channels), (rows, columns), high = x.shape, g.output, g.kernel[0]
    d = delta.reshape(n * rows, -1)
    by_band = (_strips(g, x).T @ d).reshape(high, width, channels, columns, -1)
    by_band = jnp.pad(by_band, [(0, 0), g.pads[1], (0, 0), (0, 0), (0, 0)])
    starts = np.arange(columns) * g.stride[1]
    by_w = by_band[:, starts[:, None] + np.arange(g.kernel[1]), :, np.arange(columns)[:, None]]

    by_strips, top = (d @ _band(g, w).T).reshape(n, rows, high, -1), g.pads[0][0]
    by_x = jnp.zeros((n, height, width * channels), x.dtype)
    for i in range(high):
        placing = (i - top, height + top - i - g.span[0], g.stride[0] - 1)
        by_x += jax.lax.pad(by_strips[:, :, i], x.dtype.type(0), [(0, 0, 0), placing, (0, 0, 0)])
    return by_w.sum(0).swapaxes(0, 1), by_x.reshape(x.shape)


def _strips(g: Geometry, x: jax.Array) -> jax.Array:
    """For each example and output row, the image rows under the kernel, side by side."""
    lines = jnp.pad(x.reshape(*x.shape[:2], -1), [(0, 0), g.pads[0], (0, 0)])
    under = [lines[:, i : i + g.span[0] : g.stride[0]] for i in range(g.kernel[0])]
    return jnp.concatenate(under, -1).reshape(len(x) * g.output[0], -1)


def _band(g: Geometry, w: jax.Array) -> jax.Array:
    """A copy of w for each output column, shifted to that column's window."""
    (left, _), width, wide = g.pads[1], g.image[1], g.kernel[1]
    copies = []
    for start in range(-left, g.span[1] - left, g.stride[1]):
        placing = [(0, 0, 0), (start, width - start - wide, 0), (0, 0, 0), (0, 0, 0)]
        copies.append(jax.lax.pad(w, w.dtype.type(0), placing))
    return jnp.concatenate(copies, -1).reshape(-1, len(copies) * w.shape[3])
