"""Layers that only rearrange their input, or pick a part of it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape, is_traced
from nnlab.layers.base import Layer
from nnlab.layers.masks import expand, real_indices
from nnlab.layers.shapes import Shapes, image_shape


@dataclasses.dataclass(frozen=True)
class Flatten(Layer):
    """Flattens each example into a vector, in row-major order.

    The input is (N, ...), and the output is (N, the product of the other axes). The backward pass
    reshapes δ to the input's shape. The layer has no parameters. It takes padded sequences only if
    each position holds one number.
    """

    mixes_examples = False
    positionwise = True

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        return {}, (math.prod(in_shape),)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, Shape]:
        return x.reshape(len(x), math.prod(x.shape[1:])), x.shape

    def backward(self, params: Params, cache: Shape, delta: jax.Array) -> tuple[Params, jax.Array]:
        return {}, delta.reshape(cache)

    def _is_positionwise(self, in_shape: Shape, out_shape: Shape) -> bool:
        return self.positionwise and in_shape[:1] == out_shape[:1]


@dataclasses.dataclass(frozen=True)
class Reshape(Layer):
    """Gives each example another shape, in row-major order.

    The backward pass reshapes δ to the input's shape. The layer has no parameters. It takes padded
    sequences only if it keeps their first axis.

    Attributes:
        shape: The shape of one example's output. One size may be −1, which stands for the rest.

    Examples:
        >>> import nnlab
        >>> nnlab.Network([nnlab.Reshape((4, 4, -1))], input_shape=(32,)).output_shape
        (4, 4, 2)
    """

    shape: Shape
    mixes_examples = False
    positionwise = True

    def __post_init__(self) -> None:
        given = self.shape if np.iterable(self.shape) else (self.shape,)
        shape = tuple(arguments.count("each size in shape", size, minimum=-1) for size in given)
        if 0 in shape or shape.count(-1) > 1:
            raise ValueError(f"shape must hold positive sizes, and at most one -1; got {shape}")
        object.__setattr__(self, "shape", shape)

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        return {}, self._resolve(in_shape)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, Shape]:
        return x.reshape(len(x), *self._resolve(x.shape[1:])), x.shape

    def backward(self, params: Params, cache: Shape, delta: jax.Array) -> tuple[Params, jax.Array]:
        return {}, delta.reshape(cache)

    def _resolve(self, in_shape: Shape) -> Shape:
        total = math.prod(in_shape)
        rest = total // abs(math.prod(self.shape))
        shape = tuple(rest if size == -1 else size for size in self.shape)
        if math.prod(shape) != total:
            raise ValueError(f"its {total} values do not fill the shape {self.shape}")
        return shape

    def _is_positionwise(self, in_shape: Shape, out_shape: Shape) -> bool:
        return self.positionwise and in_shape[:1] == out_shape[:1]


@dataclasses.dataclass(frozen=True)
class Upsample2D(Layer):
    """Enlarges images (N, height, width, channels) by repeating each pixel (nearest neighbour).

        forward     y[r, c] = x[r // factor, c // factor]
        backward    ∂e/∂x = Σ δ over each pixel's copies

    Attributes:
        factor: The number of copies along each axis, as one number or as (vertical, horizontal).
    """

    factor: int | tuple[int, int]
    mixes_examples = False
    _takes_any_size = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "factor", arguments.pair("factor", self.factor))

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        height, width, channels = image_shape(in_shape)
        factor_y, factor_x = arguments.pair("factor", self.factor)
        return {}, (height * factor_y, width * factor_x, channels)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, Shape]:
        factor_y, factor_x = arguments.pair("factor", self.factor)
        return jnp.repeat(jnp.repeat(x, factor_y, 1), factor_x, 2), x.shape

    def backward(self, params: Params, cache: Shape, delta: jax.Array) -> tuple[Params, jax.Array]:
        n, height, width, channels = cache
        factor_y, factor_x = arguments.pair("factor", self.factor)
        return {}, delta.reshape(n, height, factor_y, width, factor_x, channels).sum((2, 4))


@dataclasses.dataclass(frozen=True)
class Select(Layer):
    """Picks one entry of a dict, such as one of a network's several inputs.

        forward     y = x[name]
        backward    ∂e/∂x[name] = δ, and the other entries get 0

    Attributes:
        name: The entry's key.

    Examples:
        >>> import nnlab
        >>> shapes = {"image": (8, 8, 1), "size": (2,)}
        >>> nnlab.Network([nnlab.Select("size")], input_shape=shapes).output_shape
        (2,)
    """

    name: str
    mixes_examples = False
    positionwise = True

    def init(self, key: jax.Array, in_shape: Shapes, dtype: DTypeLike) -> tuple[Params, Shapes]:
        if not isinstance(in_shape, dict):
            raise ValueError(f"it picks the entry {self.name!r} of a dict, but gets one array")
        return {}, in_shape[arguments.choice("its name", self.name, in_shape)]

    def forward(self, params: Params, x: Any, key: jax.Array | None) -> tuple[Any, Any]:
        return x[self.name], x

    def backward(self, params: Params, cache: Any, delta: Any) -> tuple[Params, Any]:
        return {}, jax.tree.map(jnp.zeros_like, cache) | {self.name: delta}

    def output_mask(self, mask: Any) -> Any:
        return mask[self.name]

    def _is_positionwise(self, in_shape: Shapes, out_shape: Shapes) -> bool:
        return self.positionwise


@dataclasses.dataclass(frozen=True)
class TakePosition(Layer):
    """Picks one position of a sequence, from inputs (N, T, ...) to outputs (N, ...).

        forward     y = x[index]
        backward    ∂e/∂x[index] = δ, and the other positions get 0

    Padding is not counted, so 0 is the first real position and −1 is the last. An example that is
    too short raises an error, or under `jit` gives NaN.

    Attributes:
        index: The position. A negative one counts from the end.
    """

    index: int
    mixes_examples = False
    reads_sequences = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "index", arguments.count("index", self.index, minimum=-(2**31)))

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        if len(in_shape) < 2:
            raise ValueError("it needs (steps, features); for one feature use x[..., None]")
        if not -in_shape[0] <= self.index < in_shape[0]:
            raise ValueError(f"{in_shape[0]} steps have no position {self.index}")
        return {}, in_shape[1:]

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None, mask: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        if mask is None:
            return x[:, self.index], jnp.arange(x.shape[1])[None] == self.index % x.shape[1]
        indices = real_indices(mask)
        wanted = self.index if self.index >= 0 else indices[:, -1:] + 1 + self.index
        is_taken = mask & (indices == wanted)
        y = x[jnp.arange(len(x)), is_taken.argmax(1)]
        return jnp.where(expand(is_taken.any(1), y), y, jnp.nan), is_taken

    def backward(
        self, params: Params, cache: jax.Array, delta: jax.Array
    ) -> tuple[Params, jax.Array]:
        return {}, jnp.where(expand(cache, delta[:, None]), delta[:, None], 0)

    def output_mask(self, mask: Any) -> None:
        if not is_traced(mask) and len(mask):
            lengths = np.asarray(mask).sum(1)
            if not -lengths.min() <= self.index < lengths.min():
                raise ValueError(
                    f"row {lengths.argmin()} has {lengths.min()} real positions, so it has no "
                    f"position {self.index}"
                )

    def prefill(
        self, params: Params, x: jax.Array, mask: jax.Array | None, room: int
    ) -> tuple[jax.Array, None]:
        if self.index != -1:
            raise ValueError("only the position -1 follows the text as it grows")
        return self.forward(params, x, None, mask)[0], None

    def decode_step(self, params: Params, x: jax.Array, state: None) -> tuple[jax.Array, None]:
        return x[:, 0], None
