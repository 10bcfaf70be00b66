"""Greedy layer-wise pre-training."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nnlab._support import arguments
from nnlab._support.arrays import Params, as_float_rows, cast, dtype_of, replace_leaves
from nnlab.layers.activations import Activation, Sigmoid, Tanh
from nnlab.layers.base import Layer
from nnlab.layers.dense import Dense
from nnlab.models.autoencoder import split_at_code
from nnlab.models.compose import assemble
from nnlab.networks.cross_entropy import SigmoidCrossEntropy
from nnlab.networks.losses import Loss, SquaredError
from nnlab.networks.network import Network
from nnlab.networks.nodes import Node, nodes_by_path, top_level_nodes
from nnlab.networks.objective import Method, Objective
from nnlab.networks.parameters import check_params, select_frozen
from nnlab.training.fit import fit


def pretrain(
    net: Network,
    params: Params,
    x: Any,
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    key: jax.Array,
    noise: Layer | None = None,
    tied: bool = True,
    loss: Loss | None = None,
    method: Method = "backprop",
    progress: bool = False,
) -> Params:
    """Pre-train dense layers one at a time, each as the encoder of a small autoencoder.

    In an autoencoder, the encoder's layers are trained, and each small decoder becomes the
    mirroring layer of the decoder. In any other network, every dense layer but the last is trained.
    Frozen layers and arrays stay as they are, and no labels are needed.

    Args:
        net: An MLP, or an autoencoder whose decoder mirrors its encoder.
        params: The starting parameters.
        x: The inputs, (N, *input_shape).
        optimizer: The optax optimiser, which starts anew for each layer.
        epochs: The number of epochs for each layer.
        batch_size: The number of rows in each step. None means all of them.
        key: The random key for the small decoders' weights, the shuffling and the noise.
        noise: A layer that corrupts each layer's input, which makes the small autoencoders
            denoising.
        tied: Whether the small autoencoders tie their weights. A layer that is tied in `net` always
            is.
        loss: The loss for reconstructing `x` itself; squared error by default. A deeper layer uses
            the cross-entropy if its input comes from a sigmoid, and otherwise squared error.
        method: "backprop" or "autodiff", as in `fit`.
        progress: Whether to show a progress bar for each layer.

    Returns:
        New parameters for `net`, shaped like `params`.

    Raises:
        ValueError: If `net` has parameters outside `Dense` layers, no hidden layer, or a decoder
            that does not mirror its encoder.
    """
    arguments.spec("net", net, Network, "nnlab.mlp((64, 32, 10))")
    if noise is not None:
        arguments.spec("noise", noise, Layer, "nnlab.MaskingNoise(0.3)")
    params = dict(check_params(net, params))
    dtype, frozen = dtype_of(params), select_frozen(net, params)
    layers = top_level_nodes(net)
    inputs = as_float_rows("x", x, net.input_shape, dtype)
    reached = 0  # `inputs` is the input of the layer at this position
    for level, (node, mirror) in enumerate(_layers_to_train(net)):
        if node.frozen:
            continue
        if (start := layers.index(node)) > reached:
            inputs = Network.apply(*assemble([(net, params, layers[reached:start])]), inputs)
            reached = start
        objective = _small_autoencoder(net, node, mirror, noise, tied, None if level else loss)
        init_key, fit_key = jax.random.split(jax.random.fold_in(arguments.random_key(key), level))
        start_params = objective.net.init(init_key, dtype) | {"dense1": params[node.name]}
        trained = fit(
            objective,
            start_params,
            (inputs, inputs),
            optimizer=optimizer,
            epochs=epochs,
            batch_size=batch_size,
            key=fit_key,
            method=method,
            progress=progress,
        ).params
        params[node.name] = cast(trained["dense1"], dtype)
        if mirror is not None and mirror.stored_shapes and not mirror.frozen:
            decoder = nodes_by_path(objective.net)["dense2"].layer_params(trained)
            params[mirror.name] = {k: jnp.asarray(decoder[k], dtype) for k in mirror.stored_shapes}
    return replace_leaves(params, frozen)


def _layers_to_train(net: Network) -> list[tuple[Node, Node | None]]:
    """Return each dense layer to train, with the decoder's layer that mirrors it, if any."""

    def dense(nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if isinstance(node.layer, Dense)]

    layers = top_level_nodes(net)
    if any(node.stored_shapes and not isinstance(node.layer, Dense) for node in layers):
        raise ValueError("net has layers with parameters that are not Dense; pretrain needs an MLP")
    if net.code is None:
        if len(dense(layers)) < 2 or net.ties:
            raise ValueError("net needs a hidden dense layer to pre-train, and ties need a code=")
        return [(node, None) for node in dense(layers)[:-1]]
    front, back = map(dense, split_at_code(net))
    encoder_shapes = [(node.in_shape, node.out_shape) for node in front]
    mirrored_shapes = [(node.out_shape, node.in_shape) for node in reversed(back)]
    if encoder_shapes != mirrored_shapes:
        raise ValueError(
            "net's decoder does not mirror its encoder; build it with autoencoder(), and not "
            "variational"
        )
    return list(zip(front, reversed(back), strict=True))


def _leading_activations(nodes: Sequence[Node]) -> list[Layer]:
    """Return the activations in `nodes` that come before the first dense layer."""
    run = itertools.takewhile(lambda node: not isinstance(node.layer, Dense), nodes)
    return [node.layer for node in run if isinstance(node.layer, Activation)]


def _small_autoencoder(
    net: Network,
    node: Node,
    mirror: Node | None,
    noise: Layer | None,
    tied: bool,
    loss: Loss | None,
) -> Objective:
    """Return the objective of a one-layer autoencoder whose encoder is the layer of `node`."""
    layers = top_level_nodes(net)
    position = layers.index(node)
    before = _leading_activations(layers[:position][::-1])[:1]
    if mirror is None:
        # The output is bounded as the input is. A ReLU is not copied, since its units could die.
        decoder: Layer = Dense(node.in_shape[-1])
        output: list[Layer] = [layer for layer in before if isinstance(layer, Sigmoid | Tanh)]
    else:
        decoder = mirror.layer
        output = _leading_activations(layers[layers.index(mirror) + 1 :])
        tied = tied or mirror.tied_to is not None
    if loss is None and before == output == [Sigmoid()]:
        loss, output = SigmoidCrossEntropy(), []
    # Its weights come from `params`, so it needs no initialiser, which a loaded layer may lack.
    assert isinstance(node.layer, Dense)
    first = dataclasses.replace(node.layer, initializer=None, bias_initializer=None)
    encoder = [first, *_leading_activations(layers[position + 1 :])]
    small_layers = [*([] if noise is None else [noise]), *encoder, decoder, *output]
    ties, frozen = [("dense2", "dense1")] * bool(tied), [f"dense1.{k}" for k in node.frozen_arrays]
    small = Network(small_layers, node.in_shape, ties, frozen)
    return Objective(small, loss or SquaredError())
