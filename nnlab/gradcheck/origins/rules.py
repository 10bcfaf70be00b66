"""Judging each derivative rule alone, on the inputs that it really got."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from nnlab.compilation.jaxprs import as_call, bind, equations, shard_map_like
from nnlab.gradcheck.allow import STOP
from nnlab.gradcheck.differences import take_differences
from nnlab.gradcheck.errors import NEEDS_CONCRETE_VALUES, TRACE_ERRORS
from nnlab.gradcheck.function_under_test import FunctionUnderTest
from nnlab.gradcheck.jaxpr.custom_rules import has_rule, rule_body
from nnlab.gradcheck.jaxpr.dtypes import is_float, narrowest_dtype
from nnlab.gradcheck.jaxpr.executables import Executable
from nnlab.gradcheck.jaxpr.intermediates import Calls, record_calls
from nnlab.gradcheck.jaxpr.loops import count_while_loops
from nnlab.gradcheck.jaxpr.sites import Site, caller_of, line_of, name_of
from nnlab.gradcheck.jaxpr.tracing import Settings, TracedFunction, trace
from nnlab.gradcheck.jaxpr.widening import Widening
from nnlab.gradcheck.judge import judge
from nnlab.gradcheck.leaves import real_outputs
from nnlab.gradcheck.numerics import Leaves, as_float64, away_from_zero, eps_of
from nnlab.gradcheck.origins import stop_gradients
from nnlab.gradcheck.origins.origin import Origin, origin_at
from nnlab.gradcheck.rounded_constants import resolution
from nnlab.gradcheck.user_code import UserCode, reverse_mode

# An operation as a function of its perturbed operands and of the others.
_Operation = Callable[[list[Any], list[Any]], list[Any]]

_SCALES = 1.0, -(2.0**14)  # of the cotangent, since a rule that clips it is right for a small one
_JUDGED = 3  # of a rule's suspect calls, this many of the earliest and of the worst are judged
# JAX's rules for these are so simple and so widely used that they are not checked alone.
_PLAIN = {
    "abs", "add", "add_any", "broadcast_in_dim", "clamp", "concatenate", "convert_element_type",
    "copy", "cos", "cumsum", "device_put", "div", "dot_general", "dynamic_slice",
    "dynamic_update_slice", "eq", "exp", "gather", "ge", "gt", "integer_pow", "le", "log",
    "logistic", "lt", "max", "min", "mul", "ne", "neg", "pad", "pvary", "reduce_max", "reduce_min",
    "reduce_sum", "reshape", "reshard", "rev", "select_n", "sign", "sin", "slice", "split", "sqrt",
    "square", "squeeze", "stop_gradient", "sub", "tanh", "transpose",
}  # fmt: skip


def is_custom(site: Site) -> bool:
    """Whether the site calls a function with a custom rule."""
    return has_rule(site[-1])


def is_special(site: Site) -> bool:
    """Whether it is a primitive whose own rule is worth judging, such as a solver or a user's."""
    eqn = site[-1]
    is_plain = eqn.primitive.name in _PLAIN or is_custom(site) or _is_collective(eqn)
    return any(is_float(var.aval) for var in eqn.outvars) and not (is_plain or eqn.effects)


def find(calls: dict[Site, Calls], allow: Collection[str], settings: Settings) -> list[Origin]:
    """An origin for each line with a wrong rule, at the earliest call that is seen to be wrong."""
    found: dict[tuple[Any, ...], Origin] = {}
    for site, own in calls.items():
        if (name_of(site), *line_of(site), caller_of(site)) in found:
            continue
        operation = _isolate(site, own.perturbed)
        suspects = _suspects(site, operation, own, settings)
        judged = (_judge_call(site, operation, own, settings, *each) for each in suspects)
        outer = next(filter(None, judged), None)
        inner = _find_inside(site, own, suspects[0][0], allow, settings) if suspects else []
        for origin in filter(None, (*inner, outer)):
            found.setdefault((origin.name, origin.file, origin.line, origin.caller), origin)
    return list(found.values())


def find_in(
    function: TracedFunction, point: Leaves, allow: Collection[str], with_loops: bool = True
) -> list[Origin]:
    """`find`, for the custom rules of a function that are not allowed."""

    def wanted(site: Site) -> bool:
        if not is_custom(site) or name_of(site) in allow:
            return False
        return with_loops or not count_while_loops(rule_body(site[-1]).jaxpr)

    with function.settings.applied():
        if not any(wanted((eqn,)) for eqn in equations(function.closed.jaxpr)):
            return []
    return find(record_calls(function, point, wanted), allow, function.settings)


