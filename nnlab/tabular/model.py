"""A trained model with all that it needs to answer a new table."""

import csv
import dataclasses
import functools
from collections.abc import Iterator
from typing import IO, Any

import jax
import numpy as np

from nnlab._support.arrays import Params, row_blocks
from nnlab.io import files
from nnlab.io.delimited import is_number
from nnlab.io.files import AnyPath
from nnlab.io.read import read_selected
from nnlab.io.table import Selection, Table, position
from nnlab.models import storage
from nnlab.models.autoencoder import encode
from nnlab.models.pca import PCA
from nnlab.networks.network import Network
from nnlab.tabular.scaling import Scaling

OUTPUTS = {
    "classification": ("labels", "probabilities"),
    "regression": ("values",),
    "autoencoder": ("codes", "reconstructions"),
    "pca": ("codes", "reconstructions"),
}
_BLOCK = 1 << 20


@dataclasses.dataclass(frozen=True)
class Schema:
    """The training file's columns."""

    task: str
    names: list[str] | None
    width: int
    features: list[int]
    target: int | None
    labels: list[str] | None = None
    decimal: str | None = None

    def read(self, path: AnyPath, with_target: bool = False, **options: Any) -> Table:
        """The same columns from another file. `options` are those of `read_table`."""
        if self.decimal == "," and len(self.features) == 1 and not options.get("decimal"):
            options["decimal"] = ","  # or a lone column of 1,5 would be read as two
        expected = [self.names[j] for j in self.features] if self.names else []
        select = functools.partial(self._select, with_target=with_target)
        table = read_selected(path, select, expected, **options)
        by_position = [f"{path} has no header, so its columns were matched by position"]
        notes = [*table.notes, *(by_position if self.names and not table.names else [])]
        return dataclasses.replace(table, notes=notes)

    def _select(self, names: list[str] | None, width: int, with_target: bool = False) -> Selection:
        """The same columns in another file: by name if both have a header, else by position."""
        wanted = self.features + ([self.target] if with_target and self.target is not None else [])
        if names and self.names:
            known = {name.casefold() for name in names}
            if missing := [self.names[j] for j in wanted if self.names[j].casefold() not in known]:
                raise ValueError(f"it lacks the column(s) {', '.join(map(repr, missing[:12]))}")
            found = [position(self.names[j], names, width) for j in wanted]
        elif width == self.width:
            found = wanted
        elif not with_target and width == len(wanted):
            found = list(range(width))
        elif not with_target and self.target is not None and width == self.width - 1:
            found = [j - (j > self.target) for j in wanted]
        else:
            raise ValueError(
                f"it has {width} columns, but with no names to match it needs the {self.width} of "
                "the training file"
                + ("" if with_target else f", or just the {len(wanted)} features")
            )
        count = len(self.features)
        return Selection(found[:count], found[count] if len(found) > count else None)

    def name(self, column: int | None, otherwise: str) -> str:
        return self.names[column] if self.names and column is not None else otherwise


@dataclasses.dataclass(frozen=True, eq=False)
class TableModel:
    """A network with its parameters, or a PCA model, between the scalings of its table."""

    schema: Schema
    core: Network | PCA
    params: Params | None
    x_scaling: Scaling
    y_scaling: Scaling

    def save(self, path: AnyPath) -> None:
        """One file, which `nnlab.load` opens too."""
        header, arrays = storage.packed(self.core, self.params)
        for side, scaling in (("x", self.x_scaling), ("y", self.y_scaling)):
            arrays |= {f"table.{side}_{k}": v for k, v in scaling._asdict().items()}
        files.write(path, header | {"table": dataclasses.asdict(self.schema)}, arrays)

    def answer(self, x: np.ndarray, output: str) -> np.ndarray:
        """Probabilities, codes, or values or reconstructions in the table's own units."""
        return np.concatenate([self._answer(x[rows], output) for rows in row_blocks(x, _BLOCK)])

    def _answer(self, x: np.ndarray, output: str) -> np.ndarray:
        z, core, params = self.x_scaling.apply(x), self.core, self.params or {}
        if output == "codes":
            return np.asarray(core.encode(z) if isinstance(core, PCA) else encode(core, params, z))
        scores = core.decode(core.encode(z)) if isinstance(core, PCA) else core.apply(params, z)
        if self.schema.task == "classification":
            return np.asarray(jax.nn.softmax(scores))
        return (self.y_scaling if output == "values" else self.x_scaling).undo(np.asarray(scores))

    def write_csv(self, x: np.ndarray, output: str | None, file: IO[str]) -> None:
        """The answers for the rows of `x`, under a header."""
        options = OUTPUTS[self.schema.task]
        if output not in (None, *options):
            raise ValueError(
                f"a {self.schema.task} model writes {' or '.join(options)}, not {output}"
            )
        csv.writer(file, lineterminator="\n").writerows(self._rows(x, output or options[0]))

    def _rows(self, x: np.ndarray, output: str) -> Iterator[list[Any]]:
        schema, answers = self.schema, self.answer(x, output)
        target, labels = schema.name(schema.target, "prediction"), schema.labels or []
        header = {
            "probabilities": [target, *(f"p({label})" for label in labels)],
            "codes": [f"code{i + 1}" for i in range(answers.shape[1])],
            "reconstructions": [schema.name(j, f"column{j}") for j in schema.features],
        }.get(output, [target])
        yield list(map(_as_text, header))
        for row in answers:
            winner = [_as_text(labels[row.argmax()])] if labels else []
            yield winner if output == "labels" else winner + list(row)


def load_table_model(path: AnyPath) -> TableModel:
    """The inverse of `TableModel.save`."""
    header, arrays = files.read(path)
    core = storage.unpacked(path, header, arrays, [])
    core, params = (core, None) if isinstance(core, PCA) else core
    if "table" not in header:
        raise ValueError(f"{path} has no column names or scaling; make it with nnlab train --out")
    try:
        x, y = (Scaling(*(arrays[f"table.{s}_{k}"] for k in Scaling._fields)) for s in "xy")
        return TableModel(Schema(**header["table"]), core, params, x, y)
    except (KeyError, TypeError) as error:
        raise ValueError(f"cannot load {path}: its header is damaged ({error!r})") from error


@functools.cache
def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) and not is_number(cell) else cell
