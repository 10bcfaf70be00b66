"""The user's function and its gradient, as functions of a flat list of real arrays."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnlab.gradcheck.jaxpr.tracing import Settings, TracedFunction, trace
from nnlab.gradcheck.leaves import Parameters, output_labels, parts_of, real_outputs

_SEVERAL = "To check f(a, b), write check_grad(lambda p: f(*p), (a, b))"


class UserCode:
    """What the user passed to a check. Create it outside `full_precision`.

    Args:
        f: A function of `params`.
        params: Any pytree.
        grad: The gradient as a function of `params`, if it is not JAX's.
        vjp: Instead of `grad`, a function of `params` and the list of the outputs' cotangents.
        settings: The JAX settings to trace under; by default the current ones.

    Attributes:
        labels: The path and the part of each output, once f has run.
        other_outputs: The paths of the outputs that hold no floats.
        by_jax: Whether the gradient to check is JAX's.
        has_aux: Whether `f` wraps a user's function that returns (value, aux).
        keeps_float64: Whether f is traced with x64 on, whatever the settings.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        params: Any,
        grad: Callable[..., Any] | None = None,
        *,
        vjp: Callable[..., Any] | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.f, self.grad, self.vjp, self.parameters = f, grad, vjp, Parameters(params)
        self.settings = settings or Settings.current()
        self.labels: list[tuple[str, str]] = []
        self.other_outputs: list[str] = []
        self.by_jax, self.has_aux = grad is None and vjp is None, False
        self.keeps_float64 = self.parameters.are_float64()

    def with_function(self, f: Callable[..., Any], settings: Settings) -> "UserCode":
        """The same parameters and gradient with another function, traced under `settings`."""
        other = copy.copy(self)
        other.f, other.settings = f, settings
        return other

    def outputs(self, arguments: Sequence[Any]) -> list[Any]:
        """The value of f."""
        result = self.f(self.parameters.rebuild(arguments))
        self.labels = output_labels(result)
        leaves = jax.tree.leaves_with_path(result)
        self.other_outputs = [jax.tree_util.keystr(p) for p, y in leaves if not parts_of(y)]
        return real_outputs(result)

    def own_gradient(self, arguments: Sequence[Any], cotangents: list[Any]) -> list[Any]:
        """What the user's `grad` or `vjp` returns."""
        params = self.parameters.rebuild(arguments)
        found = self.grad(params) if self.grad else self.vjp and self.vjp(params, cotangents)
        return self.parameters.gradient_leaves(found)

    def trace(self) -> TracedFunction:
        """Trace f at the dtypes given. If all are float64, that needs x64 whatever the settings."""
        if self.keeps_float64 and not self.settings.x64:
            try:
                return self._trace(self.settings._replace(x64=True))
            except (TypeError, ValueError) as error:
                if isinstance(error, jax.errors.JAXTypeError):
                    raise
            # The function only runs in float32, to which JAX lowers its arguments without x64.
        return self._trace(self.settings)

    def _trace(self, settings: Settings) -> TracedFunction:
        with settings.applied():
            return trace(self.outputs, self.parameters.abstract(), settings=settings)


def user_code(
    f: Callable[..., Any], params: Any, grad: Callable[..., Any] | None, has_aux: bool = False
) -> UserCode:
    """The arguments of a public check as `UserCode`, or a ValueError that says what is wrong."""
    check_function("f", f)
    if grad is not None:
        check_function("grad", grad)
    if has_aux:
        f, grad = _without_aux(f), grad and _gradient_without_aux(grad, params)
    code = UserCode(f, params, grad)
    code.has_aux = has_aux
    return code


def reverse_mode(
    function: Callable[[Any], list[Any]], arguments: list[Any], cotangents: list[Any]
) -> tuple[list[Any], list[Any]]:
    """The outputs of a function of a list of arrays, and the gradient of Σ cotangents · outputs."""
    outputs, pull_back = jax.vjp(function, arguments)

    def typed(cotangent: Any, output: Any) -> Any:
        """On a mesh with explicit axes, the mesh is part of the type."""
        return jnp.zeros_like(output) + jnp.asarray(cotangent, output.dtype)

    return outputs, pull_back(list(map(typed, cotangents, outputs)))[0]


def forward_mode(
    function: Callable[[Any], list[Any]], arguments: list[Any], cotangents: list[Any]
) -> tuple[list[Any], list[Any]]:
    """The same as `reverse_mode`, by one forward-mode pass for each element."""

    def derivative(i: int, element: jax.Array) -> tuple[Any, list[Any]]:
        leaf = arguments[i]
        unit = (jnp.arange(leaf.size) == element).astype(leaf.dtype).reshape(leaf.shape)
        outputs, tangents = jax.jvp(
            lambda moved: function([*arguments[:i], moved, *arguments[i + 1 :]]), (leaf,), (unit,)
        )
        return sum(map(jnp.vdot, cotangents, tangents)), outputs

    def gradient(i: int, leaf: jax.Array) -> jax.Array:
        found = jax.lax.map(lambda element: derivative(i, element)[0], jnp.arange(leaf.size))
        return found.reshape(leaf.shape)

    outputs = derivative(0, jnp.zeros((), int))[1]
    return outputs, [gradient(i, leaf) for i, leaf in enumerate(arguments)]


def check_function(name: str, function: Any) -> None:
    """Raise ValueError unless `function` can be called with one argument."""
    if not callable(function):
        raise ValueError(
            f"{name} must be a function of params, got a {type(function).__name__}. {_SEVERAL}"
        )
    try:
        # A decorator may supply arguments itself, but JAX's transformations only pass them on.
        by_jax = type(function).__module__.startswith("jax")
        signature = inspect.signature(function, follow_wrapped=by_jax)
    except (TypeError, ValueError):  # a builtin need not have a signature
        return
    try:
        signature.bind(None)
    except TypeError as error:
        raise ValueError(f"{name} must take params alone ({error}). {_SEVERAL}") from None


def _without_aux(f: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For an `f` that returns (value, aux), the function that returns the value alone."""

    def value(params: Any) -> Any:
        result = f(params)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                "with has_aux=True, f must return a pair (value, aux), but it returned "
                f"{jax.tree.structure(result)}"
            )
        return result[0]

    value.__wrapped__ = f  # type: ignore[attr-defined]
    return value


def _gradient_without_aux(grad: Callable[[Any], Any], params: Any) -> Callable[[Any], Any]:
    """For a `grad` that returns the gradient or (gradient, aux), one that returns the gradient."""
    parameters = Parameters(params)

    def gradient(params: Any) -> Any:
        found = grad(params)
        is_pair = isinstance(found, tuple) and len(found) == 2
        return found[0] if is_pair and not parameters.is_gradient(found) else found

    gradient.__wrapped__ = grad  # type: ignore[attr-defined]
    return gradient
