"""Each example's gradient, its norm, and the mean of clipped gradients, by the hand-written rules.

Unlike the rest of the package, these functions also work in training mode, on one batch.
"""

from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import (
    Params,
    at_least_float32,
    cast,
    dtype_of,
    named_leaves,
    widen_to_float32,
)
from nnlab.curvature import backprop, blocks, outer_products
from nnlab.curvature.noise import map_tapes
from nnlab.curvature.outer_products import Gradients, add
from nnlab.layers.masks import fill_padding
from nnlab.layers.protocol import asks_for
from nnlab.networks import activity, terms
from nnlab.networks.batch import Batch, apply_weights
from nnlab.networks.network import Network
from nnlab.networks.nodes import all_layers_declare_mixing, nodes_with_params
from nnlab.networks.objective import Key, Objective
from nnlab.networks.padded import count_rows, take_rows
from nnlab.networks.parameters import assemble_grads, select_frozen
from nnlab.networks.passes import Cotangents, Tape, backward_pass, record_batch


def gradients(
    objective: Objective, params: Params, batch: Batch, key: Key, training: bool = False
) -> Params:
    """Return each example's gradient: a pytree like `params`, with a leading axis of size N.

    The arguments are as for `forward_backward`. The penalties on the weights are left out.
    """
    net = objective.net
    tape = record_batch(net, params, batch, key, training)
    cotangents = _cotangents(objective, tape, batch)
    if not _can_run_examples_alone(net, tape):
        rows = jnp.arange(count_rows(batch))
        return jax.lax.map(lambda row: _gradient_of_row(net, tape, cotangents, row), rows)
    _, records = backprop.describe_layers(net, tape, cotangents)
    by_name = backprop.collect_gradients(net, take_rows(records, None))
    formed = {name: outer_products.form(each)[0] for name, each in by_name.items()}
    return to_tree(formed, params, count_rows(batch))


def norms(objective: Objective, params: Params, batch: Batch, key: Key) -> jax.Array:
    """Return the norm of each example's gradient, (N,)."""
    net = objective.net

    def of_block(block: Batch, tape: Tape) -> tuple[None, jax.Array]:
        cotangents = _cotangents(objective, tape, block)
        if _can_run_examples_alone(net, tape):
            return None, _norms_and_gradients(net, tape, cotangents, params)[0]

        def norm_of_row(row: jax.Array) -> jax.Array:
            return _norm(_gradient_of_row(net, tape, cotangents, row), params)

        return None, jax.lax.map(norm_of_row, jnp.arange(count_rows(block)))

    return map_tapes(of_block, net, params, batch, key)[1].astype(dtype_of(params))


def clipped_mean(
    objective: Objective, params: Params, batch: Batch, key: Key, limit: float
) -> tuple[jax.Array, Params]:
    """Return the objective's value, and its gradient with each example's part clipped to `limit`.

    Frozen arrays do not count towards the norms.
    """
    net, trained = objective.net, select_frozen(objective.net, params, frozen=False)

    def sum_block(block: Batch, tape: Tape) -> tuple[tuple[jax.Array, Params], None]:
        cotangents = _cotangents(objective, tape, block)

        def clip_row(rows_of_one: jax.Array) -> Params:
            grads = widen_to_float32(_gradient_of_row(net, tape, cotangents, rows_of_one[0]))
            factor = limit / jnp.maximum(_norm(grads, trained), limit)
            return jax.tree.map(lambda array: factor * array, grads)

        if _can_run_examples_alone(net, tape):
            norms, by_name = _norms_and_gradients(net, tape, cotangents, trained, never_less=True)
            factors = limit / jnp.maximum(norms, limit)
            sums = {k: outer_products.weighted_sum(each, factors) for k, each in by_name.items()}
            grads = to_tree(sums, params)
        else:
            grads = blocks.sum_blocks(clip_row, jnp.arange(count_rows(block)), 1)
        # In bfloat16, a running total would soon be too large for one more block to change it.
        values, grads = widen_to_float32((terms.example_terms(objective, tape, block), grads))
        return (add(values.values()).sum(), grads), None

    sums, _ = map_tapes(sum_block, net, params, batch, key)
    value, grads = cast(
        jax.tree.map(lambda total: total / count_rows(batch), sums), dtype_of(params)
    )
    value += terms.penalty_value(objective, params)
    return value, terms.add_penalty_grads(objective, grads, params)


