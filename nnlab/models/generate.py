"""Continuing a text one token at a time, with the layers' state kept between the steps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from nnlab._support import arguments
from nnlab._support.arrays import Params, as_array, dtype_of, is_traced
from nnlab.compilation.explicit_axes import call_with_auto_axes
from nnlab.compilation.programs import call_compiled
from nnlab.layers.containers import Container
from nnlab.layers.masks import zero_padding
from nnlab.layers.protocol import Context, call_forward
from nnlab.layers.reshape import TakePosition
from nnlab.layers.tree import run_chains
from nnlab.networks.dataflow import propagate
from nnlab.networks.inputs import check_key, check_x
from nnlab.networks.layout import root_for, root_for_shape
from nnlab.networks.network import Network
from nnlab.networks.nodes import Node, nodes_by_path, root_node, token_limit
from nnlab.networks.padded import Padded, masks_of, values_of
from nnlab.networks.parameters import check_params


def generate(
    net: Network,
    params: Params,
    prompt: Any,
    length: int,
    key: jax.Array | None = None,
    temperature: float = 1.0,
) -> jax.Array:
    """Continue each prompt with `length` tokens from a causal language model.

    The prompt is read once. Attention then keeps its keys and values, and a recurrent layer its
    state, so each new token costs a pass over one position. The whole loop is one program, which is
    compiled once for each shape of `prompt` and each `length`. The layers run as at inference.

    Args:
        net: A network from tokens (N, T) to the logits of each next token, (N, T, vocabulary), or
            of the one after the last, (N, vocabulary).
        params: The network's parameters.
        prompt: Tokens, (N, T), or a `Padded` of them for prompts of different lengths.
        length: The number of tokens to add to each prompt.
        key: A JAX random key for drawing each token. With None, the most likely one is taken.
        temperature: With a key, the logits are divided by this number. At 0 nothing is random.

    Returns:
        The prompt followed by the new tokens, as int32, (N, T + length). Padding stays in its
        place, as zeros. Where the logits were not finite, the token is −1.

    Raises:
        ValueError: If a layer looks at later positions or cannot be run one position at a time, or
            the text would outgrow the network's context.

    Examples:
        >>> import jax, nnlab
        >>> net = nnlab.transformer(vocabulary=11, context=16, width=8, depth=1, heads=2)
        >>> nnlab.generate(net, net.init(jax.random.key(0)), [[3, 1]], length=5).shape
        (1, 7)
    """
    arguments.spec("net", net, Network, "nnlab.transformer(100, 16, 8, 1, 2)")
    length = arguments.count("length", length, minimum=0)
    if not is_traced(temperature):
        temperature = arguments.number("temperature", temperature)
    _check_language_model(net)
    params = check_params(net, params)
    shape = as_array("prompt", prompt.values if isinstance(prompt, Padded) else prompt).shape
    if len(shape) != 2 or not shape[1]:
        raise ValueError(
            f"prompt has shape {shape} but must be (N, T), with at least one token in each row; "
            "for one prompt pass [tokens]"
        )
    prompt = check_x(net, prompt, dtype_of(params))
    if not length:
        return values_of(prompt)
    steps = values_of(prompt).shape[1]
    try:
        root_for_shape(net, (steps + length - 1,))  # the last token is never read
    except ValueError as error:
        raise ValueError(
            f"a prompt of {steps} tokens and length={length} are too long for net: {error}"
        ) from None
    loop = functools.partial(call_with_auto_axes, functools.partial(_generate, net, length))
    return call_compiled(loop, params, prompt, check_key(key), jnp.float32(temperature))


def _check_language_model(net: Network) -> None:
    shape = net.output_shape
    has_tokens = root_node(net).in_tokens is True and len(net.input_shape) == 1
    if not has_tokens or isinstance(shape, dict) or shape[:-1] not in ((), net.input_shape):
        raise ValueError(
            "net must take tokens (N, T), and give logits (N, T, vocabulary) or (N, vocabulary); "
            f"it takes examples of shape {net.input_shape}, and gives {shape}"
        )
    if shape[-1] > token_limit(net):
        raise ValueError(
            f"net gives logits for {shape[-1]} tokens, but its embedding has {token_limit(net)}"
        )


def _generate(
    net: Network, length: int, params: Params, prompt: Any, key: Any, temperature: jax.Array
) -> jax.Array:
    nodes, stateful = list(root_for(net, prompt).children.values()), _stateful_paths(net)
    # After the last layer with a state, only the last position matters. For a large vocabulary,
    # that leaves out much of the prompt's cost.
    top_level = {path.partition(".")[0] for path in stateful}
    end = max((i for i, node in enumerate(nodes, start=1) if node.name in top_level), default=1)

    def next_token(x: jax.Array, mask: Any, states: dict[str, Any], step: Any) -> jax.Array:
        """Read `x`, update `states` in place, and choose a token, (N, 1)."""
        for i, node in enumerate(nodes, start=1):
            x, mask = _run(node, params, x, mask, stateful, states, length - 1)
            if i >= end and mask is not None and not isinstance(x, dict):
                x, mask = TakePosition(-1).forward({}, x, None, mask)[0][:, None], None
        logits = x.reshape(len(x), -1)
        return _choose(logits, key if key is None else jax.random.fold_in(key, step), temperature)

    def decode_step(carry: Any, step: jax.Array) -> tuple[Any, jax.Array]:
        token, states = carry[0], dict(carry[1])
        token = next_token(token, jnp.ones(token.shape, bool), states, step)
        return (token, states), token[:, 0]

    tokens, mask, states = values_of(prompt), masks_of(prompt), dict[str, Any]()
    first = next_token(tokens, jnp.ones(tokens.shape, bool) if mask is None else mask, states, 0)
    if length == 1:
        return jnp.concatenate([tokens, first], 1)
    _, others = jax.lax.scan(decode_step, (first, states), jnp.arange(1, length))
    return jnp.concatenate([tokens, first, others.T], 1)


def _stateful_paths(net: Network) -> set[str]:
    """Return the paths of the layers that get a sequence and look at several of its positions."""
    nodes, paths = nodes_by_path(net), set()

    def is_sequence(path: str, layer: Any, inputs: list[Any]) -> bool:
        node = nodes[path]
        if not any(jax.tree.leaves(inputs)):
            return False
        if node.children or layer._is_positionwise(node.in_shape, node.out_shape):
            return True
        paths.add(path)
        return layer.output_mask(jnp.ones((0, 1), bool)) is not None

    propagate(root_node(net).layer, True, is_sequence)
    return paths


def _run(
    node: Node, params: Params, x: Any, mask: Any, stateful: set[str], states: Any, room: int
) -> tuple[Any, Any]:
    """Run a layer on new positions, update `states`, and return its output and mask."""
    layer, own = node.layer, node.layer_params(params)
    if isinstance(layer, Container):

        def run_child(name: str, _: Any, given: tuple[Any, Any]) -> tuple[Any, Any]:
            return _run(node.children[name], params, *given, stateful, states, room)

        outputs, masks = map(list, zip(*run_chains(layer, (x, mask), run_child), strict=True))
        return layer.join(outputs), layer._join_masks(masks)
    if node.name not in stateful:
        y, _ = call_forward(layer, own, x, None, Context(mask))
    elif node.name in states:
        y, states[node.name] = layer.decode_step(own, x, states[node.name])
    else:
        try:
            y, states[node.name] = layer.prefill(own, x, mask, room)
        except ValueError as error:
            raise ValueError(f"generate cannot use {node.name}: {error}") from error
    mask = None if mask is None else layer.output_mask(mask)
    return zero_padding(y, mask), mask


def _choose(logits: jax.Array, key: jax.Array | None, temperature: jax.Array) -> jax.Array:
    """Return a token for each row of `logits`, (N, 1), or −1 where they are not finite."""
    scores = logits
    if key is not None:  # the Gumbel-max trick, in a form that holds at a temperature of 0 too
        noise = temperature * jax.random.gumbel(key, logits.shape, jnp.float32)
        scores = logits.astype(jnp.float32) + noise
    is_valid = jnp.isfinite(logits.max(-1, keepdims=True))
    return jnp.where(is_valid, scores.argmax(-1, keepdims=True), -1).astype(jnp.int32)
