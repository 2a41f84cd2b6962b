"""IDX image files, the format of MNIST and its relatives."""

import gzip
import struct
import zlib
from typing import IO

import numpy as np
from numpy.typing import NDArray

from cvae_fast.errors import InputError

SUFFIXES = ("idx3-ubyte", "idx3-ubyte.gz")
_UNSIGNED_BYTES_IN_3D = 0x803
MOST_BYTES = 4 << 30


def read_idx(file: IO[bytes], name: str) -> NDArray[np.uint8]:
    """`[N,H,W]`."""
    try:
        with gzip.open(file) if name.endswith(".gz") else file as stream:
            magic, count, height, width = struct.unpack(">4I", stream.read(16))
            if magic != _UNSIGNED_BYTES_IN_3D:
                raise ValueError("it does not hold 8-bit images")
            if not 0 < count * height * width <= MOST_BYTES:
                raise ValueError(f"it must unpack to between 1 byte and {MOST_BYTES >> 30} GB")
            return np.frombuffer(stream.read(count * height * width), np.uint8).reshape(count, height, width)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{name} is not a readable IDX file: {error}") from None
