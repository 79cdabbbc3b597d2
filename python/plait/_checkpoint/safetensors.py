"""The arrays in one safetensors file.

The file has eight bytes that give its header's length, then the header, which is JSON, and then the
arrays' bytes with no gap between them. The safetensors package cannot give FP8 to NumPy.
"""

from __future__ import annotations

import importlib
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait._checkpoint.folder import MAX_JSON_BYTES

# How much of an array is read at once, where the caller does not need all of it at once.
CHUNK_BYTES = 4 << 20
_MAX_AXES, _MAX_ELEMENTS = 16, 1 << 48

# For each type of safetensors, NumPy's and torch's name for it, and its size in bytes.
_TYPES = {
    "BOOL": ("bool", 1),
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "F4": ("uint8", 1),  # two values to a byte, so `Array.shape` has half of the header's last axis
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}


def numpy_type(name: str) -> np.dtype[Any]:
    importlib.import_module("ml_dtypes")  # teaches NumPy bf16 and FP8, and can take seconds
    return np.dtype(name)


@dataclass(frozen=True)
class Array:
    """Where one array lies in a file."""

    file: Path
    key: str
    type: str  # as safetensors names it, such as "BF16"
    shape: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"{self.type} {list(self.shape)}"

    @property
    def dtype(self) -> str:
        """As NumPy and torch name it, such as "bfloat16"."""
        return _TYPES[self.type][0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _TYPES[self.type][1]

    def reshape(self, *shape: int) -> Array:
        return replace(self, shape=shape)

    def __getitem__(self, index: int | slice) -> Array:
        """A part along the first axis. Nothing is read."""
        taken = range(self.shape[0])[index]
        each = self.nbytes // max(self.shape[0], 1)
        if isinstance(taken, int):
            return replace(self, shape=self.shape[1:], offset=self.offset + taken * each)
        if taken.step != 1:
            raise ValueError(f"index is {index}; expected a step of 1")
        shape = (len(taken), *self.shape[1:])
        return replace(self, shape=shape, offset=self.offset + taken.start * each)

    def read(self) -> NDArray[Any]:
        # Reading a map of a file that has since been cut short would kill the process.
        data = np.fromfile(self.file, np.uint8, self.nbytes, offset=self.offset)
        if len(data) != self.nbytes:
            raise ValueError(f"{self.file} is damaged or incomplete: it ends inside {self.key}")
        return data.view(numpy_type(self.dtype)).reshape(self.shape)

    def has_same_bytes(self, other: Array) -> bool:
        return (self.type, self.shape) == (other.type, other.shape) and all(
            map(np.array_equal, self._chunks(), other._chunks())
        )

    def checksum(self) -> int:
        total = 0
        for chunk in self._chunks():
            total = zlib.crc32(chunk.data, total)
        return total

    def _chunks(self) -> Iterator[NDArray[np.uint8]]:
        data = replace(self, type="U8", shape=(self.nbytes,))
        for start in range(0, self.nbytes, CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES].read()


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(each) is int and each >= 0 for each in values)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"it has {Counter(key for key, _ in pairs).most_common(1)[0][0]} twice")
    return found


def _damaged(file: Path, reason: object) -> ValueError:
    return ValueError(f"{file} is damaged or incomplete: {reason}")


def _array_of(file: Path, key: str, entry: Any, start: int) -> Array:
    fields = entry if isinstance(entry, dict) else {}
    kind, shape, span = (fields.get(name, ()) for name in ("dtype", "shape", "data_offsets"))
    if not (isinstance(kind, str) and _are_counts(shape) and _are_counts(span) and len(span) == 2):
        raise _damaged(file, f"{key} is {entry!r:.200}; expected a dtype, a shape and two offsets")
    if kind not in _TYPES:
        raise ValueError(f"{key} is stored as {kind}, which Plait cannot read")
    if len(shape) > _MAX_AXES or math.prod(max(size, 1) for size in shape) > _MAX_ELEMENTS:
        raise _damaged(file, f"{key} has shape {shape!r:.200}; the limits are 16 axes and 2**48")
    if kind == "F4":
        if not shape or shape[-1] % 2:
            raise ValueError(f"{key} is stored as F4 {shape}; expected rows of whole bytes")
        shape = [*shape[:-1], shape[-1] // 2]
    array = Array(file, key, kind, tuple(shape), start + span[0])
    if span[1] - span[0] != array.nbytes:
        raise _damaged(file, f"{key} is {array}, of {array.nbytes} bytes, but has offsets {span}")
    return array


def list_arrays(file: Path) -> dict[str, Array]:
    """In the order of their keys. Only the header is read."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, MAX_JSON_BYTES):
            raise _damaged(file, f"it has {size} bytes, and claims a header of {length}")
        try:
            header = json.loads(stream.read(length), object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise _damaged(file, error) from None
    if not isinstance(header, dict):
        raise _damaged(file, f"its header is a {type(header).__name__}; expected a JSON object")
    header.pop("__metadata__", None)
    end = 8 + length
    arrays = {key: _array_of(file, key, header[key], end) for key in sorted(header)}
    for array in sorted(arrays.values(), key=lambda each: (each.offset, each.nbytes)):
        if array.offset != end:
            raise _damaged(file, f"{array.key} starts at byte {array.offset}; expected {end}")
        end += array.nbytes
    if end != size:
        raise _damaged(file, f"it has {size} bytes, but its header describes {end}")
    return arrays
