"""Strict conversion of columns of text to numbers, with one decimal mark for the whole file."""

import collections
import concurrent.futures
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnlab.tables.reading.cells import Cells, factorize
from nnlab.tables.reading.messages import format_list, format_option
from nnlab.tables.reading.parsing import CURRENCIES, MISSING_WORDS, Number, is_missing, parse_number
from nnlab.tables.reading.rows import string_array
from nnlab.tables.reading.sheet import Sheet

_SAMPLE_CELLS = 1000  # from the first rows, to detect the decimal mark


def convert_columns(
    sheet: Sheet,
    positions: Sequence[int],
    missing_words: Collection[str],
    default_decimal: str | None,
) -> dict[int, Cells]:
    """Convert columns of text, and set the sheet's decimal mark if it has none yet.

    The arguments are those of `read_cells`. An ambiguous number is recorded as a problem.
    """
    texts = [sheet.columns[j] for j in positions]
    words = MISSING_WORDS | {word.strip().lower() for word in missing_words}
    is_mark_known = sheet.decimal is not None
    if not is_mark_known:
        sheet.decimal = _detect_decimal_mark(texts, sheet.separator) or default_decimal
        is_mark_known = default_decimal is not None and sheet.decimal == default_decimal
    mark = sheet.decimal or "."
    # A comma may always be a thousands separator. So may a point, in a file with semicolons.
    is_mark_doubtful = not is_mark_known and (
        mark == "," or (sheet.separator == ";" and not sheet.decimal)
    )

    def convert_quickly(text: Any) -> Cells | None:
        if is_mark_doubtful and _contains(text, mark) and not _count_evidence(text[:100])[mark]:
            return None
        return _convert_with_arrow(text, mark, words)

    with concurrent.futures.ThreadPoolExecutor(pa.cpu_count()) as pool:
        quick_results = list(pool.map(convert_quickly, texts))
    columns, ambiguous = {}, []
    for j, cells in zip(positions, quick_results, strict=True):
        if cells is None:
            cells, numbers = _convert_in_python(sheet.columns[j], mark, words)
            is_numeric = cells.words.sum() <= np.isfinite(cells.numbers).sum()
            if is_numeric and not is_mark_known and _is_ambiguous(numbers, sheet):
                code = next(i for i, number in enumerate(numbers) if number and number.is_ambiguous)
                ambiguous.append((j, int((cells.factorized[1] == code).argmax())))
        columns[j] = cells
    if ambiguous:
        j, row = ambiguous[0]
        cell = columns[j].as_written(row)
        others = format_list([repr(sheet.column_name(k)) for k, _ in ambiguous[1:]])
        written, other = (",", ".") if "," in cell else (".", ",")
        sheet.problems.append(
            f"{sheet.locate(row)}, column {sheet.column_name(j)!r}: {cell!r} could have a decimal "
            f"mark or a thousands separator{others and f', as could {others}'}; use "
            f"{format_option('decimal', written)} for the first, or "
            f"{format_option('decimal', other)} for the second"
        )
    return columns


def _contains(text: Any, character: str) -> bool:
    """Whether any cell has the character. This searches the raw bytes, which is fast."""
    return any(character.encode() in bytes(chunk.buffers()[2] or b"") for chunk in text.chunks)


def _count_evidence(text: Any) -> collections.Counter[str]:
    """For each decimal mark, how many distinct cells of a numeric column are valid only with it."""
    cells = [cell for cell in map(str.strip, text.unique().to_pylist()) if not is_missing(cell)]
    numbers = list(filter(None, map(parse_number, cells)))
    marks = (mark for number in numbers if len(number.values) == 1 for mark in number.values)
    return collections.Counter(marks if 2 * len(numbers) >= len(cells) else ())


