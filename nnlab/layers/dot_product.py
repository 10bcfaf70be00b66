"""The core of `Attention`: softmax(Q Kᵀ / √d) V and its gradient, in memory linear in T.

`forward` and `backward` are all that training uses, so another kernel can take their place; see
compilation/fused_attention.py. q is (N, heads, T, d), and k and v are (N, kv_heads, T, d). `mask`
is (N, T), or None.

A short sequence stores P. A long one is cut into blocks, as in FlashAttention: a loop visits each
pair of a block of queries and a block of keys that they can see, and only each query's log-sum-exp
is stored.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support.arrays import at_least_float32
from nnlab.compilation.fused_attention import mark_backward, mark_forward

# The most positions in a block. jax 0.10 keeps the products of smaller blocks on one CPU core.
_BLOCK = 384 if jax.__version_info__ < (0, 11) else 256
_SHORT = 128  # up to this length, P is stored


@mark_forward
def forward(
    causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Return A = P V, shaped like `q`, and for `backward` either P or the logits' log-sum-exp."""
    k, v = repeat_heads(k, q), repeat_heads(v, q)
    if q.shape[2] <= _SHORT:
        p = pattern(q, k, mask, causal)
        return p @ v, p
    blocks = _Blocks(q.shape[2], causal)
    qs, ks, vs = map(blocks.split, (q * q.shape[-1] ** -0.5, k, v))

    def forward_step(carry: Any, pair: jax.Array) -> Any:
        """Add a block of keys to the sums, which are kept relative to the largest logit so far."""
        i, j = pair
        total, weight, largest = (each[i] for each in carry)
        logits = (qs[i] @ ks[j].mT).astype(total.dtype)
        logits = jnp.where(blocks.is_visible(i, j, mask), logits, -jnp.inf)
        new = jax.lax.stop_gradient(jnp.maximum(largest, logits.max(-1, keepdims=True)))
        exp, shrink = jnp.exp(logits - new), jnp.exp(largest - new)
        total = shrink * total + exp.astype(v.dtype) @ vs[j]
        weight = shrink * weight + exp.sum(-1, keepdims=True)
        return jax.tree.map(lambda old, x: _put(old, i, x), carry, (total, weight, new)), None

    zeros = _wide_zeros(qs)
    first = zeros, zeros[..., :1], zeros[..., :1] + jnp.finfo(zeros.dtype).min
    (total, weight, largest), _ = jax.lax.scan(forward_step, first, blocks.pairs())
    return blocks.merge(total / weight).astype(q.dtype), largest + jnp.log(weight)


