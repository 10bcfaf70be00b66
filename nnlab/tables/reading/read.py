"""The steps from a file of any format to converted columns.

The packages of the `tables` extra are imported only here, and only once a file needs them.
"""

import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from nnlab._support import arguments
from nnlab.datasets import binary
from nnlab.storage.files import AnyPath
from nnlab.tables.reading.arrays import read_arrays
from nnlab.tables.reading.cells import Cells
from nnlab.tables.reading.messages import raise_problems
from nnlab.tables.reading.parsing import parse_number
from nnlab.tables.reading.sheet import Column, ReadOptions, Sheet

_EXTRA_MODULES = ("pyarrow", "bs4", "python_calamine")


def open_sheet(path: AnyPath, options: ReadOptions) -> Sheet:
    """Read a file's cells, without converting them. Its first bytes tell its format.

    Raises:
        ImportError: If the format needs the `tables` extra, and that is not installed.
    """
    if options.decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", got {options.decimal!r}')
    if options.header is not None:
        line = int(options.header) if isinstance(options.header, bool) else options.header
        options = options._replace(header=arguments.count("`header`", line, minimum=0))
    try:
        sheet = _read_format(Path(path), options)
    except ImportError as error:
        if error.name and error.name.partition(".")[0] not in _EXTRA_MODULES:
            raise
        # The message names the packages, because "nnlab" on PyPI is another project.
        raise ImportError(
            f"reading {path} needs the extra nnlab[tables] ({error}); add it with: "
            "pip install pyarrow beautifulsoup4 python-calamine"
        ) from None
    if not any(len(column) for column in sheet.columns if column is not None):
        raise_problems(path, [*sheet.problems, "it has no rows of data"])
    return sheet


def _read_format(path: Path, options: ReadOptions) -> Sheet:
    with binary.open_file(path) as file:
        magic = file.read(6)
        is_zip = magic.startswith(b"PK\3\4")
        members = zipfile.ZipFile(file).namelist() if is_zip else []
        is_npz = is_zip and all(name.endswith(".npy") for name in members)
        if is_npz or magic == b"\x93NUMPY" or binary.is_idx(magic):
            return read_arrays(path, is_npz, options.labels)
        if options.labels is not None:
            raise ValueError(f"`labels` goes with an NPY or IDX file; {path} has its own columns")
        if is_zip and not {"[Content_Types].xml", "mimetype"} & set(members):
            raise ValueError(f"{path} is a zip archive; unpack the table first")
        file.seek(binary.MAX_BYTES)
        binary.check_size(path, binary.MAX_BYTES + len(file.read(1)))
        file.seek(0)
        if magic.startswith(b"PAR1"):
            from nnlab.tables.reading.parquet import read_parquet

            return read_parquet(path, file.read())
        if is_zip or magic.startswith(b"\xd0\xcf\x11\xe0"):  # the second is an xls file
            from nnlab.tables.reading.workbook import read_workbook

            return read_workbook(path, file.read(), options)
        from nnlab.tables.reading.delimited import read_delimited

        return read_delimited(path, file.read(), options)


def select_columns(
    sheet: Sheet, target: Column | None, drop: Sequence[Column]
) -> tuple[list[int], int | None]:
    """The positions of the columns that could be features, and the position of the target."""
    position = None if target is None else sheet.position(target)
    if target is not None:
        if position is None:  # nothing else can be checked without the target
            raise_problems(sheet.path, sheet.problems)
        if sheet.target is None and sheet.holds_images:
            raise ValueError(f"{sheet.path} holds images with no targets; give them in `labels`")
        if sheet.target not in (None, position):
            raise ValueError(f"{sheet.path} has its own array of targets; leave `target` out")
    excluded = {position, sheet.target, *sheet.positions(drop)}
    for j in sheet.binary_columns:
        if j not in excluded:
            sheet.notes.append(f"column {sheet.column_name(j)!r} is binary, and was left out")
            excluded.add(j)
    features = [j for j in range(sheet.width) if j not in excluded]
    if not features:
        problem = f"it has {sheet.width} column(s), which leaves no features"
        raise_problems(sheet.path, [*sheet.problems, problem])
    return features, position


def read_cells(
    sheet: Sheet,
    positions: Sequence[int],
    missing_words: Collection[str] = (),
    default_decimal: str | None = None,
) -> dict[int, Cells]:
    """Convert some of a sheet's columns.

    Args:
        sheet: The sheet.
        positions: The columns to convert.
        missing_words: Further words or numbers that stand for a missing value.
        default_decimal: The decimal mark to use unless the file proves the other.

    Returns:
        The converted columns, by position.
    """
    if unusable := [j for j in positions if j in sheet.binary_columns]:
        problem = f"column {sheet.column_name(unusable[0])!r} is binary, so it cannot be used"
        raise_problems(sheet.path, [*sheet.problems, f"{problem}; check `target` and the columns"])
    columns = {}
    for j in positions:
        if isinstance(numbers := sheet.columns[j], np.ndarray):
            missing = np.isnan(numbers) if numbers.dtype.kind == "f" else np.False_
            columns[j] = Cells(numbers, np.broadcast_to(missing, numbers.shape))
    if texts := [j for j in positions if j not in columns]:
        from nnlab.tables.reading.convert import convert_columns

        columns |= convert_columns(sheet, texts, missing_words, default_decimal)
    mark = sheet.decimal or "."
    return {j: _mark_missing_numbers(cells, missing_words, mark) for j, cells in columns.items()}


def _mark_missing_numbers(cells: Cells, missing_words: Collection[str], mark: str) -> Cells:
    """Mark a number that the user gave as missing, such as -999, however it is written."""
    numbers = filter(None, map(parse_number, missing_words))
    if not (markers := [number.values[mark] for number in numbers if mark in number.values]):
        return cells
    # `==` rounds the marker as a float32 column was rounded, and `np.isin` would not.
    missing = np.logical_or.reduce([cells.missing, *(cells.numbers == each for each in markers)])
    return Cells(np.where(missing, np.nan, cells.numbers), missing, cells.text, cells.unit)
