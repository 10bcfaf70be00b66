"""Rows of text cells from a CSV, TSV or whitespace-separated file, and where its header is."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from nnlab.datasets.binary import MAX_BYTES, refuse_past_limit

MAX_COLUMNS = 100_000
MAX_LINE = 1 << 22  # characters

Row: TypeAlias = tuple[int, list[str]]  # a line's number, from 1, and its cells

_SAMPLE = 200  # rows from which the layout is judged
_SEPARATORS = "\t;,| "  # if a line has several, the first of them separates its cells
_NUMBER = re.compile(r"[-+]?(?:[\d.,]*\d[\d.,]*(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "?", "-"}


class Layout(NamedTuple):
    separator: str
    width: int
    names: list[str] | None
    titles: list[int]
    """The lines above the table that were passed over."""
    rows: Iterator[Row]


def read(path: Path, file: Any, header: int | bool | None) -> Layout:
    """The layout of an open binary file. `header` is as for `read_table`."""
    file.seek(MAX_BYTES)
    refuse_past_limit(path, MAX_BYTES + len(file.read(1)))
    file.seek(0)
    lines = _lines(path, file)
    head: list[str] = []
    filled: list[str] = []
    for line in lines:
        head.append(line)
        filled += [line] if line.strip(_SEPARATORS + "\r\n") else []
        if len(filled) == _SAMPLE:
            break
    separator = _separator(filled)
    rows = _rows(path, itertools.chain(head, lines), separator)
    sample = list(itertools.islice(rows, _SAMPLE))
    if not sample:
        raise ValueError(f"{path} has no rows")
    width = _typical([len(cells) for _, cells in sample])
    if header is None:
        names, first = _find_header(path, sample, width, separator)
    else:
        names = next((cells for line, cells in sample if line == header), None)
        if header and names is None:
            raise ValueError(f"header is line {header}, but {path} has no such line near its top")
        first = sum(line <= header for line, _ in sample)
    titles = [line for line, cells in sample[:first] if cells is not names]
    if names is not None:
        names = [name.strip() for name in _without_hash(names, width)]
        width = len(names)
    if width > MAX_COLUMNS:
        raise ValueError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
    return Layout(separator, width, names, titles, itertools.chain(sample[first:], rows))


def is_number(cell: str) -> bool:
    """Whether a cell is written as a number, in any convention."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def _lines(path: Path, file: Any) -> Iterator[str]:
    try:
        with io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
            while line := text.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    raise ValueError(f"{path} has a line longer than the limit of {MAX_LINE:,}")
                yield line
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error


def _typical(values: list[Any]) -> Any:
    """The most common value; of equals, the one nearest the end, away from any title."""
    return collections.Counter(reversed(values)).most_common(1)[0][0]


def _separator(lines: list[str]) -> str:
    """Sniffed from the separators of a typical line, so that no title or stray label misleads."""
    bare = (re.sub(r'"[^"]*"', "", line.strip()) for line in lines)
    typical = _typical(["".join(s for s in _SEPARATORS if s in line) for line in bare] or [""])
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    return sniffer.sniff(typical + " ", _SEPARATORS).delimiter


def _rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[Row]:
    """Without blank rows, and without empty cells at a row's end."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num > start and any(_holds_rows(cell, separator) for cell in cells):
                raise csv.Error("a quotation mark is not closed")
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {start}: {error}") from error


def _holds_rows(cell: str, separator: str) -> bool:
    """An open quote swallows the rows after it. A name that is wrapped has no separators."""
    return separator == " " or any(separator in part for part in cell.splitlines()[1:])


def _without_hash(cells: list[str], width: int) -> list[str]:
    """NumPy writes a header as a comment."""
    if cells[0].strip() == "#":
        return cells[1:] if len(cells) > width else cells
    return [cells[0].removeprefix("# "), *cells[1:]]


def _find_header(
    path: Path, sample: list[Row], width: int, separator: str
) -> tuple[list[str] | None, int]:
    """The header's cells if there is one, and the index of the first row of data.

    Data starts at the first row that has numbers where the table has them. In doubt a row counts
    as data, which is then refused with its line, so that none is ever dropped.
    """
    body = [cells for _, cells in sample if len(cells) == width][-20:]
    numeric = [j for j in range(width) if 2 * sum(is_number(row[j]) for row in body) >= len(body)]

    def is_data(cells: list[str]) -> bool:
        own = [cells[j].strip() for j in numeric if j < len(cells)]
        numbers, gaps = sum(map(is_number, own)), sum(cell.lower() in _MISSING for cell in own)
        if len(cells) == width:
            return numbers > 0 or 0 < gaps == len(own)
        return 2 * numbers > len(own) and len(cells) > 1

    first = next((i for i, (_, cells) in enumerate(sample) if is_data(cells)), len(sample))
    above = [_without_hash(cells, width) for _, cells in sample[:first]]
    # A header is wider than its rows if the last columns are mostly empty.
    fits = range(width, width + 1 if separator == " " else MAX_COLUMNS)
    full = [i for i, cells in enumerate(above) if len(cells) == width]
    full = full or [i for i, cells in enumerate(above) if len(cells) in fits][-1:]
    if len(full) > 1 and sample[full[0]][0] + 1 < sample[full[1]][0]:
        full = full[1:]  # a blank line sets a title off
    if full:
        return sample[full[0]][1], full[0] + 1
    if above and len(above[-1]) > 1 and abs(len(above[-1]) - width) == 1:
        raise ValueError(
            f"{path}, line {sample[first - 1][0]}: {len(above[-1])} names above rows of {width} "
            "cells; make the header fit, or remove the line if it is a title"
        )
    if first < len(sample):
        line, cells = sample[first]
        counting = [cell.strip() for cell in cells[:-1] if cell.strip()]
        if len(counting) > 2 and counting == [str(j) for j in range(len(counting))]:
            raise ValueError(
                f"{path}, line {line}: 0, 1, 2, ... could be names or data; say which with "
                f"--header {line} or --header none"
            )
    return None, first
