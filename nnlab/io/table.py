"""What was read from a user's file, and how its columns are named."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

Column: TypeAlias = str | int  # a name, or a position from 0; negative ones count from the end


class Selection(NamedTuple):
    """The positions of the features and of the target."""

    features: list[int]
    target: int | None


Selector: TypeAlias = Callable[[list[str] | None, int], Selection]  # from names and width


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `read_table` found in a file."""

    x: np.ndarray
    """(N, features)."""
    y: np.ndarray | None
    """(N,): numbers if every target is one, else text."""
    names: list[str] | None
    """Of all the file's columns, if it has a header."""
    width: int
    selection: Selection
    y_text: np.ndarray | None = None
    """The targets as a text file spells them."""
    lines: np.ndarray | None = None
    """Each row's line in a text file, from 1."""
    notes: Sequence[str] = ()
    """Whatever was passed over."""
    decimal: str | None = None
    """A text file's decimal mark, if it showed one."""

    def where(self, row: int) -> str:
        """A row's place in the file."""
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def __repr__(self) -> str:
        return f"Table({len(self.x):,} rows of {self.x.shape[1]} features)"


def position(column: Column, names: list[str] | None, width: int) -> int:
    """Where a column is. A name may differ in case, and comes before a position."""
    if isinstance(column, str):
        for fold in (str.strip, lambda name: name.strip().casefold()):
            found = [j for j, name in enumerate(names or ()) if fold(name) == fold(column)]
            if len(found) > 1:
                raise ValueError(f"columns {found} are all named {column!r}; rename them")
            if found:
                return found[0]
    if str(column).removeprefix("-").isdecimal() and -width <= int(column) < width:
        return int(column) % width
    known = f"the names {', '.join(names[:12])}{', ...' * (width > 12)}" if names else "no header"
    raise ValueError(
        f"there is no column {column!r}; it has {known}, and positions 0 to {width - 1}"
    )
