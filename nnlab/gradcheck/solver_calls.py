"""Finding the tolerances that untraced code passes to its solvers, by watching one call of it."""

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

_TOLERANCE = re.compile(r"(\w+_|[afgrx]|[fx][ar])?tol(erance)?")  # tol, rtol, xatol, abs_tol, ...


class SolverCall(NamedTuple):
    """A call of a function that takes a tolerance.

    Attributes:
        tolerance: The argument's value.
        argument: The argument's name.
        function: The function's name.
    """

    tolerance: float
    argument: str
    function: str


def loosest_solver_call(run: Callable[[], Any]) -> SolverCall | None:
    """Call `run`, and return the call with the largest tolerance among those that it makes.

    It sees the Python functions that run on this thread, unless a profiler is running there.
    """
    calls: dict[float, SolverCall] = {}  # the first call with each tolerance

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or _only_compares(frame):
            return
        code = frame.f_code
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name in filter(_TOLERANCE.fullmatch, arguments):
            if isinstance(value := frame.f_locals.get(name), float) and 0 < value < 1:
                function = code.co_qualname.removesuffix(".__init__")
                calls.setdefault(value, SolverCall(value, name, function))

    if sys.getprofile() is not None:  # cProfile's hook could not be put back
        return None
    sys.setprofile(watch)
    try:
        run()
    finally:
        sys.setprofile(None)
    return max(calls.values(), default=None)


def _only_compares(frame: FrameType) -> bool:
    """NumPy has no iterative solver, and the tolerance of `allclose` costs no accuracy."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package == "numpy" or "close" in frame.f_code.co_name
