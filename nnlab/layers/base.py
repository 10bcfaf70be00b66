"""What every layer is: three pure methods."""

import abc
from typing import Any, ClassVar

import jax
import numpy as np
from jax.typing import DTypeLike

from nnlab._support.arrays import Params, Shape


class Layer(abc.ABC):
    """A step of a network, with its derivative written by hand.

    Subclass it as a frozen dataclass whose fields are settings, never arrays.
    """

    biases: ClassVar[tuple[str, ...]] = ("b", "bias")
    """The names of the parameters that penalties leave alone, at any depth of nesting."""

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        """Return the parameters and the output's shape. Shapes leave out the batch axis."""
        return {}, in_shape

    @abc.abstractmethod
    def forward(self, params: Params, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Any]:
        """Return the output for a batch `x`, and what `backward` needs. No key means inference."""

    @abc.abstractmethod
    def backward(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Params, jax.Array]:
        """From δ = ∂e/∂output, return ∂e/∂params summed over the batch, and ∂e/∂x."""

    def kink_distance(self, x: np.ndarray) -> float | None:
        """Optional, for reports: how far the batch `x` is from a point with no derivative."""
        return None
