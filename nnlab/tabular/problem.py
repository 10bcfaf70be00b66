"""A table made ready for training: its task chosen, its rows split and its columns scaled."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from nnlab import datasets
from nnlab.io.table import Table
from nnlab.tabular import targets
from nnlab.tabular.model import Schema
from nnlab.tabular.scaling import Scaling, standardising, unscaled

Pair = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """`train` and `test` are scaled. With no target, their y is their x."""

    schema: Schema
    reason: str
    """Why this task."""
    train: Pair
    test: Pair
    x_scaling: Scaling
    y_scaling: Scaling
    notes: Sequence[str] = ()


def schema_of(table: Table, model: str, task: targets.Task | None) -> tuple[Schema, str]:
    """What a `model` of this kind would learn from the table, and why."""
    chosen, reason = targets.choose_task(table, task) if model == "mlp" else (model, "as asked")
    labels = targets.classes(table) if chosen == "classification" else None
    used = [table.names[j] for j in table.selection.features] if table.names else []
    if len(set(used)) < len(used):
        twice = next(name for name in used if used.count(name) > 1)
        raise ValueError(f"two columns are named {twice!r}; rename one, or --drop it by position")
    return Schema(chosen, table.names, table.width, *table.selection, labels, table.decimal), reason


def from_tables(
    schema: Schema, reason: str, table: Table, test: Table | None, seed: int, scale: bool
) -> Problem:
    """With no `test` table, a fifth of the rows is held out. Only training rows set the scaling."""

    def y_of(table: Table) -> np.ndarray:
        if schema.labels:
            return targets.class_numbers(table, schema.labels)
        if schema.task != "regression" or table.y is None:
            return np.zeros(len(table.x), np.int32)
        targets.choose_task(table, "regression")
        return table.y[:, None]

    x, y = table.x, y_of(table)
    if test is None:
        mask = targets.held_out(targets.quantile_groups(y[:, 0]) if y.ndim == 2 else y, seed)
        pairs = (x[~mask], y[~mask]), (x[mask], y[mask])
    else:
        pairs = (x, y), (test.x, y_of(test))
    x_scaling = standardising(pairs[0][0]) if scale else unscaled(x.shape[1])
    y_scaling = standardising(pairs[0][1]) if schema.task == "regression" else unscaled(1)

    def scaled(x: np.ndarray, y: np.ndarray) -> Pair:
        z = x_scaling.apply(x)
        return z, y if schema.labels else y_scaling.apply(y) if schema.task == "regression" else z

    notes = [*table.notes, *(f"in the test file: {note}" for note in (test.notes if test else ()))]
    train, held = (scaled(*pair) for pair in pairs)
    return Problem(schema, reason, train, held, x_scaling, y_scaling, notes)


def from_digits(model: str) -> Problem:
    """The shipped digits, whose pixels are in [0, 1] already."""
    data, labels = datasets.digits(), [str(digit) for digit in range(10)]
    schema = Schema("classification", None, 65, list(range(64)), 64, labels)
    train, test = data.train, data.test
    if model != "mlp":
        schema = dataclasses.replace(schema, task=model, labels=None)
        train, test = (train[0], train[0]), (test[0], test[0])
    return Problem(
        schema, "the shipped digits", train, test, unscaled(64), unscaled(1), [data.credit]
    )
