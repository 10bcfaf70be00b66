"""Checks that the losses of an `Objective` suit the outputs of its network."""

from collections.abc import Mapping
from typing import Any

from nnlab._support import arguments
from nnlab.layers.activations import Linear, Sigmoid
from nnlab.layers.base import Layer
from nnlab.layers.containers import Parallel
from nnlab.layers.noise import Dropout
from nnlab.layers.pooling import AvgPool2D, GlobalAvgPool, MaxPool2D
from nnlab.layers.reshape import Flatten, Reshape, TakePosition, Upsample2D
from nnlab.networks.cross_entropy import SigmoidCrossEntropy, SoftmaxCrossEntropy
from nnlab.networks.dataflow import entry_at, list_entries, propagate
from nnlab.networks.losses import Loss
from nnlab.networks.network import Network
from nnlab.networks.nodes import root_node

# A sigmoid's output is still in [0, 1] after these layers, at inference.
_RANGE_PRESERVING = (
    *(Linear, Dropout, Flatten, Reshape, TakePosition),
    *(MaxPool2D, AvgPool2D, GlobalAvgPool, Upsample2D),
)


def check_loss(name: str, loss: Any, shape: Any) -> Any:
    """Check that there is one loss for each output, and return them in plain dicts."""
    if not isinstance(shape, dict):
        if isinstance(loss, Mapping):
            raise ValueError(
                f"{name} is a dict, but the network gives one array there; end it in "
                'Parallel({...}, combine="dict") for several outputs'
            )
        arguments.spec(name, loss, Loss, "nnlab.SquaredError()")
        return loss
    if not isinstance(loss, Mapping) or set(loss) != set(shape):
        raise ValueError(
            f"{name} must be a dict with a loss for each of the network's outputs, {list(shape)}; "
            f"got {loss!r}"
        )
    return {key: check_loss(f"{name}[{key!r}]", loss[key], shape[key]) for key in loss}


def _ends_in_sigmoid(net: Network) -> Any:
    """Return, for each of the network's outputs, whether any of it comes from a `Sigmoid`."""

    def compute(path: str, layer: Layer, inputs: list[Any]) -> bool:
        is_concat = isinstance(layer, Parallel) and layer.combine == "concat"
        keeps_range = is_concat or type(layer) in _RANGE_PRESERVING
        return isinstance(layer, Sigmoid) or (keeps_range and any(inputs))

    return propagate(root_node(net).layer, False, compute)


def check_output_suits_loss(net: Network, losses: Any) -> None:
    """Refuse a cross-entropy after a `Sigmoid`, and a softmax over one class."""
    for keys, loss in list_entries(losses):
        if not isinstance(loss, SigmoidCrossEntropy | SoftmaxCrossEntropy):
            continue
        name = f"net's output {'.'.join(keys)!r}" if keys else "net"
        if entry_at(_ends_in_sigmoid(net), keys):
            raise ValueError(
                f"{type(loss).__name__} takes logits, but {name} ends in a Sigmoid, which would "
                "squash them twice; remove it (output=None) and get probabilities from predict"
            )
        if isinstance(loss, SoftmaxCrossEntropy) and entry_at(net.output_shape, keys)[-1] == 1:
            raise ValueError(
                f"{name} has one output, and a softmax over one logit is always 1; give it one "
                "output per class, or use SigmoidCrossEntropy"
            )
