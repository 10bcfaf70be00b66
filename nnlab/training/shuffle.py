"""A random order of the rows, any stretch of which can be computed on its own."""

import jax
import jax.numpy as jnp

_STREAM = 0xFFFFFFFF  # folded into the key, where a step's noise folds in the step's number


@jax.jit
def shuffle_seed(key: jax.Array) -> jax.Array:
    """The two words from which all of a run's orders follow."""
    return jax.random.bits(jax.random.fold_in(key, jnp.uint32(_STREAM)), (2,), jnp.uint32)


def shuffled(seed: jax.Array, start: jax.Array, positions: jax.Array, rows: int) -> jax.Array:
    """The rows at `positions` in the order of the epoch that began at step `start`.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs row i
    with (pivot − i) mod rows, and a keyed coin decides whether the pair trades places, so every
    round is a permutation. Unlike a sort, it takes linear time and needs no table of all rows.
    """
    rounds, n = 2 * rows.bit_length() + 16, jnp.uint32(rows)
    counters = _hash(jnp.arange(2 * rounds, dtype=jnp.uint32) + seed[1]).reshape(2, rounds)
    pivots, salts = _hash(counters ^ _hash(start.astype(jnp.uint32) ^ seed[0]))

    def swap_or_not(i: jax.Array, draw: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        pivot, salt = draw
        partner = jnp.where(pivot >= i, pivot - i, pivot + n - i)
        return jnp.where(_hash(jnp.maximum(i, partner) ^ salt) >> 31 == 1, partner, i), None

    order, _ = jax.lax.scan(swap_or_not, positions.astype(jnp.uint32), (pivots % n, salts))
    return order.astype(jnp.int32)


def _hash(bits: jax.Array) -> jax.Array:
    """Multiply and shift, with MurmurHash3's constants."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
