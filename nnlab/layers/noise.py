"""Layers that are random in training and pass their input through at inference."""

import dataclasses

import jax
import jax.numpy as jnp

from nnlab import arguments
from nnlab.arrays import Params
from nnlab.layers.base import Layer


def _uniform(key: jax.Array, x: jax.Array) -> jax.Array:
    """Always float32, so that a key gives the same mask in every dtype and with x64 on."""
    return jax.random.uniform(key, x.shape, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Dropout(Layer):
    """Drops each unit with probability `rate`, and scales the rest so that the mean stays.

    forward     x ⊙ m / (1 − rate), with m = 0 for a dropped unit and 1 otherwise
    backward    δ ⊙ m / (1 − rate)
    """

    rate: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", arguments.number("rate", self.rate, below=1))

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        if key is None:
            return x, None
        mask = (_uniform(key, x) >= self.rate).astype(x.dtype) / (1 - self.rate)
        return x * mask, mask

    def backward(
        self, params: Params, cache: jax.Array | None, delta: jax.Array
    ) -> tuple[Params, jax.Array]:
        return {}, delta if cache is None else delta * cache
