"""A checkpoint's tensors, each with its scales if it is quantised."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait._checkpoint.formats import Block
from plait._checkpoint.safetensors import Array, numpy_type

E8M0 = "float8_e8m0fnu"


@dataclass(frozen=True)
class Tensor:
    """An ordinary tensor of any shape, or a quantised matrix, or a stack of such matrices.

    The methods that take rows and columns are for one matrix, which indexing takes from a stack.
    """

    name: str
    stored: Array  # its values, or its codes
    scales: Array | None = None  # [blocks down, blocks across], or one such for each of a stack
    block: Block | None = None
    is_transposed: bool = False  # transformers' model has the matrices' axes the other way round

    @property
    def format(self) -> str:
        """Either "fp8" or "fp4", or the dtype of an ordinary tensor, such as "bfloat16"."""
        if self.scales is None:
            return self.stored.dtype
        return "fp8" if self.stored.type == "F8_E4M3" else "fp4"

    @property
    def values_per_element(self) -> int:
        return 2 if self.format == "fp4" else 1

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        shape = self.stored.shape
        return shape and (*shape[:-1], shape[-1] * self.values_per_element)

    @property
    def is_floating(self) -> bool:
        return self.scales is not None or "float" in self.stored.dtype

    @property
    def scales_dtype(self) -> str:
        """Of `read_scales`. The kernels take these two."""
        assert self.scales is not None
        return E8M0 if self.scales.type in ("F8_E8M0", "U8") else "float32"

    def __getitem__(self, index: int) -> Tensor:
        scales = self.scales
        if scales is not None and len(scales.shape) == 3:
            scales = scales[index]
        return replace(self, stored=self.stored[index], scales=scales)

    def as_matrix(self) -> Tensor:
        """An ordinary tensor, with all its axes but the last as the rows."""
        shape = self.stored.shape or (1,)
        return replace(self, stored=self.stored.reshape(math.prod(shape[:-1]), shape[-1]))

    def equals(self, other: Tensor) -> bool:
        """Whether the two are stored alike, bit for bit."""
        ours, theirs = self.scales, other.scales
        has_same_scales = ours.has_same_bytes(theirs) if ours and theirs else ours is theirs
        return has_same_scales and self.stored.has_same_bytes(other.stored)

    def read_scales(self, rows: range | None = None, columns: range | None = None) -> NDArray[Any]:
        """The scale of the value at each of `rows` and `columns`; by default, one for each block.

        With steps of 1 and 32, say, the result is the scales as they would be for MX blocks.
        """
        assert self.scales is not None
        assert self.block is not None
        down, across = (
            np.asarray(range(0, size, step) if taken is None else taken, np.int64) // step
            for taken, size, step in zip((rows, columns), self.shape, self.block, strict=True)
        )
        first, last = (down[0], down[-1]) if len(down) else (0, -1)
        grid = self.scales[first : last + 1].read()[down - first].take(across, 1)
        if self.scales_dtype == E8M0:
            return grid.view(numpy_type(E8M0))
        with np.errstate(over="ignore"):
            wide = grid.astype(np.float32, copy=False)
        if grid.itemsize > 4 and not np.array_equal(wide, grid):
            raise ValueError(
                f"{self.scales.key} is stored as F64, with scales that fp32 would round"
            )
        return wide

    def read_values(self, rows: slice = slice(None)) -> NDArray[Any]:
        """Codes are multiplied by their scales, in fp32. Other types are left as they are."""
        codes = self.stored[rows].read()
        if self.scales is None:
            return codes
        if self.format == "fp4":
            pairs = codes.view(np.uint8)
            halves = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), self.shape[1])
            codes = halves.view(numpy_type("float4_e2m1fn"))
        scales = self.read_scales(range(self.shape[0])[rows], range(self.shape[1]))
        return codes.astype(np.float32) * scales.astype(np.float32, copy=False)
