"""`read_table`: a user's file as arrays of features and targets."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from nnlab.storage.files import AnyPath
from nnlab.tables.reading import inference
from nnlab.tables.reading.cells import Cells, describe_invalid, stack_columns
from nnlab.tables.reading.footer import drop_footer
from nnlab.tables.reading.messages import describe_missing_targets, format_option, raise_problems
from nnlab.tables.reading.parsing import BOOLEANS
from nnlab.tables.reading.read import open_sheet, read_cells, select_columns
from nnlab.tables.reading.sheet import Column, ReadOptions, Sheet


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """The features and targets that `read_table` found in a file.

    Attributes:
        x: The features, as a NumPy array of shape (N, features).
        y: The targets, of shape (N,), or None with `target=None`. They are numbers if every target
            is one, and otherwise strings. Labels such as 3.1 and 3.10, which would be equal as
            numbers, are strings too.
        names: The names of all the file's columns, including the target and those left out, or
            None if the file has no header.
        notes: Sentences that say what was skipped or assumed, such as a title or a row of totals.
    """

    x: np.ndarray
    y: np.ndarray | None
    names: list[str] | None
    notes: Sequence[str] = ()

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
    r"""Read a table of numeric features, and a column of targets, from a file.

    Titles, totals, an exported index and rows without a target are left out, each with a note.
    True and false become 1 and 0. Nothing is scaled or filled in.

    Args:
        path: A CSV, TSV, space-separated, xlsx, Parquet, NPY, NPZ or IDX file. It may be gzipped,
            with a name that ends in ".gz".
        target: The target column's name, or its position from 0. The default is the last column,
            and None means that there is no target.
        drop: The names or positions of columns to leave out.
        header: The header's line, from 1, or False if there is none. By default it is detected.
        decimal: The decimal mark, "." or ",". By default it is detected.
        labels: An NPY or IDX file of targets, for an NPY or IDX file of features. MNIST's is found
            by its name.

    Returns:
        A `Table`, with `x` of shape (N, features) and `y` of shape (N,).

    Raises:
        ValueError: If a feature is missing or is not a number, if a row has too few or too many
            cells, or if the file is ambiguous. The message gives the line and the column.
        ImportError: If the `tables` extra is not installed. Only NPY, NPZ and IDX files of numbers
            are read without it.

    Examples:
        >>> import pathlib, tempfile, nnlab
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder) / "sizes.csv"
        ...     _ = path.write_text("width,height,kind\n1.5,20,tall\n7,0.25,flat\n")
        ...     table = nnlab.datasets.read_table(path, target="kind")
        >>> table.x.tolist(), table.y.tolist()
        ([[1.5, 20.0], [7.0, 0.25]], ['tall', 'flat'])
    """
    sheet = open_sheet(path, ReadOptions(header, decimal, labels))
    features, target = select_columns(sheet, target, drop)
    for j in list(filter(sheet.is_exported_index, features)):
        sheet.notes.append(f"column {j} has no name, and was left out")
        features.remove(j)
    if not features:
        raise_problems(path, [*sheet.problems, "it has no features, only an unnamed index"])
    cells = drop_footer(
        sheet, read_cells(sheet, features if target is None else [*features, target])
    )
    rows, y = np.ones(len(cells[features[0]].missing), bool), None
    if target is not None:
        rows = ~inference.missing_targets(cells[target])
        y = _targets(sheet, target, cells[target], rows)
    columns = [_feature(sheet, j, cells[j], rows) for j in features]
    raise_problems(path, sheet.problems)
    sheet.columns.clear()  # free the text before the result is allocated
    cells.clear()
    return Table(stack_columns(columns, rows), y, sheet.names, sheet.notes)


def _targets(sheet: Sheet, j: int, cells: Cells, rows: np.ndarray) -> np.ndarray:
    """The targets of the given rows, as numbers if that loses nothing, or else as strings."""
    if not rows.any():
        sheet.problems.append(f"the target {sheet.column_name(j)!r} is empty; check `target`")
    elif not rows.all():
        sheet.notes.append(describe_missing_targets((~rows).sum()))
    if np.isfinite(cells.numbers[rows]).all():
        if not inference.labels_collide_as_numbers(cells, rows):
            return cells.numbers[rows]
    elif np.isinf(cells.numbers).any() or (
        len(np.unique(cells.numbers)) > 10 and inference.is_numeric(cells, rows)
    ):
        sheet.problems.append(f"{describe_invalid(sheet, j, cells, cells.words)[0]}; fix it")
    labels, codes = cells.factorized
    return np.array(labels, object)[codes[rows]]


def _feature(sheet: Sheet, j: int, cells: Cells, rows: np.ndarray) -> np.ndarray:
    """A feature's value in every row. A word or a missing value is recorded as a problem."""
    numbers, name = cells.numbers, sheet.column_name(j)
    remedy = f"leave the column out with {format_option('drop', [name])}"
    if not (words := cells.words & rows).any():
        if inference.is_row_counter(cells, str(name)):
            sheet.notes.append(f"column {name!r} looks like a row counter; to be safe, {remedy}")
    elif inference.is_boolean(cells.value_counts(rows & ~cells.missing)):
        labels, codes = cells.factorized
        numbers = np.array([BOOLEANS.get(label.lower(), np.nan) for label in labels], float)[codes]
    else:
        is_numeric = inference.is_numeric(cells, rows)
        advice = "fix it, or" if is_numeric else "`nnlab train` encodes text; here,"
        sheet.problems.append(f"{describe_invalid(sheet, j, cells, words)[0]}; {advice} {remedy}")
        return numbers
    if (missing := cells.missing & rows).any():
        sheet.problems.append(
            f"{sheet.locate(int(missing.argmax()))}, column {name!r}: the cell is empty or marks a "
            f"missing value ({missing.sum():,} in all); `nnlab train` fills those in; here, fill "
            f"them in or {remedy}"
        )
    return numbers
