"""The eigenvalues of a symmetric operator on pytrees, by matfree's Lanczos iteration."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nnlab._support import arguments
from nnlab._support.arrays import is_traced, widen_to_float32
from nnlab.compilation.materialize import materialize
from nnlab.compilation.programs import call_compiled
from nnlab.curvature import reading

_STEPS = 20  # of Lanczos, between restarts
_MAX_RESTARTS = 200
_GRID_POINTS = 1024


def eigenvalues(operator: Callable[[Any], Any], like: Any, k: int) -> jax.Array:
    """Compute the k largest eigenvalues of a symmetric operator.

    Each is found by restarted Lanczos iteration, with the earlier eigenvectors projected out, so a
    repeated eigenvalue appears as often as it occurs. That takes a few dozen products for each.
    For the most negative eigenvalues, pass the negated operator.

    The error is relative to the eigenvalue of the largest size: about 1e-5 of it in float32.
    An eigenvalue that is far smaller than that one needs float64.

    Args:
        operator: A linear function from a pytree to a pytree of the same shapes, such as the result
            of `hessian` or `ggn`. JAX must be able to trace it.
        like: A pytree with the shapes and the dtype of the operator's argument, such as `params`.
        k: The number of eigenvalues.

    Returns:
        An array (k,), with the largest first.

    Raises:
        ValueError: If the iteration does not converge, as happens if the operator is not symmetric
            or not finite. Under `jit` such an eigenvalue is NaN.

    Examples:
        >>> import jax.numpy as jnp, nnlab
        >>> scales = jnp.array([1.0, 5.0, -7.0, 3.0])
        >>> nnlab.curvature.eigenvalues(lambda v: scales * v, scales, 2).round().tolist()
        [5.0, 3.0]
    """
    k, (like, size) = arguments.count("k", k), _check_like(operator, like)
    if k > size:
        raise ValueError(f"k is {k}, but the operator has only {size} eigenvalues")
    _refuse_if_too_large(k + _STEPS, like, "ask for fewer eigenvalues")
    values = call_compiled(functools.partial(_largest, k, operator), like)
    if not is_traced(values) and not jnp.isfinite(values).all():
        raise ValueError(
            "the eigenvalues did not converge; check that the operator is linear and symmetric, "
            "and that its results are finite"
        )
    return values


def spectral_density(
    operator: Callable[[Any], Any], like: Any, key: jax.Array, *, steps: int = 64, probes: int = 4
) -> tuple[jax.Array, jax.Array]:
    """Estimate the density of a symmetric operator's eigenvalues, by stochastic Lanczos quadrature.

    It takes `steps` × `probes` products. The estimate is smoothed with a Gaussian whose standard
    deviation is the width of the spectrum divided by 2 × `steps`.

    Args:
        operator: A linear function from a pytree to a pytree of the same shapes, such as the result
            of `hessian` or `ggn`. JAX must be able to trace it.
        like: A pytree with the shapes and the dtype of the operator's argument, such as `params`.
        key: A JAX random key, for the starting vectors.
        steps: The Lanczos steps from each starting vector. More resolve finer detail.
        probes: The number of starting vectors. More give less noise.

    Returns:
        A pair (grid, density) of arrays (1024,). The grid is evenly spaced and spans the spectrum,
        and the density integrates to 1 over it. `nnlab.plot.spectrum` draws the pair.
    """
    steps, probes = arguments.count("steps", steps), arguments.count("probes", probes)
    like, size = _check_like(operator, like)
    _refuse_if_too_large(min(steps, size), like, "use fewer steps")
    function = functools.partial(_density, steps, probes, operator)
    return call_compiled(function, like, arguments.random_key(key))


def _check_like(operator: Any, like: Any) -> tuple[Any, int]:
    if not callable(operator):
        raise ValueError(
            "operator must be a function of a pytree, such as nnlab.curvature.hessian(objective, "
            f"params, data); got a {type(operator).__name__}"
        )
    if not jax.tree.leaves(like):
        raise ValueError("like has no arrays; pass a pytree with the shapes that operator takes")
    like = widen_to_float32(jax.tree.map(jnp.zeros_like, like))
    return like, sum(leaf.size for leaf in jax.tree.leaves(like))


def _refuse_if_too_large(vectors: int, like: Any, remedy: str) -> None:
    leaves = jax.tree.leaves(like)
    elements = vectors * sum(leaf.size for leaf in leaves)
    reading.refuse_if_too_large(f"{vectors} Lanczos vectors", elements, leaves[0].dtype, remedy)


def _flatten(operator: Callable[[Any], Any], like: Any) -> tuple[Callable[..., Any], jax.Array]:
    """Return the operator as a function of one vector, and a vector of that shape."""
    flat, unflatten = ravel_pytree(like)

    def multiply(vector: jax.Array) -> jax.Array:
        result = operator(unflatten(vector))
        if (shapes := jax.tree.map(jnp.shape, result)) != jax.tree.map(jnp.shape, like):
            raise ValueError(f"operator must return a pytree shaped as like is; got {shapes}")
        # On a CPU, a concatenation is slow if it is fused with other operations.
        leaves = [jnp.ravel(leaf).astype(flat.dtype) for leaf in jax.tree.leaves(result)]
        return materialize(jnp.concatenate([materialize(leaf) for leaf in leaves]))

    return multiply, flat


def _lanczos(
    multiply: Callable[..., Any], start: jax.Array, steps: int, reortho: str
) -> tuple[Any, ...]:
    """Return the Ritz values, their vectors in the Lanczos basis, the basis, and the residuals.

    `reortho` is "full" or "none". A quadrature does without it, but an eigenvector needs an
    orthogonal basis, and one eigenvalue far above the rest spoils that within a few steps.
    """
    from matfree import decomp

    decompose = decomp.tridiag_sym(
        min(steps, start.size), materialize=False, reortho=reortho, custom_vjp=False
    )
    with jax.default_matmul_precision("highest"):
        basis, (diagonal, beside), last, _ = decompose(multiply, start)
    # If the start lies in a small invariant subspace, the iteration ends early, and what follows
    # is noise or 0 / 0. That part is replaced by copies of the start's Rayleigh quotient.
    beside = jnp.append(beside, jnp.linalg.norm(last))
    scale = jax.lax.cummax(jnp.maximum(abs(diagonal), beside))
    continues = jnp.cumprod(beside > 100 * jnp.finfo(start.dtype).eps * scale) > 0
    is_valid = jnp.append(True, continues[:-1])
    diagonal, beside = jnp.where(is_valid, diagonal, diagonal[0]), jnp.where(continues, beside, 0)
    values, vectors = jnp.linalg.eigh(
        jnp.diag(diagonal) + jnp.diag(beside[:-1], 1) + jnp.diag(beside[:-1], -1)
    )
    basis = jnp.where(is_valid[:, None], basis.reshape(len(diagonal), -1), 0)
    return values, vectors * is_valid[:, None], basis, abs(vectors[-1]) * beside[-1]


def _largest(k: int, operator: Callable[[Any], Any], like: Any) -> jax.Array:
    multiply, flat = _flatten(operator, like)
    eps = jnp.finfo(flat.dtype).eps

    def find_next(carry: Any, number: jax.Array) -> tuple[Any, jax.Array]:
        found, scale = carry

        def project(vector: jax.Array) -> jax.Array:
            return vector - (found @ vector) @ found

        def deflated(vector: jax.Array) -> jax.Array:
            """The operator, with the eigenvalues that were found moved to the far end."""
            own = project(vector)
            return project(multiply(own)) - scale * (vector - own)

        def restart(state: Any) -> Any:
            count, vector, previous, _, _, scale = state
            values, vectors, basis, residuals = _lanczos(deflated, project(vector), _STEPS, "full")
            best = jnp.where(abs(vectors).max(0) > 0, values, -jnp.inf).argmax()
            scale = jnp.maximum(scale, abs(values).max())
            vector, gain = vectors[:, best] @ basis, values[best] - previous
            return count + 1, vector, values[best], gain, residuals[best], scale

        def should_restart(state: Any) -> jax.Array:
            count, _, _, gain, residual, scale = state
            # An eigenvalue's error is about the square of its residual.
            is_open = (residual > 0.1 * eps**0.5 * scale) & (gain > 4 * eps * scale)
            return (count == 0) | (is_open & (count < _MAX_RESTARTS))

        key = jax.random.fold_in(jax.random.key(0), number)
        start, lowest = (
            jax.random.normal(key, flat.shape, flat.dtype),
            jnp.full_like(scale, -jnp.inf),
        )
        state = 0, start, lowest, lowest, lowest, scale
        _, vector, value, _, _, scale = jax.lax.while_loop(should_restart, restart, state)
        vector = project(vector)
        vector /= jnp.linalg.norm(vector)
        # The residual is scaled first, because its square may be too small for the dtype.
        residual = (multiply(vector) - value * vector) / jnp.where(scale > 0, scale, 1)
        is_close = jnp.linalg.norm(residual) <= 0.01
        return (found.at[number].set(vector), scale), jnp.where(is_close, value, jnp.nan)

    initial = jnp.zeros((k, flat.size), flat.dtype), jnp.zeros((), flat.dtype)
    with jax.default_matmul_precision("highest"):
        return jnp.sort(jax.lax.scan(find_next, initial, jnp.arange(k))[1], descending=True)


def _density(
    steps: int, probes: int, operator: Callable[[Any], Any], like: Any, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    multiply, flat = _flatten(operator, like)

    def quadrature(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = jax.random.rademacher(key, flat.shape, flat.dtype)
        values, vectors, _, _ = _lanczos(multiply, start, steps, "none")
        return values, vectors[0] ** 2

    nodes, weights = map(jnp.ravel, jax.lax.map(quadrature, jax.random.split(key, probes)))
    low, high, size = nodes.min(), nodes.max(), abs(nodes).max()
    span = jnp.maximum(high - low, jnp.where(size > 0, 0.01 * size, 1))  # all may be equal
    width = span / min(2 * steps, _GRID_POINTS // 2)
    grid = jnp.linspace(low - 5 * width, high + 5 * width, _GRID_POINTS)
    bumps = jnp.exp(-0.5 * ((grid[:, None] - nodes[None]) / width) ** 2)
    return grid, bumps @ weights / (probes * width * (2 * jnp.pi) ** 0.5)
