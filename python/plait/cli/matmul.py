"""Multiply two matrices in .npy or raw files: C = A B + bias."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plait
from plait.cli import array_files
from plait.cli.array_files import DTYPES, dtype_of, name_of
from plait.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    dtype: dict[str, Any] = {"choices": DTYPES, "type": str.lower}
    parser.add_argument("a", metavar="A", type=Path, help="[M, K]")
    parser.add_argument("b", metavar="B", type=Path, help="[K, N]")
    parser.add_argument(
        "-o", "--output", metavar="C", type=Path, required=True, help="raw, unless it ends in .npy"
    )
    parser.add_argument("--bias", type=Path, help="[N], in fp32 or the inputs' type")
    parser.add_argument("--transpose-a", action="store_true", help="the file A is [K, M]")
    parser.add_argument("--transpose-b", action="store_true", help="the file B is [N, K]")
    parser.add_argument(
        "--mnk", nargs=3, type=int, metavar=("M", "N", "K"), help="the sizes, for raw files"
    )
    parser.add_argument("--dtype", **dtype, help="of raw files; .npy files are rounded to it")
    parser.add_argument(
        "--out-dtype", **dtype, help="default: fp32 for a raw result, the inputs' type for .npy"
    )
    parser.add_argument("--split-k", type=int, help="the most shares of K (default: automatic)")


def _read_matrix(
    path: Path, shape: Sequence[int] | None, is_transposed: bool, dtype: str | None
) -> NDArray[Any]:
    stored = shape and list(reversed(shape) if is_transposed else shape)
    if array_files.is_npy(path):
        matrix = array_files.read_npy(path)
    elif stored is None or dtype is None:
        raise ValueError(f"{path} is a raw file, so it needs --mnk M N K and --dtype")
    else:
        matrix = array_files.read_raw(path, stored, dtype_of(dtype))
    if matrix.ndim != 2 or (stored and list(matrix.shape) != stored):
        expected = f"{stored}, by --mnk" if stored else "a matrix"
        raise ValueError(f"{path} has shape {list(matrix.shape)}; expected {expected}")
    if dtype is None and name_of(matrix.dtype) not in DTYPES:
        raise ValueError(f"{path} holds {matrix.dtype}; choose a type to round it to with --dtype")
    matrix = matrix.astype(dtype_of(dtype), copy=False) if dtype else matrix
    return matrix.T if is_transposed else matrix


def _read_bias(path: Path, columns: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    if array_files.is_npy(path):
        bias = array_files.read_npy(path).astype(np.float32)
        return bias[0] if bias.shape == (1, columns) else bias
    is_narrow = path.stat().st_size <= columns * dtype.itemsize
    return array_files.read_raw(path, [columns], dtype if is_narrow else np.dtype(np.float32))


def run(options: argparse.Namespace) -> None:
    shapes: Sequence[Sequence[int] | None] = (None, None)
    if options.mnk:
        if min(options.mnk) < 0:
            raise ValueError(f"--mnk is {options.mnk}; a size cannot be negative")
        m, n, k = options.mnk
        shapes = ((m, k), (k, n))
    a = _read_matrix(options.a, shapes[0], options.transpose_a, options.dtype)
    b = _read_matrix(options.b, shapes[1], options.transpose_b, options.dtype)
    bias = options.bias and _read_bias(options.bias, b.shape[1], a.dtype)
    default = name_of(a.dtype) if array_files.has_npy_name(options.output) else "fp32"
    out_dtype = options.out_dtype or default
    result = plait.matmul(a, b, bias, out_dtype=dtype_of(out_dtype), split_k=options.split_k)
    array_files.write(options.output, result)
    if options.json:
        print_json({"output": str(options.output), "shape": result.shape, "dtype": out_dtype})
    else:
        print(f"{options.output}: {list(result.shape)} in {out_dtype}")
