"""Atomic writes, and nnlab's file format: safetensors arrays with a JSON header."""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from nnlab._support.arrays import named_leaves
from nnlab._support.devices import gather

AnyPath: TypeAlias = str | os.PathLike[str]

VERSION = 3
_KEY, _CHECKSUM = "nnlab", "sha256"
# The dtypes, under safetensors' names for them. Its own NumPy reader lacks the narrow floats.
_DTYPES: dict[str, np.dtype] = {
    **{f"{k.upper()}{8 * size}": np.dtype(f"{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
}


@contextlib.contextmanager
def _temporary_beside(path: AnyPath) -> Iterator[tuple[Path, IO[bytes]]]:
    """Yield a temporary file next to `path`'s target, and remove it afterwards if it remains."""
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(f"cannot write {path}: it is a folder, a device or read-only")
    temporary = target.with_name(_temporary_name(target, uuid.uuid4().hex))
    try:
        with temporary.open("xb") as file:
            _lock(file)
            yield temporary, file
    except OSError as error:
        raise type(error)(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _temporary_name(target: Path, tag: str) -> str:
    return f".nnlab-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-{tag}.tmp"


def _lock(file: IO[bytes]) -> bool:
    """Lock a file until it is closed. Return False if another writer already holds the lock."""
    if sys.platform == "win32":  # Windows does not let an open file be removed anyway
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        return not isinstance(error, BlockingIOError)
    return True


def _remove_leftovers(target: Path) -> None:
    """Remove the temporary files of earlier writers of `target` that were killed."""
    for leftover in target.parent.glob(_temporary_name(target, "*")):
        with contextlib.suppress(OSError):
            with leftover.open("ab") as file:
                is_abandoned = _lock(file)
            if is_abandoned:
                leftover.unlink()


def unused_path(path: AnyPath, tag: str) -> Path:
    """Return `path` if it is free, or else a free name beside it, such as model.tag.safetensors."""
    path = Path(path)
    tags = (tag + (str(number) if number > 1 else "") for number in itertools.count(1))
    names = itertools.chain([path], (path.with_suffix(f".{each}{path.suffix}") for each in tags))
    return next(name for name in names if not name.exists())


def check_writable(path: AnyPath) -> None:
    """Raise OSError now, before any work, if `path` cannot be written."""
    with _temporary_beside(path):
        pass


@contextlib.contextmanager
def atomic_write(path: AnyPath) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once it is complete.

    If the process is killed or the disk is full, the old file stays as it was.
    """
    target = Path(path).resolve()
    _remove_leftovers(target)
    with _temporary_beside(path) as (temporary, file):
        yield file
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "win32":  # elsewhere the lock is kept until the file is in place
            file.close()
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


def write(path: AnyPath, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Save `arrays` and `header` as one safetensors file, with a checksum of both.

    safetensors' own writer needs all the arrays in memory at once. This one gathers them from
    their devices one at a time, in the order of their names.
    """
    arrays = {k: v if isinstance(v, jax.Array) else np.asarray(v) for k, v in arrays.items()}
    header, entries, end = {"version": VERSION, **header}, dict[str, Any](), 0
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    for name in sorted(arrays, key=lambda k: (-arrays[k].dtype.itemsize, k)):  # so all are aligned
        array = arrays[name]
        if (code := codes.get(array.dtype.newbyteorder("="))) is None:
            raise ValueError(f"{name} has dtype {array.dtype}, which the format lacks; convert it")
        offsets = end, (end := end + array.nbytes)
        entries[name] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}

    def preamble(checksum: str) -> bytes:
        metadata = {_KEY: json.dumps(header | {_CHECKSUM: checksum})}
        text = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def write_arrays(file: IO[bytes], start: int) -> Iterator[np.ndarray]:
        for name in sorted(arrays):
            array = np.asarray(gather(arrays[name]), _DTYPES[entries[name]["dtype"]], order="C")
            file.seek(start + entries[name]["data_offsets"][0])
            file.write(_bytes_of(array))
            yield array

    with atomic_write(path) as file:
        checksum = _checksum(header, arrays, write_arrays(file, len(preamble("0" * 64))))
        file.seek(0)
        file.write(preamble(checksum))


def read(path: AnyPath, mapped: bool = False) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays that `write` saved, in this or an earlier format.

    With `mapped`, the arrays are views of the file, which take no memory of their own.
    """
    mapped = mapped and sys.platform != "win32"  # where a mapped file could not be replaced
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
        arrays = _views(np.memmap(path, np.uint8, "r") if mapped else np.fromfile(path, np.uint8))
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, damaged or not an nnlab file ({error})") from error
    recorded = header.pop(_CHECKSUM, None)
    has_checksum = recorded or header["version"] != 1  # format 1 need not have one
    values = (arrays[name] for name in sorted(arrays))
    if has_checksum and recorded != _checksum(header, arrays, values):
        raise ValueError(f"{path} is damaged: it does not match its checksum. Use another copy")
    return header, arrays


def _views(raw: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays in the bytes of a file whose layout safetensors has checked."""
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    entries, data = json.loads(raw[8:start].tobytes()), np.asarray(raw[start:])
    return {
        name: data[slice(*entry["data_offsets"])]
        .view(_DTYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in entries.items()
        if name != "__metadata__"
    }


def _checksum(header: dict[str, Any], arrays: dict[str, Any], values: Iterable[np.ndarray]) -> str:
    """`values` are those of `arrays`, in the order of their names."""
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    digest = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for array in values:
        digest.update(_bytes_of(array))
    return digest.hexdigest()


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def restore_tree(template: Any, arrays: dict[str, np.ndarray], prefix: str, path: AnyPath) -> Any:
    """Return `template` with each leaf replaced by the array named `prefix` + its dotted path.

    Each array must have its leaf's shape. `path` names the file in the error message.
    """
    leaves = []
    for name, leaf in named_leaves(template).items():
        array = arrays.get(prefix + name)
        if array is None or array.shape != leaf.shape:
            raise ValueError(f"{path} has no array {prefix + name} of shape {leaf.shape}")
        leaves.append(array)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
