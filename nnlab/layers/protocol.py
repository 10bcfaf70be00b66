"""Calling one layer: what it is told besides its input, and what becomes of its mask."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from nnlab._support.arrays import Params
from nnlab.layers.base import Layer
from nnlab.layers.inheritance import is_shipped
from nnlab.layers.masks import fill_padding, intersect
from nnlab.layers.shapes import Shapes, list_shapes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a layer's `forward` can ask for, by having an argument of the same name.

    Attributes:
        mask: The mask of the layer's input, or None.
        counted: Which examples, (N,), or positions, (N, T), have a weight above 0. None means all.
        training: Whether the layer is in training mode. None means that it is if it has a key.
        edits: Pairs (name, function) for those of the layer's `inner_paths` that are edited.
    """

    mask: Any = None
    counted: Any = None
    training: bool | None = dataclasses.field(default=None, metadata={"static": True})
    edits: tuple[tuple[str, Callable[..., Any]], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )


class BackwardShapeError(ValueError):
    """A layer's `backward` returned something of the wrong shape."""


def asks_for(layer: Layer, name: str) -> bool:
    """Return whether the layer's `forward` has an argument called `name`."""
    return name in _extra_arguments(layer)


def _extra_arguments(layer: Layer) -> list[str]:
    return list(inspect.signature(layer.forward).parameters)[3:]


def call_forward(
    layer: Layer, params: Params, x: Any, key: jax.Array | None, context: Context
) -> tuple[Any, Any]:
    """Call the layer's `forward` with the parts of `context` that it asks for."""
    asked = _extra_arguments(layer)
    training = key is not None if context.training is None else context.training
    if training and key is None and layer.buffers and "training" not in asked:
        key = jax.random.key(0)  # without `training`, a layer tells the mode by its key
    if "mask" not in asked and not is_shipped(type(layer)):
        # A user's layer need not be finite at 0, and one NaN would spread to its gradients.
        x = fill_padding(x, context.mask)
    offered = vars(context) | {"training": training, "edits": dict(context.edits)}
    return layer.forward(params, x, key, **{k: offered[k] for k in asked if k in offered})


def call_backward(
    path: str, layer: Layer, params: Params, x: Any, cache: Any, delta: Any
) -> tuple[Params, Any]:
    """Call the layer's `backward`, and check the shapes of its results.

    Returns:
        The layer's gradients, with zeros for its buffers, and ∂e/∂x, which is None for tokens.
    """

    def trained(tree: Params) -> Params:
        return {name: value for name, value in tree.items() if name not in layer.buffers}

    grads, dx = layer.backward(params, cache, delta)
    grads = trained(grads) if isinstance(grads, dict) else grads or {}
    dx = drop_tokens(dx, x)
    actual, expected = (grads, dx), (trained(params), drop_tokens(x, x))
    try:  # a result of the wrong shape would otherwise be broadcast silently
        chex.assert_trees_all_equal_shapes(actual, expected)
    except (AssertionError, AttributeError, ValueError) as error:
        actual, expected = jax.tree.map(jnp.shape, (actual, expected))
        raise BackwardShapeError(
            f"{path}'s backward returned shapes {actual} but must return {expected}: the "
            "gradients summed over the batch, then a δ shaped like the layer's input"
        ) from error
    return grads | {name: jnp.zeros_like(params[name]) for name in layer.buffers}, dx


def drop_tokens(tree: Any, x: Any) -> Any:
    """Return `tree`, which is laid out like `x`, with None wherever `x` holds integers."""
    if not isinstance(x, dict):
        return tree if jnp.issubdtype(x.dtype, jnp.inexact) else None
    if not isinstance(tree, dict | None):
        return tree
    return (tree or {}) | {k: drop_tokens((tree or {}).get(k), part) for k, part in x.items()}


def mask_after(path: str, layer: Layer, mask: Any, in_shape: Shapes, out_shape: Shapes) -> Any:
    """Return the mask of a layer's output, given that of its input.

    Raises:
        ValueError: If the layer's result could depend on the padding.
    """
    if not jax.tree.leaves(mask):
        return None
    is_positionwise = layer._is_positionwise(in_shape, out_shape)
    if not is_positionwise and not asks_for(layer, "mask"):
        remedy = (
            "Pool the positions first, with GlobalAvgPool or TakePosition"
            if is_shipped(type(layer)) or layer.positionwise
            else "If it treats each position on its own, set `positionwise = True` in its class. "
            "Otherwise give its forward an argument `mask`"
        )
        raise ValueError(
            f"{path} gets padded sequences of shape {in_shape}, and could mix the padding into "
            f"the real positions. {remedy}"
        )
    if not is_positionwise and type(layer).output_mask is Layer.output_mask:
        ranks = [min(map(len, list_shapes(shapes))) for shapes in (in_shape, out_shape)]
        if isinstance(mask, dict) or ranks[1] < ranks[0]:
            raise _unknown_positions(path, out_shape)
    try:
        result = layer.output_mask(mask)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return match_mask(path, result, out_shape)


def match_mask(path: str, mask: Any, shape: Shapes) -> Any:
    """Lay `mask` out like the output of the layer at `path`, and check that it fits."""
    if not jax.tree.leaves(mask):
        return None
    if not (isinstance(mask, dict) and isinstance(shape, dict) and set(mask) == set(shape)):
        mask = intersect(mask)
    if isinstance(shape, dict):
        masks = mask if isinstance(mask, dict) else dict.fromkeys(shape, mask)
        return {name: match_mask(path, masks[name], shape[name]) for name in shape}
    if mask.shape[1:] != shape[:1]:
        raise _unknown_positions(path, shape)
    return mask


def _unknown_positions(path: str, shape: Shapes) -> ValueError:
    return ValueError(
        f"{path} turns padded sequences into outputs of shape {shape}, and which of those are "
        "padding is not known. In a layer of your own, define output_mask, which returns None "
        "if the layer pools the positions"
    )
