"""Preparation of a table for training: choosing the task, splitting the rows and encoding them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnlab import datasets
from nnlab.storage.files import AnyPath
from nnlab.tables import columns, targets
from nnlab.tables.columns import Encoding
from nnlab.tables.reading import inference
from nnlab.tables.reading.cells import Cells
from nnlab.tables.reading.footer import drop_footer
from nnlab.tables.reading.messages import (
    describe_missing_targets,
    format_list,
    format_option,
    raise_problems,
)
from nnlab.tables.reading.read import open_sheet, read_cells, select_columns
from nnlab.tables.reading.sheet import Column, ReadOptions, Sheet
from nnlab.tables.scaling import Scaling, identity_scaling, standard_scaling
from nnlab.tables.schema import Schema
from nnlab.tables.splits import stratified_holdout

Data = tuple[np.ndarray, np.ndarray]  # (x, y)

_TEST_SHARE, _MIN_ROWS = 0.2, 5


class ColumnSummary(NamedTuple):
    """One line of the table that `nnlab train` prints, and one entry of its JSON's "columns".

    Attributes:
        column: The column's name or position.
        taken_for: How it was used, or why it was left out.
        filled: The number of missing values in it.
    """

    column: Column
    taken_for: str
    filled: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A table that is ready for training.

    Attributes:
        schema: The task, the columns and their encodings.
        reason: Why this task was chosen.
        train: The encoded and scaled training rows. For an autoencoder or PCA, y is x.
        test: The test rows, likewise.
        x_scaling: The scaling of the numeric features.
        y_scaling: The scaling of a regression's target.
        notes: What the user should know about how the files were read.
        columns: What became of each column.
    """

    schema: Schema
    reason: str
    train: Data
    test: Data
    x_scaling: Scaling
    y_scaling: Scaling
    notes: Sequence[str] = ()
    columns: Sequence[ColumnSummary] = ()


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The options of `nnlab train` that concern the data, each named after its flag.

    `nnlab train --help` describes them. None means that the choice is inferred from the table.
    """

    model: str = "mlp"
    target: Column | None = None
    task: targets.Task | None = None
    drop: Sequence[Column] = ()
    keep: Sequence[Column] = ()
    categorical: Sequence[Column] = ()
    gap: Sequence[str] = ()
    header: int | bool | None = None
    decimal: str | None = None
    labels: AnyPath | None = None
    test: AnyPath | None = None
    test_labels: AnyPath | None = None
    scale: bool = True
    seed: int = 0


def from_file(path: AnyPath, options: TableOptions) -> Problem:
    """Prepare the table in a file. Without a test file, a fifth of its rows are the test rows.

    Medians, categories and scalings are learnt from the training rows alone.
    """
    sheet = open_sheet(
        path, ReadOptions(options.header, options.decimal, options.labels, options.gap)
    )
    is_supervised = options.model == "mlp"
    requested = -1 if options.target is None and is_supervised else options.target
    candidates, target = select_columns(sheet, requested, options.drop)
    wanted = [*candidates, target] if is_supervised and target is not None else candidates
    cells = drop_footer(sheet, read_cells(sheet, wanted, options.gap))
    keep = sheet.positions(options.keep)

    rows = np.ones(len(cells[wanted[0]].missing), bool)
    task, reason, labels, y = options.model, "as asked", None, np.zeros(len(rows), np.int32)
    target_use = "not used"
    if is_supervised and target is not None:
        rows = _rows_with_target(sheet, target, cells[target], options.gap, target in keep)
        task, reason = targets.choose_task(sheet, target, cells[target], rows, options.task)
        if task == "classification":
            labels = targets.class_labels(sheet, cells[target], rows)
        y = targets.encode_targets(sheet, cells[target], rows, labels)
        target_use = (
            f"{len(labels):,} classes" if labels else str(Encoding(unit=cells[target].unit))
        )
    train = rows if options.test else _training_rows(sheet, y, rows, options.seed)
    encodings, uses = _learn_encodings(
        sheet, {j: cells[j] for j in candidates}, rows, train, keep, options.categorical
    )
    raise_problems(path, sheet.problems)

    schema = Schema(
        task=task,
        names=sheet.names,
        width=sheet.width,
        features=list(encodings),
        target=target,
        codings=list(encodings.values()),
        labels=labels,
        decimal=sheet.decimal,
        separator=sheet.separator,
        gaps=list(options.gap),
    )
    features = [cells[j] for j in encodings]
    test = features, y, rows & ~train
    if options.test:
        test = _read_test_file(options.test, schema, options, sheet.notes)
    numbers = schema.numeric_features(features, train)
    x_scaling = standard_scaling(numbers) if options.scale else identity_scaling(numbers.shape[1])
    y_scaling = standard_scaling(y[train]) if task == "regression" else identity_scaling(1)
    del numbers  # to free its memory

    def encode(features: list[Cells], y: np.ndarray, rows: np.ndarray) -> Data:
        x = schema.encode(features, rows, x_scaling).to_array()
        if not is_supervised:
            return x, x
        return x, y[rows] if labels else y_scaling.apply(y[rows])

    uses |= dict.fromkeys(sheet.binary_columns, "left out: binary")
    if target is not None:
        uses[target] = f"target: {target_use}"
    filled = {j: int((rows & cells[j].missing).sum()) for j in encodings}
    summaries = [
        ColumnSummary(sheet.column_name(j), uses.get(j, "left out: as asked"), filled.get(j, 0))
        for j in range(sheet.width)
    ]
    splits = encode(features, y, train), encode(*test)
    return Problem(schema, reason, *splits, x_scaling, y_scaling, sheet.notes, summaries)


def _rows_with_target(
    sheet: Sheet, j: int, cells: Cells, missing_words: Sequence[str], keep_words: bool
) -> np.ndarray:
    """The mask of the rows that have a target. The notes say how a word like "NA" was read."""
    rows, name = ~inference.missing_targets(cells, missing_words, keep_words), sheet.column_name(j)
    if not rows.any():
        raise_problems(
            sheet.path, [*sheet.problems, f"the target {name!r} is empty; check `target`"]
        )
    if (rows & cells.missing).any():
        words = list(cells.value_counts(rows & cells.missing))
        remedy = format_option("gap", words)
        sheet.notes.append(
            f"{format_list(words)} was read as a label; if it is missing, use {remedy}"
        )
    if not rows.all():
        note = describe_missing_targets((~rows).sum())
        could_be_label = cells.words.any() and any(map(str.isalpha, cells.value_counts(~rows)))
        if could_be_label and not missing_words:
            note += f"; if their word is a label, use {format_option('keep', [name])}"
        sheet.notes.append(note)
    return rows


def _training_rows(sheet: Sheet, y: np.ndarray, rows: np.ndarray, seed: int) -> np.ndarray:
    train = rows.copy()
    train[rows] = ~stratified_holdout(y[rows], _TEST_SHARE, seed)
    if rows.sum() < _MIN_ROWS:
        sheet.problems.append(f"there are only {rows.sum()} rows; training needs {_MIN_ROWS}")
    elif (train == rows).all() and not sheet.problems:
        sheet.problems.append("each label occurs about once, so none can be tested; check `target`")
    return train


def _learn_encodings(
    sheet: Sheet,
    candidates: dict[int, Cells],
    rows: np.ndarray,
    train: np.ndarray,
    keep: set[int],
    categorical: Sequence[Column],
) -> tuple[dict[int, Encoding], dict[int, str]]:
    """The encoding of each feature, and a description of each candidate, both by position."""
    as_categories = sheet.positions(categorical)
    encodings, uses, left_out = {}, {}, {}
    for j, cells in candidates.items():
        is_requested = j in keep or j in as_categories
        if not (train & ~cells.missing).any() and not (rows & cells.words).any():
            uses[j] = "left out: empty"
        elif not is_requested and (reason := columns.reason_to_leave_out(sheet, j, cells, train)):
            uses[j], left_out[sheet.column_name(j)] = f"left out: {reason}", reason
        else:
            encodings[j] = columns.learn_encoding(sheet, j, cells, rows, train, j in as_categories)
            uses[j] = str(encodings[j])

    listed = format_list([f"{name!r} ({reason})" for name, reason in left_out.items()], 12)
    advice = f"column {listed}; to use one, add {format_option('keep', list(left_out)[:1])}"
    if not encodings:
        sheet.problems.append(f"no features are left{f' without {advice}' if left_out else ''}")
    elif left_out:
        sheet.notes.append(f"left out: {advice}")
    same_names = (sheet.find_name(sheet.names[j]) for j in encodings if sheet.names)
    if repeats := sorted({j for same in same_names for j in same[1:] if j in candidates}):
        sheet.problems.append(
            f"column {format_list(repeats)} has the name of an earlier one; rename it, or use "
            f"{format_option('drop', repeats)}"
        )
    return encodings, uses


def _read_test_file(
    path: AnyPath, schema: Schema, options: TableOptions, notes: list[str]
) -> tuple[list[Cells], np.ndarray, np.ndarray]:
    """Its features, its targets, and the mask of the rows that have one. Appends to `notes`."""
    is_supervised = options.model == "mlp"
    read_options = ReadOptions(options.header, options.decimal, options.test_labels)
    sheet, positions, cells = schema.read(path, read_options, with_target=is_supervised)
    rows, y = np.ones(len(cells[0].missing), bool), np.zeros(0)
    if is_supervised:
        position, target = positions.pop(), cells.pop()
        rows = ~target.missing
        if schema.labels and not rows.all():  # NA is a label here if it was one in training
            labels, codes = target.factorized
            rows |= np.isin(labels, schema.labels)[codes]
        if not rows.any():
            sheet.problems.append("no row has a target")
        elif not rows.all():
            sheet.notes.append(describe_missing_targets((~rows).sum()))
        if not schema.labels and target.words.any():
            columns.report_invalid(sheet, position, target, target.words)
        y = targets.encode_targets(sheet, target, rows, schema.labels)
    for j, column, encoding in zip(positions, cells, schema.codings, strict=True):
        columns.check_column(sheet, j, column, encoding, rows)
    raise_problems(path, sheet.problems)
    notes += [f"in the test file, {note}" for note in sheet.notes]
    return cells, y, rows


def from_digits(model: str) -> Problem:
    """Prepare the shipped digits for a model. Their pixels are in [0, 1], so nothing is scaled."""
    data, labels = datasets.digits(), [str(digit) for digit in range(10)]
    schema = Schema("classification", None, 65, list(range(64)), 64, [Encoding()] * 64, labels)
    train, test = data.train, data.test
    if model != "mlp":
        schema = dataclasses.replace(schema, task=model, labels=None)
        train, test = (train[0], train[0]), (test[0], test[0])
    scalings = identity_scaling(64), identity_scaling(1)
    return Problem(schema, "the shipped digits", train, test, *scalings, [data.credit])
