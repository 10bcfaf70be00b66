"""The plain recurrent layer, with backpropagation through time."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape
from nnlab.layers.initializers import Affine


@dataclasses.dataclass(frozen=True)
class RNN(Affine):
    """`size` tanh units that read a sequence x of shape (N, T, features), from h₀ = 0.

        forward     hₜ = tanh(xₜ W + hₜ₋₁ U + b)
        backward    dₜ = (1 − hₜ²) ⊙ (δₜ + dₜ₊₁ Uᵀ)
                    ∂e/∂W = Σ xₜᵀ dₜ     ∂e/∂U = Σ hₜ₋₁ᵀ dₜ     ∂e/∂b = Σ dₜ     ∂e/∂xₜ = dₜ Wᵀ

    The output is the last h, (N, size), or with `return_sequences` every h, (N, T, size).
    U starts orthogonal.
    """

    size: int
    return_sequences: bool = False
    has_own_activation = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "size", arguments.count("size", self.size))

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        if len(in_shape) != 2:
            raise ValueError("it needs (steps, features); for one feature use x[..., None]")
        (steps, features), (w_key, u_key) = in_shape, jax.random.split(key)
        params = self.draw(w_key, (features, self.size), dtype)
        params["u"] = jax.random.orthogonal(u_key, self.size, dtype=jnp.float32).astype(dtype)
        return params, (steps, self.size) if self.return_sequences else (self.size,)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        def advance(h: jax.Array, driven: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = jnp.tanh(driven + h @ params["u"])
            return h, h

        x = x.swapaxes(0, 1)  # time first
        driven = self.add_bias(params, x @ params["w"])
        last, h = jax.lax.scan(advance, jnp.zeros_like(driven[0]), driven)
        return h.swapaxes(0, 1) if self.return_sequences else last, (x, h)

    def backward(
        self, params: Params, cache: tuple[jax.Array, jax.Array], delta: jax.Array
    ) -> tuple[Params, jax.Array]:
        def retreat(
            later: jax.Array, now: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            h, delta = now
            d = (1 - h) * (1 + h) * (delta + later)
            return d @ params["u"].T, d

        x, h = cache
        deltas = (
            delta.swapaxes(0, 1) if self.return_sequences else jnp.zeros_like(h).at[-1].set(delta)
        )
        _, d = jax.lax.scan(retreat, jnp.zeros_like(h[0]), (h, deltas), reverse=True)
        grads = {
            "w": jnp.einsum("tni,tno->io", x, d),
            "u": jnp.einsum("tni,tno->io", h[:-1], d[1:]),
        }
        return grads | self.bias_grad(d), (d @ params["w"].T).swapaxes(0, 1)
