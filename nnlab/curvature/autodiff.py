"""The slow and obvious versions, for `method="autodiff"`. No hand-written rule runs here."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params, at_path, dtype_of, named_leaves, nest, replace_leaves
from nnlab.curvature.backprop import (
    CotangentsOf,
    LayerRecord,
    Records,
    refuse_mixing_layers,
    run_examples_alone,
)
from nnlab.curvature.outer_products import Gradients, add
from nnlab.curvature.per_example import refuse_mixing
from nnlab.layers.affine_maps import affine_map, lookup_map
from nnlab.layers.attention import Attention
from nnlab.layers.embedding import Embedding, Positions
from nnlab.layers.protocol import call_forward
from nnlab.layers.recurrent import GRU, LSTM, RNN
from nnlab.networks import terms
from nnlab.networks.batch import Batch
from nnlab.networks.layout import root_for
from nnlab.networks.network import Network
from nnlab.networks.nodes import Node
from nnlab.networks.objective import Objective
from nnlab.networks.padded import take_rows
from nnlab.networks.parameters import select_buffers
from nnlab.networks.passes import TapeEntry, forward_pass, record_batch, zero_perturbations

_HIDE_THEIR_MATMULS = (Attention, RNN, LSTM, GRU)  # whose output is not itself a matmul's result
_BIAS_OF = {"w": "b", "w_out": "b_out", "u": "b_u"}


def _without_buffers(net: Network, params: Params, changed: Params) -> Params:
    """Return `changed` with the buffers of `params`, so that no derivative reaches them."""
    return replace_leaves(changed, select_buffers(net, params))


def loss_gradients(objective: Objective, params: Params, batch: Batch) -> dict[str, Gradients]:
    """Return `jax.grad` of each example's loss, (1, N, ...), by the arrays' dotted names."""

    def loss(changed: Params, example: Batch) -> jax.Array:
        own = _without_buffers(objective.net, params, changed)
        tape = record_batch(objective.net, own, example, None)
        refuse_mixing(objective, tape)
        return add(terms.example_terms(objective, tape, example).values())[0]

    def gradient(example: Batch) -> Params:
        return take_rows(jax.grad(loss)(params, example), (None, None))

    return named_leaves(run_examples_alone(gradient, batch))


def output_gradients(
    net: Network, params: Params, batch: Batch, cotangents_of: CotangentsOf
) -> dict[str, Gradients]:
    """Return each example's `jax.vjp` with K cotangents of the output, (K, N, ...), by name."""

    def of_example(example: Batch) -> Params:
        def output(changed: Params) -> Any:
            own = _without_buffers(net, params, changed)
            return record_batch(net, own, example, None)[""].output

        tape = record_batch(net, params, example, None)
        refuse_mixing_layers(net, tape)
        ((_, cotangents),) = cotangents_of(tape, example)
        (gradients,) = jax.vmap(jax.vjp(output, params)[1])(cotangents)
        return take_rows(gradients, (slice(None), None))

    return named_leaves(run_examples_alone(of_example, batch))


