"""A user's file as features and targets."""

from collections.abc import Sequence
from pathlib import Path

from nnlab.io import binary, delimited
from nnlab.io.files import AnyPath
from nnlab.io.from_arrays import from_arrays, stored_arrays
from nnlab.io.from_text import from_text
from nnlab.io.table import Column, Selection, Selector, Table, position


def read_table(
    path: AnyPath,
    target: Column | None = -1,
    drop: Sequence[Column] = (),
    *,
    header: int | bool | None = None,
    decimal: str | None = None,
    labels: AnyPath | None = None,
) -> Table:
    """Read a CSV, TSV or whitespace-separated table, or an NPY, NPZ or IDX file, gzipped or not.

    No row is dropped or changed: a bad cell or a ragged row is refused with its line and column.

    Args:
        target: The target's name or position, or None for no target.
        drop: Columns to leave out.
        header: The header's line, from 1, or False for none. By default it is found.
        decimal: "." or ","; by default the file's first decimal mark.
        labels: An NPY or IDX file of targets for an NPY or IDX file of features. MNIST's is found
            by its name.
    """

    def select(names: list[str] | None, width: int) -> Selection:
        chosen = None if target is None else position(target, names, width)
        dropped = [drop] if isinstance(drop, str | int) else drop
        left_out = {chosen, *(position(column, names, width) for column in dropped)}
        # A column with no name under a header is a row index, which can give the target away.
        features = [j for j in range(width) if j not in left_out and (not names or names[j])]
        if not features:
            raise ValueError(f"it has {width} column(s), which leaves no features")
        return Selection(features, chosen)

    return read_selected(path, select, header=header, decimal=decimal, labels=labels)


def read_selected(
    path: AnyPath,
    select: Selector,
    expected: Sequence[str] = (),
    *,
    header: int | bool | None = None,
    decimal: str | None = None,
    labels: AnyPath | None = None,
) -> Table:
    """`read_table`, with the columns chosen by a function, and names that mark the header."""
    path = Path(path)

    def selected(names: list[str] | None, width: int) -> Selection:
        try:
            return select(names, width)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", got {decimal!r}')
    with binary.opened(path) as file:
        start = file.read(6)
        if not (start.startswith((b"\x93NUMPY", b"PK\3\4")) or binary.is_idx(start)):
            if labels is not None:
                raise ValueError(f"labels goes with an NPY or IDX file; {path} has its own columns")
            return from_text(
                path, delimited.read(path, file, header, decimal, expected), selected, decimal
            )
    return from_arrays(path, *stored_arrays(path, start, labels), selected)
