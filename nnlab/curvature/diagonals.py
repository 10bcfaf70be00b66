"""Results with a value per parameter: the gradients' variance and the Gauss-Newton diagonal."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params
from nnlab.compilation.cache import bounded_jit
from nnlab.curvature import blocks, methods, reading
from nnlab.curvature.backprop import CotangentsOf
from nnlab.curvature.outer_products import sum_of_squares, total
from nnlab.curvature.per_example import to_tree
from nnlab.networks.batch import Batch
from nnlab.networks.objective import Key, Method, Objective


def gradient_variance(
    objective: Objective,
    params: Params,
    data: Any,
    *,
    method: Method = "backprop",
    progress: bool = False,
) -> Params:
    """Compute the variance of the per-example gradients, for each parameter, at inference.

    It is the mean of the squares minus the square of the mean, so a variance that is tiny beside
    the squared mean is lost to rounding: below about 1e-7 of it in float32.

    Args:
        objective: The network and its loss.
        params: The network's parameters.
        data: The tuple (x, y) or (x, y, weights) with N rows, or an iterable of such batches.
        method: "backprop" uses each layer's input and δ. "autodiff" uses `jax.vmap(jax.grad)`.
        progress: Whether to show a progress bar.

    Returns:
        A pytree like `params`, equal to `var(axis=0)` of `Objective.per_example_grads`. The divisor
        is N, not N − 1.
    """
    params = reading.check_model(objective, params, method)
    function = functools.partial(_sum_moments, objective, method)
    return _variance(*reading.sum_over_data(function, objective, params, data, progress=progress))


def ggn_diagonal(
    objective: Objective,
    params: Params,
    data: Any,
    samples: int | None = None,
    key: Key = None,
    *,
    method: Method = "backprop",
    progress: bool = False,
) -> Params:
    """Compute the diagonal of the Gauss-Newton matrix of the mean loss, at inference.

    The matrix is (1/N) Σᵢ wᵢ Jᵢᵀ Hᵢ Jᵢ, where Jᵢ is the Jacobian of example i's output with respect
    to the parameters, and Hᵢ is the Hessian of its loss with respect to the output. For the shipped
    losses this is also the Fisher matrix. Penalties and activity terms are left out.

    Args:
        objective: The network and its loss.
        params: The network's parameters.
        data: The tuple (x, y) or (x, y, weights) with N rows, or an iterable of such batches.
        samples: The number of targets to draw from the model for each example, at one backward pass
            each. With None the result is exact, and takes a pass for each of an example's outputs.
        key: A JAX random key, which `samples` needs.
        method: "backprop" uses each layer's input and δ. "autodiff" forms the Jacobians.
        progress: Whether to show a progress bar.

    Returns:
        A pytree like `params`.
    """
    params = reading.check_model(objective, params, method)
    samples, key = methods.check_samples(samples, key)
    function = functools.partial(_sum_diagonal, objective, method, samples)
    sums, rows = reading.sum_over_data(function, objective, params, data, key, progress=progress)
    return _mean(sums, rows)


def _sum_moments(
    objective: Objective, method: Method, params: Params, batch: Batch, first_row: jax.Array
) -> tuple[Params, Params]:
    def of_block(block: Batch) -> Any:
        gradients = methods.loss_gradients(objective, method, params, block)
        return [{k: f(each) for k, each in gradients.items()} for f in (total, sum_of_squares)]

    size = blocks.block_capacity(blocks.elements_per_example(objective.net, batch.x, True, method))
    sums, squares = blocks.sum_blocks(of_block, batch, size)
    return to_tree(sums, params), to_tree(squares, params)


def _sum_diagonal(
    objective: Objective,
    method: Method,
    samples: int | None,
    params: Params,
    batch: Batch,
    first_row: jax.Array,
    key: Key,
) -> Params:
    def of_block(block: Batch, cotangents_of: CotangentsOf) -> dict[str, jax.Array]:
        gradients = methods.output_gradients(objective.net, method, params, block, cotangents_of)
        return {name: sum_of_squares(each) for name, each in gradients.items()}

    sums = methods.sum_gauss_newton(
        of_block, objective, method, samples, params, batch, first_row, key
    )
    return to_tree(sums, params)


@bounded_jit
def _variance(moments: tuple[Params, Params], rows: Any) -> Params:
    return jax.tree.map(lambda s, q: jnp.maximum(q / rows - (s / rows) ** 2, 0), *moments)


@bounded_jit
def _mean(sums: Params, rows: Any) -> Params:
    return jax.tree.map(lambda total: total / rows, sums)
