"""A random order of the rows, any stretch of which can be computed on its own."""

import jax
import jax.numpy as jnp


def shuffled(key: jax.Array, positions: jax.Array, rows: int) -> jax.Array:
    """The rows at `positions` in the permutation of range(rows) that `key` selects.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs row i
    with (pivot − i) mod rows, and a keyed coin decides whether the pair trades places, so every
    round is a permutation. Unlike a sort, it takes linear time and needs no table of all rows.
    """
    rounds = 2 * rows.bit_length() + 16
    pivots, salts = jax.random.bits(key, (2, rounds), jnp.uint32)
    n = jnp.uint32(rows)

    def swap_or_not(i: jax.Array, pivot_and_salt: jax.Array) -> tuple[jax.Array, None]:
        pivot, salt = pivot_and_salt
        partner = jnp.where(pivot >= i, pivot - i, pivot + n - i)
        return jnp.where(_coin(jnp.maximum(i, partner) ^ salt), partner, i), None

    order, _ = jax.lax.scan(
        swap_or_not, positions.astype(jnp.uint32), jnp.stack([pivots % n, salts], axis=1)
    )
    return order.astype(jnp.int32)


def _coin(bits: jax.Array) -> jax.Array:
    """The top bit of a multiply-and-shift hash, with MurmurHash3's constants."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits >> 31 == 1
