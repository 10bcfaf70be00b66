"""Layers that normalise their input, and then apply a learned scale."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape, at_least_float32
from nnlab.compilation.materialize import fused_product
from nnlab.layers.affine_maps import AffineMap, affine_map
from nnlab.layers.base import Layer
from nnlab.layers.masks import expand


class _Norm(Layer):
    epsilon: float
    biases = ("scale", "bias")
    _takes_any_size = True
    _initial_values: ClassVar[Mapping[str, float]] = {"scale": 1.0, "bias": 0.0}

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", arguments.positive("epsilon", self.epsilon))

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        if not in_shape:
            raise ValueError("it needs an axis of features; for one feature use x[..., None]")
        initial = {**self._initial_values, **self.buffers}
        return {k: jnp.full(in_shape[-1], value, dtype) for k, value in initial.items()}, in_shape

    def _affine_maps(
        self, params: Params, cache: Any, delta: jax.Array
    ) -> tuple[list[AffineMap], Any]:
        n, *_ = cache
        _, dx = self.backward(params, cache, delta)
        return [affine_map(params, "scale", "bias", n, delta, groups=n.shape[-1])], dx

    def _inverse_std(self, variance: jax.Array) -> jax.Array:
        """Return 1 / √(variance + ε), with an ε that does not round to 0.

        BERT's 1e-12 would in float16, and the zeros at the padding would then give NaN.
        """
        smallest = float(jnp.finfo(variance.dtype).smallest_subnormal)
        return jax.lax.rsqrt(variance + max(self.epsilon, smallest))


def _along(vector: jax.Array, x: jax.Array) -> jax.Array:
    """Add leading axes to `vector`, so that it broadcasts along the last axis of `x`."""
    return jax.lax.broadcast_to_rank(vector, x.ndim)


def _sum_rows(x: jax.Array) -> jax.Array:
    """Sum over all axes but the last."""
    return x.reshape(-1, x.shape[-1]).sum(0)


def _row_mean(x: jax.Array) -> jax.Array:
    return x.mean(-1, keepdims=True)


def _mean(x: jax.Array, axes: tuple[int, ...], included: jax.Array | None) -> jax.Array:
    """Average the included elements of `x` over `axes`, which are kept. None includes all."""
    return x.mean(axes, keepdims=True) if included is None else _share(x, axes, included, included)


def _share(x: jax.Array, axes: tuple[int, ...], summed: Any, included: jax.Array) -> jax.Array:
    """Sum `x` over `axes` where `summed` is true, and divide by the number that are included."""
    wide = at_least_float32(x.dtype)
    count = jnp.broadcast_to(included, x.shape).sum(axes, wide, keepdims=True)
    total = jnp.where(summed, x, 0).sum(axes, wide, keepdims=True)
    return (total / jnp.maximum(count, 1)).astype(x.dtype)


def _check_has_features(x: jax.Array, mask: jax.Array | None) -> None:
    if mask is not None and x.ndim < 3:
        raise ValueError("a norm needs padded sequences with an axis of features; use x[..., None]")


@dataclasses.dataclass(frozen=True)
class LayerNorm(_Norm):
    """Normalises the last axis to mean 0 and variance 1, and then scales and shifts it.

        forward     r = 1 / √(var x + ε)     n = (x − mean x) r     y = n ⊙ scale + bias
        backward    d = δ ⊙ scale            ∂e/∂x = r (d − mean d − n mean(d ⊙ n))
                    ∂e/∂scale = Σ δ ⊙ n      ∂e/∂bias = Σ δ

    The input and the output are (N, ..., D). The parameters are `scale` and `bias`, both (D,),
    which start at 1 and 0. Penalties leave them alone.

    Attributes:
        epsilon: ε, a small positive number that prevents division by zero.
    """

    epsilon: float = 1e-5
    mixes_examples = False
    positionwise = True

    def forward(self, params: Params, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Any]:
        centred = x - _row_mean(x)
        r = self._inverse_std(_row_mean(centred * centred))
        n = centred * r
        return n * _along(params["scale"], x) + _along(params["bias"], x), (n, r)

    def backward(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Params, jax.Array]:
        n, r = cache
        d = delta * _along(params["scale"], delta)
        grads = {"scale": _sum_rows(delta * n), "bias": _sum_rows(delta)}
        return grads, r * (d - _row_mean(d) - n * _row_mean(d * n))


@dataclasses.dataclass(frozen=True)
class RMSNorm(_Norm):
    """Normalises the last axis to a mean square of 1, and then scales it.

        forward     r = 1 / √(mean x² + ε)     n = x r     y = n ⊙ scale
        backward    d = δ ⊙ scale     ∂e/∂x = r (d − n mean(d ⊙ n))     ∂e/∂scale = Σ δ ⊙ n

    The input and the output are (N, ..., D). The one parameter is `scale`, (D,), which starts at 1.
    Penalties leave it alone.

    Attributes:
        epsilon: ε, a small positive number that prevents division by zero.
    """

    epsilon: float = 1e-5
    mixes_examples = False
    positionwise = True
    _initial_values: ClassVar = {"scale": 1.0}

    def forward(self, params: Params, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Any]:
        r = self._inverse_std(_row_mean(x * x))
        return x * r * _along(params["scale"], x), (x * r, r)

    def backward(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Params, jax.Array]:
        n, r = cache
        d = delta * _along(params["scale"], delta)
        return {"scale": _sum_rows(delta * n)}, r * (d - n * _row_mean(d * n))


@dataclasses.dataclass(frozen=True)
class GroupNorm(_Norm):
    """Normalises each example's groups of channels, and then scales and shifts each channel.

        forward     r = 1 / √(var x + ε)     n = (x − mean x) r     y = n ⊙ scale + bias
        backward    d = δ ⊙ scale            ∂e/∂x = r (d − mean d − n mean(d ⊙ n))
                    ∂e/∂scale = Σ δ ⊙ n      ∂e/∂bias = Σ δ

    Each mean is over one group of neighbouring channels, at all the real positions of one example.
    The input and the output are (N, ..., channels). The parameters are `scale` and `bias`, both
    (channels,), which start at 1 and 0. Penalties leave them alone.

    Attributes:
        groups: The number of groups. It must divide the number of channels.
        epsilon: ε, a small positive number that prevents division by zero.
    """

    groups: int
    epsilon: float = 1e-5
    mixes_examples = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "groups", arguments.count("groups", self.groups))

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        if in_shape and in_shape[-1] % self.groups:
            raise ValueError(f"{self.groups} groups do not divide its {in_shape[-1]} channels")
        return super().init(key, in_shape, dtype)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None, mask: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        _check_has_features(x, mask)
        centred = x - self._group_mean(x, mask)
        r = self._inverse_std(self._group_mean(centred * centred, mask))
        n = centred * r
        return n * _along(params["scale"], x) + _along(params["bias"], x), (n, r, mask)

    def backward(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Params, jax.Array]:
        n, r, mask = cache
        d = delta * _along(params["scale"], delta)
        grads = {"scale": _sum_rows(delta * n), "bias": _sum_rows(delta)}
        return grads, r * (d - self._group_mean(d, mask) - n * self._group_mean(d * n, mask))

    def _group_mean(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Return the mean of each channel's group, (N, 1, ..., channels)."""
        size = x.shape[-1] // self.groups
        means = _mean(x, tuple(range(1, x.ndim - 1)), None if mask is None else expand(mask, x))
        return jnp.repeat(means.reshape(*means.shape[:-1], self.groups, size).mean(-1), size, -1)


