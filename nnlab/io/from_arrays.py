"""A table from an NPY, NPZ or IDX file."""

from pathlib import Path

import numpy as np

from nnlab._support.arrays import as_array, first_where, place
from nnlab.io import binary
from nnlab.io.files import AnyPath
from nnlab.io.table import Selection, Selector, Table


def stored_arrays(
    path: Path, start: bytes, labels: AnyPath | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The features, and the targets if they are kept apart."""
    if start.startswith(b"PK"):
        arrays = binary.read_npz(path)
        if len(arrays) == 1 or set(arrays) == {"x", "y"}:
            return arrays.get("x", next(iter(arrays.values()))), arrays.get("y") if len(
                arrays
            ) > 1 else None
        if set(arrays) == {"arr_0", "arr_1"}:
            return arrays["arr_0"], arrays["arr_1"]
        raise ValueError(f"{path} holds {', '.join(arrays)}; it needs x and y, or a single table")
    sibling = path.with_name(path.name.replace("images-idx3", "labels-idx1"))
    if labels is None and sibling != path and sibling.exists():
        labels = sibling
    return _array(path), None if labels is None else _array(Path(labels))


def _array(path: Path) -> np.ndarray:
    with binary.opened(path) as file:
        start = file.read(4)
    return binary.read_idx(path) if binary.is_idx(start) else binary.read_npy(path)


def from_arrays(path: Path, x: np.ndarray, y: np.ndarray | None, select: Selector) -> Table:
    """Targets that are kept apart count as the last column."""
    is_table, x = x.ndim <= 2, np.asarray(as_array(str(path), x)).reshape(len(x), -1)
    if y is not None and y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"{path} has {len(x)} rows, but its targets have shape {y.shape}")
    width = x.shape[1] + (y is not None)
    features, target = select(None, width)
    if target is not None and y is None and not is_table:
        raise ValueError(f"{path} holds images with no targets; name their file with --labels")
    if y is not None and target not in (None, width - 1):
        raise ValueError(f"{path} has its targets in an array of their own; leave --target out")
    features = [j for j in features if j < x.shape[1]]
    if target is None:
        y = None
    elif y is None:
        y = x[:, target]
    else:
        y = np.char.decode(y.ravel()) if y.dtype.kind == "S" else y.ravel()
        y = y.astype(object) if y.dtype.kind == "U" else y
    x = x if features == list(range(x.shape[1])) else x[:, features]
    for name, array in (("features", x), ("targets", y)):
        if array is None or array.dtype == object:
            continue
        if index := first_where(as_array(name, array), lambda block: ~np.isfinite(block)):
            cell = (index[0], *(features[j] for j in index[1:]))
            raise ValueError(
                f"{path}: the {name} hold {array[index]} at {place(cell)}; mend it, or leave a "
                "column out with --drop"
            )
    return Table(x, y, None, width, Selection(features, target))
