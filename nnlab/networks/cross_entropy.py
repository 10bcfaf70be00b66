"""Cross-entropies. Each includes its sigmoid or softmax, which keeps it stable and its δ simple."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import (
    Shape,
    as_array,
    as_floats,
    as_rows,
    describe_index,
    first_where,
    is_traced,
    on_host,
)
from nnlab.layers.activations import softplus
from nnlab.layers.base import optional_setting
from nnlab.networks.losses import Loss, flatten_examples


def _check_probabilities(y: Any, shape: Shape, dtype: DTypeLike) -> jax.Array:
    """Check that the targets lie in [0, 1], and return them as floats on the device."""
    array = as_rows("y", y, shape)
    if index := first_where(array, lambda block: (block < 0) | (block > 1)):
        remedy = (
            "map ±1 labels with (y + 1) / 2"
            if array[index] == -1
            else "rescale them (divide pixels by 255), or use SquaredError"
        )
        raise ValueError(
            f"y holds {array[index]} at {describe_index(index, y)}, but a cross-entropy's "
            f"targets lie in [0, 1]; {remedy}. If it is padding, mask it with weights of 0"
        )
    return as_floats("y", array, dtype, y)


def _nan_outside_unit(y: jax.Array) -> jax.Array:
    """Replace targets outside [0, 1] by NaN, since under `jit` they cannot raise an error."""
    return jnp.where((y < 0) | (y > 1), jnp.nan, y)


@dataclasses.dataclass(frozen=True)
class SigmoidCrossEntropy(Loss):
    """Binary cross-entropy on logits s, for outputs that are each a yes or a no.

        e = Σ softplus(s) − y s
        δ = sigmoid(s) − y

    The targets y lie in [0, 1] and have the output's shape, (N, ...). With one output, (N,) is
    accepted too. The loss applies the sigmoid itself, so the network must not end in one.
    """

    elementwise = True

    def value(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        # e(s, y) = e(−s, 1 − y). Using whichever has s ≤ 0 keeps two large terms from cancelling.
        y = _nan_outside_unit(y)
        sign = jnp.where(scores <= 0, 1, -jnp.ones_like(scores))
        flipped_y = jnp.where(scores <= 0, y, 1 - y)
        return flatten_examples(softplus(sign * scores) - flipped_y * sign * scores).sum(1)

    def delta(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        return jax.lax.logistic(scores) - _nan_outside_unit(y)

    def hessian_sqrt(self, scores: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
        return v / (2 * jnp.cosh(scores / 2))  # √(sigmoid(s) sigmoid(−s))

    def sample_targets(self, scores: jax.Array, key: jax.Array) -> jax.Array:
        return jax.random.bernoulli(key, jax.lax.logistic(scores)).astype(scores.dtype)

    def predict(self, scores: jax.Array) -> jax.Array:
        return jax.lax.logistic(scores)

    def accuracy(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        return flatten_examples((scores > 0) == (y > 0.5)).mean(1, dtype=jnp.float32)

    def targets(self, y: Any, shape: Shape, dtype: DTypeLike) -> jax.Array:
        return _check_probabilities(y, shape, dtype)

    def bounds(self, shape: Shape) -> tuple[float, float]:
        return 0, 1


@dataclasses.dataclass(frozen=True, init=False)
class SoftmaxCrossEntropy(Loss):
    """Cross-entropy on logits s, for choosing one of the C classes on the last axis.

        e = −Σ y log softmax(s)
        δ = softmax(s) − y

    For logits of shape (N, ..., C), the targets are integer labels from 0 to C − 1, (N, ...), or
    probabilities, (N, ..., C). For a sequence, the loss is summed over the positions. The loss
    applies the softmax itself; `Objective.predict` gives the probabilities.

    Attributes:
        smoothing: ε, from 0 to 1, for label smoothing. As in PyTorch, y becomes (1 − ε) y + ε / C.
    """

    # The field is keyword-only in subclasses, so that their own fields come first.
    smoothing: float = optional_setting(0.0)
    positionwise = True

    def __init__(self, smoothing: float = 0.0) -> None:
        object.__setattr__(self, "smoothing", smoothing)
        SoftmaxCrossEntropy.__post_init__(self)

    def __post_init__(self) -> None:
        object.__setattr__(self, "smoothing", arguments.number("smoothing", self.smoothing))
        if self.smoothing > 1:
            raise ValueError(f"smoothing must be from 0 to 1, got {self.smoothing}")

    def value(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        return -flatten_examples(
            self._smooth(self._as_probabilities(scores, y)) * self._log_softmax(scores)
        ).sum(1)

    def delta(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        rows = self._smooth(self._as_probabilities(scores, y))
        # Rounded probabilities may not add up to exactly 1. Using their sum keeps δ exact.
        total = rows.sum(-1, keepdims=True) if y.ndim == scores.ndim else 1
        return self._softmax(scores) * total - rows

    def hessian_sqrt(self, scores: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
        # With u = √softmax(s), the Hessian is diag(u) (I − u uᵀ) diag(u). The reflection that takes
        # the last axis to −u turns the other axes into a basis for I − u uᵀ. So S ignores v's last
        # element, and C − 1 backward passes give the exact curvature.
        u = jnp.sqrt(self._softmax(scores))
        is_last = jax.lax.broadcasted_iota("int32", u.shape, u.ndim - 1) == u.shape[-1] - 1
        v, normal = jnp.where(is_last, 0, v), jnp.where(is_last, u + 1, u)
        reflected = v - normal * (u * v).sum(-1, keepdims=True) / normal[..., -1:]
        total = self._smooth(y).sum(-1, keepdims=True) if y.ndim == scores.ndim else 1
        return u * reflected * total**0.5

    def sample_targets(self, scores: jax.Array, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, scores)

    def predict(self, scores: jax.Array) -> jax.Array:
        return self._softmax(scores)

    def accuracy(self, scores: jax.Array, y: jax.Array) -> jax.Array:
        labels = y.argmax(-1) if y.ndim == scores.ndim else y
        is_correct = scores.argmax(-1).astype(labels.dtype) == labels
        return flatten_examples(is_correct).mean(1, dtype=jnp.float32)

    def targets(self, y: Any, shape: Shape, dtype: DTypeLike) -> jax.Array:
        array, classes = on_host(as_array("y", y)), shape[-1]
        if array.shape[1:] == shape:
            rows = _check_probabilities(y, shape, dtype)
            if index := first_where(array, lambda p: abs(p.sum(-1, dtype=np.float64) - 1) > 0.015):
                raise ValueError(
                    f"y's probabilities at {describe_index(index)} add up to "
                    f"{array[index].sum():g}, not 1; "
                    "normalise them, or use SigmoidCrossEntropy for several labels per example"
                )
            return rows
        if array.shape[1:] == (*shape[:-1], 1):
            array = array[..., 0]
        if array.shape[1:] != shape[:-1]:
            raise ValueError(
                f"y has shape {array.shape} but the network has {classes} classes; pass labels as "
                f"{(len(array), *shape[:-1])} or probabilities as {(len(array), *shape)}"
            )
        if index := first_where(array, lambda block: ~np.isin(block, np.arange(classes))):
            raise ValueError(
                f"y holds the label {array[index]} at {describe_index(index)}, but the "
                f"{classes} classes "
                f"are numbered 0 to {classes - 1}; give the network one output per class, and map "
                "other labels (such as ±1) with np.unique(y, return_inverse=True)[1]. If it is "
                "padding, mask it with weights of 0"
            )
        if is_traced(array) and jnp.issubdtype(array.dtype, jnp.floating):
            array = jnp.where(array == jnp.round(array), array, -1)  # −1 gives NaN later
        return jax.device_put(array.astype(np.int32))

    def bounds(self, shape: Shape) -> tuple[float, float]:
        return 0, shape[-1] - 1

    @staticmethod
    def _as_probabilities(logits: jax.Array, y: jax.Array) -> jax.Array:
        """Return the targets as probabilities. Under `jit`, a label out of range gives NaN."""
        if y.ndim == logits.ndim:
            return _nan_outside_unit(y)
        labels, classes = y[..., None], logits.shape[-1]
        one_hot = labels == jax.lax.broadcasted_iota(y.dtype, logits.shape, logits.ndim - 1)
        return jnp.where((labels < 0) | (labels >= classes), jnp.nan, one_hot.astype(logits.dtype))

    @staticmethod
    def _subtract_max(logits: jax.Array) -> jax.Array:
        """Subtract the maximum, which leaves softmax unchanged and keeps exp from overflowing."""
        return logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))

    def _smooth(self, rows: jax.Array) -> jax.Array:
        if not self.smoothing:
            return rows
        return (1 - self.smoothing) * rows + self.smoothing / rows.shape[-1]

    def _softmax(self, logits: jax.Array) -> jax.Array:
        exp = jnp.exp(self._subtract_max(logits))
        return exp / exp.sum(-1, keepdims=True)

    def _log_softmax(self, logits: jax.Array) -> jax.Array:
        shifted = self._subtract_max(logits)
        return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
