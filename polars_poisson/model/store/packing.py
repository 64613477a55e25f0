"""Arrays inside JSON: exact, and without their zeros or the second half of a symmetric matrix."""

import math
import zlib
from base64 import b64decode, b64encode
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from polars_poisson.core.arrays import Array

# A short file must not be able to ask for any amount of memory.
MAX_ENTRIES = 2**30


def pack(array: Array) -> dict[str, object] | float | str:
    """`nonzero` is a compressed bit for each entry, and `values` are those entries' bytes."""
    array = np.asarray(array, "<f8")
    if not array.ndim:  # JSON has no NaN or infinity.
        return float(array) if np.isfinite(array) else str(array)
    bits = array.view(np.uint64)
    is_square = array.ndim > 1 and array.shape[-1] == array.shape[-2] > 1
    symmetric = is_square and np.array_equal(bits, bits.swapaxes(-1, -2))
    stored = np.tril(bits != 0) if symmetric else np.asarray(bits != 0)
    return {
        "shape": list(array.shape),
        "symmetric": symmetric,
        "nonzero": b64encode(zlib.compress(np.packbits(stored).tobytes(), 1)).decode(),
        "values": b64encode(array[stored].tobytes()).decode(),
    }


def unpack(packed: Any) -> Array:
    if not isinstance(packed, dict):
        return np.asarray(packed, float)
    shape = tuple(packed["shape"])
    if not 0 <= (size := math.prod(shape)) <= MAX_ENTRIES:
        raise ValueError(f"an array has the shape {shape}")
    mask = zlib.decompressobj().decompress(b64decode(packed["nonzero"]), size // 8 + 1)
    stored = np.unpackbits(np.frombuffer(mask, np.uint8))[:size].view(bool).reshape(shape)
    array, values = np.zeros(shape), np.frombuffer(b64decode(packed["values"]), "<f8")
    array[stored] = values
    if packed["symmetric"]:
        array.swapaxes(-1, -2)[stored] = values
    return array


Packed = Annotated[Array, PlainValidator(unpack), PlainSerializer(pack)]
