"""Arrays in files: `.npy`, or raw, which is row-major and little-endian with no header."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from plait.cli.files import replacing

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
ITEM_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


def dtype_of(name: str) -> np.dtype[Any]:
    if name == "bf16":
        importlib.import_module("ml_dtypes")  # teaches NumPy the name, and can take seconds
    return np.dtype(DTYPES[name])


def name_of(dtype: np.dtype[Any]) -> str:
    return next((name for name, known in DTYPES.items() if str(dtype) == known), str(dtype))


def has_npy_name(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def is_npy(path: Path) -> bool:
    """By its name, or else by its first bytes."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    with path.open("rb") as file:
        return has_npy_name(path) or file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def read_raw(
    path: Path, shape: Sequence[int], dtype: np.dtype[Any], start: int = 0
) -> NDArray[Any]:
    found, needed = path.stat().st_size - start, math.prod(shape) * dtype.itemsize
    if found != needed:
        raise ValueError(
            f"{path} has {found} bytes of data, "
            f"but {list(shape)} in {name_of(dtype)} needs {needed}"
        )
    return np.fromfile(path, dtype, offset=start).reshape(shape)


def read_npy(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        try:
            is_first = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, is_fortran, dtype = header(file)
        except (ValueError, SyntaxError, TokenError) as error:
            raise ValueError(f"{path} is not a valid .npy file: {error}") from None
        start = file.tell()
    if dtype == np.dtype("V2"):  # how NumPy saves ml_dtypes' bfloat16
        dtype = dtype_of("bf16")
    elif dtype.kind not in "fiub":
        raise ValueError(f"{path} holds {dtype}; expected real numbers")
    array = read_raw(path, shape, dtype, start)
    if is_fortran:
        array = array.reshape(shape[::-1]).T
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def write(path: Path, array: NDArray[Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        if has_npy_name(path):
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
        file.write(array.ravel().view(np.uint8).data)
