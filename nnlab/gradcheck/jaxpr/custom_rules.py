"""Recognising custom derivative rules in a jaxpr, and removing them.

JAX has two encodings of a `custom_vjp` or `custom_jvp`: a primitive of its own, and a
"hijax" primitive that holds an object. This module is the only one that knows both.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, primitives

from nnlab.compilation.jaxprs import as_call, rewrite

# By primitive, the parameter that holds the code under the rule.
_BODIES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "linear_call": "callee",
}
# These only matter to a later transformation, and otherwise just call the named parameter.
_WRAPPERS = {"custom_vmap_call": "call", "remat_opt": "fwd_jaxpr"}
_HIJAX = "call_hi_primitive"
# The names under which JAX's parameters, objects and closures hold a user's rule.
_HOLDERS = (
    *("bwd", "rule", "jvps", "jvp", "jvp_rule", "jvp_fun", "jvp_jaxpr_fun"),
    *("transpose_thunk", "fun_transpose"),
    *("f", "fn", "fun", "_prim"),
)
_JAXS_WRAPPERS = ("jax._src.custom_derivatives", "jax._src.hijax", "jax._src.interpreters")


def has_rule(eqn: JaxprEqn) -> bool:
    """Whether the equation calls a function that has a custom derivative rule."""
    return eqn.primitive.name in _BODIES or eqn.primitive.name == _HIJAX


def is_named(eqn: JaxprEqn) -> bool:
    """Whether it calls a function that has a custom rule for its derivative or for `vmap`."""
    return has_rule(eqn) or eqn.primitive.name == "custom_vmap_call"


def overrides_derivative(eqn: JaxprEqn) -> bool:
    """Whether it has a custom rule or is a `stop_gradient`."""
    return has_rule(eqn) or eqn.primitive is primitives.stop_gradient_p


def rule_body(eqn: JaxprEqn) -> Any:
    """The closed jaxpr of the function that the rule belongs to."""
    if eqn.primitive.name != _HIJAX:
        return expand_checkpoints(eqn.params[_BODIES[eqn.primitive.name]])
    return _expand(eqn)


def rule_name(eqn: JaxprEqn) -> str:
    """The name of the function that the rule belongs to."""
    if eqn.primitive.name != _HIJAX:
        return eqn.params[(_BODIES | _WRAPPERS)[eqn.primitive.name]].jaxpr.debug_info.func_name
    held = eqn.params["_prim"]
    return held.traced.fun_name if hasattr(held, "traced") else type(held).__name__


def rule_definition(eqn: JaxprEqn) -> tuple[str, int] | None:
    """The file and the line where the backward or jvp function is defined, if it can be found."""
    function = next(_rule_functions(eqn.params, seen={}), None)
    if function is None:
        return None
    code = function.__code__
    return getattr(function, "defined_at", (code.co_filename, code.co_firstlineno))


def remove_rules(jaxpr: Any) -> Any:
    """The jaxpr, closed or not, with each rule and `stop_gradient` replaced by the code under it.

    It computes the same values, and JAX's autodiff of it runs no custom rule.
    """

    def change(eqn: JaxprEqn) -> JaxprEqn:
        name = eqn.primitive.name
        if name == _HIJAX:
            return as_call(eqn, remove_rules(_expand(eqn)))
        if body := _BODIES.get(name) or _WRAPPERS.get(name):
            return as_call(eqn, eqn.params[body])
        return eqn.replace(primitive=primitives.copy_p) if overrides_derivative(eqn) else eqn

    return rewrite(jaxpr, change)


def expand_checkpoints(jaxpr: Any) -> Any:
    """The jaxpr with a plain call for each hijax `jax.checkpoint`, which hides what it holds."""

    def change(eqn: JaxprEqn) -> JaxprEqn:
        is_checkpoint = "Remat" in type(eqn.params.get("_prim")).__name__
        return as_call(eqn, _expand(eqn)) if is_checkpoint and eqn.primitive.name == _HIJAX else eqn

    return rewrite(jaxpr, change)


def _expand(eqn: JaxprEqn) -> Any:
    held = eqn.params["_prim"]

    def body(*operands: Any) -> list[Any]:
        return jax.tree.leaves(held.expand(*held.in_tree.unflatten(operands)))

    return expand_checkpoints(jax.make_jaxpr(body)(*(atom.aval for atom in eqn.invars)))


def _rule_functions(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The users' functions that can be reached from `value` through JAX's wrappers."""
    if value is None or id(value) in seen:
        return
    seen[id(value)] = value
    if inspect.isfunction(value):
        if not value.__globals__.get("__name__", "").startswith(_JAXS_WRAPPERS):
            yield inspect.unwrap(value)
            return
        value = inspect.getclosurevars(value).nonlocals
    held: list[Any]
    if inspect.ismethod(value):
        held = [value.__func__]
    elif isinstance(value, functools.partial):
        held = [value.func]
    elif isinstance(value, tuple | list):
        held = list(value)
    elif isinstance(value, dict):
        held = [value.get(name) for name in _HOLDERS]
    else:
        held = [getattr(value, name, None) for name in _HOLDERS]
    for each in held:
        yield from _rule_functions(each, seen)
