"""A user's file as features and targets."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from nnlab._support.arrays import as_array, first_where, place
from nnlab.io import binary, delimited
from nnlab.io.cells import Numbers
from nnlab.io.files import AnyPath

Column: TypeAlias = str | int  # a name, or a position from 0; negative ones count from the end

_BLOCK_CELLS = 1 << 16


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
            return _from_text(
                path, delimited.read(path, file, header, decimal, expected), selected, decimal
            )
    return _from_arrays(path, *_arrays(path, start, labels), selected)


def _from_text(
    path: Path, layout: delimited.Layout, select: Selector, decimal: str | None
) -> Table:
    names, width = layout.names, layout.width
    features, target = selection = select(names, width)
    numbers, parts = Numbers(layout.separator, decimal), []
    lines: list[int] = []
    targets: list[str] = []
    needed = 1 + max(*features, target or 0)  # later cells may be empty, but not absent

    def refusal(line: int, j: int, cell: str, why: str) -> ValueError:
        name = names[j] if names and names[j] else j
        remedy = (
            "mend it" if j == target else f"mend it, or leave the column out with --drop {name!r}"
        )
        if line == lines[0] and why == "is not a number":
            remedy += ". If this column is the target, say --target; "
            remedy += f"if this line is the header, --header {line}"
        shown = repr(cell[:40]) if cell.strip() else "the cell"
        return ValueError(f"{path}, line {line}, column {name!r}: {shown} {why}; {remedy}")

    while block := list(itertools.islice(layout.rows, max(1, _BLOCK_CELLS // width))):
        lines += [row.line for row in block]
        for line, cells, length in block:
            if not needed <= len(cells) <= width or (needed < width and length != layout.length):
                count = length if needed <= len(cells) <= width else len(cells)
                edge = min(count, width - 1)
                raise ValueError(
                    f"{path}, line {line}: {count} cells where the table has {width}, so "
                    f"column {names[edge] if names else edge!r} is "
                    f"{'not the last' if count > width else 'empty or missing'}; mend the "
                    "row, or leave out a column that has gaps with --drop"
                )
        flat = [cells[j] for _, cells, _ in block for j in features]

        def refuse(index: int, why: str, block: list[delimited.Row] = block) -> ValueError:
            (line, cells, _), j = block[index // len(features)], features[index % len(features)]
            return refusal(line, j, cells[j], why)

        parts.append(numbers.convert(flat, refuse).reshape(len(block), -1))
        if target is not None:
            targets += [cells[target].strip() for _, cells, _ in block]
    if not parts:
        raise ValueError(f"{path} has no rows of numbers")

    y = y_text = None
    if target is not None:
        if "" in targets:
            raise refusal(lines[targets.index("")], target, "", "is empty")
        y = y_text = np.array(targets, object)
        if all(map(delimited.is_number, set(targets))):
            y = numbers.convert(targets, lambda i, why: refusal(lines[i], target, targets[i], why))
    numbers.finish()
    notes = [f"line {line} is above the table and was passed over" for line in layout.titles]
    unnamed = (j for j in range(width) if names and not names[j] and j != target)
    notes += [f"column {j} has no name, so it was left out" for j in unnamed]
    return Table(
        np.concatenate(parts),
        y,
        names,
        width,
        selection,
        y_text,
        np.array(lines),
        notes,
        numbers.decimal,
    )


def _arrays(
    path: Path, start: bytes, labels: AnyPath | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The features, and the targets if they are kept apart."""
    if start.startswith(b"PK"):
        arrays = binary.read_npz(path)
        if len(arrays) == 1 or set(arrays) == {"x", "y"}:
            return arrays.get("x", next(iter(arrays.values()))), arrays.get("y") if len(
                arrays
            ) > 1 else None
        if set(arrays) == {"arr_0", "arr_1"}:
            return arrays["arr_0"], arrays["arr_1"]
        raise ValueError(f"{path} holds {', '.join(arrays)}; it needs x and y, or a single table")
    sibling = path.with_name(path.name.replace("images-idx3", "labels-idx1"))
    if labels is None and sibling != path and sibling.exists():
        labels = sibling
    return _array(path), None if labels is None else _array(Path(labels))


def _array(path: Path) -> np.ndarray:
    with binary.opened(path) as file:
        start = file.read(4)
    return binary.read_idx(path) if binary.is_idx(start) else binary.read_npy(path)


def _from_arrays(path: Path, x: np.ndarray, y: np.ndarray | None, select: Selector) -> Table:
    """Targets that are kept apart count as the last column."""
    is_table, x = x.ndim <= 2, np.asarray(as_array(str(path), x)).reshape(len(x), -1)
    if y is not None and y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"{path} has {len(x)} rows, but its targets have shape {y.shape}")
    width = x.shape[1] + (y is not None)
    features, target = select(None, width)
    if target is not None and y is None and not is_table:
        raise ValueError(f"{path} holds images with no targets; name their file with --labels")
    if y is not None and target not in (None, width - 1):
        raise ValueError(f"{path} has its targets in an array of their own; leave --target out")
    features = [j for j in features if j < x.shape[1]]
    if target is None:
        y = None
    elif y is None:
        y = x[:, target]
    else:
        y = np.char.decode(y.ravel()) if y.dtype.kind == "S" else y.ravel()
        y = y.astype(object) if y.dtype.kind == "U" else y
    x = x if features == list(range(x.shape[1])) else x[:, features]
    for name, array in (("features", x), ("targets", y)):
        if array is None or array.dtype == object:
            continue
        if index := first_where(as_array(name, array), lambda block: ~np.isfinite(block)):
            cell = (index[0], *(features[j] for j in index[1:]))
            raise ValueError(
                f"{path}: the {name} hold {array[index]} at {place(cell)}; mend it, or leave a "
                "column out with --drop"
            )
    return Table(x, y, None, width, Selection(features, target))
