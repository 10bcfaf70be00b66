"""What a loss function gets for a masked target, and the refusal of one that it would misread.

A loss function is never called to find that out. Its trace is read instead.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from nnlab._support.arrays import describe_index, first_where, is_traced
from nnlab._support.devices import gather
from nnlab.compilation.jaxprs import interpret
from nnlab.compilation.programs import Program
from nnlab.layers.masks import expand
from nnlab.networks.batch import Batch
from nnlab.networks.objective import Key
from nnlab.training.task import is_float

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_LAYOUTS = (
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "convert_element_type"),
    *("reshard", "sharding_constraint"),
)
_TARGETS, _WEIGHTS = "nnlab_targets", "nnlab_weights"  # their names in a loss function's trace

TargetCheck: TypeAlias = Callable[[str, Batch], None]  # (its name in messages, the data)


def call_with_masked_targets(function: Any, params: Any, batch: Batch, key: Key) -> Any:
    """Call a loss function with 0 for each NaN or infinity among the masked targets."""

    def fill(y: jax.Array) -> jax.Array:
        return checkpoint_name(fill_masked(y, batch.weights), _TARGETS) if is_float(y) else y

    if batch.weights is not None:
        y = jax.tree.map(fill, batch.y)
        batch = Batch(batch.x, y, checkpoint_name(batch.weights, _WEIGHTS))
    return function(params, batch, key)


def fill_masked(y: Any, weights: Any) -> Any:
    """Return `y` with 0 for each NaN or infinity under a weight of 0, since 0 × NaN is not 0."""
    if weights is None or not is_float(y) or y.shape[: weights.ndim] != weights.shape:
        return y
    xp: Any = jnp if is_traced(y) or is_traced(weights) else np
    y, weights = xp.asarray(y), xp.asarray(weights)
    return xp.where(expand(weights == 0, y) & ~xp.isfinite(y), 0, y)


def make_target_check(program: Program, like: Batch) -> TargetCheck:
    """Return a function that refuses the missing targets which the loss function would misread.

    The last argument of `program` is a batch with the structure of `like`.
    """
    jaxpr = program.computation.jaxpr
    reads_weights, counts_nans = (False, False) if like.weights is None else _use_of_weights(jaxpr)
    lowest = _lowest_wrapped_label(jaxpr, like)

    def check(name: str, data: Batch) -> None:
        if data.weights is not None and not reads_weights:
            _refuse_nans(name, data, "it never reads its weights. Mask the losses with them")
        if counts_nans:
            remedy = "Find missing targets by weights == 0, and not by isnan or nanmean"
            _refuse_nans(name, data, f"it also looks for such values. {remedy}")
        if lowest < 0:
            _refuse_negative_labels(name, data.y, data.weights if reads_weights else None, lowest)

    return check


def _refuse_nans(name: str, data: Batch, reason: str) -> None:
    for y in map(gather, filter(is_float, jax.tree.leaves(data.y))):
        if index := first_where(y, lambda block: ~np.isfinite(block)):
            raise ValueError(
                f"{name}: y holds {y[index]} at {describe_index(index)}, which the loss function "
                f"gets as 0, but {reason}"
            )


def _refuse_negative_labels(name: str, y: Any, weights: Any, lowest: float) -> None:
    labels = gather(jax.tree.leaves(y)[0])
    if weights is not None:
        counts = gather(weights).reshape(-1, 1) != 0
        labels = np.where(counts, labels.reshape(len(counts), -1), 0).reshape(labels.shape)
    if index := first_where(labels, lambda block: (block < 0) & (block >= lowest)):
        raise ValueError(
            f"{name}: y holds {labels[index]} at {describe_index(index)}, which the loss "
            "function uses as an index, so that it would count as a class. Index with "
            "jnp.maximum(y, 0) and mask the losses with y >= 0"
        )


def _use_of_weights(jaxpr: Jaxpr) -> tuple[bool, bool]:
    """Return whether the function reads its weights, and whether it counts NaNs in its targets.

    A test for NaN is harmless if the weights mask its result, as in `weights * nan_to_num(y)`. It
    is a count if its result is first summed over what the weights tell apart, as in `nanmean`.
    """
    reads, counts, sizes = list[bool](), list[bool](), list[int]()

    def rule(eqn: JaxprEqn, operands: list[Any]) -> set[str]:
        name, marks = eqn.primitive.name, set[str]().union(*filter(None, operands))
        size = sum(getattr(var.aval, "size", 0) for var in eqn.outvars)
        if name == "name" and eqn.params["name"] in (_TARGETS, _WEIGHTS):
            sizes.extend([size] if eqn.params["name"] == _WEIGHTS else [])
            return {eqn.params["name"]}
        reads.append(_WEIGHTS in marks)
        if _TARGETS in marks and size > 1 and _tests_for_nan(eqn):
            return {"tested"}
        if _WEIGHTS in marks:
            return marks - {"tested"}
        is_reduced = name.startswith("reduce_") and size < max(sizes, default=0)
        counts.append("tested" in marks and is_reduced)
        return marks

    _propagate(jaxpr, [], rule)
    return any(reads), any(counts)


def _tests_for_nan(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is the comparison in `isnan`, `isinf` or `isfinite`."""
    if eqn.primitive.name not in ("eq", "ne"):
        return eqn.primitive.name == "is_finite"
    left, right = eqn.invars
    return left is right or (isinstance(right, Literal) and bool(np.isinf(right.val).any()))


