"""The place where a gradient goes wrong, and the traced function in which it is looked for."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from nnlab.gradcheck.leaves import Parameters, eps_of, real_outputs
from nnlab.gradcheck.probes import away_from_zero
from nnlab.tracing import dtypes
from nnlab.tracing.sites import Line

Kind = Literal["rule", "not finite", "stop_gradient", "operation"]


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a failure starts."""

    kind: Kind
    name: str
    """Of the function with the rule, or of the operation."""
    file: str
    line: int
    """In `file`, the innermost line outside JAX and nnlab that ran it."""
    step: int | None
    """The iteration of the loop around it, from 0 in the forward direction."""
    reason: str
    """What goes wrong there, and the remedy if it is known."""

    def __str__(self) -> str:
        when = "" if self.step is None else f" at step {self.step}"
        line = Line(self.file, self.line)
        source = f"\n    {line.text}" if line.text else ""
        return f"{line}{source}\n{self.name}{when}: {self.reason}"


class Traced(NamedTuple):
    """A function of a flat list of real arrays, as a closed jaxpr, and the point to run it at."""

    closed: Any
    point: list[np.ndarray]

    @property
    def eps(self) -> float:
        """Of the narrowest float type that the point passes through."""
        jaxpr = self.closed.jaxpr
        return eps_of(dtypes.narrowest(jaxpr, jaxpr.invars)[0])

    def weights(self) -> list[np.ndarray]:
        """To sum the outputs with, so that faults in different ones do not cancel."""
        rng, avals = np.random.default_rng(0), self.closed.out_avals
        if [aval.shape for aval in avals] == [()]:
            return [np.ones((), avals[0].dtype)]
        return [away_from_zero(rng, aval.shape).astype(aval.dtype) for aval in avals]


def traced(f: Callable[[Any], Any], parameters: Parameters, dtype: Any = None) -> Traced:
    """`f` with its parameters in `dtype`, or as they were given."""
    point = [
        leaf.astype(jax.dtypes.canonicalize_dtype(dtype or leaf.dtype))
        for leaf in parameters.values
    ]
    return Traced(jax.make_jaxpr(lambda *p: real_outputs(f(parameters.rebuilt(p))))(*point), point)
