"""The fully connected layer."""

import dataclasses

import jax
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape
from nnlab.layers.initializers import Affine


@dataclasses.dataclass(frozen=True)
class Dense(Affine):
    """`size` units, each connected to every input.

        forward     s = x W + b
        backward    ∂e/∂W = xᵀ δ      ∂e/∂b = Σ δ      ∂e/∂x = δ Wᵀ

    x is (N, in), W is (in, size), b is (size,). With more axes, it acts on the last.
    """

    size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "size", arguments.count("size", self.size))

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        return self.draw(key, (in_shape[-1], self.size), dtype), (*in_shape[:-1], self.size)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        return self.add_bias(params, x @ params["w"]), x

    def backward(
        self, params: Params, cache: jax.Array, delta: jax.Array
    ) -> tuple[Params, jax.Array]:
        x, d = cache.reshape(-1, cache.shape[-1]), delta.reshape(-1, self.size)
        return {"w": self._transpose(x) @ d} | self.bias_grad(d), delta @ params["w"].T

    def _transpose(self, x: jax.Array) -> jax.Array:
        """xᵀ. For a wide layer, jax 0.10's CPU backend multiplies faster if it is written out."""
        if self.size < 512 or jax.__version_info__ >= (0, 11):
            return x.T
        return jax.lax.platform_dependent(
            x.T, cpu=jax.lax.optimization_barrier, default=lambda t: t
        )
