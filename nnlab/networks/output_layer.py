"""A last `Dense` layer and `SoftmaxCrossEntropy` together, one block of positions at a time.

With a large vocabulary, the logits are by far the largest array of a step. But a position's loss
and δ need only its own logits, so each block's are used at once, in both directions, and dropped:

    s = x W + b      e = log Σ exp(s) − y · s      δ = softmax(s) − y
    ∂e/∂x = δ Wᵀ      ∂e/∂W += xᵀ δ      ∂e/∂b += Σ δ
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params, at_least_float32
from nnlab.layers.masks import expand
from nnlab.layers.matmul import scaled_affine_grads, sum_outer_products

_MIN_ROWS = 128  # with fewer, the matmuls wait for memory
_MIN_LOGITS = 1 << 20  # in a block; smaller ones would save no memory worth their loop


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PositionScores:
    """What is kept in place of logits (N, ..., C), whose `shape`, `ndim` and `dtype` it reports.

    Attributes:
        losses: Each position's loss, (N, ...), not yet weighted.
        is_right: Whether the first of its largest logits is its label's, (N, ...).
        classes: C.
    """

    losses: jax.Array
    is_right: jax.Array
    classes: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.losses.shape, self.classes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.losses.dtype


def count_blocks(x: jax.Array, classes: int) -> int:
    """Return the number of blocks for inputs `x`, (N, ..., width).

    On each device, a block's logits are about as large as W, whose gradient every block updates.
    """
    positions, devices = x.size // x.shape[-1], max(1, jax.typeof(x).sharding.mesh.size)
    rows = devices * max(1 << (x.shape[-1] - 1).bit_length(), _MIN_ROWS, _MIN_LOGITS // classes)
    fewest = -(-positions // rows)
    return next((n for n in range(fewest, 2 * fewest) if positions % n == 0), fewest)


def score_in_blocks(
    params: Params,
    x: jax.Array,
    labels: jax.Array,
    weights: jax.Array | None,
    smoothing: float,
    blocks: int,
    with_gradients: bool,
) -> tuple[PositionScores, Params | None, jax.Array | None]:
    """Compute the cross-entropy of x W + b, and perhaps its hand-written gradients.

    Args:
        params: The layer's `w`, (width, C), and its `b` if it has one.
        x: The layer's input, (N, ..., width).
        labels: Integers, (N, ...). One that is out of range gives NaN.
        weights: The weights, (N,) or (N, T), or None.
        smoothing: The loss's label smoothing.
        blocks: The number of blocks.
        with_gradients: Whether to compute the second and third results, which are otherwise None.

    Returns:
        The scores, the gradients of the weighted losses summed over the batch, and ∂e/∂x.
    """
    wide = at_least_float32(x.dtype)  # for the softmax and the sums
    factors = jnp.ones(labels.shape, wide)
    if weights is not None:
        factors = jnp.broadcast_to(expand(weights, labels), labels.shape).astype(wide)
        x = jnp.where(expand(factors == 0, x) & ~jnp.isfinite(x), 0, x)

    def split(array: jax.Array) -> jax.Array:
        """Deal the positions to the blocks in turn, so that each block is sharded as a batch is."""
        rows = array.reshape(labels.size, *array.shape[labels.ndim :])
        rows = jnp.pad(rows, [(0, -len(rows) % blocks)] + [(0, 0)] * (rows.ndim - 1))
        return rows.reshape(-1, blocks, *rows.shape[1:]).swapaxes(0, 1)

    def join(stack: jax.Array) -> jax.Array:
        rows = stack.swapaxes(0, 1).reshape(-1, *stack.shape[2:])[: labels.size]
        return rows.reshape(*labels.shape, *stack.shape[2:])

    sums = None
    if with_gradients:  # under `shard_map`, zeros like x vary between devices as x does
        sums = {name: jnp.zeros_like(x, wide, array.shape) for name, array in params.items()}
    step = functools.partial(_block, params, smoothing)
    sums, results = jax.lax.scan(step, sums, jax.tree.map(split, (x, labels, factors)))
    losses, is_right, dx = jax.tree.map(join, results)
    losses, grads, dx = jax.tree.map(lambda array: array.astype(x.dtype), (losses, sums, dx))
    return PositionScores(losses, is_right, params["w"].shape[1]), grads, dx


def _block(params: Params, smoothing: float, sums: Any, block: Any) -> tuple[Any, Any]:
    """Add one block's gradients to `sums`, and return its rows' losses, hits and ∂e/∂x."""
    x, labels, factors = block
    w, wide, classes = params["w"], factors.dtype, params["w"].shape[1]
    is_valid = (labels >= 0) & (labels < classes)
    logits = (x @ w).astype(wide)
    if "b" in params:
        logits += params["b"].astype(wide)[None]

    largest = jax.lax.stop_gradient(logits.max(1))
    own = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")[:, 0]
    exp = jnp.exp(logits - largest[:, None])
    total = exp.sum(1)
    target = (1 - smoothing) * own + smoothing * logits.mean(1) if smoothing else own
    losses = jnp.where(is_valid, jnp.log(total) + (largest - target), jnp.nan)

    columns = jax.lax.broadcasted_iota(labels.dtype, logits.shape, 1)
    earlier = jnp.where(columns < labels[:, None], logits, -jnp.inf).max(1)
    is_right = is_valid & (own == largest) & (earlier < own)
    if sums is None:
        return None, (losses, is_right, None)

    # δ is `unscaled` times a number for each row, which is cheaper to apply to x and to ∂e/∂x.
    rows = jnp.where(columns == labels[:, None], 1 - smoothing, jnp.zeros((), wide))
    unscaled = exp - total[:, None] * (rows + smoothing / classes if smoothing else rows)
    # As in `apply_weights`, a weight of 0 hides what is not finite, and keeps its own derivative.
    is_hidden = (factors == 0) & ~jnp.isfinite(total)
    unscaled, total = jnp.where(is_hidden[:, None], 0, unscaled), jnp.where(is_hidden, 1, total)
    scale = jnp.where(is_valid | (factors == 0), factors / total, jnp.nan)[:, None]
    if "b" in params:
        grads = scaled_affine_grads(scale, x.astype(wide), unscaled)
    else:
        grads = {"w": sum_outer_products(scale * x.astype(wide), unscaled)}
    dx = scale * (unscaled @ w.astype(wide).T)
    return jax.tree.map(jnp.add, sums, grads), (losses, is_right, dx)
