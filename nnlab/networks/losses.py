"""Losses: each example's loss e, and its hand-written derivative δ. See also cross_entropy.py."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np
from jax.typing import DTypeLike

from nnlab._support.arrays import (
    Shape,
    as_float_rows,
)
from nnlab.layers.inheritance import guard_inherited_rule


class Loss(abc.ABC):
    """The base class of losses: a value for each example, with a hand-written derivative.

    Subclass it as a frozen dataclass, and define `value` and `delta`. The other methods are
    optional. In all of them, `scores` is the network's output, which for a cross-entropy is the
    logits. A loss sums over an example's outputs, and `Objective` averages over the examples.

    Attributes:
        elementwise: A class attribute: whether the loss is a sum of one term per output. If so,
            weights of shape (N, T) can mask single outputs of a network with T outputs.
        positionwise: A class attribute: whether a sequence's loss is the sum of its positions'
            losses, each taken as an example of its own. Only then can the output be padded. A class
            that defines `value` must set it or `elementwise` itself, or it is False.

    Examples:
        >>> import dataclasses, jax.numpy as jnp, nnlab, numpy as np
        >>> @dataclasses.dataclass(frozen=True)
        ... class AbsoluteError(nnlab.Loss):
        ...     def value(self, scores, y):
        ...         return abs(scores - y).sum(1)
        ...
        ...     def delta(self, scores, y):
        ...         return jnp.sign(scores - y)
        >>> AbsoluteError().value(np.array([[1.0, 2.0]]), np.array([[0.0, 4.0]])).tolist()
        [3.0]
    """

    elementwise: ClassVar[bool] = False
    positionwise: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        guard_inherited_rule(cls, "value", "delta")
        names = {"value", "elementwise", "positionwise"}
        nearest = next(vars(base) for base in cls.__mro__ if names & vars(base).keys())
        cls.positionwise = nearest.get("positionwise", nearest.get("elementwise", False))
        for name in ("hessian_sqrt", "sample_targets"):  # each was written for one `value`
            owner = next(base for base in cls.__mro__ if name in vars(base))
            if cls.value is not getattr(owner, "value", cls.value):
                setattr(cls, name, getattr(Loss, name))

    @abc.abstractmethod
    def value(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        """Compute each example's loss e.

        Args:
            scores: The network's output, (N, *output_shape).
            y: The targets, (N, ...), as `targets` returned them.

        Returns:
            The losses, (N,), each summed over the example's outputs.
        """

    @abc.abstractmethod
    def delta(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        """Compute the derivative of each example's loss with respect to the network's output.

        Args:
            scores: The network's output, (N, *output_shape).
            y: The targets, (N, ...), as `targets` returned them.

        Returns:
            ∂e/∂scores, with the shape of `scores`. It is not divided by N.
        """

    def hessian_sqrt(self, scores: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
        """Multiply by a square root of each example's Hessian: any S with S Sᵀ = ∂²e/∂scores².

        Only the exact `ggn_diagonal` and `kfac` of `nnlab.curvature` need this.

        Args:
            scores: The network's output, (N, *output_shape).
            y: The targets, (N, ...), as `targets` returned them.
            v: A vector for each example, with the shape of `scores`.

        Returns:
            S v for each example, with the shape of `scores`.
        """
        raise ValueError(
            f"{type(self).__name__} does not give a square root of its Hessian; define "
            'hessian_sqrt in its class, or use method="autodiff"'
        )

    def sample_targets(self, scores: jax.Array, key: jax.Array) -> jax.Array:
        """Draw targets from the distribution of which the loss is the negative log-likelihood.

        Only `samples=` in `nnlab.curvature` needs this.

        Args:
            scores: The network's output, (N, *output_shape).
            key: A JAX random key.

        Returns:
            Targets in a form that `value` and `delta` take, (N, ...).
        """
        raise ValueError(
            f"{type(self).__name__} does not say how to draw targets; define sample_targets in "
            "its class, or leave out samples"
        )

    def predict(self, scores: jax.Array) -> jax.Array:
        """Turn the network's output into predictions.

        Args:
            scores: The network's output, (N, *output_shape).

        Returns:
            An array of the same shape: probabilities for a cross-entropy, and by default `scores`.
        """
        return scores

    def accuracy(self, scores: jax.Array, y: jax.Array) -> jax.Array | None:
        """Compute the fraction of each example's class predictions that are correct.

        Args:
            scores: The network's output, (N, *output_shape).
            y: The targets, (N, ...), as `targets` returned them.

        Returns:
            The fractions, (N,), or None, the default, if the loss is not for classification.
        """
        return None

    def targets(self, y: Any, shape: Shape, dtype: DTypeLike) -> jax.Array:
        """Check a user's targets, and convert them to the array that the other methods receive.

        Args:
            y: The targets as the user gave them, with one row per example.
            shape: The shape of one example's output.
            dtype: The floating-point type in which the network computes.

        Returns:
            A JAX array. By default it is (N, *shape), in `dtype`.

        Raises:
            ValueError: If the targets have the wrong shape or hold an invalid value.
        """
        return as_float_rows("y", y, shape, dtype)

    def bounds(self, shape: Shape) -> tuple[float, float]:
        """Give the range of valid targets.

        A target whose weight is 0 and that lies outside this range is replaced by a valid one
        before `targets` sees it.

        Args:
            shape: The shape of one example's output.

        Returns:
            The smallest and the largest valid target. By default there is no limit.
        """
        return -np.inf, np.inf


def flatten_examples(array: jax.Array) -> jax.Array:
    """Reshape (N, ...) to (N, size)."""
    return array.reshape(len(array), -1)


@dataclasses.dataclass(frozen=True)
class SquaredError(Loss):
    """Half the squared distance between the output s and the target y, for regression.

        e = ½ ‖s − y‖²
        δ = s − y

    The targets have the output's shape, (N, ...). With one output, (N,) is accepted too. The loss
    sums over an example's outputs, so it is not the mean squared error.
    """

    elementwise = True

    def value(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        return 0.5 * flatten_examples((scores - y) ** 2).sum(1)

    def delta(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        return scores - y

    def hessian_sqrt(self, scores: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
        return v

    def sample_targets(self, scores: jax.Array, key: jax.Array) -> jax.Array:
        return scores + jax.random.normal(key, scores.shape, scores.dtype)
