"""The inputs that chosen operations really get, at every step of every loop."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AbstractMesh, Mesh

from nnlab._support.arrays import key_bits
from nnlab.compilation.jaxprs import equations
from nnlab.gradcheck.jaxpr.custom_rules import has_rule
from nnlab.gradcheck.jaxpr.dtypes import is_float
from nnlab.gradcheck.jaxpr.executables import run_uncached
from nnlab.gradcheck.jaxpr.interpreter import Runs, bind_each, walk
from nnlab.gradcheck.jaxpr.sites import Site
from nnlab.gradcheck.jaxpr.tracing import TracedFunction, trace
from nnlab.gradcheck.leaves import replicate

MOST_BYTES = 1 << 31


@dataclasses.dataclass
class Calls:
    """The inputs of one operation, for each time that it ran.

    Attributes:
        perturbed: For each operand, whether it depends on the parameters.
        steps: For each call, the iteration of the innermost loop, or None outside a loop.
        operands: For each call, the operands. A random key is held as its bits.
        is_complete: False if later calls were dropped for their size.
    """

    perturbed: list[bool]
    steps: list[int | None] = dataclasses.field(default_factory=list)
    operands: list[list[np.ndarray]] = dataclasses.field(default_factory=list)
    is_complete: bool = True


def record_calls(
    function: TracedFunction,
    point: Sequence[Any],
    wanted: Callable[[Site], bool],
    at_step: int | None = None,
) -> dict[Site, Calls]:
    """The calls of each wanted operation that depends on `point`, in the dtypes of the trace.

    The program runs in forward mode, only so that JAX works out which operands are perturbed. No
    custom rule is run for that, so a wrong one, or one for reverse mode alone, does no harm.

    With `at_step`, only the calls in that iteration of the innermost loop are recorded.
    """
    found: dict[Site, Calls] = {}
    room = MOST_BYTES

    def keep(site: Site, perturbed: list[bool], step: Any, operands: list[Any]) -> None:
        nonlocal room
        calls = found.setdefault(site, Calls(perturbed))
        room -= sum(operand.nbytes for operand in operands)
        calls.is_complete &= room > 0
        if calls.is_complete:
            calls.steps.append(int(step) if step >= 0 else None)
            calls.operands.append([np.array(operand) for operand in operands])

    order: dict[Site, None] = {}
    auto_mesh = _auto_mesh(function.closed)

    def handler(site: Site, operands: list[Runs], step: Any) -> list[Runs]:
        values, is_rule = [each[0] for each in operands], has_rule(site[-1])
        if wanted(site) and not any(isinstance(value, jax.Ref) for value in values):
            order[site] = None
            _record(functools.partial(keep, site), step, values, at_step, auto_mesh)
        if not is_rule:
            return bind_each(site, operands)
        results = bind_each(site, jax.lax.stop_gradient(operands))
        return [(_perturb_like(y, values) if _has_tangent(y) else y,) for (y,) in results]

    def run(*point: Any) -> Any:
        return jax.jvp(
            lambda *p: walk(function.closed, [(leaf,) for leaf in p], handler), point, point
        )[0]

    typed = [
        np.asarray(x, aval.dtype) for x, aval in zip(point, function.closed.in_avals, strict=True)
    ]
    run_uncached(trace(run, *typed, settings=function.settings), *typed)
    return {site: _in_order(found[site]) for site in order if site in found}


def _has_tangent(value: Any) -> bool:
    return is_float(jax.typeof(value)) and not isinstance(value, jax.Ref)


def _record(
    keep: Callable[..., None], step: Any, operands: list[Any], at_step: int | None, auto_mesh: Any
) -> None:
    """If an operand is perturbed, call keep(perturbed, step, operands) at one step or at all."""

    def rule(primals: tuple[Any, list[Any]], tangents: tuple[Any, list[Any]]) -> tuple[Any, Any]:
        pairs = zip(primals[1], tangents[1], strict=True)
        perturbed = [_has_tangent(x) and not isinstance(t, SymbolicZero) for x, t in pairs]
        call = functools.partial(jax.debug.callback, functools.partial(keep, perturbed))
        if any(perturbed) and at_step is None:
            call(*_for_host(primals, auto_mesh))
        elif any(perturbed):
            jax.lax.cond(
                primals[0] == at_step, call, lambda *_: None, *_for_host(primals, auto_mesh)
            )
        return (), ()

    hook = jax.custom_jvp(lambda step, operands: ())
    hook.defjvp(rule, symbolic_zeros=True)
    hook(step, operands)


def _auto_mesh(closed: Any) -> Any:
    """A mesh with automatic axes that the program's arrays lie on, if there is one."""
    values = (value for eqn in equations(closed.jaxpr) for value in eqn.params.values())
    settings = (each for v in values for each in (v if isinstance(v, tuple) else [v]))
    shardings = (*(getattr(const, "sharding", None) for const in closed.consts), *settings)
    found = (each.mesh if isinstance(each, jax.NamedSharding) else each for each in shardings)
    meshes = (each for each in found if isinstance(each, Mesh | AbstractMesh))
    return next((mesh for mesh in meshes if mesh.are_all_axes_auto and not mesh.empty), None)


def _for_host(values: Any, auto_mesh: Any) -> Any:
    """The values, replicated. The compiler warns if a callback has to gather a sharded array."""
    values = jax.tree.map(replicate, key_bits(values))
    if auto_mesh is None or jax.sharding.get_abstract_mesh().manual_axes:
        return values
    return jax.lax.with_sharding_constraint(values, jax.NamedSharding(auto_mesh, jax.P()))


def _perturb_like(result: Any, operands: list[Any]) -> Any:
    """`result`, with a tangent exactly if an operand has one."""

    def rule(primals: tuple[Any, list[Any]], tangents: tuple[Any, list[Any]]) -> tuple[Any, Any]:
        perturbed = not all(isinstance(tangent, SymbolicZero) for tangent in tangents[1])
        return primals[0], jnp.zeros_like(primals[0]) if perturbed else tangents[0]

    link = jax.custom_jvp(lambda result, operands: result)
    link.defjvp(rule, symbolic_zeros=True)
    return link(result, list(filter(_has_tangent, operands)))


def _in_order(calls: Calls) -> Calls:
    order = sorted(range(len(calls.steps)), key=lambda i: calls.steps[i] or 0)
    steps, operands = [calls.steps[i] for i in order], [calls.operands[i] for i in order]
    return dataclasses.replace(calls, steps=steps, operands=operands)
