"""Per-example gradients that are kept as sums of outer products, and all arithmetic on them.

The gradient of a weight for one example is Σₜ aₜᵀ δₜ. Two such gradients have the inner product

    ⟨Σₜ aₜᵀ δₜ, Σₛ bₛᵀ εₛ⟩ = Σₜₛ (aₜ · bₛ) (δₜ · εₛ)

which is the Gram identity. It needs neither gradient, but its cost grows with the square of the
number of positions. So each function here uses it or forms the gradients, whichever costs less.

Every array has two leading axes: K backward passes, such as one per class, and N examples.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from nnlab._support.arrays import Shape
from nnlab.layers.matmul import sum_outer_products

_MEMORY_COST = 16  # writing an element and reading it again takes as long as so many multiply-adds
_ROUNDING_MARGIN = 128  # times the rounding error of the Gram identity, which is about one ulp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OuterProducts:
    """One array's gradients, as the sum of leftₜᵀ rightₜ over the positions and the array's uses.

    Attributes:
        shape: The array's shape, which can be reshaped to (I, G, O) for G groups.
        uses: A pair (left, right) for each layer that uses the array, (K, N, T, G, I) and
            (K, N, T, G, O). K is 1 in the factor that is the same for all the backward passes. For
            a lookup, left is the integers, (1, N, T).
    """

    shape: Shape = dataclasses.field(metadata={"static": True})
    uses: list[tuple[jax.Array, jax.Array]]


# One array's gradients: `OuterProducts`, or an array (K, N, *shape) if they have been formed.
Gradients: TypeAlias = OuterProducts | jax.Array


def form(gradients: Gradients) -> jax.Array:
    """Return the gradients as an array, (K, N, *shape)."""
    if not isinstance(gradients, OuterProducts):
        return gradients
    shape = gradients.shape
    total = add(_form_use(shape, *use) for use in gradients.uses)
    return total.reshape(*total.shape[:2], *shape)


def _form_use(shape: Shape, left: jax.Array, right: jax.Array) -> jax.Array:
    if not _is_lookup(left):
        if left.shape[-1] < right.shape[-1]:  # on a CPU, the wider factor should come first
            return jnp.einsum("kntgo,kntgi->knigo", right, left)
        return jnp.einsum("kntgi,kntgo->knigo", left, right)
    over_examples = jax.vmap(functools.partial(_add_to_rows, shape[0]))
    return jax.vmap(over_examples, (None, 0))(left[0], right)


def weighted_sum(gradients: Gradients, weights: jax.Array) -> jax.Array:
    """Return the sum of the gradients of one backward pass, times `weights`, (N,)."""
    if not isinstance(gradients, OuterProducts) or _norms_form(gradients):
        return jnp.tensordot(weights, form(gradients)[0], 1)

    def sum_use(left: jax.Array, right: jax.Array) -> jax.Array:
        scaled = right[0] * weights[:, None, None, None]
        if _is_lookup(left):
            return _add_to_rows(gradients.shape[0], left[0], scaled)
        return sum_by_group(left[0], scaled).swapaxes(0, 1)

    return add(sum_use(*use) for use in gradients.uses).reshape(gradients.shape)


def sum_by_group(left: jax.Array, right: jax.Array) -> jax.Array:
    """Return leftᵀ right for each group, (G, I, O), summed over all the axes before (G, ·)."""
    if left.shape[-2] == 1:  # a plain product is faster than a batch of one
        return sum_outer_products(left, right)[None]
    left, right = (factor.reshape(-1, *factor.shape[-2:]) for factor in (left, right))
    return jnp.einsum("ngi,ngo->gio", left, right)


def total(gradients: Gradients) -> jax.Array:
    """Return the sum over the examples of the gradients of one backward pass."""
    rows = jax.tree.leaves(gradients)[-1]
    return weighted_sum(gradients, jnp.ones(rows.shape[1], rows.dtype))


def sum_of_squares(gradients: Gradients) -> jax.Array:
    """Return the sum of the elementwise squares, over the backward passes and the examples."""
    if isinstance(gradients, OuterProducts) and len(gradients.uses) == 1:
        ((left, right),), shape = gradients.uses, gradients.shape
        if _is_lookup(left) and not _norms_form(gradients):
            # An example's row k is the sum of δ over the positions of token k.
            is_same = (left[0, :, :, None] == left[0, :, None]).astype(right.dtype)
            squares = right * jnp.einsum("nts,knsgo->kntgo", is_same, right)
            return _add_to_rows(shape[0], left[0], squares.sum(0)).reshape(shape)
        if not _is_lookup(left) and left.shape[2] == 1:  # at one position, (aᵀ δ)² = (a²)ᵀ δ²
            left, right = (_sum_passes(factor * factor) for factor in (left, right))
            return sum_by_group(left, right).swapaxes(0, 1).reshape(shape)
    return jnp.square(form(gradients)).sum((0, 1))


def _sum_passes(array: jax.Array) -> jax.Array:
    """Sum over the first axis, by a product, which on a CPU is several times faster than `sum`."""
    rows = array.reshape(len(array), -1)
    summed = jnp.matmul(jnp.ones(len(rows), rows.dtype), rows, precision="highest")
    return summed.reshape(array.shape[1:])


def squared_norms(gradients: Gradients) -> jax.Array:
    """Return the squared norm of each example's gradient, (N,), summed over the backward passes."""

    def of_example(own: Gradients) -> jax.Array:
        alone = jax.tree.map(lambda array: array[:, None], own)
        return inner_products(alone, alone)[0, 0]

    return jax.vmap(of_example, 1)(gradients)