@mark_backward
def backward(
    causal: bool,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    a: jax.Array,
    saved: jax.Array,
    da: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return dq, dk and dv, given the two results of `forward` and da = ∂e/∂A."""
    kv_heads, scale = k.shape[1], q.shape[-1] ** -0.5
    q, k, v = q * scale, repeat_heads(k, q), repeat_heads(v, q)
    # Softmax's derivative needs Σ dP ⊙ P over the keys, which equals this smaller sum.
    row_sums = (da * a).sum(-1, keepdims=True)
    if q.shape[2] <= _SHORT:
        dq_t, dk, dv = _qkv_grads(saved.mT, q, k.mT, v, da, row_sums)
        dq = dq_t.mT
    else:
        blocks = _Blocks(q.shape[2], causal)
        qs, ks, vs, das, sums = map(blocks.split, (q, k, v, da, row_sums))

        def backward_step(carry: Any, pair: jax.Array) -> Any:
            i, j = pair
            logits = ks[j] @ qs[i].mT - saved[i].mT
            p_t = jnp.exp(jnp.where(blocks.is_visible(i, j, mask).mT, logits, -jnp.inf))
            grads = _qkv_grads(p_t.astype(q.dtype), qs[i], ks[j].mT, vs[j], das[i], sums[i])
            return jax.tree.map(lambda d, n, x: _put(d, n, d[n] + x), carry, (i, j, j), grads), None

        zeros = _wide_zeros(qs)
        (dq_t, dk, dv), _ = jax.lax.scan(backward_step, (zeros.mT, zeros, zeros), blocks.pairs())
        dq, dk, dv = (blocks.merge(total).astype(q.dtype) for total in (dq_t.mT, dk, dv))
    return dq * scale, _sum_groups(dk, kv_heads), _sum_groups(dv, kv_heads)


def _qkv_grads(p_t: Any, q: Any, k_t: Any, v: Any, da: Any, row_sums: Any) -> tuple[Any, ...]:
    """Return dQᵀ, dK and dV for these scaled queries and these keys, given Pᵀ and Kᵀ.

    In this form no product transposes its left operand, which is slow on a CPU.
    """
    ds_t = p_t * (v @ da.mT - row_sums.mT)
    return k_t @ ds_t, ds_t @ q, p_t @ da


def pattern(
    q: jax.Array, k: jax.Array, mask: jax.Array | None, causal: bool, start: Any = 0
) -> jax.Array:
    """Return P, (N, heads, queries, T), for queries whose first position is `start`."""
    logits = q @ repeat_heads(k, q).mT * q.shape[-1] ** -0.5
    if causal or mask is not None:
        is_visible = _is_visible(
            start + jnp.arange(q.shape[2]), jnp.arange(k.shape[2]), mask, causal
        )
        logits = jnp.where(is_visible, logits, -jnp.inf)
    # Subtracting the maximum leaves the softmax unchanged, and keeps exp from overflowing.
    exp = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    return exp / exp.sum(-1, keepdims=True)


def _is_visible(queries: Any, keys: Any, is_real: jax.Array | None, causal: bool) -> jax.Array:
    """Return which keys each query sees, (N or 1, 1, queries, keys), given their positions."""
    query, key = queries[None, None, :, None], keys[None, None, None, :]
    visible = key <= query if causal else jnp.ones((1, 1, 1, 1), bool)
    if is_real is None:
        return visible
    # A padded query keeps its own key, so that no row is left empty.
    return visible & (is_real[:, None, None] | (key == query))


def repeat_heads(kv: jax.Array, q: jax.Array) -> jax.Array:
    """Repeat each head of keys or values for the neighbouring query heads that share it."""
    return kv if kv.shape[1] == q.shape[1] else jnp.repeat(kv, q.shape[1] // kv.shape[1], 1)


def _sum_groups(d: jax.Array, kv_heads: int) -> jax.Array:
    """The backward rule of `repeat_heads`."""
    return d if d.shape[1] == kv_heads else d.reshape(len(d), kv_heads, -1, *d.shape[2:]).sum(2)


class _Blocks(NamedTuple):
    """A sequence of `steps` positions, cut into blocks of equal length. The last one is padded."""

    steps: int
    causal: bool

    @property
    def shape(self) -> tuple[int, int]:
        """The number of blocks, and their length."""
        count = math.ceil(self.steps / _BLOCK)
        return count, math.ceil(self.steps / count)

    def pairs(self) -> jax.Array:
        """Return each pair (block of queries, block of keys) that has anything to compute."""
        every = np.ones((self.shape[0],) * 2)
        return jnp.asarray(np.argwhere(np.tril(every) if self.causal else every), jnp.int32)

    def split(self, x: jax.Array) -> jax.Array:
        """Rearrange (N, heads, T, d) into (blocks, N, heads, length, d)."""
        x = jnp.pad(x, [(0, 0), (0, 0), (0, math.prod(self.shape) - self.steps), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], *self.shape, x.shape[3]), 2, 0)

    def merge(self, blocks: jax.Array) -> jax.Array:
        """Undo `split`."""
        count, n, heads, length, size = blocks.shape
        whole = jnp.moveaxis(blocks, 0, 2).reshape(n, heads, count * length, size)
        return whole[:, :, : self.steps]

    def is_visible(self, i: jax.Array, j: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Return which keys of block j each query of block i sees."""
        length, padding = self.shape[1], math.prod(self.shape) - self.steps
        if padding or mask is not None:
            mask = jnp.ones((1, self.steps), bool) if mask is None else mask
            mask = jnp.pad(mask, [(0, 0), (0, padding)])
            mask = jax.lax.dynamic_slice_in_dim(mask, j * length, length, 1)
        offsets = jnp.arange(length, dtype=jnp.int32)
        return _is_visible(i * length + offsets, j * length + offsets, mask, self.causal)


def _wide_zeros(like: jax.Array) -> jax.Array:
    """Return zeros for sums over blocks, in at least float32."""
    return jnp.zeros_like(like, at_least_float32(like.dtype))


def _put(blocks: jax.Array, index: jax.Array, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, block, index, 0)
