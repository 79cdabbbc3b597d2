"""Arrays in files: `.npy`, or raw, which is row-major and little-endian with no header."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from plait._types import TYPES
from plait.cli.files import replacing

DTYPES = {name: each.full_name for name, each in TYPES.items()}
ITEM_BYTES = {name: each.size for name, each in TYPES.items()}


def dtype_of(name: str) -> np.dtype[Any]:
    return TYPES[name].numpy()


def name_of(dtype: np.dtype[Any]) -> str:
    return next((name for name, known in DTYPES.items() if str(dtype) == known), str(dtype))


def has_npy_name(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def is_npy(path: Path) -> bool:
    """By what NumPy makes of its start, or else by its name."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    with path.open("rb") as file, suppress(ValueError):
        return bool(npy.read_magic(file))
    return has_npy_name(path)


def read_raw(path: Path, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    found, needed = path.stat().st_size, math.prod(shape) * dtype.itemsize
    if found != needed:
        raise ValueError(
            f"{path} has {found} bytes of data, "
            f"but {list(shape)} in {name_of(dtype)} needs {needed}"
        )
    return np.fromfile(path, dtype).reshape(shape)


def read_npy(path: Path) -> NDArray[Any]:
    try:
        # Mapped first, so that a header's claim to vast sizes allocates nothing.
        mapped = npy.open_memmap(path, "r")
    except (ValueError, SyntaxError, TokenError, OverflowError) as error:
        raise ValueError(f"{path} is not a valid .npy file: {error}") from None
    if extra := path.stat().st_size - mapped.offset - mapped.nbytes:
        raise ValueError(f"{path} has {extra} bytes after its array of {list(mapped.shape)}")
    if mapped.dtype == np.dtype("V2"):  # how NumPy saves ml_dtypes' bfloat16
        return np.array(mapped).view(dtype_of("bf16"))
    if mapped.dtype.kind not in "fiub":
        raise ValueError(f"{path} holds {mapped.dtype}; expected real numbers")
    return np.array(mapped, mapped.dtype.newbyteorder("="))


def write(path: Path, array: NDArray[Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        if has_npy_name(path):
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
        file.write(array.ravel().view(np.uint8).data)