def smallest_resolved_square(gradients: Gradients) -> jax.Array | float:
    """Return, for each example, the value below which `squared_norms` may be mostly rounding.

    The Gram identity adds terms whose sizes sum to (Σₜ ‖aₜ‖ ‖δₜ‖)², and its error is relative to
    that sum. If the positions nearly cancel, the squared norm itself is far smaller.
    """
    if not isinstance(gradients, OuterProducts) or _norms_form(gradients):
        return 0.0
    if sum(right.shape[2] for _, right in gradients.uses) == 1:  # one term cannot cancel
        return 0.0

    def length(factor: jax.Array) -> Any:
        return 1 if _is_lookup(factor) else jnp.linalg.norm(factor, axis=-1)

    sizes = add((length(left) * length(right)).sum(2) for left, right in gradients.uses)
    squares = jax.lax.stop_gradient(jnp.square(sizes).sum((0, 2)))
    return _ROUNDING_MARGIN * float(jnp.finfo(squares.dtype).eps) * squares


def inner_products(first: Gradients, second: Gradients, full: bool = False) -> jax.Array:
    """Return the inner product of each gradient in `first` with each in `second`.

    The result is (N, M), where each backward pass is paired with itself and the passes are summed.
    With `full` it is (N, M, K, K), for every pair of passes.
    """
    if not isinstance(first, OuterProducts) or _should_form(first, second, full):
        a, b = (each.reshape(*each.shape[:2], 1, 1, -1) for each in (form(first), form(second)))
        products = _dots(a, b, full, sum_passes=True)
    else:
        assert isinstance(second, OuterProducts)
        pairs = [(a, b) for a in first.uses for b in second.uses]
        products = add(_gram_identity(a, b, full) for a, b in pairs)
    products = products.sum((2, 4, 6))
    return products.transpose(2, 3, 0, 1) if full else products.sum((0, 1))


def _gram_identity(first: Any, second: Any, full: bool) -> jax.Array:
    (a, delta), (b, epsilon) = first, second
    products = _dots(a, b, full) * _dots(delta, epsilon, full, sum_passes=len(a) == len(b) == 1)
    return products.sum((2, 4, 6), keepdims=True).sum(() if full else 0, keepdims=True)


def _dots(a: jax.Array, b: jax.Array, full: bool, sum_passes: bool = False) -> jax.Array:
    """Return aₜ · bₛ with the axes (K, K, G, N, T, M, S). Unless `full`, the second has size 1."""
    if _is_lookup(a) and _is_lookup(b):
        return (a[0, :, :, None, None] == b[0, None, None])[None, None, None].astype("int8")
    if _is_lookup(b):
        return jnp.moveaxis(a, 3, 1)[..., b[0]][:, None]
    if _is_lookup(a):
        swapped = _dots(b, a, full).transpose(0, 1, 2, 5, 6, 3, 4)
        return swapped.swapaxes(0, 1) if full else swapped
    if len(a) == len(b) == a.shape[3] == 1:  # a plain product is faster than a batch of one
        product = a.reshape(-1, a.shape[4]) @ b.reshape(-1, b.shape[4]).T
        return product.reshape(1, 1, 1, *a.shape[1:3], *b.shape[1:3])
    if full:
        return jnp.einsum("kntgi,lmsgi->klgntms", a, b)
    if sum_passes:
        return jnp.einsum("kntgi,kmsgi->gntms", a, b)[None, None]
    return jnp.einsum("kntgi,kmsgi->kgntms", a, b)[:, None]


def _should_form(first: OuterProducts, second: Any, full: bool = False) -> bool:
    """Return whether forming the gradients gives their inner products at the lower cost."""
    passes = max(len(factor) for factor in first.uses[0])
    size, pairs_of_passes = math.prod(first.shape), passes ** (1 + full)
    rows, columns = (each.uses[0][1].shape[1] for each in (first, second))

    def cost_to_form(each: OuterProducts) -> int:
        per_element = (_MEMORY_COST + (0 if _is_lookup(a) else a.shape[2]) for a, _ in each.uses)
        return passes * each.uses[0][1].shape[1] * size * sum(per_element)

    def cost_of_dots(a: jax.Array, b: jax.Array) -> int:
        width = 0 if _is_lookup(a) or _is_lookup(b) else a.shape[-1]
        return (len(a) * len(b) if full else max(len(a), len(b))) * width

    forming = cost_to_form(first) + (second is not first) * cost_to_form(second)
    identity = 0
    for a, delta in first.uses:
        for b, epsilon in second.uses:
            per_pair = cost_of_dots(a, b) + cost_of_dots(delta, epsilon) + _MEMORY_COST
            identity += math.prod(delta.shape[1:4]) * math.prod(epsilon.shape[1:3]) * per_pair
    return forming + rows * columns * pairs_of_passes * size < identity


def _norms_form(gradients: OuterProducts) -> bool:
    """Return whether `squared_norms` forms the gradients, which can then be used again."""
    first = jax.tree.map(lambda array: array[:, :1], gradients)
    return _should_form(first, first)


def _is_lookup(factor: jax.Array) -> bool:
    return factor.ndim == 3


def _add_to_rows(count: int, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Return a table of `count` rows, (count, G, O), to whose `rows` the `values` were added."""
    table = jnp.zeros((count, *values.shape[-2:]), values.dtype).at[rows]
    return table.add(values, mode="drop", wrap_negative_indices=False)


def add(terms: Iterable[Any]) -> Any:
    """Add pytrees of one structure. There must be at least one."""
    return functools.reduce(lambda a, b: jax.tree.map(jnp.add, a, b), terms)
