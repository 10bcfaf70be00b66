"""A table from rows of text."""

import itertools
from pathlib import Path

import numpy as np

from nnlab.io import delimited
from nnlab.io.cells import Numbers
from nnlab.io.table import Selector, Table

_BLOCK_CELLS = 1 << 16


def from_text(path: Path, layout: delimited.Layout, select: Selector, decimal: str | None) -> Table:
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
