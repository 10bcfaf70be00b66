"""The arithmetic of `Conv2D`: its output and its two gradients, each implemented in several ways.

The direct way calls the backend's convolution. The banded and paired ways are faster on a CPU when
there are few channels. All give the same numbers.

x is (N, height, width, in), w is (kernel height, kernel width, in / groups, out), and δ is
(N, rows, columns, out).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import Shape
from nnlab.compilation.materialize import materialize
from nnlab.layers.backend_convolution import correlate
from nnlab.layers.matmul import sum_outer_products

# Up to these sizes of the input, the other ways are faster on a CPU than the direct one.
_FEW_CHANNELS = 8
_MAX_BANDED_WIDTH = 32
_MAX_BAND = 1200  # the width, times the channels in, times the channels out


class Geometry(NamedTuple):
    """The sizes of a convolution. Each field but the last has a vertical and a horizontal entry.

    Attributes:
        image: The input's size.
        kernel: The kernel's size.
        stride: The step between windows.
        pads: The numbers of zeros (before, after) the image.
        dilation: The step between the pixels of a window.
        groups: The number of groups of channels, which are convolved apart.
    """

    image: Shape
    kernel: Shape
    stride: Shape
    pads: tuple[tuple[int, int], ...]
    dilation: Shape = (1, 1)
    groups: int = 1

    @property
    def window(self) -> Shape:
        """The size of the area that the dilated kernel covers."""
        return tuple((k - 1) * step + 1 for k, step in zip(self.kernel, self.dilation, strict=True))

    @property
    def output(self) -> Shape:
        """The output's (rows, columns)."""
        slack = np.add(self.image, np.sum(self.pads, 1)) - self.window
        return tuple((slack // self.stride + 1).tolist())

    @property
    def span(self) -> Shape:
        """The number of pixels from the first window's start to the last one's, inclusive."""
        return tuple((n - 1) * step + 1 for n, step in zip(self.output, self.stride, strict=True))


def forward(g: Geometry, x: jax.Array, w: jax.Array) -> jax.Array:
    """Return the cross-correlation of x with w, which is the output without its bias."""
    if _suits_band(x, w):
        return _call_on_cpu(banded_forward, direct_forward, g, x, w)
    if x.shape[3] <= _FEW_CHANNELS and w.shape[3] <= 2 * _FEW_CHANNELS and g.output[1] % 2 == 0:
        return _call_on_cpu(_paired_forward, direct_forward, g, x, w)
    return direct_forward(g, x, w)


def backward(g: Geometry, x: jax.Array, w: jax.Array, delta: jax.Array) -> tuple[Any, Any]:
    """Return ∂e/∂w, summed over the batch, and ∂e/∂x."""
    if _suits_band(x, w):
        return _call_on_cpu(banded_backward, direct_backward, g, x, w, delta)
    if g.kernel == (1, 1) and not np.any(g.pads):
        dw = _call_on_cpu(_pointwise_weight_grad, weight_grad, g, x, delta)
        return dw, input_grad(g, w, delta)
    return direct_backward(g, x, w, delta)


def _suits_band(x: jax.Array, w: jax.Array) -> bool:
    _, _, width, channels = x.shape
    is_small = width <= _MAX_BANDED_WIDTH and width * channels * w.shape[3] <= _MAX_BAND
    return is_small and channels <= _FEW_CHANNELS


def _call_on_cpu(tuned: Any, direct: Any, g: Geometry, *arrays: jax.Array) -> Any:
    """Call `tuned` on a CPU if there are no groups and no dilation, and `direct` otherwise."""
    if g.dilation != (1, 1) or g.groups != 1:
        return direct(g, *arrays)
    tuned, direct = functools.partial(tuned, g), functools.partial(direct, g)
    return jax.lax.platform_dependent(*arrays, cpu=tuned, default=direct)


def direct_forward(g: Geometry, x: jax.Array, w: jax.Array) -> jax.Array:
    """Compute `forward` with the backend's convolution."""
    return correlate(x, w, g.stride, g.pads, rhs_dilation=g.dilation, feature_group_count=g.groups)


def direct_backward(
    g: Geometry, x: jax.Array, w: jax.Array, delta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Compute `backward` as two more convolutions.

    Both use the forward pass's axis order, since that is the only one that is fast inside a scan.
    """
    return weight_grad(g, x, delta), input_grad(g, w, delta)


def weight_grad(g: Geometry, x: jax.Array, delta: jax.Array) -> jax.Array:
    """Return ∂e/∂w, summed over the batch."""
    # With a stride, the last rows and columns may be in no window. The trailing pads allow for it.
    sizes = zip(g.image, g.window, g.span, g.pads, strict=True)
    pads = [(before, span + k - 1 - size - before) for size, k, span, (before, _) in sizes]
    # ∂e/∂w sums over the examples. Moved to the channel axis, they are summed by a correlation.
    images, filters = x.swapaxes(0, 3), delta.transpose(1, 2, 0, 3)
    options: Any = {"rhs_dilation": g.stride, "batch_group_count": g.groups}
    return correlate(images, filters, g.dilation, pads, **options).transpose(1, 2, 0, 3)


def input_grad(g: Geometry, w: jax.Array, delta: jax.Array) -> jax.Array:
    """Return ∂e/∂x: δ, dilated by the stride, correlated with w flipped and transposed."""
    sizes = zip(g.image, g.window, g.span, g.pads, strict=True)
    pads = [(k - 1 - before, size + before - span) for size, k, span, (before, _) in sizes]
    options: Any = {"rhs_dilation": g.dilation, "feature_group_count": g.groups, "flip": True}
    return correlate(delta, transpose_kernel(w, g.groups), (1, 1), pads, g.stride, **options)


def transpose_kernel(w: jax.Array, groups: int) -> jax.Array:
    """Swap each group's channels, from (..., in / groups, out) to (..., out / groups, in)."""
    by_group = w.reshape(*w.shape[:3], groups, -1).swapaxes(2, 4)
    return by_group.reshape(*by_group.shape[:3], -1)


def patches(g: Geometry, x: jax.Array, fill: float = 0) -> jax.Array:
    """Return the pixels under each window, as (N, rows, columns, groups · pixels · in / groups)."""
    return _windows(g, jnp.pad(x, [(0, 0), *g.pads, (0, 0)], constant_values=fill), order=1)


def transposed_patches(g: Geometry, delta: jax.Array) -> jax.Array:
    """Like `patches`, for `input_grad`: the values of δ that each pixel of the image receives."""
    sizes = zip(g.image, g.window, g.span, g.pads, g.stride, strict=True)
    pads = [(k - 1 - low, size + low - span, step - 1) for size, k, span, (low, _), step in sizes]
    dilated = jax.lax.pad(delta, delta.dtype.type(0), [(0, 0, 0), *pads, (0, 0, 0)])
    plain = g._replace(image=dilated.shape[1:3], stride=(1, 1), pads=((0, 0), (0, 0)))
    return _windows(plain, dilated, order=-1)


def _windows(g: Geometry, padded: jax.Array, order: int) -> jax.Array:
    """Join the pixels of each window, flipped if `order` is −1.

    The columns are joined first, so that the rows are then copied in longer pieces.
    """
    joined = materialize(padded).reshape(*padded.shape[:3], g.groups, -1)
    for axis in (1, 0):
        starts = range(0, g.window[axis], g.dilation[axis])[::order]
        shifted = [
            jax.lax.slice_in_dim(joined, start, start + g.span[axis], g.stride[axis], axis + 1)
            for start in starts
        ]
        joined = jnp.concatenate(shifted, -1)
    return joined.reshape(*joined.shape[:3], -1)


def _paired_forward(g: Geometry, x: jax.Array, w: jax.Array) -> jax.Array:
    """Compute `forward` for two output columns at once, which fills wider vector registers."""
    step = g.stride[1]
    copies = [jnp.pad(w, [(0, 0), pads, (0, 0), (0, 0)]) for pads in ((0, step), (step, 0))]
    pairs = correlate(x, jnp.concatenate(copies, -1), (g.stride[0], 2 * step), g.pads)
    return pairs.reshape(len(x), *g.output, w.shape[3])


def _pointwise_weight_grad(g: Geometry, x: jax.Array, delta: jax.Array) -> jax.Array:
    """Compute `weight_grad` for a kernel of one pixel, as a dense layer does."""
    return sum_outer_products(x[:, :: g.stride[0], :: g.stride[1]], delta)[None, None]


def banded_forward(g: Geometry, x: jax.Array, w: jax.Array) -> jax.Array:
    """Compute `forward` as a matrix product.

    Each output row is the image rows under the kernel times a band matrix built from w. The band
    is mostly zeros. But the CPU's convolution vectorises over channels, so with only a few channels
    the dense product is still several times faster.
    """
    return (_strips(g, x) @ _band(g, w)).reshape(len(x), *g.output, w.shape[3])


def banded_backward(
    g: Geometry, x: jax.Array, w: jax.Array, delta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Compute `backward` by applying a dense layer's rule to the product in `banded_forward`."""
    n, height, width, channels = x.shape
    rows, columns = g.output
    kernel_height, kernel_width = g.kernel
    delta_rows = delta.reshape(n * rows, -1)

    # The band holds a copy of w for each output column. Pick out each copy's gradient.
    dband = (_strips(g, x).T @ delta_rows).reshape(kernel_height, width, channels, columns, -1)
    dband = jnp.pad(dband, [(0, 0), g.pads[1], (0, 0), (0, 0), (0, 0)])
    starts = np.arange(columns) * g.stride[1]
    dw_copies = dband[:, starts[:, None] + np.arange(kernel_width), :, np.arange(columns)[:, None]]

    # Add each strip's gradient to the image rows that it came from, one kernel row at a time.
    dstrips = (delta_rows @ _band(g, w).T).reshape(n, rows, kernel_height, -1)
    top = g.pads[0][0]
    dx = jnp.zeros((n, height, width * channels), x.dtype)
    for i in range(kernel_height):
        row_padding = (i - top, height + top - i - g.span[0], g.stride[0] - 1)
        dx += jax.lax.pad(dstrips[:, :, i], x.dtype.type(0), [(0, 0, 0), row_padding, (0, 0, 0)])
    return dw_copies.sum(0).swapaxes(0, 1), materialize(dx.reshape(x.shape))


def _strips(g: Geometry, x: jax.Array) -> jax.Array:
    """Return a matrix row for each example and output row: the image rows under the kernel."""
    lines = jnp.pad(materialize(x).reshape(*x.shape[:2], -1), [(0, 0), g.pads[0], (0, 0)])
    under = [lines[:, i : i + g.span[0] : g.stride[0]] for i in range(g.kernel[0])]
    return jnp.concatenate(under, -1).reshape(len(x) * g.output[0], -1)


def _band(g: Geometry, w: jax.Array) -> jax.Array:
    """Return the band matrix: a copy of w for each output column, shifted to its window."""
    left, width, kernel_width = g.pads[1][0], g.image[1], g.kernel[1]
    copies = []
    for start in range(-left, g.span[1] - left, g.stride[1]):
        padding = [(0, 0, 0), (start, width - start - kernel_width, 0), (0, 0, 0), (0, 0, 0)]
        copies.append(jax.lax.pad(w, w.dtype.type(0), padding))
    return jnp.concatenate(copies, -1).reshape(-1, len(copies) * w.shape[3])
