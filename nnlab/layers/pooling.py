"""Pooling: over windows of an image (N, H, W, channels) that do not overlap, or over all."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import AnyArray, Params, Shape
from nnlab.layers.base import Layer


def image_shape(in_shape: Shape) -> Shape:
    """`in_shape`, if it is an image's."""
    if len(in_shape) != 3:
        raise ValueError("it needs (height, width, channels); for one channel use x[..., None]")
    return in_shape


@dataclasses.dataclass(frozen=True)
class _Pool2D(Layer):
    size: int | tuple[int, int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", arguments.pair("size", self.size))

    @property
    def _window(self) -> tuple[int, int]:
        return arguments.pair("size", self.size)

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        (height, width, channels), (high, wide) = image_shape(in_shape), self._window
        if high > height or wide > width:
            raise ValueError(f"size {self.size} is larger than the image; pool less")
        return {}, (height // high, width // wide, channels)

    def _windows(self, x: AnyArray) -> AnyArray:
        """(N, rows, high, columns, wide, channels), without what fills no whole window."""
        (n, height, width, channels), (high, wide) = x.shape, self._window
        rows, columns = height // high, width // wide
        return x[:, : rows * high, : columns * wide].reshape(n, rows, high, columns, wide, channels)

    def _image(self, windows: jax.Array, shape: Shape) -> jax.Array:
        """The inverse of `_windows`, with zeros for what it left out."""
        n, rows, high, columns, wide, channels = windows.shape
        image = windows.reshape(n, rows * high, columns * wide, channels)
        return jnp.pad(
            image, [(0, full - kept) for full, kept in zip(shape, image.shape, strict=True)]
        )


@dataclasses.dataclass(frozen=True)
class MaxPool2D(_Pool2D):
    """The largest element of each window of `size`. It gets the window's δ; of equals, the first.

    Rows and columns that fill no whole window are left out.
    """

    mixes_examples = False

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, tuple[jax.Array, Shape]]:
        # One comparison at a time, since autodiff of `max` would split δ between equals.
        windows = jnp.asarray(self._windows(x))
        first, *others = (windows[:, :, i, :, j] for i, j in np.ndindex(self._window))
        largest, winner = first, jnp.zeros(first.shape, jnp.int32)
        for position, other in enumerate(others, start=1):
            wins = (other > largest) | jnp.isnan(other)
            largest, winner = jnp.where(wins, other, largest), jnp.where(wins, position, winner)
        return largest, (winner, x.shape)

    def backward(
        self, params: Params, cache: tuple[jax.Array, Shape], delta: jax.Array
    ) -> tuple[Params, jax.Array]:
        (winner, shape), count = cache, math.prod(self._window)
        by_position = jnp.stack([jnp.where(winner == i, delta, 0) for i in range(count)])
        windows = by_position.reshape(*self._window, *delta.shape).transpose(2, 3, 0, 4, 1, 5)
        return {}, self._image(windows, shape)

    def kink_distance(self, x: np.ndarray) -> float | None:
        if (count := math.prod(self._window)) == 1:
            return None
        ranked = np.sort(self._windows(x).transpose(0, 1, 3, 5, 2, 4).reshape(-1, count))
        return float((ranked[:, -1] - ranked[:, -2]).min())


@dataclasses.dataclass(frozen=True)
class AvgPool2D(_Pool2D):
    """The mean of each window of `size`. Its elements share the window's δ equally.

    Rows and columns that fill no whole window are left out.
    """

    mixes_examples = False

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, Shape]:
        return jnp.mean(self._windows(x), (2, 4)), x.shape

    def backward(self, params: Params, cache: Shape, delta: jax.Array) -> tuple[Params, jax.Array]:
        (n, rows, columns, channels), (high, wide) = delta.shape, self._window
        share = delta[:, :, None, :, None] / (high * wide)
        return {}, self._image(
            jnp.broadcast_to(share, (n, rows, high, columns, wide, channels)), cache
        )


@dataclasses.dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """The mean of each channel over an image's pixels or a sequence's steps, which share its δ."""

    mixes_examples = False
    reads_sequences = True

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        if len(in_shape) < 2:
            raise ValueError("it needs an image or a sequence, with channels on the last axis")
        return {}, in_shape[-1:]

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, Shape]:
        return x.mean(tuple(range(1, x.ndim - 1))), x.shape

    def backward(self, params: Params, cache: Shape, delta: jax.Array) -> tuple[Params, jax.Array]:
        share = delta / math.prod(cache[1:-1])
        return {}, jax.lax.broadcast_in_dim(share, cache, (0, len(cache) - 1))
