"""The matrix product that gives a weight its gradient."""

import jax
import jax.numpy as jnp


def sum_outer_products(x: jax.Array, delta: jax.Array) -> jax.Array:
    """Return xᵀ δ, (in, out), summed over the leading axes of x (..., in) and δ (..., out)."""
    x, delta = x.reshape(-1, x.shape[-1]), delta.reshape(-1, delta.shape[-1])
    if delta.shape[1] < 512 or jax.__version_info__ >= (0, 11):
        return x.T @ delta
    # For a wide layer, jax 0.10's CPU backend is faster if the transpose is stored first.
    # The barrier keeps the compiler from fusing it into the product.
    transposed = jax.lax.platform_dependent(
        x.T, cpu=jax.lax.optimization_barrier, default=lambda t: t
    )
    return transposed @ delta


def scaled_affine_grads(scale: jax.Array, x: jax.Array, delta: jax.Array) -> dict[str, jax.Array]:
    """Return ∂e/∂W = xᵀ δ and ∂e/∂b = Σ δ, with each row of δ multiplied by `scale`, (rows, 1)."""

    def apart() -> dict[str, jax.Array]:
        return {"w": sum_outer_products(scale * x, delta), "b": (scale * delta).sum(0)}

    def together() -> dict[str, jax.Array]:
        """The bias is the weight of an input of 1, which saves a pass over a wide δ."""
        both = sum_outer_products(jnp.concatenate([scale * x, scale], 1), delta)
        return {"w": both[:-1], "b": both[-1]}

    return jax.lax.platform_dependent(cpu=together, default=apart)
