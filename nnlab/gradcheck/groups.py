"""Finite differences for many leaves at once.

Each evaluation runs the whole function, so checking every leaf alone takes time in the square of
their number. A group of leaves is checked as one long vector. That settles each leaf for which the
group's error bound is small enough. A group that does not pass is split, and what remains is left
to be checked leaf by leaf.
"""

from collections.abc import Callable, Iterator

import numpy as np

from nnlab.gradcheck.directional import DifferenceResult, DirectionalDerivatives
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.numerics import Leaves, norm, typical_size

_GROUPS = 4
_MANY_LEAVES, _LARGE = 48, 1 << 18  # with fewer leaves and elements, each leaf is checked alone
_SENSITIVITY = 3e-5  # that a group must give a leaf, which is what one step gives a leaf alone
_SENSITIVITY_IF_LARGE = 3e-3
_MOST_STRETCH = 30.0  # how much further than the others a leaf with a small gradient moves
# The steps to try, as powers of eps. The second is short enough to cross few kinks.
_POWERS = (1 / 3, 0.55)


def check_in_groups(
    function: FunctionUnderTest, gradient: Leaves, is_zero: Callable[[int], bool], directions: int
) -> dict[int, DifferenceResult]:
    """The results, by leaf, for those leaves of `gradient` that pass as part of a group.

    Args:
        function: The function, at the point.
        gradient: The gradient to check.
        is_zero: Whether the gradient by a leaf is zero but for rounding. Such a leaf passes with an
            absolute bound.
        directions: The number of random directions in each group.
    """
    is_large = sum(leaf.size for leaf in function.point) > _LARGE and len(gradient) > _GROUPS
    if len(gradient) < _MANY_LEAVES and not is_large:
        return {}
    sizes = {
        i: size
        for i, (claimed, leaf) in enumerate(zip(gradient, function.point, strict=True))
        if claimed.shape == leaf.shape and (size := norm(claimed) * typical_size(leaf)) < np.inf
    }
    # The rounding of f grows with the number of its terms, and splitting a group cannot reduce it.
    usual = min(_SENSITIVITY * max(1, len(gradient) / 100), _SENSITIVITY_IF_LARGE)
    needed = max(_SENSITIVITY_IF_LARGE if is_large else usual, 1000 * function.floor)

    def check(group: list[int]) -> Iterator[tuple[int, DifferenceResult]]:
        top = sizes[group[-1]]
        stretch = {i: min(top / sizes[i], _MOST_STRETCH) if sizes[i] else 1.0 for i in group}
        units = {i: typical_size(function.point[i]) * stretch[i] for i in group}
        derivatives = _as_one_vector(function, units)
        claimed = np.concatenate([units[i] * gradient[i].ravel() for i in group])
        left, has_passed = set(group), False
        for power in _POWERS:
            whole = derivatives.bound_error(claimed, power, directions)
            if whole.verdict != "pass":
                continue
            has_passed, miss = True, whole.error * norm(claimed) if top else 0.0
            for i in sorted(left):
                size = units[i] * norm(gradient[i])
                result = whole._replace(step=whole.step * units[i], bound=whole.bound / units[i])
                if whole.bound <= needed * size:
                    yield i, result._replace(error=miss / size, sensitivity=whole.bound / size)
                elif size <= whole.bound <= needed * largest and is_zero(i):
                    yield i, result._replace(error=0.0, sensitivity=np.inf, took_one_step=True)
                else:
                    continue
                left.remove(i)
            if not left:
                return
        del derivatives, claimed  # to make room
        if len(left) > 2:
            rest = [i for i in group if i in left]
            is_progress = has_passed and len(rest) < len(group)
            for part in [rest] if is_progress else np.array_split(rest, 2):
                yield from check(list(map(int, part)))

    largest = max(sizes.values(), default=0.0)
    # Leaves whose gradients are alike in size go together.
    groups = np.array_split(sorted(sizes, key=sizes.__getitem__), _GROUPS)
    return {i: result for group in groups if len(group) for i, result in check(group.tolist())}


def _as_one_vector(function: FunctionUnderTest, units: dict[int, float]) -> DirectionalDerivatives:
    """Differences by a vector of zeros, which moves each of the leaves in its own unit."""
    point, move = function.point, function.runner.moving(function.point)
    ends = np.cumsum([point[i].size for i in units])

    def evaluate(steps: np.ndarray) -> list[np.ndarray]:
        moved = {}
        for (i, unit), step in zip(units.items(), np.split(steps, ends[:-1]), strict=True):
            step *= unit  # `steps` is a temporary, and a large model has no room for another
            step += point[i].ravel()
            moved[i] = step.reshape(point[i].shape)
        return move(moved)

    return function.derivatives(evaluate, np.zeros(ends[-1]))
