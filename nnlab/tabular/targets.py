"""Whether targets are classes or quantities, and the split that follows from that."""

from typing import Literal, TypeAlias

import numpy as np

from nnlab.io.delimited import is_number
from nnlab.io.table import Table

Task: TypeAlias = Literal["classification", "regression"]

MAX_CLASSES = 10_000
_FEW = 50  # distinct whole numbers, up to which they may be labels
_TEST_SHARE = 0.2


def choose_task(table: Table, asked: Task | None) -> tuple[Task, str]:
    """The task, and why."""
    assert table.y is not None
    y, distinct = table.y, set(table.y.tolist())
    few = len(distinct) <= min(_FEW, max(2, len(y) // 4))
    if y.dtype != object:
        if asked:
            return asked, "as asked"
        if len(distinct) == 2 or (few and all(value == int(value) for value in distinct)):
            return "classification", f"the target takes only {len(distinct)} values"
        return "regression", f"the target is a number with {len(distinct):,} values"
    if asked == "classification":
        return asked, "as asked"
    if asked or (not few and 2 * sum(map(is_number, distinct)) > len(distinct)):
        row = next((i for i, label in enumerate(y) if not is_number(label)), 0)
        raise ValueError(
            f"{table.where(row)}: the target {y[row]!r} is not a number; mend it, or say "
            "--task classification"
        )
    spelled: dict[str, str] = {}
    for label in sorted(distinct):
        if (other := spelled.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"the labels {other!r} and {label!r} differ only in case; make them agree, or say "
                "--task classification to keep them apart"
            )
    return "classification", "the target is text"


def classes(table: Table) -> list[str]:
    """The distinct labels in order, each as the file first spells it."""
    assert table.y is not None
    values, first = np.unique(table.y, return_index=True)
    if not 2 <= len(values) <= MAX_CLASSES:
        raise ValueError(
            f"the target has {len(values):,} distinct value(s), but classification takes 2 to "
            f"{MAX_CLASSES:,}; check --target"
        )
    if table.y_text is not None:
        return table.y_text[first].tolist()
    return [str(v if isinstance(v, str) or v != int(v) else int(v)) for v in values.tolist()]


def class_numbers(table: Table, labels: list[str]) -> np.ndarray:
    """Each row's index in `labels`. Numbers match by value, so 1.0 is 1."""
    assert table.y is not None
    if table.y.dtype != object and all(map(is_number, labels)):
        known: dict = {float(label.replace(",", ".")): i for i, label in enumerate(labels)}
        found = table.y.tolist()
    else:
        known = {label: i for i, label in enumerate(labels)}
        found = list(map(str, (table.y if table.y_text is None else table.y_text).tolist()))
    numbers = np.array([known.get(label, -1) for label in found], np.int32)
    if numbers.min() < 0:
        row = int(numbers.argmin())
        raise ValueError(f"{table.where(row)} of the test file has the new label {found[row]!r}")
    return numbers


def held_out(groups: np.ndarray, seed: int) -> np.ndarray:
    """A mask of a random fifth of each group. Every group keeps a row for training."""
    if len(groups) < 5:
        raise ValueError(f"there are only {len(groups)} rows; training needs at least 5")
    order = np.lexsort((np.random.default_rng(seed).random(len(groups)), groups))
    sizes = np.bincount(groups)
    ends = np.cumsum(sizes)
    # Rounding the running total, not each group, keeps the whole at a fifth.
    quotas = np.minimum(np.diff(np.round(_TEST_SHARE * np.append(0, ends))), sizes - 1)
    if not quotas.clip(0).any():
        raise ValueError("every label occurs about once, so nothing can be tested; check --target")
    mask = np.empty(len(groups), bool)
    mask[order] = np.arange(len(groups)) - (ends - sizes)[groups[order]] < quotas[groups[order]]
    return mask


def quantile_groups(y: np.ndarray) -> np.ndarray:
    """Up to ten groups of equal size by rank, which stratify a quantity."""
    return np.argsort(np.argsort(y, kind="stable")) * min(10, max(1, len(y) // 5)) // len(y)