def _find_inside(
    site: Site, calls: Calls, number: int, allow: Collection[str], settings: Settings
) -> list[Origin]:
    """The wrong rules and the `stop_gradient`s in the function that a custom rule belongs to.

    A solver's rule differentiates that code, and so inherits its faults.
    """
    if not is_custom(site) or any(outer.primitive.name == "shard_map" for outer in site):
        return []
    moving, fixed = _partition(calls.operands[number], calls.perturbed)
    try:
        with settings.applied():
            inside = _isolate((as_call(site[-1], rule_body(site[-1])),), calls.perturbed)
        function = trace(lambda moving: inside(moving, fixed), moving, settings=settings)
        stops = record_calls(function, moving, lambda s: name_of(s) == STOP and STOP not in allow)
        cuts = stop_gradients.find(function, as_float64(moving), list(stops), [True] * len(moving))
        return [*cuts, *find_in(function, moving, allow)]
    except TRACE_ERRORS:  # code with no forward mode, which is often why a rule was written
        return []


def _judge_call(
    site: Site, operation: _Operation, calls: Calls, settings: Settings, number: int, scale: float
) -> Origin | None:
    moving, fixed = _partition(calls.operands[number], calls.perturbed)

    def scaled(moving: list[Any]) -> Any:
        outputs = [scale * y for y in operation(moving, fixed)]
        return outputs[0] if len(outputs) == 1 else outputs

    code = UserCode(scaled, moving, settings=settings)
    rows = judge(FunctionUnderTest(code))
    if (k := next((k for k, row in enumerate(rows) if row.verdict == "fail"), None)) is None:
        return None
    # A rule that ignores its cotangent can be all but right when that is 1.
    is_faint = scale == 1 and rows[k].error < 1e-6
    if is_faint and (clearer := _judge_call(site, operation, calls, settings, number, _SCALES[1])):
        return clearer
    grounds = [f"with an incoming δ of {scale:g}"] * (scale != 1)
    position = np.flatnonzero(calls.perturbed)[code.parameters.positions[k]]
    argument = position - site[-1].params.get("num_consts", 0)
    if len(calls.perturbed) > 1 and argument >= 0:
        grounds.append(f"for input {argument}")
    reason = (
        f"its rule is wrong on the inputs that it got: {', '.join([*grounds, rows[k].reason])}. "
        f'If that is on purpose, pass allow=["{name_of(site)}"]'
    )
    return origin_at(site, "rule" if is_custom(site) else "operation", calls.steps[number], reason)


def _partition(operands: Sequence[Any], perturbed: Sequence[bool]) -> tuple[list[Any], list[Any]]:
    pairs = list(zip(operands, perturbed, strict=True))
    return [x for x, moves in pairs if moves], [x for x, moves in pairs if not moves]


def _is_collective(eqn: JaxprEqn) -> bool:
    return "axis_name" in eqn.params or eqn.primitive.name.startswith("psum")


def _isolate(site: Site, perturbed: Sequence[bool]) -> _Operation:
    """The operation as a function that can be called outside the program."""
    avals: list[Any] = [atom.aval for atom in site[-1].invars]
    operation: Any = functools.partial(bind, site[-1])
    maps = [outer for outer in site[:-1] if outer.primitive.name == "shard_map"]
    for outer in reversed(maps):
        operation = _on_every_device(operation, outer, avals)

    def typed(value: Any, aval: Any) -> Any:
        if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(value, dtype=aval.dtype)
        value = jnp.asarray(value, aval.dtype)
        if maps or not aval.sharding.mesh.explicit_axes:
            return value
        with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
            return jax.sharding.reshard(value, aval.sharding.spec)

    def isolated(moving: list[Any], fixed: list[Any]) -> list[Any]:
        sources = iter(fixed), iter(moving)
        pairs = zip(perturbed, avals, strict=True)
        return real_outputs(operation(*(typed(next(sources[p]), aval) for p, aval in pairs)))

    return isolated


def _on_every_device(operation: Any, shard_map: JaxprEqn, avals: list[Any]) -> Any:
    """Wrap an operation from inside a `shard_map` in a new one, without which it cannot run.

    The first device gets the inputs, and the others get slightly scaled copies of them. Each
    device's output has its own weight. So a collective that sends data the wrong way shows.
    """
    axes, is_typed = tuple(shard_map.params["newly_manual_axes"]), shard_map.params["check_vma"]

    def body(*operands: Any) -> list[Any]:
        def spread(x: Any, own: tuple[str, ...]) -> Any:
            if own and is_float(x):
                return x * (1 + jax.lax.axis_index(own).astype(x.dtype) / 64)
            return jax.lax.pcast(x, own, to="varying")

        varying = (
            tuple(a for a in axes if not is_typed or a in aval.manual_axis_type.varying)
            for aval in avals
        )
        results = real_outputs(operation(*map(spread, operands, varying)))
        weight = 1 + jax.lax.axis_index(axes)
        return [jax.lax.psum(y / weight.astype(y.dtype), axes) for y in results]

    return shard_map_like(shard_map, body, jax.P(), jax.P())


