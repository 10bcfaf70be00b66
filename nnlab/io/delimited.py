"""Rows of text cells from a CSV, TSV or whitespace-separated file, and where its header is."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nnlab.io.binary import MAX_BYTES, refuse_past_limit

MAX_COLUMNS = 100_000
MAX_LINE = 1 << 22  # characters

_SAMPLE = 200  # rows from which the layout is judged
_SEPARATORS = "\t;,| "  # if a line has several, the first of them separates its cells
_NUMBER = re.compile(r"[-+]?(?:[\d.,]*\d[\d.,]*(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_PLAIN = re.compile(r"[-+]?\d*[.,]?\d+(?:e[-+]?\d+)?", re.IGNORECASE)
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "?", "-"}


class Row(NamedTuple):
    line: int  # from 1
    cells: list[str]  # without the empty ones at the end
    length: int  # with them


class Layout(NamedTuple):
    separator: str
    width: int
    length: int
    """Of a typical row, with any empty cells at its end."""
    names: list[str] | None
    titles: list[int]
    """The lines above the table that were passed over."""
    rows: Iterator[Row]


def read(
    path: Path, file: Any, header: int | bool | None, decimal: str | None, expected: Collection[str]
) -> Layout:
    """The layout of an open binary file. A line with all the `expected` names is the header."""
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
    separator = _separator(filled, decimal)
    rows = _rows(path, itertools.chain(head, lines), separator)
    sample = list(itertools.islice(rows, _SAMPLE))
    if not sample:
        raise ValueError(f"{path} has no rows")
    width, wanted = _typical([len(row.cells) for row in sample]), {n.casefold() for n in expected}
    if header is None and wanted:
        named = (r.line for r in sample if wanted <= {c.strip().casefold() for c in r.cells})
        header = next(named, None)
    if header is None:
        header = _find_header(path, sample, width, separator)
    names = next((row.cells for row in sample if row.line == header), None)
    if header and names is None:
        raise ValueError(f"header is line {header}, but {path} has no such line near its top")
    if names is None:
        first = _first_data(sample, _numeric_columns(sample, width), width)
    else:
        first = sum(row.line <= header for row in sample)
    titles = [row.line for row in sample[:first] if row.line != header]
    length = _typical([row.length for row in sample[first:] or sample])
    if names is not None:
        names = [name.strip() for name in _without_hash(names, width)]
        width = len(names)
    if width > MAX_COLUMNS:
        raise ValueError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
    return Layout(separator, width, length, names, titles, itertools.chain(sample[first:], rows))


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


def _separator(lines: list[str], decimal: str | None) -> str:
    """Sniffed from a typical line, preferring the separator that leaves most of it numbers."""
    bare_commas = decimal == "," and not any(re.search(r'"[-+\d]+,\d', line) for line in lines)
    options = _SEPARATORS.replace(",", "") if bare_commas else _SEPARATORS
    bare = [re.sub(r'"[^"]*"', "", line.strip()) for line in lines] or [""]
    present = {"".join(s for s in options if s in line): line for line in bare}
    typical = _typical(["".join(s for s in options if s in line) for line in bare])

    def numeric(separator: str) -> int:
        cells = map(str.strip, present[typical].split(separator))
        return sum(len(cell) for cell in cells if _PLAIN.fullmatch(cell))

    sniffer = csv.Sniffer()
    sniffer.preferred = [*sorted(typical, key=numeric, reverse=True), " "]
    return sniffer.sniff(typical + " ", options).delimiter


def _rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[Row]:
    """Without blank rows, and without empty cells at a row's end."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num > start and any(_holds_rows(cell, separator) for cell in cells):
                raise csv.Error("a quotation mark is not closed")
            length = len(cells)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(start, cells, length)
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


def _numeric_columns(sample: list[Row], width: int) -> list[int]:
    body = [row.cells for row in sample if len(row.cells) == width][-20:]
    return [j for j in range(width) if 2 * sum(is_number(cells[j]) for cells in body) >= len(body)]


def _first_data(rows: list[Row], numeric: list[int], width: int) -> int:
    """The index of the first row that may be data. A bad one is then refused, never dropped."""

    def may_be_data(cells: list[str]) -> bool:
        own = [cells[j].strip().lower() for j in numeric if j < len(cells)]
        numbers = sum(map(is_number, own))
        if len(cells) != width:
            return 2 * numbers > len(own)
        gaps = (cell in _MISSING or re.fullmatch(r"#.*[!?]", cell) for cell in own)
        return numbers > 0 or (bool(own) and all(gaps))

    return next((i for i, row in enumerate(rows) if may_be_data(row.cells)), len(rows))


def _find_header(path: Path, sample: list[Row], width: int, separator: str) -> int:
    """The header's line, or 0: a row of text as wide as the table, above its first good row."""
    numeric = _numeric_columns(sample, width)

    def is_good(cells: list[str]) -> bool:
        return (
            bool(numeric)
            and all(is_number(cells[j]) for j in numeric if j < len(cells))
            and any(map(is_number, cells))
        )

    top = list(itertools.takewhile(lambda row: not is_good(row.cells), sample))
    texts = [row._replace(cells=_without_hash(row.cells, width)) for row in top]
    texts = [row for row in texts if _first_data([row], numeric, width)]
    full = [row.line for row in texts if len(row.cells) == width]
    if len(full) > 1 and full[0] + 1 < full[1]:
        return full[1]  # a blank line sets a title off
    # A header is wider than its rows if the last columns are mostly empty.
    wider = [row.line for row in texts if len(row.cells) > width and separator != " "]
    if full or wider:
        return full[0] if full else wider[-1]
    if texts and len(texts[-1].cells) > 1 and abs(len(texts[-1].cells) - width) == 1:
        raise ValueError(
            f"{path}, line {texts[-1].line}: {len(texts[-1].cells)} names above rows of {width} "
            "cells; make the header fit, or remove the line if it is a title"
        )
    body = [row for row in sample[len(top) :] if len(row.cells) == width]
    if body and _could_be_names(body[0].cells, [row.cells for row in body[1:]], numeric):
        raise ValueError(
            f"{path}, line {body[0].line} could be names or data; say which with "
            f"--header {body[0].line} or --header none"
        )
    return 0


def _could_be_names(cells: list[str], below: list[list[str]], numeric: list[int]) -> bool:
    """Numbers name columns too: 0, 1, 2, or years and wavelengths beside a word like "class"."""
    numbers = [cells[j].strip() for j in numeric]
    if len(cells) > 3 and [cell.strip() for cell in cells[:-1]] == list(
        map(str, range(len(cells) - 1))
    ):
        return True
    values = [float(cell.replace(",", ".")) for cell in numbers if _PLAIN.fullmatch(cell)]
    if len(set(values)) < max(2, len(numbers)) or values not in (
        sorted(values),
        sorted(values)[::-1],
    ):
        return False
    labels = ((cells[j], {row[j] for row in below}) for j in range(len(cells)) if j not in numeric)
    return any(cell not in others and 0 < 3 * len(others) <= len(below) for cell, others in labels)
