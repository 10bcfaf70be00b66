"""Writing a file whole or not at all, and nnlab's container: named arrays with a JSON header."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from nnlab._support.arrays import named_leaves

AnyPath: TypeAlias = str | os.PathLike[str]

VERSION = 1
_KEY = "nnlab"
# By safetensors' names. Its own NumPy reader lacks the narrow floats.
_DTYPES: dict[str, np.dtype] = {
    **{f"{k.upper()}{8 * size}": np.dtype(f"{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
}


@contextlib.contextmanager
def _beside(path: AnyPath) -> Iterator[tuple[Path, IO[bytes]]]:
    """A temporary file next to `path`'s target, removed afterwards if it is still there."""
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(f"cannot write {path}: it is a folder, a device or read-only")
    temporary = target.with_name(f".nnlab-{uuid.uuid4().hex}.tmp")
    try:
        file = temporary.open("xb")
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from error
    try:
        with file:
            yield temporary, file
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(path: AnyPath) -> None:
    """Raise OSError now, before any work, if `path` cannot be written."""
    with _beside(path):
        pass


@contextlib.contextmanager
def atomic(path: AnyPath) -> Iterator[IO[bytes]]:
    """A file that replaces `path` once it is complete. A kill or a full disk leaves the old one."""
    with _beside(path) as (temporary, file):
        yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()
        if Path(path).exists():
            shutil.copymode(path, temporary)
        temporary.replace(Path(path).resolve())


def write(path: AnyPath, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Save `arrays` and `header` as one safetensors file."""
    # safetensors takes an array's memory as it lies, which scrambles a transposed one.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    for name, array in contiguous.items():
        if array.dtype.newbyteorder("=") not in _DTYPES.values():
            raise ValueError(f"{name} has dtype {array.dtype}, which the format lacks; convert it")
    data = safetensors.numpy.save(contiguous, {_KEY: json.dumps({"version": VERSION, **header})})
    with atomic(path) as file:
        file.write(data)


def read(path: AnyPath) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays that `write` saved."""
    Path(path).open("rb").close()  # the usual errors for a missing file or a folder
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {}).get(_KEY, "null"))
            if not isinstance(header, dict) or not isinstance(header.get("version"), int):
                raise ValueError(f"{path} is a safetensors file, but not one that nnlab wrote")
            if header["version"] > VERSION:
                raise ValueError(
                    f"{path} has format version {header['version']}, which is newer than this "
                    f"nnlab's {VERSION}; upgrade nnlab"
                )
        return header, {
            name: np.frombuffer(raw["data"], _DTYPES[raw["dtype"]]).reshape(raw["shape"])
            for name, raw in safetensors.deserialize(Path(path).read_bytes())
        }
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, damaged or not an nnlab file ({error})") from error


def filled(template: Any, arrays: dict[str, np.ndarray], prefix: str, path: AnyPath) -> Any:
    """`template`, with each leaf replaced by the array of its name, which must have its shape."""
    leaves = []
    for name, leaf in named_leaves(template).items():
        array = arrays.get(prefix + name)
        if array is None or array.shape != leaf.shape:
            raise ValueError(f"{path} has no array {prefix + name} of shape {leaf.shape}")
        leaves.append(array)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
