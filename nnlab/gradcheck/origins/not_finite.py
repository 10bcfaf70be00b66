"""Finding the operation that produced the NaN or infinity in a value or a gradient."""

import re
from typing import Any, Literal

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from nnlab.compilation import programs
from nnlab.gradcheck.jaxpr import nan_provenance
from nnlab.gradcheck.jaxpr.custom_rules import has_rule
from nnlab.gradcheck.jaxpr.executables import Executable
from nnlab.gradcheck.jaxpr.intermediates import record_calls
from nnlab.gradcheck.jaxpr.interpreter import Runs, bind_each, walk
from nnlab.gradcheck.jaxpr.nan_provenance import Link, first_non_finite
from nnlab.gradcheck.jaxpr.primitives import OPAQUE
from nnlab.gradcheck.jaxpr.sites import Site, name_of, own_line
from nnlab.gradcheck.jaxpr.tracing import TracedFunction, trace
from nnlab.gradcheck.jaxpr.widening import Widening
from nnlab.gradcheck.numerics import Leaves, random_weights
from nnlab.gradcheck.origins import remedies
from nnlab.gradcheck.origins.origin import Origin, origin_at
from nnlab.gradcheck.user_code import reverse_mode

_TAG = "nnlab_site_"
# These may keep their operands' shape, though they do not go element by element.
_MIXING = ("dot_general", "conv_general_dilated", "cumsum", "cumprod", "cumlogsumexp", "fft")


def find(
    function: TracedFunction,
    point: Leaves,
    what: Literal["value", "reverse", "forward"],
    widening: Widening | None = None,
) -> Origin | None:
    """The origin of the first element that is not finite, in the value or in a mode's derivative.

    The program runs in the dtypes of its trace, or in float64 if `widening` is given.
    """
    sites: list[Site] = []

    def tag(site: Site, operands: list[Runs], step: Any) -> list[Runs]:
        """Run the operation in a numbered scope, which JAX gives to its derivative too."""
        sites.append(site)
        with jax.named_scope(f"{_TAG}{len(sites) - 1}"):
            return bind_each(site, operands)

    def f(point: list[Any]) -> list[Any]:
        return [y for (y,) in walk(function.closed, [(leaf,) for leaf in point], tag)]

    def searched_and_outputs(point: list[Any], seeds: list[Any]) -> Any:
        if what == "value":
            return f(point), []
        if what == "forward":
            return jax.jvp(f, (point,), (seeds,))[::-1]
        return reverse_mode(f, point, seeds)[::-1]

    # The seeds are arguments, or the compiler could fold a NaN away.
    avals, seeds = function.closed.in_avals, list[Any]()
    if what == "forward":
        seeds = [np.ones(aval.shape, aval.dtype) for aval in avals]
    elif what == "reverse":
        seeds = random_weights(function.closed.out_avals)
    program = Executable(
        trace(searched_and_outputs, list(avals), seeds, settings=function.settings), widening
    )
    searched, outputs = program(point, seeds)
    if first_non_finite(searched) is None:
        return None
    if not (links := _follow(program, [*point, *seeds])):
        return None
    is_value_finite = what == "reverse" and not first_non_finite(outputs)
    return _describe(function, point, links, sites, is_value_finite)


def _follow(program: Executable, arguments: list[Any]) -> list[Link]:
    function = program.function
    with function.settings.applied(), jax.set_mesh(None):
        closed, inputs = nan_provenance.simplify(function.closed), program.typed(arguments)
        start = first_non_finite(programs.call_compiled(jaxpr_as_fun(closed), *inputs))
        return nan_provenance.follow_back(closed, inputs, start) if start else []


