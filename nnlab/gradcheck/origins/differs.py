"""Finding the operation at which a function begins to differ from its reference.

Both programs are run, and every value that depends on the parameters is kept. A value is shared if
the other program has one with the same elements, in any order. The search goes back from the wrong
output through the values that are not shared.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from nnlab.compilation.jaxprs import bind, interpret
from nnlab.gradcheck.jaxpr.dtypes import is_float
from nnlab.gradcheck.jaxpr.executables import Executable
from nnlab.gradcheck.jaxpr.intermediates import MOST_BYTES
from nnlab.gradcheck.jaxpr.interpreter import CALLS, loop_of
from nnlab.gradcheck.jaxpr.sites import Site, fill_missing_lines
from nnlab.gradcheck.jaxpr.tracing import TracedFunction, trace
from nnlab.gradcheck.jaxpr.widening import Widening
from nnlab.gradcheck.numerics import Leaves, is_fill, norm, relative_error
from nnlab.gradcheck.origins.origin import Origin, origin_at

_MOST_UNROLLED = 128  # steps of a scan; a longer one counts as one operation
# These only rearrange or repeat their operand's elements.
_LAYOUT = {
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "copy", "reshard", "device_put"),
    "sharding_constraint",
}


class _Node(NamedTuple):
    """One result of one operation. `inputs` are the positions of the nodes that it is made from."""

    site: Site
    step: int | None
    inputs: list[int]
    depth: int


@dataclasses.dataclass
class _Graph:
    """The values that a program computes from its parameters, which are the first nodes.

    `values` has an entry for each node, and then one for each output.
    """

    nodes: list[_Node] = dataclasses.field(default_factory=list)
    values: list[Any] = dataclasses.field(default_factory=list)
    outputs: list[int | None] = dataclasses.field(default_factory=list)

    def add(self, site: Site, step: int | None, inputs: list[int], value: Any) -> tuple[Any, int]:
        depth = 1 + max((self.nodes[i].depth for i in inputs), default=0)
        self.nodes.append(_Node(site, step, inputs, depth))
        is_comparable = is_float(jax.typeof(value)) and not isinstance(value, jax.Ref)
        is_layout = bool(site) and site[-1].primitive.name in _LAYOUT
        self.values.append(value if is_comparable and not is_layout else None)
        return value, len(self.nodes) - 1


def find(
    f: TracedFunction, reference: TracedFunction, point: Leaves
) -> tuple[list[Origin], list[str]]:
    """The origin of the difference between the outputs, and notes if it cannot be searched for."""
    programs = [_GraphProgram(function) for function in (f, reference)]
    if max(program.bytes for program in programs) > MOST_BYTES:
        return [], [f"No origin: the values take over {MOST_BYTES >> 30} GiB; use smaller inputs."]
    rounded, wide = ([each.run(point, w) for each in programs] for w in (None, Widening()))
    # In float64 a small difference stands out, unless the difference is in the rounding itself.
    is_rounding = _worst_output(*wide)[0] < _worst_output(*rounded)[0] / 4
    ours, theirs = rounded if is_rounding else wide
    error, output = _worst_output(ours, theirs)
    if output is None or not error:
        return [], []
    is_shared = _matcher(ours, theirs, error / (4 if is_rounding else 10))

    if is_shared(output):
        reason = "its result has the elements of the reference's output, but in another order"
        site, step = ours.nodes[output].site, ours.nodes[output].step
        return ([origin_at(site, "differs", step, reason)] if site else []), []
    seen, waiting, first = {output}, [output], []
    while waiting:
        position = waiting.pop()
        unshared = [i for i in ours.nodes[position].inputs if not is_shared(i)]
        first += [position] * (not unshared)
        waiting += set(unshared) - seen
        seen.update(unshared)
    node = ours.nodes[max(first, key=lambda i: (ours.nodes[i].depth, -i))]
    if not node.site:
        return [], []
    how = "is rounded further from" if is_rounding else "is not among"
    reason = f"its inputs are values that the reference computes too, but its result {how} them"
    return [origin_at(node.site, "differs", node.step, reason)], []


class _GraphProgram:
    """A function that returns every value in its graph."""

    def __init__(self, function: TracedFunction) -> None:
        closed, graph = fill_missing_lines(Executable(function).as_traced.closed), _Graph()

        def every_value(point: list[Any]) -> list[Any]:
            outputs = _run(graph, (), None, closed, [graph.add((), None, [], x) for x in point])
            graph.outputs = [position for _, position in outputs]
            return [*graph.values, *(value for value, _ in outputs)]

        self._graph = graph
        self._traced = trace(every_value, list(closed.in_avals), settings=function.settings)
        self.bytes = 8 * sum(aval.size for aval in self._traced.closed.out_avals)

    def run(self, point: Leaves, widening: Widening | None) -> _Graph:
        values = Executable(self._traced, widening, calls=1)(point)
        return dataclasses.replace(self._graph, values=values)


def _run(
    graph: _Graph, site: Site, step: int | None, closed: Any, inputs: Sequence[Any]
) -> list[tuple[Any, int | None]]:
    """Interpret a jaxpr on (value, node) pairs. A value that is a constant has no node."""

    def apply(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        here, name = (*site, eqn), eqn.primitive.name
        sources = [position for _, position in operands if position is not None]
        if name in CALLS:
            return _run(graph, here, step, eqn.params[CALLS[name]], operands)
        if name == "scan" and sources and 0 < eqn.params["length"] <= _MOST_UNROLLED:
            return _unroll(graph, here, operands)
        results = bind(eqn, *(value for value, _ in operands))
        if not sources:
            return [(result, None) for result in results]
        return [graph.add(here, step, sources, result) for result in results]

    consts = [(const, None) for const in getattr(closed, "consts", ())]
    jaxpr = getattr(closed, "jaxpr", closed)
    return interpret(jaxpr, [*consts, *inputs], apply, lambda atom, _: (atom.val, None))


def _unroll(graph: _Graph, site: Site, operands: list[Any]) -> list[Any]:
    loop, params = loop_of(site[-1]), site[-1].params
    carry, ys, steps = operands[loop.carry], {}, range(params["length"])
    for step in reversed(steps) if params["reverse"] else steps:
        xs = [(jnp.asarray(x)[step], position) for x, position in operands[loop.xs]]
        results = _run(graph, site, step, loop.body, [*operands[loop.consts], *carry, *xs])
        carry, ys[step] = results[: loop.carries], results[loop.carries :]

    def stack(rows: Sequence[Any]) -> Any:
        value, sources = jnp.stack([y for y, _ in rows]), [p for _, p in rows if p is not None]
        return graph.add(site, None, sources, value) if sources else (value, None)

    return [*carry, *map(stack, zip(*(ys[step] for step in steps), strict=True))]


def _elements(value: Any) -> np.ndarray:
    """A value's elements, sorted, with 0 for a mask's fill. A complex one gives both its parts."""
    array = np.asarray(value)
    parts = [array.real, array.imag] if np.iscomplexobj(array) else array
    elements = np.nan_to_num(np.asarray(parts, np.float64), posinf=0, neginf=0)
    return np.sort(np.where(is_fill(elements), 0, elements), axis=None)


def _worst_output(ours: _Graph, theirs: _Graph) -> tuple[float, int | None]:
    """The largest relative difference between corresponding outputs, and that output's node."""
    found: list[tuple[float, int | None]] = [(0.0, None)]
    for k, position in enumerate(ours.outputs, -len(ours.outputs)):
        first, second = (np.asarray(graph.values[k], np.float64) for graph in (ours, theirs))
        counts = np.isfinite(first) & np.isfinite(second) & ~is_fill(second)
        found.append((relative_error(first[counts], second[counts]), position))
    return max(found, key=lambda pair: pair[0])


def _matcher(ours: _Graph, theirs: _Graph, tolerance: float) -> Any:
    """A function that says whether one of our nodes has a counterpart among theirs."""
    by_size = collections.defaultdict(list)
    for value in (value for value in theirs.values if value is not None):
        by_size[value.size].append(value)
    norms = functools.cache(lambda size: [norm(_elements(value)) for value in by_size[size]])

    @functools.cache
    def is_shared(position: int) -> bool:
        node, value = ours.nodes[position], ours.values[position]
        if not node.site:
            return True
        # A mask, an index or a rearrangement counts as shared if its inputs are.
        if value is None:
            return all(map(is_shared, node.inputs))
        own = _elements(value)
        size = norm(own)
        return any(
            abs(size - other_size) <= tolerance * size
            and own.size == (elements := _elements(other)).size
            and relative_error(own, elements) <= tolerance
            for other, other_size in zip(by_size[value.size], norms(value.size), strict=True)
        )

    return is_shared