def to_tree(by_name: dict[str, jax.Array], params: Params, *leading: int) -> Params:
    """Arrange arrays by dotted name like `params`. A missing one is zeros, with `leading` axes."""
    leaves = [
        by_name[name] if name in by_name else jnp.zeros((*leading, *leaf.shape), leaf.dtype)
        for name, leaf in named_leaves(params).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(params), leaves)


def refuse_mixing(objective: Objective, tape: Tape) -> None:
    """Raise a `ValueError` if a layer or an activity term makes examples depend on each other."""
    backprop.refuse_mixing_layers(objective.net, tape)
    for name, _, term in activity.named_terms(objective.activity):
        if term.uses_batch_mean:
            raise ValueError(
                f"{name} is a term of the whole batch, so no example has a gradient of its "
                "own; use L1 in its place"
            )


def _cotangents(objective: Objective, tape: Tape, batch: Batch) -> Cotangents:
    refuse_mixing(objective, tape)
    return terms.term_cotangents(objective, tape, batch)


def _norms_and_gradients(
    net: Network, tape: Tape, cotangents: Cotangents, counted: Params, never_less: bool = False
) -> tuple[jax.Array, dict[str, Gradients]]:
    """Return the norms over the arrays in `counted`, and the gradients, from one backward pass.

    Both are in at least float32, since the Gram identity loses half the digits where positions
    cancel. With `never_less`, a norm that rounding hides even then is overestimated.
    """
    tape, records = backprop.describe_layers(net, tape, cotangents)
    by_name = backprop.collect_gradients(net, take_rows(_widen_floats(records), None))
    names = set(named_leaves(counted))
    zeros = jnp.zeros(count_rows(tape[""].output), at_least_float32(dtype_of(cotangents[0][1])))
    squares, tied = [zeros], {path for pair in net.ties for path in pair}
    for node in nodes_with_params(net):
        own = {f"{node.name}.{name}" for name in named_leaves(node.stored_shapes)}
        if node.name not in tied and own <= names:
            entry = tape[node.name]
            # It gets the x that `forward` did, since a user's layer need not be finite at 0.
            x = (
                entry.x
                if asks_for(node.layer, "mask")
                else fill_padding(entry.x, entry.context.mask)
            )
            shortcut = node.layer.example_squares(*_widen_floats((x, entry.delta)))
            if shortcut is not None:
                squares.append(shortcut)
                names -= own
    for each in (each for name, each in by_name.items() if name in names):
        # The Gram identity adds terms of both signs, so rounding can take a sum of 0 below it.
        least = outer_products.smallest_resolved_square(each) if never_less else 0
        squares.append(jnp.maximum(outer_products.squared_norms(each), least))
    return jnp.sqrt(jnp.maximum(add(squares), 0)), by_name


def _norm(grads: Params, counted: Params) -> jax.Array:
    """Return the norm of one example's gradient over the arrays in `counted`."""
    by_name = named_leaves(_widen_floats(grads))
    return jnp.sqrt(sum(jnp.square(by_name[name]).sum() for name in named_leaves(counted)))


def _widen_floats(tree: Any) -> Any:
    """Cast the floating-point arrays to at least float32, and leave tokens as they are."""
    return jax.tree.map(
        lambda a: widen_to_float32(a) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
    )


def _can_run_examples_alone(net: Network, tape: Tape) -> bool:
    """Return whether one backward pass can give all the examples' gradients.

    Every layer must have declared whether it mixes examples. And no user's layer with parameters
    may have drawn random numbers, since a run on one example would not draw the same ones.
    """
    return all_layers_declare_mixing(net) and not any(
        tape[node.name].key is not None and not node.layer._describes_maps() and node.uses_key
        for node in nodes_with_params(net)
    )


def _gradient_of_row(net: Network, tape: Tape, cotangents: Cotangents, row: jax.Array) -> Params:
    """Return one example's gradient, from a backward pass over the whole batch.

    All the other examples' cotangents are zero in it. That is slow, but correct for any layer.
    """
    is_chosen = jnp.arange(count_rows(tape[""].output)) == row
    chosen = [
        (path, jax.tree.map(lambda array: apply_weights(array, is_chosen), delta))
        for path, delta in cotangents
    ]
    return assemble_grads(net, backward_pass(net, tape, chosen)[1])
