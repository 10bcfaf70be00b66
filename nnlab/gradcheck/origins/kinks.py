"""Operations on a kink, where JAX's convention gives a smooth function a wrong slope."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnlab.gradcheck.jaxpr.custom_rules import has_rule
from nnlab.gradcheck.jaxpr.intermediates import Calls
from nnlab.gradcheck.jaxpr.sites import Site, name_of
from nnlab.gradcheck.origins.origin import Origin, origin_at

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _repeats(x: np.ndarray, *_: Any) -> int:
    return x.size - len(np.unique(x))


def _zeros(*operands: np.ndarray) -> int:
    return sum(int(np.sum(x == 0)) for x in operands)


# How many elements are on the kink. Only a change in that number counts, so it may be too high.
_TIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("abs", "sign", "sqrt", "pow"), lambda x, *_: x == 0),
    **dict.fromkeys(("max", "min", *COMPARISONS), np.equal),
    **dict.fromkeys(("floor", "ceil", "round"), lambda x: 2 * x == np.round(2 * x)),
    **dict.fromkeys(("reduce_max", "reduce_min", "sort", "top_k", "cummax", "cummin"), _repeats),
    **dict.fromkeys(("argmax", "argmin", "reduce_window_max", "reduce_window_min"), _repeats),
    "clamp": lambda low, x, high: (x == low) | (x == high),
    "rem": lambda x, y: np.fmod(x, y) == 0,
}


def has_kink(site: Site) -> bool:
    """Whether the operation may have a kink. A custom rule is assumed to have one at 0."""
    return site[-1].primitive.name in _TIES or has_rule(site[-1])


def find(here: dict[Site, Calls], beside: dict[Site, Calls]) -> Iterator[Origin]:
    """The operations that are on a kink at the point, `here`, and not at a moved one, `beside`."""
    for site in sorted(
        here,
        key=lambda site: (has_rule(site[-1]), name_of(site) in COMPARISONS),
    ):
        calls, ties, name = here[site], _TIES.get(site[-1].primitive.name, _zeros), name_of(site)
        moved = beside[site].operands if site in beside else []
        for step, before, after in zip(calls.steps, calls.operands, moved, strict=False):
            if np.sum(ties(*before)) > np.sum(ties(*after)):
                what = (
                    "the branch that this tie picks"
                    if name in COMPARISONS
                    else "JAX's convention for it"
                )
                reason = (
                    "its input is exactly on a kink. The whole function is smooth here, but "
                    f"{what} gives another slope; rewrite the line, or give it a custom_jvp"
                )
                yield origin_at(site, "operation", step, reason)
                break
