"""Which of a program's primitives the checker knows. It trusts no other."""

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params, primitives

from nnlab.compilation.jaxprs import bind, equations
from nnlab.gradcheck.jaxpr.custom_rules import has_rule
from nnlab.gradcheck.jaxpr.dtypes import float_variables

_EXPORTED = {
    value
    for module in (primitives, jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
}
# JAX's own as well, though it exports no object for them.
_NOT_EXPORTED = {
    *("shard_map", "reshard", "layout_constraint", "pvary", "pbroadcast", "psum_invariant"),
    *("all_gather_invariant", "reduce_scatter"),
    *("new_ref", "empty_ref", "free_ref", "freeze", "addupdate", "run_state"),
    *("pallas_call", "masked_load", "masked_swap", "broadcast_to", "run_scoped", "reciprocal"),
    *("empty", "zeros_like", "geqrf", "geqp3", "ragged_dot_general", "debug_callback"),
    "debug_print",
}
OPAQUE = ("pallas_call", "pure_callback", "io_callback", "ffi_call")  # kernels and callbacks


def is_known(eqn: JaxprEqn) -> bool:
    """Whether it is one of JAX's ordinary primitives, or else touches no floats."""
    if eqn.primitive in _EXPORTED or eqn.primitive.name in _NOT_EXPORTED:
        return True
    return not float_variables([*eqn.invars, *eqn.outvars])


def has_trusted_derivative(eqn: JaxprEqn) -> bool:
    """Whether JAX derives its derivative from the code, with no rule that a user could supply.

    A linear solve takes its transpose from the user, and a `shard_map` with `check_vma=False`
    takes the user's word for which outputs are the same on every device.
    """
    if eqn.primitive is primitives.linear_solve_p or eqn.primitive.name == "pallas_call":
        return False
    if eqn.primitive.name == "shard_map":
        return eqn.params["check_vma"]
    return is_known(eqn) or not (float_variables(eqn.invars) and float_variables(eqn.outvars))


def lacks_a_rule(jaxpr: Jaxpr) -> bool:
    """Whether it has a kernel, a callback or a while loop that is under no custom rule."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in (*OPAQUE, "while"):
            return True
        if not has_rule(eqn) and any(map(lacks_a_rule, jaxprs_in_params(eqn.params))):
            return True
    return False


def hides_a_loop(jaxpr: Jaxpr) -> bool:
    """Whether an unknown primitive, such as a library's linear solver, compiles to a loop."""

    def has_loop(eqn: JaxprEqn) -> bool:
        try:
            lowered = jax.jit(lambda *a: bind(eqn, *a)).lower(*(a.aval for a in eqn.invars))
        except (NameError, ValueError, TypeError):  # a collective, outside its shard_map
            return False
        return "stablehlo.while" in lowered.as_text()

    unknown = (e for e in equations(jaxpr) if not is_known(e) and not has_trusted_derivative(e))
    return any(map(has_loop, unknown))