def _lowest_wrapped_label(jaxpr: Jaxpr, like: Batch) -> float:
    """Return the lowest label that would count as a class, which is 0 if no negative one would.

    JAX counts a negative index, such as −100, from the end. With several inputs, one of them may be
    a mask. If JAX comes to trace indexing in another way, this refuses nothing, and a test fails.
    """
    x, y = jax.tree.leaves(like.x), jax.tree.leaves(like.y)
    if len(x) != 1 or len(y) != 1 or y[0].dtype.kind != "i":
        return 0
    uses, lengths = list[str](), list[float]()

    def rule(eqn: JaxprEqn, marks: list[Any]) -> Any:
        name, numbers = eqn.primitive.name, [v.val for v in eqn.invars if isinstance(v, Literal)]
        if "index" in marks:
            if name == "gather" and eqn.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
                lengths.append(math.inf)  # an index out of range is clipped, and gives no NaN
            return None if name == "gather" else "index"
        if "label" not in marks or (name == "eq" and not numbers):  # as in an accuracy
            return None
        if name in _LAYOUTS:
            return "label"
        uses.append(name)
        lengths.extend(numbers if name == "add" else [])
        return "index" if name == "select_n" else None

    _propagate(jaxpr, ["label"] if like.weights is None else ["label", None], rule)
    # `table[i]` is traced as `table[select(i < 0, i, i + len(table))]`. Any other use may mask.
    is_only_index = uses and uses == ["lt", "add", "select_n"] * (len(uses) // 3)
    return -float(max(lengths, default=math.inf)) if is_only_index else 0


def _propagate(jaxpr: Jaxpr, last: list[Any], rule: Callable[..., Any]) -> list[Any]:
    """Return the marks of the outputs, given those of the last inputs.

    `rule(eqn, marks)` gives the mark of an equation's results from those of its operands.
    """

    def apply(eqn: JaxprEqn, marks: list[Any]) -> list[Any]:
        if eqn.primitive.name in _CALLS:
            return _propagate(next(iter(jaxprs_in_params(eqn.params))), marks, rule)
        return [rule(eqn, marks)] * len(eqn.outvars)

    others = [None] * (len(jaxpr.constvars) + len(jaxpr.invars) - len(last))
    return interpret(jaxpr, [*others, *last], apply, lambda *_: None)
