"""Autoencoders, which are ordinary networks that know which layer's output is their code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from nnlab._support import arguments
from nnlab._support.arrays import Params, as_array, as_float_rows
from nnlab.layers.activations import Sigmoid, as_activation
from nnlab.layers.base import Layer
from nnlab.layers.dense import Dense
from nnlab.layers.masks import zero_padding
from nnlab.layers.noise import Noise, Sample
from nnlab.models.compose import NetAndParams, assemble, stack
from nnlab.networks.cross_entropy import SigmoidCrossEntropy
from nnlab.networks.network import Network
from nnlab.networks.nodes import Node, nodes_by_path, reads_sequences, root_node, top_level_nodes
from nnlab.networks.objective import Objective
from nnlab.networks.padded import Padded, check_padded


def autoencoder(
    sizes: Sequence[int],
    activation: str | Layer = "tanh",
    output: str | Layer | None = None,
    tied: bool = False,
    bias: bool = True,
    noise: Layer | None = None,
    *,
    code_activation: str | Layer | None = None,
    variational: bool = False,
) -> Network:
    """Build an autoencoder of dense layers whose decoder mirrors its encoder.

    Train it with `fit(objective, params, (x, x), ...)`.

    Args:
        sizes: The encoder's widths, from the input to the code, such as (64, 32, 8).
        activation: The activation after each hidden layer, as a name or a layer. "linear" gives a
            linear autoencoder.
        output: The activation after the last layer. None leaves logits, as a cross-entropy needs.
        tied: Whether the decoder uses the encoder's weights, transposed.
        bias: Whether the dense layers have biases.
        noise: A layer that corrupts the input in training, for a denoising autoencoder.
        code_activation: The activation after the code's layer. The default is `activation`.
        variational: Whether the encoder's last dense layer gives means and log-variances, from
            which `Sample` draws the code. Put `GaussianKL` on that layer, as the objective's
            `activity`.

    Returns:
        A `Network` from (N, sizes[0]) to (N, sizes[0]), whose `code` names the encoder's last
        layer.

    Raises:
        ValueError: If `sizes` has fewer than two entries, or `variational` is combined with `tied`
            or `code_activation`.

    Examples:
        >>> autoencoder((64, 32, 8), code_activation="linear").names
        ('dense1', 'tanh1', 'dense2', 'linear1', 'dense3', 'tanh2', 'dense4')
    """
    sizes = arguments.shape("sizes", sizes)
    if (depth := len(sizes) - 1) < 1:
        raise ValueError(f"sizes needs an input and a code, as in (64, 8); got {sizes}")
    hidden = as_activation("activation", activation)
    code = hidden if code_activation is None else as_activation("code_activation", code_activation)
    if noise is not None:
        arguments.spec("noise", noise, Layer, "nnlab.MaskingNoise(0.3)")

    def half(widths: Sequence[int], last: Layer | None) -> list[Layer]:
        layers = [layer for width in widths for layer in (Dense(width, bias=bias), hidden)]
        return layers[:-1] + ([] if last is None else [last])

    if variational and (tied or code_activation is not None):
        raise ValueError(
            "a variational autoencoder samples its code, so it takes neither tied nor "
            "code_activation"
        )
    encoder_layers = (
        half([*sizes[1:-1], 2 * sizes[-1]], Sample()) if variational else half(sizes[1:], code)
    )
    front = ([] if noise is None else [noise]) + encoder_layers
    back = half(sizes[-2::-1], None if output is None else as_activation("output", output))
    net = Network(front + back, sizes[:1])
    dense = [name for name, node in nodes_by_path(net).items() if isinstance(node.layer, Dense)]
    ties = list(zip(dense[depth:], dense[depth - 1 :: -1], strict=True)) if tied else []
    return dataclasses.replace(net, ties=ties, code=list(root_node(net).children)[len(front) - 1])


def encode(net: Network | Objective, params: Params, x: Any) -> jax.Array:
    """Run an autoencoder's encoder, without noise.

    Args:
        net: An autoencoder, which is a network with a `code`, or an `Objective` of one.
        params: The network's parameters.
        x: The inputs, (N, *input_shape).

    Returns:
        The codes, (N, *code_shape). For a variational autoencoder, they are the means.
    """
    return Network.apply(*encoder(net, params), x)


def decode(net: Network | Objective, params: Params, code: Any) -> jax.Array:
    """Run an autoencoder's decoder.

    Args:
        net: An autoencoder, which is a network with a `code`, or an `Objective` of one. A network
            gives its raw output. An objective also applies its loss's output function, such as a
            cross-entropy's sigmoid.
        params: The network's parameters.
        code: The codes, (N, *code_shape), as `encode` returns them.

    Returns:
        The reconstructions, (N, *output_shape).
    """
    network = _network(net)
    decoder, decoder_params = assemble([(network, params, split_at_code(network)[1])])
    shape = as_array("code", code.values if isinstance(code, Padded) else code).shape[1:]
    is_sequence = reads_sequences(network) and len(shape) == len(decoder.input_shape) > 1
    if is_sequence and not reads_sequences(decoder):
        # The whole network takes any length, but a decoder with no sequence layer does not.
        decoder = dataclasses.replace(decoder, input_shape=(shape[0], *decoder.input_shape[1:]))
    outputs = decoder.apply(decoder_params, code)
    return net.loss.predict(outputs) if isinstance(net, Objective) else outputs


def reconstruction_error(net: Network | Objective, params: Params, x: Any) -> jax.Array:
    """Compute each example's squared distance from its reconstruction, without noise.

    Args:
        net: An autoencoder, or an `Objective` of one. An objective applies its loss's output
            function to the reconstruction, as a cross-entropy needs.
        params: The network's parameters.
        x: The inputs, (N, *input_shape).

    Returns:
        ‖reconstruction − x‖² for each example, (N,).
    """
    reconstruction = net.predict(params, x) if isinstance(net, Objective) else net.apply(params, x)

    def convert(values: Any) -> jax.Array:
        return as_float_rows("x", values, reconstruction.shape[1:], reconstruction.dtype)

    x = check_padded("x", x, convert) if isinstance(x, Padded) else Padded(convert(x), None)
    difference = zero_padding(reconstruction - x.values, x.mask)
    return (difference**2).sum(tuple(range(1, difference.ndim)))


def encoder(net: Network | Objective, params: Params) -> NetAndParams:
    """Extract an autoencoder's encoder, without the noise layers in front of it.

    Args:
        net: An autoencoder, which is a network with a `code`, or an `Objective` of one.
        params: The network's parameters.

    Returns:
        The pair (net, params) of the encoder alone, which `stack` accepts.
    """
    network = _network(net)
    return assemble([(network, params, _without_noise(split_at_code(network)[0]))])


def denoiser(net: Network | Objective, params: Params) -> NetAndParams:
    """Extract the whole autoencoder, without the noise layers in front of it.

    Args:
        net: An autoencoder, or an `Objective` of one. If the objective's loss is
            `SigmoidCrossEntropy`, the result ends in that sigmoid.
        params: The network's parameters.

    Returns:
        A pair (net, params) from inputs to their reconstructions, which `stack` accepts.
    """
    network = _network(net)
    whole = assemble([(network, params, _without_noise(top_level_nodes(network)))])
    if isinstance(net, Objective) and isinstance(net.loss, SigmoidCrossEntropy):
        return stack(whole, (Network([Sigmoid()], network.output_shape), {}))
    return whole


def split_at_code(net: Network) -> tuple[Sequence[Node], Sequence[Node]]:
    """Return the encoder's top-level nodes and the decoder's."""
    if net.code is None:
        raise ValueError("net has no code; build it with autoencoder(), or name one with code=")
    nodes = top_level_nodes(net)
    end = nodes.index(nodes_by_path(net)[net.code]) + 1
    return nodes[:end], nodes[end:]


def _network(net: Network | Objective) -> Network:
    network = net.net if isinstance(net, Objective) else net
    arguments.spec("net", network, Network, "nnlab.autoencoder((64, 8))")
    return network


def _without_noise(nodes: Sequence[Node]) -> Sequence[Node]:
    is_noise = isinstance(nodes[0].layer, Noise) or nodes[0].is_noise
    return _without_noise(nodes[1:]) if is_noise and len(nodes) > 1 else nodes