@dataclasses.dataclass(frozen=True)
class BatchNorm(_Norm):
    """Normalises each feature over the batch and all other axes, and then scales and shifts it.

    In training mode:

        forward     r = 1 / √(var x + ε)     n = (x − mean x) r     y = n ⊙ scale + bias
        backward    ∂e/∂scale = Σ δ ⊙ n      ∂e/∂bias = Σ δ
                    ∂e/∂x = r scale (δ − mean δ − n mean(δ ⊙ n))

    At inference, the running statistics replace the batch's, and ∂e/∂x = r scale δ. A batch with
    only one value per feature has no variance, so it is normalised with the running statistics too.

    Padding, and examples or positions of weight 0, are left out of the statistics. Their ∂e/∂x is
    r scale δ. The means in `backward` are then sums over all values, divided by the number left in.

    The input and the output are (N, ..., D). The parameters are `scale` and `bias`, and the running
    statistics are the buffers `mean` and `variance`. All four are (D,), and are stored together.
    Penalties leave them alone.

    Attributes:
        momentum: The fraction of the way, from 0 to 1, that each training step moves the running
            statistics towards the batch's. This is PyTorch's convention; Flax's is 1 − momentum.
        epsilon: ε, a small positive number that prevents division by zero.
    """

    momentum: float = 0.1
    epsilon: float = 1e-5
    mixes_examples = "in training"
    buffers: ClassVar = {"mean": 0.0, "variance": 1.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "momentum", arguments.number("momentum", self.momentum))
        if self.momentum > 1:
            raise ValueError(f"momentum must be from 0 to 1, got {self.momentum}")

    def forward(
        self,
        params: Params,
        x: jax.Array,
        key: jax.Array | None,
        mask: jax.Array | None = None,
        training: bool | None = None,
        counted: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        _check_has_features(x, mask)
        mean, variance, statistics = params["mean"], params["variance"], None
        if (key is not None if training is None else training) and x.size > x.shape[-1]:
            statistics = mean, variance, *_ = self._statistics(params, x, [mask, counted])
        r = self._inverse_std(variance)
        n = (x - _along(mean, x)) * _along(r, x)
        y = n * _along(params["scale"], x) + _along(params["bias"], x)
        return y, (n, r, statistics)

    def backward(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Params, jax.Array]:
        n, r, statistics = cache
        axes, product = tuple(range(delta.ndim - 1)), fused_product(delta, n)
        grads = {"scale": _sum_rows(product), "bias": _sum_rows(delta)}
        if statistics is not None:
            if (included := statistics[2]) is None:
                delta = delta - _mean(delta, axes, None) - n * _mean(product, axes, None)
            else:
                mean_delta, mean_product = (
                    _share(d, axes, True, included) for d in (delta, product)
                )
                delta = jnp.where(included, delta - mean_delta - n * mean_product, delta)
        return grads, _along(r * params["scale"], n) * delta

    def next_buffers(self, params: Params, cache: Any) -> Params:
        n, _, statistics = cache
        if statistics is None:
            return {}
        mean, variance, included = statistics
        if included is None:
            count = math.prod(n.shape[:-1])
            unbiased = variance * (count / (count - 1))
        else:  # with nothing included, the statistics are the running ones, which then stay
            total = included.sum(dtype=jnp.float32).astype(variance.dtype)
            unbiased = variance * jnp.where(total > 1, total / jnp.maximum(total - 1, 1), 1)
        batch = {"mean": mean, "variance": unbiased}
        return {k: params[k] + self.momentum * (value - params[k]) for k, value in batch.items()}

    def prefill(
        self, params: Params, x: jax.Array, mask: jax.Array | None, room: int
    ) -> tuple[jax.Array, None]:
        return self.decode_step(params, x, None)

    def decode_step(self, params: Params, x: jax.Array, state: None) -> tuple[jax.Array, None]:
        return self.forward(params, x, None)[0], None

    def _statistics(self, params: Params, x: jax.Array, filters: list[Any]) -> tuple[Any, ...]:
        """Return the batch's mean and variance, and which values they include, or None for all."""
        axes, included = tuple(range(x.ndim - 1)), None
        if filters := [expand(each, x) for each in filters if each is not None]:
            included = jnp.broadcast_to(filters[0] & filters[-1], (*x.shape[:-1], 1))
            included &= included.sum() > 1  # one value has no variance
        mean = _mean(x, axes, included)
        centred = x - mean if included is None else jnp.where(included, x - mean, 0)
        mean, variance = mean.ravel(), _mean(centred * centred, axes, included).ravel()
        if included is not None:
            mean = jnp.where(included.any(), mean, params["mean"])
            variance = jnp.where(included.any(), variance, params["variance"])
        return mean, variance, included