def _suspects(
    site: Site, operation: _Operation, calls: Calls, settings: Settings
) -> list[tuple[int, float]]:
    """The calls worth judging, each with a scale for the cotangent.

    All calls are run in one compiled loop, which is much quicker than judging each.
    """
    if not (count := len(calls.steps)):
        return []
    stacked = [np.stack(each) for each in zip(*calls.operands, strict=True)]
    moving, fixed = _partition(stacked, calls.perturbed)

    def every_call(moving: list[Any], fixed: list[Any]) -> list[Any]:
        return jax.lax.map(lambda now: operation(*now), (moving, fixed))

    def differentiate(function: Any, moving: list[Any], fixed: list[Any], dys: list[Any]) -> Any:
        return reverse_mode(lambda moving: function(moving, fixed), moving, dys)

    traced = trace(every_call, moving, fixed, settings=settings)
    value, rng = Executable(traced, Widening()), np.random.default_rng(0)
    outputs = as_float64(value(moving, fixed))
    dys = [away_from_zero(rng, y.shape).astype(y.dtype) for y in traced.shapes]
    dtype = narrowest_dtype(value.as_traced.closed.jaxpr)[0]

    def gradient_of(function: TracedFunction) -> Executable:
        both = trace(
            functools.partial(differentiate, function), moving, fixed, dys, settings=settings
        )
        return Executable(both, Widening(eps_of(dtype)), calls=2)

    try:
        claimed = gradient_of(traced)
    except NEEDS_CONCRETE_VALUES:  # the rule calls NumPy, or branches on a value
        return [(number, 1.0) for number in sorted({0, count // 2, count - 1})]
    eps, least = eps_of(value.narrowest[0]), min(resolution(dtype) / 4, 0.01)
    try:
        reference = gradient_of(value.as_traced)(moving, fixed, dys)[1] if is_custom(site) else None
    except TRACE_ERRORS:  # a while loop, a kernel or a callback
        reference = None
    if reference is None:
        misses = _against_differences(value, moving, fixed, dys, eps, max(eps**0.45, least))
    else:
        misses = functools.partial(_errors, jax.device_get(reference), max(eps**0.6, least))

    suspects = []
    for scale in _SCALES:
        again, grads = claimed(moving, fixed, [scale * dy for dy in as_float64(dys)])
        errors = np.maximum(
            misses([np.asarray(grad) / scale for grad in grads]),
            _errors(outputs, max(eps**0.5, least), as_float64(again)),
        )
        flagged = np.flatnonzero(errors > 1)
        worst = flagged[np.argsort(-errors[flagged], kind="stable")]
        chosen = sorted({*flagged[:_JUDGED], *worst[:_JUDGED]})
        suspects += [(int(n), scale) for n in chosen if (n, 1.0) not in suspects]
    return suspects


def _errors(expected: Sequence[Any], unit: float, found: Sequence[Any]) -> np.ndarray:
    """For each call, the worst relative difference, as a multiple of `unit`."""
    errors = []
    for pair in zip(found, expected, strict=True):
        a, b = (np.reshape(each, (len(each), -1)) * np.float64(1) for each in pair)
        miss, size = abs(a - b).max(1, initial=0), np.maximum(abs(a), abs(b)).max(1, initial=0)
        errors.append(np.where(miss == 0, 0, miss / (unit * size)))
    return np.nan_to_num(np.max(errors, 0), nan=2.0)


def _against_differences(
    value: Executable, moving: list[Any], fixed: list[Any], dys: list[Any], eps: float, unit: float
) -> Callable[[list[Any]], np.ndarray]:
    """A function that gives a gradient's `_errors` along one random direction."""
    rng, point = np.random.default_rng(1), [x * np.float64(1) for x in moving]
    direction = [np.maximum(abs(x), 1e-3) * away_from_zero(rng, x.shape) for x in point]

    def dots(first: Sequence[Any], second: Sequence[Any]) -> np.ndarray:
        pairs = zip(first, second, strict=True)
        return np.sum([np.real(a * b).reshape(len(a), -1).sum(1) for a, b in pairs], 0)

    def weighted(t: float) -> np.ndarray:
        moved = [x + t * v for x, v in zip(point, direction, strict=True)]
        return dots(as_float64(value(moved, fixed)), as_float64(dys))

    derivatives = take_differences(weighted, [eps ** (1 / 3)]).central[0]
    return lambda grads: _errors([derivatives], unit, [dots(grads, direction)])
