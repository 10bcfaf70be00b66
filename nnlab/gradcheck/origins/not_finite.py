"""The operation that bore the NaN or infinity in a gradient."""

import re
from typing import Any, Literal

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from nnlab.gradcheck.origins.origin import Origin, Traced
from nnlab.tracing import programs
from nnlab.tracing.jaxprs import WITH_RULE, equations
from nnlab.tracing.sites import Site, name_of, own_line
from nnlab.tracing.trail import Link, first_spoilt, trail
from nnlab.tracing.walk import Lanes, as_it_is, walk

_TAG = "nnlab_site_"
_ROOTS = ("sqrt", "rsqrt", "cbrt", "pow")
_DECOMPOSITIONS = ("eigh", "eig", "svd")
_POLES = ("log1p", "atanh", "lgamma", "digamma", "erf_inv", "tan", "zeta", "triangular_solve")
_CLOSED = ("shard_map", "while", "custom_linear_solve", "pure_callback", "io_callback")


def find(function: Traced, what: Literal["value", "reverse", "forward"]) -> Origin | None:
    """The origin of the first element that is not finite in the value, or in a mode's gradient."""
    sites: list[Site] = []

    def tagged(site: Site, operands: list[Lanes], step: Any) -> list[Lanes]:
        """The tag goes on to every operation of the derivative too."""
        sites.append(site)
        with jax.named_scope(f"{_TAG}{len(sites) - 1}"):
            return as_it_is(site, operands)

    def f(*point: Any) -> list[Any]:
        return [y for (y,) in walk(function.closed, [(leaf,) for leaf in point], tagged)]

    def gradient(point: tuple[Any, ...], seeds: list[Any]) -> Any:
        if what == "value":
            return f(*point), []
        if what == "forward":
            return jax.jvp(f, point, tuple(seeds))[::-1]
        outputs, pull_back = jax.vjp(f, *point)
        return pull_back(seeds), outputs

    # The seeds are arguments, or the compiler could fold a NaN away.
    seeds = list(map(np.ones_like, function.point)) if what == "forward" else function.weights()
    closed, (grads, _) = jax.make_jaxpr(gradient, return_shape=True)(tuple(function.point), seeds)
    inputs = [*function.point, *seeds]
    results = programs.run_as_it_is(jaxpr_as_fun(closed), *inputs)
    if (start := first_spoilt(results[: len(grads)])) is None:
        return None
    links = trail(closed, inputs, start)
    if not links:
        return None
    birth = _birth(links)
    # A shard_map has no tag of its own, but what is inside it has.
    inside = (e for body in jaxprs_in_params(birth.site[-1].params) for e in equations(body))
    tags = (
        re.findall(rf"{_TAG}(\d+)", str(e.source_info.name_stack))
        for e in (*birth.site[::-1], *inside)
    )
    source = next((sites[int(found[-1])] for found in tags if found), birth.site)
    if birth.site[-1].primitive.name == "shard_map":
        source = source[: 1 + [e.primitive.name for e in source].index("shard_map")]
    if source[-1].primitive in WITH_RULE and own_line(birth.site):  # a line in the rule's own code
        source = birth.site
    name = name_of(source)
    has_branches = any(s[-1].primitive.name == "select_n" and own_line(s[-2:]) for s in sites)
    is_discarded = (
        what == "reverse" and has_branches and first_spoilt(results[len(grads) :]) is None
    )
    reason = _what(birth, name) + _remedy(birth, name, is_discarded and _meets_zero(links))
    return Origin.at(source, "not finite", birth.step, reason)


def _birth(links: list[Link]) -> Link:
    """The trail's end. If that is an infinity that was given, where it first made a NaN."""
    if links[-1].followed is None:
        return links[-1]
    for link in reversed(links):
        if np.isnan(link.result[link.element]) and len(link.operands) > 1:
            return link
    return links[-1]


def _inputs(link: Link) -> list[float]:
    """The operands at the spoilt element, for an operation that goes element by element."""
    arrays = [x for x in link.operands if jax.numpy.issubdtype(jax.typeof(x).dtype, np.number)]
    try:
        return [np.broadcast_to(x, link.result.shape)[link.element].item() for x in arrays]
    except ValueError:
        return []


def _meets_zero(links: list[Link]) -> bool:
    """Whether it is a δ of exactly 0 that carries the NaN on, as `where` gives a dropped branch."""
    products = (link for link in links if link.site[-1].primitive.name in ("mul", "div"))
    return any(
        _inputs(link)[:1] == [0] or (link.followed is not None and 0 in _inputs(link))
        for link in products
    )


def _what(birth: Link, name: str) -> str:
    operation, result = birth.site[-1].primitive.name, birth.result[birth.element]
    if operation in _CLOSED:
        return f"{result} comes out of this {operation}, which could not be entered"
    inputs = ", ".join(f"{x:.6g}" for x in _inputs(birth)) or "..."
    where = "" if operation == name else "in its derivative or its inner workings, "
    element = f" at element {list(birth.element)}" if birth.element else ""
    return f"{where}{operation}({inputs}) is {result} in {birth.result.dtype}{element}"


def _remedy(birth: Link, name: str, is_discarded: bool) -> str:
    inputs, operation = _inputs(birth), birth.site[-1].primitive.name
    is_finite = birth.followed is None and np.isfinite(inputs).all()
    overflows = (
        is_finite
        and operation not in _CLOSED
        and np.isinf(birth.result[birth.element])
        and 0 not in inputs
    )
    remedies = []
    if name in _DECOMPOSITIONS:
        remedies.append(
            "Repeated eigenvalues or singular values leave their vectors without a derivative: "
            "use the values alone, or perturb the matrix"
        )
    elif is_discarded:
        remedies.append(
            "If this is in an unselected branch of `where`, that branch still gets a δ of 0, and "
            "0 × NaN is NaN: give it a safe input with a second `where`"
        )
    if name in _ROOTS and 0 in inputs:
        remedies.append(
            "A norm or a root has an infinite slope at 0: work with the square, or add a small "
            "constant under the root"
        )
    elif overflows and operation not in _POLES:
        remedies.append(
            "That is an overflow: rescale, or use a stable form such as jax.nn.softplus or "
            "jax.nn.logsumexp"
        )
    elif not is_finite:
        remedies.append("The value came in with an argument or a constant")
    return "".join(f". {remedy}" for remedy in remedies)
