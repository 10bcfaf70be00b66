"""Assembly of a sheet from the rows of a text file or a workbook."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnlab.tables.reading.footer import find_footer_label
from nnlab.tables.reading.header import Row, used_width
from nnlab.tables.reading.layout import Layout
from nnlab.tables.reading.messages import format_list
from nnlab.tables.reading.parsing import is_number
from nnlab.tables.reading.sheet import ReadOptions, Sheet

_BLOCK_CELLS = 1 << 20  # to hold as Python strings at a time


def string_array(cells: Sequence[str]) -> Any:
    """An Arrow array of strings. `pa.array` would import pandas, which takes half a second."""
    encoded = list(map(str.encode, cells))
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))
    return pa.StringArray.from_buffers(len(encoded), *buffers)


def drop_empty_cells(row: Row) -> Row:
    return Row(row.line, [cell for cell in row.cells if cell.strip()])


def rows_to_columns(
    rows: Iterable[Row], layout: Layout, sample: list[Row], separator: str | None = None
) -> tuple[list[Any], np.ndarray]:
    """The data as Arrow columns, and each row's line. Ragged rows are recorded as a problem.

    Args:
        rows: All the file's rows.
        layout: Its layout.
        sample: The rows from which the layout was found.
        separator: Its separator, if it is a text file.
    """
    length, ragged = layout.length, []
    regular = [
        cells for line, cells in sample if line >= layout.first_line and len(cells) == length
    ]
    width = max(map(used_width, regular), default=length)
    ends_in_number = {is_number(cells[width - 1].strip()) for cells in regular}

    def fit_to_length(row: Row) -> Row | None:
        if len(row.cells) == length:
            return row
        if not used_width(row.cells):
            return Row(row.line, [""] * length)
        cells = drop_empty_cells(row).cells if separator == "\t" else row.cells
        # Extra empty cells at the end are harmless if the last cell is of the usual kind. If it is
        # not, an extra separator has probably shifted the row.
        if used_width(cells) == width and is_number(cells[width - 1].strip()) in ends_in_number:
            return Row(row.line, cells[:width] + [""] * (length - width))
        ragged.append(row)
        return None

    data = filter(None, (fit_to_length(row) for row in rows if row.line >= layout.first_line))
    blocks, lines, last_line = [], [np.zeros(0, int)], 0
    while block := list(itertools.islice(data, max(1, _BLOCK_CELLS // length))):
        lines.append(np.array([row.line for row in block]))
        blocks.append(list(map(string_array, zip(*(row.cells for row in block), strict=True))))
        last_line = next((row.line for row in reversed(block) if used_width(row.cells)), last_line)

    below = (row for row in ragged if row.line > last_line)
    footer = [row.line for row in below if find_footer_label(row.cells, width) is not None]
    if footer:
        layout.notes.append(f"skipped as a total or a remark: line {format_list(footer)}")
    if ragged := [row for row in ragged if row.line not in footer]:
        others = format_list([row.line for row in ragged[1:]])
        layout.problems.append(
            f"line {ragged[0].line}: {len(ragged[0].cells)} cells where the table has {length}"
            f"{others and f', like line {others}'}; fix the row, and quote any cell that holds "
            "the separator"
        )
    columns = [pa.chunked_array([block[j] for block in blocks], pa.string()) for j in range(length)]
    return columns, np.concatenate(lines)


def build_sheet(
    path: Path, layout: Layout, columns: list[Any], lines: np.ndarray, options: ReadOptions
) -> Sheet:
    """A sheet without empty rows, repeats of the header, or unnamed empty columns at the end."""
    names, skip = layout.names, np.zeros(len(lines), bool)
    if names and len(columns) > 1:  # files that were joined end to end repeat their header
        skip = _rows_equal_to(columns, names)
        if skip.any():
            repeats = format_list(lines[skip].tolist())
            layout.notes.append(f"skipped as a repeat of the header: line {repeats}")
    if not options.keep_empty_rows:
        skip |= _rows_equal_to(columns, [""] * len(columns))
    if skip.any():
        columns, lines = [column.filter(~skip) for column in columns], lines[~skip]

    width = len(columns)
    while width > 1 and not (names and names[width - 1]):
        if not _rows_equal_to([columns[width - 1]], [""]).all():
            break
        width -= 1
    sheet = Sheet(path, columns[:width], names and names[:width], lines)
    sheet.empty_columns = columns[width:]
    sheet.notes, sheet.problems = layout.notes, layout.problems
    return sheet


def _rows_equal_to(columns: list[Any], cells: list[str]) -> np.ndarray:
    """The mask of the rows that consist of these cells, apart from spaces around them."""
    mask = np.ones(len(columns[0]), bool)
    for column, cell in zip(columns, cells, strict=False):
        if not mask.any():
            break
        equal = pc.equal(pc.utf8_trim_whitespace(column), string_array([cell])[0])
        mask &= np.from_dlpack(equal.cast(pa.int8()).combine_chunks()) > 0
    return mask
