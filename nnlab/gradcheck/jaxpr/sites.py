"""Places in a traced program, and the source lines that they came from."""

import contextlib
import inspect
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import JaxprEqn

from nnlab.gradcheck.jaxpr.custom_rules import is_named, rule_name

Site: TypeAlias = tuple[JaxprEqn, ...]  # an equation, last, after the calls and loops around it

_INTERNAL = (
    str(Path(jax.__file__).parent) + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
    contextlib.__file__,
    threading.__file__,
)


class Line(NamedTuple):
    """A line of source code.

    Attributes:
        file: The path of the file.
        line: The number of the line, from 1.
    """

    file: str
    line: int

    def __str__(self) -> str:
        """The file and the line. In a notebook, it names the cell and not its temporary file."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and shell.compile.format_code_name(self.file)
        return f"{' '.join(cell) if cell else self.file}:{self.line}"

    @property
    def text(self) -> str:
        """The source, where Python still has it."""
        return linecache.getline(self.file, self.line).strip()

    @property
    def is_installed(self) -> bool:
        """Whether it belongs to a library or to Python, rather than to the user."""
        folders = set(Path(self.file).parts) & {"site-packages", "dist-packages"}
        return bool(folders) or self.file.startswith((os.path.dirname(os.__file__), "<frozen"))


def name_of(site: Site) -> str:
    """The function's name for a custom rule, else the operation's."""
    eqn = site[-1]
    return rule_name(eqn) if is_named(eqn) else eqn.primitive.name


def own_line(site: Site) -> Line | None:
    """The innermost line outside JAX and nnlab that led to `site`, if the trace has one."""
    return next(_lines(site), None)


def line_of(site: Site) -> Line:
    """`own_line`, or the line that called the check if the function has no code but JAX's."""
    return next(_lines(site), None) or next(_callers(), Line("<unknown>", 0))


def caller_of(site: Site) -> Line | None:
    """If `own_line` is in an installed package, the user's innermost line that led there."""
    lines = list(_lines(site))
    if not lines or not lines[0].is_installed:
        return None
    return next((line for line in (*lines, *_callers()) if not line.is_installed), None)


def fill_missing_lines(closed: Any) -> Any:
    """The jaxpr, in which an operation with no source line has that of the operation before it.

    `vmap` leaves the operations of a `cond`'s branches without a line.
    """
    eqns: list[JaxprEqn] = []
    for eqn in closed.jaxpr.eqns:
        if eqns and not own_line((eqn,)):
            before = eqns[-1].source_info.traceback
            eqn = eqn.replace(source_info=eqn.source_info.replace(traceback=before))
        eqns.append(eqn)
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=eqns))


def raising_line(error: BaseException) -> Line | None:
    """The innermost line outside JAX and nnlab that the error came through."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return next(_outside((frame.f_code.co_filename, line) for frame, line in frames), None)


def _lines(site: Site) -> Iterator[Line]:
    stacks: list[Any] = [eqn.source_info.traceback for eqn in reversed(site)]
    frames = (frame for stack in stacks if stack for frame in stack.frames)
    return _outside((frame.file_name, frame.line_num) for frame in frames)


def _callers() -> Iterator[Line]:
    """The user's frames on the stack. A thread that works for a check has those of its parent."""
    frames = traceback.walk_stack(inspect.currentframe())
    own = [(frame.f_code.co_filename, line) for frame, line in frames]
    return _outside([*own, *getattr(threading.current_thread(), "parent_frames", ())])


def _outside(frames: Iterable[tuple[str, int]]) -> Iterator[Line]:
    return (Line(file, line) for file, line in frames if not file.startswith(_INTERNAL))
