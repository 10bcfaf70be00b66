"""Two-dimensional convolution, on images of shape (N, H, W, channels)."""

import dataclasses

import jax
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape
from nnlab.layers import correlation
from nnlab.layers.initializers import Affine
from nnlab.layers.pooling import image_shape


@dataclasses.dataclass(frozen=True)
class Conv2D(Affine):
    """`channels` filters of `kernel_size`, slid over the image in steps of `stride`.

        forward     s[r, c] = Σᵢⱼ x[r · stride + i, c · stride + j] W[i, j] + b
        backward    ∂e/∂W[i, j] = Σ over r, c of x[r · stride + i, c · stride + j]ᵀ δ[r, c]
                    ∂e/∂x = δ, spread out by the stride, correlated with W flipped and transposed

    W is (height, width, in, channels). With `padding="same"`, zeros are added so that the output
    is the input's size over the stride, rounded up; an odd one goes at the end.
    """

    channels: int
    kernel_size: int | tuple[int, int]
    stride: int | tuple[int, int] = 1
    padding: str = "valid"
    mixes_examples = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "channels", arguments.count("channels", self.channels))
        for name in ("kernel_size", "stride"):
            object.__setattr__(self, name, arguments.pair(name, getattr(self, name)))
        padding = arguments.choice("padding", str(self.padding).lower(), ("valid", "same"))
        object.__setattr__(self, "padding", padding)

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        g = self._geometry(image_shape(in_shape))
        if min(g.output) < 1:
            raise ValueError(f'kernel_size {g.kernel} is larger than the image; try padding="same"')
        params = self.draw(key, (*g.kernel, in_shape[2], self.channels), dtype)
        return params, (*g.output, self.channels)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        s = correlation.forward(self._geometry(x.shape[1:]), x, params["w"])
        return self.add_bias(params, s), x

    def backward(
        self, params: Params, cache: jax.Array, delta: jax.Array
    ) -> tuple[Params, jax.Array]:
        g = self._geometry(cache.shape[1:])
        by_w, by_x = correlation.backward(g, cache, params["w"], delta)
        return {"w": by_w} | self.bias_grad(delta), by_x

    def _geometry(self, in_shape: Shape) -> correlation.Geometry:
        kernel, stride = (
            arguments.pair("kernel_size", self.kernel_size),
            arguments.pair("stride", self.stride),
        )
        pads = jax.lax.padtype_to_pads(in_shape[:2], kernel, stride, self.padding.upper())
        return correlation.Geometry(
            in_shape[:2], kernel, stride, tuple((int(a), int(b)) for a, b in pads)
        )
