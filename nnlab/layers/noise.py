"""Layers that are random in training, and not at inference."""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape
from nnlab.layers.base import Layer


class Noise(Layer):
    """Noise as a random gain and a random offset for each element.

        forward     x ⊙ gain + offset
        backward    δ ⊙ gain

    Draws are float32, so that a key gives the same noise in every dtype and with x64 on.
    """

    mixes_examples = False

    @abc.abstractmethod
    def draw(self, key: jax.Array, x: jax.Array) -> tuple[jax.Array | float, jax.Array | float]:
        """The gain and the offset."""

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | float]:
        if key is None:
            return x, 1.0
        gain, offset = self.draw(key, x)
        return x * gain + offset, gain

    def backward(
        self, params: Params, cache: jax.Array | float, delta: jax.Array
    ) -> tuple[Params, jax.Array]:
        return {}, delta * cache


@dataclasses.dataclass(frozen=True)
class _AtRate(Noise):
    rate: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", arguments.number("rate", self.rate, below=1))

    def _chance(self, key: jax.Array, x: jax.Array) -> jax.Array:
        return jax.random.uniform(key, x.shape, jnp.float32)

    def _kept(self, key: jax.Array, x: jax.Array) -> jax.Array:
        return (self._chance(key, x) >= self.rate).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Dropout(_AtRate):
    """Drops each unit with probability `rate`, and scales the rest by 1 / (1 − rate)."""

    def draw(self, key: jax.Array, x: jax.Array) -> tuple[jax.Array, float]:
        return self._kept(key, x) / (1 - self.rate), 0.0


@dataclasses.dataclass(frozen=True)
class MaskingNoise(_AtRate):
    """Sets each input to 0 with probability `rate`. Unlike dropout, it scales nothing."""

    def draw(self, key: jax.Array, x: jax.Array) -> tuple[jax.Array, float]:
        return self._kept(key, x), 0.0


@dataclasses.dataclass(frozen=True)
class SaltPepperNoise(_AtRate):
    """With probability `rate`, sets each input to `low` or to `high`, by a fair coin."""

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("low", "high"):
            object.__setattr__(self, name, arguments.number(name, getattr(self, name), -math.inf))

    def draw(self, key: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        chance = self._chance(key, x)
        kept = (chance >= self.rate).astype(x.dtype)
        return kept, (1 - kept) * jnp.where(chance < self.rate / 2, self.low, self.high)


@dataclasses.dataclass(frozen=True)
class GaussianNoise(Noise):
    """Adds normal noise with standard deviation `std`."""

    std: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "std", arguments.number("std", self.std))

    def draw(self, key: jax.Array, x: jax.Array) -> tuple[float, jax.Array]:
        return 1.0, self.std * jax.random.normal(key, x.shape, jnp.float32).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Sample(Layer):
    """Draws from N(μ, eᵛ), where the last axis holds the μ and then the v. At inference it gives μ.

    forward     z = μ + n,  with n = exp(v / 2) ε and ε ~ N(0, 1)
    backward    ∂e/∂μ = δ     ∂e/∂v = ½ δ ⊙ n
    """

    mixes_examples = False

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        if not in_shape or in_shape[-1] % 2:
            raise ValueError("it needs means and then as many log-variances on the last axis")
        return {}, (*in_shape[:-1], in_shape[-1] // 2)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        mean, v = jnp.split(x, 2, -1)
        if key is None:
            return mean, jnp.zeros_like(mean)
        noise = jnp.exp(v / 2) * jax.random.normal(key, v.shape, jnp.float32).astype(x.dtype)
        return mean + noise, noise

    def backward(
        self, params: Params, cache: jax.Array, delta: jax.Array
    ) -> tuple[Params, jax.Array]:
        return {}, jnp.concatenate([delta, 0.5 * delta * cache], -1)