def _describe(
    function: TracedFunction,
    point: Leaves,
    links: list[Link],
    sites: list[Site],
    is_value_finite: bool,
) -> Origin:
    """Name the user's operation in which, or in whose derivative, the links begin."""
    first = _first_link(links)
    stacks = [str(eqn.source_info.name_stack) for eqn in reversed(first.site)]
    tags = (re.findall(rf"{_TAG}(\d+)", stack) for stack in stacks)
    source = next((sites[int(found[-1])] for found in tags if found), first.site)
    if any("jvp(" in str(eqn.source_info.name_stack) for eqn in source):
        # The function takes a gradient itself. A derivative has the traceback of its operation.
        traceback = source[-1].source_info.traceback
        source = next((s for s in sites if s[-1].source_info.traceback is traceback), source)
    has_own_code = has_rule(source[-1]) or name_of(source) == "custom_linear_solve"
    solver = name_of(source) if name_of(source) in remedies.MATRICES else None
    if has_own_code and own_line(first.site):  # a line in the rule's or the solver's own code
        source = first.site
    name, operation = name_of(source), first.site[-1].primitive.name
    result, inputs = first.result[first.element], _inputs(first)
    element = f" at element {list(first.element)}" if first.element else ""
    text = f"{_call(operation, inputs)} is {result} in {first.result.dtype}{element}"
    got = inputs if operation == name else _users_inputs(function, point, source, first)
    if operation in OPAQUE:
        text = f"{result} comes out of this {operation}, which could not be entered"
    elif operation != name:
        text = f"in the derivative of {_call(name, got)}, {text}" if got else f"inside it, {text}"

    # The function may take a gradient itself, as a training step does.
    in_backward = ("transpose(" in str(site[-1].source_info.name_stack) for site in sites)
    has_branches = any(s[-1].primitive.name == "select_n" and own_line(s[-2:]) for s in sites)
    is_discarded = has_branches and (is_value_finite or any(in_backward)) and _meets_zero(links)
    advice = [remedies.UNSELECTED] * is_discarded
    if first.followed is not None:
        advice += [remedies.for_given(operation, inputs)]
    elif operation not in OPAQUE:
        known = remedies.for_operation(name, got, operation, inputs, result)
        advice += filter(None, [known or (solver and remedies.MATRICES[solver])])
    return origin_at(source, "not finite", first.step, ". ".join([text, *advice]))


def _call(name: str, inputs: list[Any]) -> str:
    return f"{name}({', '.join(f'{x:.6g}' for x in inputs) or '...'})"


def _first_link(links: list[Link]) -> Link:
    """The link where the NaN or infinity arose, or where an infinite input first made a NaN."""
    if links[-1].followed is None:
        return links[-1]
    for link in reversed(links):
        if np.isnan(link.result[link.element]) and len(link.operands) > 1:
            return link
    return links[-1]


def _inputs(link: Link) -> list[Any]:
    return _at_element(link.site, link.operands, link)


def _users_inputs(function: TracedFunction, point: Leaves, source: Site, first: Link) -> list[Any]:
    """What the user's operation got, if the NaN arose in its derivative."""
    if has_rule(source[-1]) or not _inputs(first):
        return []
    calls = record_calls(function, point, lambda site: site == source, first.step).get(source)
    is_unique = calls is not None and len(calls.operands) == 1
    return _at_element(source, calls.operands[0], first) if calls and is_unique else []


def _at_element(site: Site, operands: list[Any], link: Link) -> list[Any]:
    """The operands at the non-finite element, for an operation that goes element by element."""
    if site[-1].primitive.name in (*_MIXING, *OPAQUE, *remedies.MATRICES):
        return []
    arrays = [x for x in operands if jax.numpy.issubdtype(jax.typeof(x).dtype, np.number)]
    try:
        return [np.broadcast_to(x, link.result.shape)[link.element].item() for x in arrays]
    except ValueError:
        return []


def _meets_zero(links: list[Link]) -> bool:
    """Whether the NaN passes through a product with 0, the δ of a branch that `where` drops."""
    products = (link for link in links if link.site[-1].primitive.name in ("mul", "div"))
    return any(
        _inputs(link)[:1] == [0] or (link.followed is not None and 0 in _inputs(link))
        for link in products
    )
