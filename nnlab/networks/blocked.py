"""The passes that never hold all the logits, for objectives that end as output_layer.py needs.

The walk runs with the identity in the last layer's place, so every other layer gets the key that it
always does. On the tape, the network's output is then a `PositionScores`.
"""

import dataclasses
import functools
import inspect
from typing import TYPE_CHECKING, Any

import jax

from nnlab._support.arrays import Params
from nnlab.compilation.programs import call_compiled_if_cached
from nnlab.layers.activations import Linear
from nnlab.layers.base import Layer
from nnlab.layers.containers import Sequential
from nnlab.layers.dense import Dense
from nnlab.layers.masks import zero_padding
from nnlab.layers.tree import walk_backward
from nnlab.networks.batch import Batch
from nnlab.networks.cross_entropy import SoftmaxCrossEntropy
from nnlab.networks.layout import root_for
from nnlab.networks.nodes import Node, top_level_nodes
from nnlab.networks.output_layer import PositionScores, count_blocks, score_in_blocks
from nnlab.networks.passes import Tape, forward_pass, record_batch
from nnlab.networks.terms import activity_cotangents, loss_delta, masked_batch
from nnlab.networks.trace import PassResult

if TYPE_CHECKING:
    from nnlab.networks.objective import Key, Objective

_MIN_CLASSES = 512  # fewer logits take no more room than a hidden layer's output


@dataclasses.dataclass(frozen=True)
class _Body(Sequential):
    """The same layers under the same names, with the identity in place of the last."""

    def _named_chains(self) -> list[dict[str, Layer]]:
        (chain,) = super()._named_chains()
        return [chain | {list(chain)[-1]: Linear()}]


def _replaced_code() -> list[Any]:
    """Return the code of the methods that the blocks stand in for, which a user may patch."""
    kinds = Dense, SoftmaxCrossEntropy
    methods = (pair for kind in kinds for pair in inspect.getmembers(kind, callable))
    return [getattr(each, "__code__", each) for name, each in methods if not name.startswith("__")]


_SHIPPED_CODE = _replaced_code()


def runs_in_blocks(objective: "Objective", batch: Batch) -> bool:
    """Return whether only the loss reads the logits, of many classes, against integer labels."""
    last = top_level_nodes(objective.net)[-1:]
    return any(
        type(node.layer) is Dense
        and node.layer.size >= _MIN_CLASSES
        and node.name not in objective.activity
        and type(objective.loss) is SoftmaxCrossEntropy
        and batch.y.ndim == len(node.out_shape)
        and _replaced_code() == _SHIPPED_CODE
        for node in last
    )


def record_losses(
    objective: "Objective", params: Params, batch: Batch, key: "Key", training: bool = False
) -> Tape:
    """Like `record_batch`, for a caller that reads only the terms and the metrics from the tape."""
    if not runs_in_blocks(objective, batch):
        return record_batch(objective.net, params, batch, key, training)
    return _forward(objective, params, batch, key, training, with_gradients=False)[0]


def backward_in_blocks(
    objective: "Objective",
    params: Params,
    batch: Batch,
    key: "Key",
    training: bool,
    min_blocks: int,
) -> tuple[Tape, dict[str, Params]]:
    """Run both passes, and return the tape and the summed gradients, as `backward_pass` does."""
    tape, grads, dx = _forward(objective, params, batch, key, training, True, min_blocks)
    cotangents = [("", dx), *activity_cotangents(objective, tape, batch)]
    tape, summed = walk_backward(_Body(objective.net.layers), tape, cotangents)
    return tape, summed | {_last(objective).name: grads}


def with_logits(objective: "Objective", params: Params, result: PassResult) -> PassResult:
    """Return the result with the logits and their δ on its tape, if blocks left them out.

    Under `jit`, they cost nothing unless something reads them.
    """
    if not isinstance(result.tape[""].output, PositionScores):
        return result
    node, tape = _last(objective), dict(result.tape)
    entry = tape[node.name]._replace(params=node.layer_params(params))
    logits, cache = node.layer.forward(entry.params, entry.x, entry.key)
    logits = zero_padding(logits, entry.output_mask)
    delta = loss_delta(objective, logits, masked_batch(tape, result.batch))
    tape[node.name] = entry._replace(output=logits, cache=cache, delta=delta)
    tape[""] = tape[""]._replace(output=logits, cache=[logits], delta=delta)
    return result._replace(tape=tape)


def _last(objective: "Objective") -> Node:
    return top_level_nodes(objective.net)[-1]


def _forward(
    objective: "Objective",
    params: Params,
    batch: Batch,
    key: jax.Array | None,
    training: bool,
    with_gradients: bool,
    min_blocks: int = 1,
) -> tuple[Tape, Any, Any]:
    """Return the tape, and the last layer's gradients and ∂e/∂x if they are asked for."""
    root = root_for(objective.net, batch.x)
    last = root.children[_last(objective).name]
    identity = dataclasses.replace(
        last, layer=Linear(), out_shape=last.in_shape, used_shapes={}, tied_to=None
    )
    body = dataclasses.replace(
        root,
        layer=_Body(objective.net.layers),
        out_shape=last.in_shape,
        children={**root.children, last.name: identity},
    )
    tape = forward_pass(body, params, batch.x, key, training, weights=batch.weights)
    own, x, weights = last.layer_params(params), tape[""].output, masked_batch(tape, batch).weights
    blocks = max(min_blocks, count_blocks(x, own["w"].shape[1]))
    settings: dict[str, Any] = {"blocks": blocks, "with_gradients": with_gradients}
    score = functools.partial(score_in_blocks, smoothing=objective.loss.smoothing, **settings)
    # Beside a user's layer, which runs without `jit`, a loop would be compiled on every call.
    scores, grads, dx = call_compiled_if_cached(score, own, x, batch.y, weights)
    return tape | {"": tape[""]._replace(output=scores)}, grads, dx
