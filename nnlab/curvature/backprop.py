"""Each example's gradients from the hand-written backward pass, without summing over the batch."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from nnlab._support.arrays import Params, named_leaves
from nnlab.curvature.outer_products import Gradients, OuterProducts, add, form
from nnlab.layers.affine_maps import AffineMap
from nnlab.layers.base import Layer
from nnlab.layers.protocol import call_backward, call_forward, drop_tokens
from nnlab.layers.tree import walk_backward
from nnlab.networks.batch import Batch
from nnlab.networks.network import Network
from nnlab.networks.nodes import (
    all_layers_declare_mixing,
    nodes_by_path,
    nodes_with_params,
    root_node,
)
from nnlab.networks.padded import take_rows
from nnlab.networks.passes import Cotangents, Tape, record_batch

# The cotangents of K backward passes, given the forward pass. Each array is (K, N, ...).
CotangentsOf: TypeAlias = Callable[[Tape, Batch], Cotangents]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerRecord:
    """What K backward passes found out about one layer's parameters. Every array is (K, N, ...).

    Attributes:
        maps: The layer's affine maps. Their inputs are the same in every pass, so there K is 1.
        formed: For a layer that describes no maps, each example's gradients.
        mask: The mask of the layer's input, (1, N, T), or None.
    """

    maps: list[AffineMap]
    formed: Params
    mask: Any = None


Records: TypeAlias = dict[str, LayerRecord]


def record_batch_layers(
    net: Network, params: Params, batch: Batch, cotangents_of: CotangentsOf
) -> Records:
    """Run the network at inference and then backward, and return a record for each layer's path.

    If a layer has not declared whether it mixes examples, each example is run as a batch of one.
    """

    def run(batch: Batch) -> Records:
        tape = record_batch(net, params, batch, None)
        refuse_mixing_layers(net, tape)
        return record_layers(net, tape, cotangents_of(tape, batch))

    return run(batch) if all_layers_declare_mixing(net) else run_examples_alone(run, batch)


def run_examples_alone(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """Call `function` on batches of one example, and join its results, which are (K, 1, ...)."""

    def run(example: Batch) -> Any:
        return take_rows(function(take_rows(example, None)), (slice(None), 0))

    return jax.vmap(run, out_axes=1)(batch)


def record_layers(net: Network, tape: Tape, cotangents: Cotangents) -> Records:
    """Run K backward passes over a tape. Each array of `cotangents` is (K, N, ...)."""
    paths, deltas = zip(*cotangents, strict=True)
    nodes = nodes_with_params(net)

    def run_pass(deltas: Any) -> tuple[Any, Any]:
        _, found = describe_layers(net, tape, list(zip(paths, deltas, strict=True)))
        inputs = {node.name: [each.inputs for each in found[node.name].maps] for node in nodes}
        return inputs, {node.name: _with_inputs(found[node.name], None) for node in nodes}

    if len(jax.tree.leaves(deltas)[0]) == 1:
        inputs, records = run_pass(take_rows(deltas, 0))
        records = take_rows(records, None)
    else:
        inputs, records = jax.vmap(run_pass, out_axes=(None, 0))(deltas)
    masks = {path: tape[path].context.mask if inputs[path] else None for path in records}
    inputs, masks = take_rows((inputs, masks), None)
    return {
        path: dataclasses.replace(_with_inputs(record, inputs[path]), mask=masks[path])
        for path, record in records.items()
    }


def _with_inputs(record: LayerRecord, inputs: Any) -> LayerRecord:
    pairs = zip(record.maps, inputs or [None] * len(record.maps), strict=True)
    return LayerRecord([dataclasses.replace(m, inputs=a) for m, a in pairs], record.formed)


def describe_layers(net: Network, tape: Tape, cotangents: Cotangents) -> tuple[Tape, Any]:
    """Run one backward pass. Return the tape with δ, and records whose arrays have no axis K."""

    def backward(path: str, layer: Layer, params: Params, x: Any, cache: Any, delta: Any) -> Any:
        if (described := layer._affine_maps(params, cache, delta)) is not None:
            return LayerRecord(described[0], {}), drop_tokens(described[1], x)

        def gradient_alone(x: Any, context: Any, delta: Any) -> Params:
            _, cache = call_forward(layer, params, x, None, context)
            return call_backward(path, layer, params, x, cache, delta)[0]

        alone = take_rows((x, tape[path].context, delta), (slice(None), None))
        record = LayerRecord([], jax.vmap(gradient_alone)(*alone) if params else {})
        return record, call_backward(path, layer, params, x, cache, delta)[1]

    return walk_backward(root_node(net).layer, tape, cotangents, backward)


def collect_gradients(net: Network, records: Records) -> dict[str, Gradients]:
    """Return the gradients of each array, by its dotted name. Buffers may be left out.

    A tied weight is used by several layers, whose gradients are added.
    """
    uses, formed = collections.defaultdict(list), collections.defaultdict(list)
    shapes = {name: spec.shape for name, spec in named_leaves(net.shapes).items()}
    for path, record in records.items():
        source = nodes_by_path(net)[path].tied_to
        for name, gradients in named_leaves(record.formed).items():
            if source and name == "w":
                formed[f"{source}.w"].append(gradients.mT)
            else:
                formed[f"{path}.{name}"].append(gradients)
        for each in record.maps:
            name, inputs, deltas = f"{path}.{each.weight}", each.inputs, each.deltas
            if source:
                uses[f"{source}.w"].append((deltas, inputs))
            elif len(shapes[name]) == 1:  # a norm's scale
                formed[name].append(_sum_positions(inputs * deltas))
            else:
                uses[name].append((inputs, deltas))
            if each.bias:
                formed[f"{path}.{each.bias}"].append(_sum_positions(deltas))
    result: dict[str, Gradients] = {k: OuterProducts(shapes[k], own) for k, own in uses.items()}
    for name, parts in formed.items():
        result[name] = add([*parts, form(result[name])] if name in result else parts)
    return result


def _sum_positions(values: jax.Array) -> jax.Array:
    """Sum (K, N, T, G, O) over T, and return (K, N, G · O)."""
    return values.reshape(*values.shape[:3], -1).sum(2)


def refuse_mixing_layers(net: Network, tape: Tape) -> None:
    """Raise a `ValueError` if a layer makes examples depend on each other."""
    for path, node in nodes_by_path(net).items():
        mixes = node.layer.mixes_examples
        if mixes is True or (mixes == "in training" and tape[path].context.training):
            remedy = "or freeze it" if mixes == "in training" else "or leave it out"
            raise ValueError(
                f"{path} mixes the examples of a batch, so none has a gradient of its own; use "
                f"LayerNorm in its place, {remedy}"
            )
