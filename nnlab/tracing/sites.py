"""Places in a traced program, and the source lines that they came from."""

import inspect
import linecache
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import JaxprEqn

from nnlab.tracing.jaxprs import WITH_RULE

Site: TypeAlias = tuple[JaxprEqn, ...]  # an equation, last, after the calls and loops around it

_INTERNAL = (str(Path(jax.__file__).parent) + os.sep, str(Path(__file__).parent.parent) + os.sep)


class Line(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        """In a notebook, the cell stands for its temporary file."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and shell.compile.format_code_name(self.file)
        return f"{' '.join(cell) if cell else self.file}:{self.line}"

    @property
    def text(self) -> str:
        """The source, where Python still has it."""
        return linecache.getline(self.file, self.line).strip()


def name_of(site: Site) -> str:
    """The function's name for a custom rule, else the operation's."""
    eqn = site[-1]
    if eqn.primitive in WITH_RULE:
        return eqn.params["call_jaxpr"].jaxpr.debug_info.func_name
    return eqn.primitive.name


def own_line(site: Site) -> Line | None:
    """The innermost line outside JAX and nnlab that led to `site`, if the trace has one."""
    tracebacks: list[Any] = [eqn.source_info.traceback for eqn in reversed(site)]
    frames = (frame for traceback in tracebacks if traceback for frame in traceback.frames)
    return _first_outside((frame.file_name, frame.line_num) for frame in frames)


def line_of(site: Site) -> Line:
    """`own_line`, or for a function that is JAX's from end to end, the line that asked for it."""
    if found := own_line(site):
        return found
    callers = ((frame.filename, frame.lineno) for frame in inspect.stack(context=0))
    return _first_outside(callers) or Line("<unknown>", 0)


def _first_outside(frames: Iterable[tuple[str, int]]) -> Line | None:
    for file, line in frames:
        if not file.startswith(_INTERNAL) and not file.endswith("contextlib.py"):
            return Line(file, line)
    return None