def _detect_decimal_mark(columns: list[Any], separator: str | None) -> str | None:
    """The decimal mark that the first rows prove, or else the one that the whole file proves."""
    votes = collections.Counter[str]()
    for text in columns:
        votes += _count_evidence(text[: max(3, _SAMPLE_CELLS // len(columns))])
        if votes.total() >= _SAMPLE_CELLS:
            break
    if not votes and (separator == ";" or any(_contains(text, ",") for text in columns)):
        for text in columns:
            if _contains(text, ",") or _contains(text, "."):
                votes += _count_evidence(text)
    return votes.most_common(1)[0][0] if votes else None


def _convert_with_arrow(text: Any, mark: str, missing_words: frozenset[str]) -> Cells | None:
    """Convert a column of plain numbers and missing values. Any other column gives None."""
    if mark == "," and _contains(text, "."):
        return None
    numbers = _cast_to_float(text, mark)
    if numbers is None:
        sample = (cell.strip().lower() for cell in text[:20].to_pylist())
        if any(cell.isalpha() and cell not in missing_words for cell in sample):
            return None
        text = pc.utf8_trim_whitespace(text)
        missing = pc.is_in(pc.utf8_lower(text), string_array(sorted(missing_words)))
        numbers = _cast_to_float(pc.if_else(missing, string_array(["nan"])[0], text), mark)
    return None if numbers is None else Cells(numbers, np.isnan(numbers), text)


def _cast_to_float(text: Any, mark: str) -> np.ndarray | None:
    if mark == ",":
        text = pc.replace_substring(text, ",", ".")
    try:
        text[:100].cast(pa.float64())  # fail early, because Arrow goes on after a bad cell
        return np.from_dlpack(text.cast(pa.float64()).combine_chunks())
    except pa.ArrowInvalid:
        return None


def _convert_in_python(
    text: Any, mark: str, missing_words: frozenset[str]
) -> tuple[Cells, list[Number | None]]:
    """Convert any column, by parsing each distinct cell once. Also returns the parsed cells.

    A number with another unit than the column's most common one counts as a word. Zero and money
    may be written without the unit.
    """
    text = pc.utf8_trim_whitespace(text)
    labels, codes = factorize(text)
    missing = np.array([label.lower() in missing_words for label in labels], bool)
    numbers = [None if label.lower() in missing_words else parse_number(label) for label in labels]

    units = collections.Counter[str]()
    for number, count in zip(numbers, np.bincount(codes).tolist(), strict=True):
        if number and (number.unit or any(number.values.values())):
            units[number.unit] += count
    if CURRENCIES & set(units):
        del units[""]
    unit = units.most_common(1)[0][0] if units else ""

    def value_of(number: Number | None) -> float:
        if number is None:
            return np.nan
        value = number.values.get(mark, np.nan)
        needs_no_unit = not number.unit and (unit in CURRENCIES or value == 0)
        return value if number.unit == unit or needs_no_unit else np.nan

    values = np.array(list(map(value_of, numbers)), float)
    return Cells(values[codes], missing[codes], text, unit), numbers


def _is_ambiguous(parsed: list[Number | None], sheet: Sheet) -> bool:
    """Whether a column has numbers such as 1,234 whose meaning the file leaves open."""
    numbers, mark = list(filter(None, parsed)), sheet.decimal or "."
    other_mark = "," if mark == "." else "."
    ambiguous = [number.digits for number in numbers if number.is_ambiguous]
    proofs = [number.digits for number in numbers if list(number.values) == [mark]]
    if not ambiguous:
        return False
    if sheet.decimal is None:
        return sheet.separator == ";" or any("," in digits for digits in ambiguous)
    if any(other_mark in digits for digits in ambiguous):
        # The other mark groups thousands if the column also has a number like 1,234.5, or if it
        # holds only integers and the file is written with decimal points.
        holds_integers = not proofs and mark == "." and sheet.separator != ";"
        return not holds_integers and not any(other_mark in digits for digits in proofs)
    # A program that wrote 12.5 as 12,500 would not write 950 without decimals.
    has_trailing_zero = any(digits.endswith("0") for digits in ambiguous)
    return mark == "," and not proofs and has_trailing_zero and len(ambiguous) < len(numbers)
