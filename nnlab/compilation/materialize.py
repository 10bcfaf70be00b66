"""Steering which arrays XLA's CPU backend stores, and which it computes where they are read."""

import jax
import jax.numpy as jnp


def materialize(x: jax.Array) -> jax.Array:
    """Return `x`, which on a CPU is written to memory once. Use it before taking many slices.

    The compiler fuses elementwise operations into each of their readers, also across an
    optimisation barrier, but never across a branch. The barrier hides which branch is taken.
    """

    def through_branch(x: jax.Array) -> jax.Array:
        return jax.lax.cond(jax.lax.optimization_barrier(True), lambda x: x, jnp.zeros_like, x)

    return jax.lax.platform_dependent(x, cpu=through_branch, default=lambda x: x)


def fused_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return `a * b`, for a product that is about to be summed.

    The library that sums on a CPU would take over a plain product, and both factors would then have
    to be stored. It cannot take over a selection, so the compiler computes them on the way.
    """
    product = a * b
    return jnp.where(jnp.isnan(product), -product, product)
