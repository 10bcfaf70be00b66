"""Products of the Hessian, and of the Gauss-Newton matrix, with a vector."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params, cast, dtype_of, replace_leaves
from nnlab.curvature import blocks, reading
from nnlab.curvature.outer_products import add
from nnlab.networks import terms
from nnlab.networks.batch import Batch, layout_of
from nnlab.networks.gradients import forward_backward
from nnlab.networks.objective import Method, Objective
from nnlab.networks.padded import count_rows
from nnlab.networks.parameters import assemble_grads, check_param_shapes, select_buffers
from nnlab.networks.passes import backward_pass, record_batch, run_compiled


def hessian(
    objective: Objective, params: Params, data: Any, *, method: Method = "backprop"
) -> Callable[[Params], Params]:
    """Make a function that multiplies by the Hessian of the objective, at inference.

    The objective is the mean loss, with its activity terms and its penalty on the weights. The data
    is read once and kept on the device, and each product goes through it a block at a time.

    Args:
        objective: The network, its loss and its penalties.
        params: The parameters at which the Hessian is taken.
        data: The tuple (x, y) or (x, y, weights), or an iterable of such batches.
        method: "backprop" applies `jax.jvp` to the hand-written gradient, and "autodiff" to
            `jax.grad`.

    Returns:
        A function from a pytree like `params` to another. It is a `jax.tree_util.Partial`, so it
        can be an argument of a jitted function.

    Examples:
        >>> import nnlab, numpy as np
        >>> net = nnlab.Network([nnlab.Dense(1, bias=False)], input_shape=(1,))
        >>> objective = nnlab.Objective(net, nnlab.SquaredError())
        >>> params = {"dense1": {"w": np.float32([[1]])}}
        >>> product = nnlab.curvature.hessian(objective, params, ([[3.0]], [[0.0]]))
        >>> product(params)["dense1"]["w"].item()
        9.0
    """
    return _make_operator(_hessian_product, objective, params, data, method)


def ggn(
    objective: Objective, params: Params, data: Any, *, method: Method = "backprop"
) -> Callable[[Params], Params]:
    """Make a function that multiplies by the Gauss-Newton matrix of the mean loss, at inference.

    `ggn_diagonal` describes the matrix. Penalties and activity terms are left out. The data is read
    once and kept on the device, and each product goes through it a block at a time.

    Args:
        objective: The network and its loss.
        params: The parameters at which the matrix is taken.
        data: The tuple (x, y) or (x, y, weights), or an iterable of such batches.
        method: "backprop" multiplies by Jᵀ with the hand-written rules, and "autodiff" with
            `jax.vjp`. Both multiply by J with `jax.jvp`.

    Returns:
        A function from a pytree like `params` to another. It is a `jax.tree_util.Partial`, so it
        can be an argument of a jitted function.
    """
    return _make_operator(_ggn_product, objective, params, data, method)


def _make_operator(
    product: Callable[..., Params], objective: Objective, params: Params, data: Any, method: Method
) -> Callable[[Params], Params]:
    """Stack the batches of each shape, so that a product compiles once for each shape."""
    params = reading.check_model(objective, params, method)
    by_shape: dict[Any, list[Batch]] = {}
    for batch in reading.check_batches(objective, params, data):
        by_shape.setdefault(layout_of(batch), []).append(batch)
    stacks = [jax.tree.map(lambda *arrays: jnp.stack(arrays), *each) for each in by_shape.values()]
    return jax.tree_util.Partial(_MULTIPLY[product, method], objective, params, stacks)


def _multiply(
    product: Callable[..., Params],
    method: Method,
    objective: Objective,
    params: Params,
    stacks: list[Batch],
    vector: Params,
) -> Params:
    vector = cast(check_param_shapes(objective.net, vector, jnp.asarray), dtype_of(params))
    function = functools.partial(_mean_product, product, method, objective)
    return run_compiled(function, params, stacks, vector)


def _mean_product(
    product: Callable[..., Params],
    method: Method,
    objective: Objective,
    params: Params,
    stacks: list[Batch],
    vector: Params,
) -> Params:
    """Return the mean over all the rows of `product`, which is a mean over its block."""
    net = objective.net
    vector = replace_leaves(vector, jax.tree.map(jnp.zeros_like, select_buffers(net, params)))
    rows = sum(count_rows(stack) * jax.tree.leaves(stack)[0].shape[1] for stack in stacks)

    def share_of_block(block: Batch) -> Params:
        found = product(objective, method, params, block, vector)
        return jax.tree.map(lambda array: array * (count_rows(block) / rows), found)

    def share_of_batch(stack_of_one: Batch) -> Params:
        batch = jax.tree.map(lambda array: array[0], stack_of_one)
        size = blocks.block_capacity(blocks.elements_per_example(net, batch.x))
        size = count_rows(batch) if terms.may_mix_examples(objective) else size
        return blocks.sum_blocks(share_of_block, batch, size)

    total = add(blocks.sum_blocks(share_of_batch, stack, 1) for stack in stacks)
    return replace_leaves(total, select_buffers(net, vector))


def _hessian_product(
    objective: Objective, method: Method, params: Params, batch: Batch, vector: Params
) -> Params:
    def gradient(params: Params) -> Params:
        return forward_backward(objective, params, batch, None, method).grads

    return jax.jvp(gradient, (params,), (vector,))[1]


def _ggn_product(
    objective: Objective, method: Method, params: Params, batch: Batch, vector: Params
) -> Params:
    def output(params: Params) -> Any:
        return record_batch(objective.net, params, batch, None)[""].output

    tape = record_batch(objective.net, params, batch, None)
    masked = terms.masked_batch(tape, batch)

    def delta(outputs: Any) -> Any:
        if method == "backprop":
            return terms.loss_delta(objective, outputs, masked)
        return jax.grad(lambda s: terms.example_losses(objective, s, masked).sum())(outputs)

    _, curved = jax.jvp(lambda params: delta(output(params)), (params,), (vector,))
    curved = jax.tree.map(lambda array: array / count_rows(batch), curved)
    if method == "backprop":
        return assemble_grads(objective.net, backward_pass(objective.net, tape, [("", curved)])[1])
    return jax.vjp(output, params)[1](curved)[0]


# One function object for each case, so that `jax.jit` sees operators of one kind as equal.
_MULTIPLY = {
    (product, method): functools.partial(_multiply, product, method)
    for product in (_hessian_product, _ggn_product)
    for method in ("backprop", "autodiff")
}
