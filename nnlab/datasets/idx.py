"""The IDX format, in which MNIST comes."""

import gzip
import math
import zlib
from pathlib import Path
from typing import IO

import numpy as np

MAX_BYTES = 1 << 34  # of one array or table, unpacked

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PIECE = 1 << 24


def open_binary(path: Path) -> IO[bytes] | gzip.GzipFile:
    """The file's bytes, unpacked if its name ends in .gz."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file. Memory follows what the file holds, not what it promises."""
    try:
        with open_binary(path) as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not magic[3]:
                raise ValueError(f"{path} is not an IDX file")
            shape = [int.from_bytes(file.read(4)) for _ in range(magic[3])]
            dtype = np.dtype(_TYPES[magic[2]])
            size = math.prod(shape) * dtype.itemsize
            if size > MAX_BYTES:
                raise ValueError(
                    f"{path}'s header promises {size:,} bytes; the limit is {MAX_BYTES:,}"
                )
            data = bytearray()
            while len(data) <= size and (piece := file.read(_PIECE)):
                data += piece
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}); get a fresh copy") from error
    if len(data) != size or not size:
        held = "more" if len(data) > size else f"{len(data):,}"
        raise ValueError(f"{path}'s header promises {size:,} bytes, but it holds {held}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
