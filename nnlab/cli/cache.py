"""Compiled programs on disk, so that a repeated command skips the compiler.

JAX reads and writes the entries. It would run a damaged one, and its own limit on the size needs a
lock, so this file checks and trims the folder.
"""

import contextlib
import json
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax

_MOST_BYTES = 50 << 20
_ENTRIES, _SUMS = "*-cache", "checksums.json"


@contextlib.contextmanager
def on_disk() -> Iterator[None]:
    """For the rest of the process. If the folder cannot be used, everything is compiled."""
    folder = None
    with contextlib.suppress(OSError):
        folder = _opened()
    if folder:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    yield
    with contextlib.suppress(OSError):
        if folder:
            _close(folder)


def _opened() -> Path | None:
    """The folder, with only sound entries. They are code, so no one else may have a way in."""
    import pooch  # which loads an HTTP client, so only on demand

    place = os.environ.get("NNLAB_CACHE") or pooch.os_cache("nnlab")
    if str(place).lower() == "off" or jax.config.values["jax_compilation_cache_dir"]:
        return None
    folder = Path(place) / "compiled"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        return None
    sums = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        sums = dict(json.loads((folder / _SUMS).read_bytes()))
    for entry in folder.glob(_ENTRIES):
        if sums.get(entry.name) != zlib.crc32(entry.read_bytes()):
            entry.unlink()
    return folder


def _close(folder: Path) -> None:
    """Keep the newest entries, and record their checksums."""
    sums, room = {}, _MOST_BYTES
    for entry in sorted(folder.glob(_ENTRIES), key=os.path.getmtime, reverse=True):
        if (room := room - entry.stat().st_size) < 0:
            entry.unlink()
        else:
            sums[entry.name] = zlib.crc32(entry.read_bytes())
    (folder / _SUMS).write_text(json.dumps(sums))