def record_layers(
    net: Network, params: Params, batch: Batch, cotangents_of: CotangentsOf, paths: list[str]
) -> Records:
    """Find the inputs and the δ of the affine maps of the layers at `paths`.

    δ is the gradient with respect to zeros that are added to a map's result. Attention and the
    recurrent layers apply their maps inside `forward`, so there the weights themselves add them.
    """
    root, dtype = root_for(net, batch.x), dtype_of(params)
    nodes = [node for node in root.descendants() if node.name in paths]

    def of_example(example: Batch) -> Records:
        def run(zeros: Any, inner_zeros: Any) -> tuple[Any, Any]:
            watched = {
                node.name: {
                    name: _WatchedWeight(value, inner_zeros and inner_zeros[node.name][name])
                    for name, value in at_path(params, node.name).items()
                    if name in _BIAS_OF
                }
                for node in nodes
                if isinstance(node.layer, _HIDE_THEIR_MATMULS)
            }
            with jax.disable_jit():  # a scan is then a Python loop, with a product at each step
                own = replace_leaves(params, nest(watched))
                tape = forward_pass(root, own, example.x, perturbations=zeros)
            return tape[""].output, jax.tree.map(lambda weight: weight.products, watched)

        tape, zeros = record_batch(net, params, example, None), zero_perturbations(root, 1, dtype)
        ((_, cotangents),) = cotangents_of(tape, example)
        _, products = run(zeros, None)
        inner_zeros = jax.tree.map(
            lambda p: jnp.zeros_like(p.result), products, is_leaf=_is_product
        )
        _, pull_back = jax.vjp(lambda *both: run(*both)[0], zeros, inner_zeros)
        deltas, inner_deltas = jax.vmap(pull_back)(cotangents)
        records = {}
        for node in nodes:
            entry = tape[node.name]
            if node.name in products:
                found = products[node.name], inner_deltas[node.name]
                maps = _inner_maps(node, entry.params, *found)
            else:
                maps = [_outer_map(node, entry, deltas[node.name][1])]
            records[node.name] = LayerRecord(maps, {}, take_rows(entry.context.mask, None))
        return records

    return run_examples_alone(of_example, batch)


_Product = collections.namedtuple("_Product", "inputs result")


def _is_product(value: Any) -> bool:
    return isinstance(value, _Product)


class _WatchedWeight:
    """A weight that notes each product `inputs @ weight`, and adds the next of `zeros` to it."""

    def __init__(self, value: jax.Array, zeros: list[jax.Array] | None) -> None:
        self.value, self.dtype, self.zeros = value, value.dtype, zeros
        self.products: list[_Product] = []

    def __rmatmul__(self, inputs: jax.Array) -> jax.Array:
        result = inputs @ self.value + (self.zeros[len(self.products)] if self.zeros else 0)
        self.products.append(_Product(inputs, result))
        return result


def _inner_maps(node: Node, params: Params, products: Any, deltas: Any) -> list[Any]:
    """Describe the maps of one example's `_WatchedWeight`s. Their positions are put in order."""

    def by_position(parts: list[jax.Array]) -> jax.Array:
        joined = jnp.concatenate([part.reshape(1, -1, part.shape[-1]) for part in parts], 1)
        return joined[:, ::-1] if getattr(node.layer, "reverse", False) else joined

    def describe(name: str) -> Any:
        inputs = by_position([product.inputs for product in products[name]])
        return _over_passes(
            lambda own: affine_map(params, name, _BIAS_OF[name], inputs, by_position(own)),
            deltas[name],
        )

    return [describe(name) for name in products]


def _outer_map(node: Node, entry: TapeEntry, deltas: jax.Array) -> Any:
    """Describe a layer that is one map. Input i is the output's derivative along row i of `w`."""
    w, groups = entry.params["w"], getattr(node.layer, "groups", 1)

    def output(w: jax.Array) -> jax.Array:
        return call_forward(node.layer, entry.params | {"w": w}, entry.x, None, entry.context)[0]

    def read_input(i: jax.Array) -> jax.Array:
        row = jnp.zeros_like(w).reshape(-1, w.shape[-1]).at[i].set(1).reshape(w.shape)
        return jax.jvp(output, (w,), (row,))[1][..., :: w.shape[-1] // groups]

    inputs = jnp.moveaxis(jax.lax.map(read_input, jnp.arange(w.size // w.shape[-1])), 0, -1)
    if isinstance(node.layer, Embedding | Positions):
        return _over_passes(lambda own: lookup_map("w", inputs.argmax(-1), own), deltas)
    inputs = inputs.reshape(*inputs.shape[:-2], -1)
    return _over_passes(lambda own: affine_map(entry.params, "w", "b", inputs, own, groups), deltas)


def _over_passes(describe: Any, deltas: Any) -> Any:
    """Return `describe(δ)` for K backward passes, with the inputs once, as in `LayerRecord`."""
    found = jax.vmap(describe)(deltas)
    return type(found)(found.weight, found.bias, found.inputs[:1], found.deltas)
