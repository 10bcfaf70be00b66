"""Text cells to numbers, strictly, with one decimal mark for a whole file."""

import re
from collections.abc import Callable, Sequence

import numpy as np

_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")


class Numbers:
    """Converts blocks of cells. A cell that it refuses is reported as refuse(index, why)."""

    def __init__(self, separator: str, decimal: str | None) -> None:
        self.decimal = decimal
        # Where semicolons separate, a comma is decimal and 1.234 could be either; elsewhere a point
        # is decimal and 1,234 could be either.
        self._unusual = "." if separator == ";" else ","
        self._doubt: ValueError | None = None

    def convert(self, cells: Sequence[str], refuse: Callable[[int, str], ValueError]) -> np.ndarray:
        """The cells as finite float64 numbers."""
        text = "\0".join(cells)
        if self.decimal is None and ("," in text or "." in text):
            self.decimal = next(c for c in text if c in ".,")
            if self.decimal == self._unusual:
                index = next(i for i, cell in enumerate(cells) if self._unusual in cell)
                self._doubt = refuse(index, "could have a decimal mark or a thousands separator")
        if self._doubt and any(self._unusual in c and not _GROUPED.fullmatch(c) for c in cells):
            self._doubt = None
        foreign = "." if self.decimal == "," else ","
        plain = text.replace(",", ".").split("\0") if self.decimal == "," else cells
        try:
            if foreign not in text and "_" not in text and len(plain) == len(cells):
                values = np.fromiter(map(float, plain), np.float64, len(cells))
                if np.isfinite(values).all():
                    return values
        except ValueError:
            pass
        faults = ((i, self._fault(cell, foreign)) for i, cell in enumerate(cells))
        raise refuse(*next((i, why) for i, why in faults if why))

    def finish(self) -> None:
        """Raise if the file never showed what its marks mean."""
        if self._doubt:
            raise ValueError(f"{self._doubt}; if it is decimal, say --decimal {self._unusual}")

    def _fault(self, cell: str, foreign: str) -> str:
        if not cell.strip():
            return "is empty"
        try:
            value = float(cell.replace(",", ".").replace("_", "x"))
        except ValueError:
            return "is not a number"
        if foreign in cell:
            return f"has a '{foreign}', but the file's decimal mark is '{self.decimal}'"
        return "" if np.isfinite(value) else "is not finite"
