"""Finding the tolerances that untraced code passes to its solvers, by watching one call of it."""

import dis
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

_TOLERANCE = re.compile(r"(\w+_|[afgrx]|[fx][ar])?tol(erance)?")  # tol, rtol, xatol, abs_tol, ...


class SolverCall(NamedTuple):
    """A call of a solver with a tolerance.

    Attributes:
        tolerance: The argument's value.
        argument: The argument's name.
        function: The solver's name.
    """

    tolerance: float
    argument: str
    function: str


def loosest_solver_call(run: Callable[[], Any]) -> SolverCall | None:
    """Call `run`, and return the call with the largest tolerance among those that it makes.

    A solver is a function that takes a tolerance, and that has a loop or is SciPy's. Only the
    first one in each call into a package counts, since the later ones are its line searches and
    inner iterations. It sees what runs on this thread, unless a profiler is running there.
    """
    calls: dict[FrameType, SolverCall] = {}

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and (call := _as_solver_call(frame)):
            calls.setdefault(_entry_into_package(frame), call)

    if sys.getprofile() is not None:  # cProfile's hook could not be put back
        return None
    sys.setprofile(watch)
    try:
        run()
    finally:
        sys.setprofile(None)
    return max(calls.values(), default=None)


def _as_solver_call(frame: FrameType) -> SolverCall | None:
    code = frame.f_code
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    calls = [
        SolverCall(value, name, code.co_qualname.removesuffix(".__init__"))
        for name in filter(_TOLERANCE.fullmatch, arguments)
        if isinstance(value := frame.f_locals.get(name), float) and 0 < value < 1
    ]
    if not calls:
        return None
    has_loop = any("JUMP_BACKWARD" in step.opname for step in dis.get_instructions(code))
    return max(calls) if has_loop or _package(frame) == "scipy" else None


def _entry_into_package(frame: FrameType) -> FrameType:
    while frame.f_back is not None and _package(frame.f_back) == _package(frame):
        frame = frame.f_back
    return frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
