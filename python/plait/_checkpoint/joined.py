"""Reads several stored tensors, or one rank's share of them, as one weight."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait._checkpoint.formats import RUN, Block
from plait._checkpoint.safetensors import CHUNK_BYTES, numpy_type
from plait._checkpoint.scales import count_blocks, default_length
from plait._checkpoint.tensor import Tensor


def in_order(name: str, parts: list[list[Tensor]]) -> list[list[Tensor]]:
    """Sorts the numbered pieces of each part of a weight, such as its experts' gates and ups.

    It raises unless every part has every number.
    """
    count, ordered = max(map(len, parts)), []
    for part in parts:
        numbered = {_number_of(piece) if count > 1 else 0: piece for piece in part}
        if absent := [number for number in range(count) if number not in numbered]:
            like = (part or max(parts, key=len))[0].name
            raise ValueError(
                f"the checkpoint lacks some of {name}: it has no piece number {absent[0]} to go "
                f"with {like}"
            )
        ordered.append([numbered[number] for number in range(count)])
    return ordered


def _number_of(piece: Tensor) -> int:
    """The last in its name, as in `layers.2.experts.7.w1.weight` or `shard_7.weight`."""
    return int([-1, *re.findall(r"[._](\d{1,9})(?=\.)", piece.name)][-1])


class _Span(NamedTuple):
    """Some rows of a stored matrix, and where they go."""

    piece: Tensor
    rows: range
    matrix: int
    first_row: int


@dataclass(frozen=True)
class Joined:
    """A stack of matrices, each of which has the rows of some stored matrices, one after another.

    A layer's experts are one: for each expert, the rows of its gate and then those of its up.
    """

    matrices: list[list[Tensor]]
    shape: tuple[int, ...]  # of the values, with or without an axis for the stack
    rows: tuple[range, ...]  # those of each matrix that are read
    columns: range

    @staticmethod
    def of(matrices: list[list[Tensor]], is_stacked: bool = False) -> Joined:
        """Unless `is_stacked`, there is one list, and a lone tensor in it may have any shape."""
        first = matrices[0][0]
        if not is_stacked and len(matrices[0]) == 1:
            # Rows of one are no matrices but filters, and would be slow to read one by one.
            is_stack = len(first.shape) == 3 and (first.scales or min(first.shape[:2]) > 1)
            each = [first[i] for i in range(first.shape[0])] if is_stack else [first.as_matrix()]
            rows, columns = each[0].shape
            return Joined([[one] for one in each], first.shape, (range(rows),), range(columns))
        for pieces in matrices:
            for piece, model in zip(pieces, matrices[0], strict=True):
                if piece.shape != (expected := (model.shape[0], first.shape[1])):
                    raise ValueError(
                        f"{piece.name} has shape {list(piece.shape)}; expected {list(expected)}, "
                        f"to go with {first.name}"
                    )
        rows, columns = sum(piece.shape[0] for piece in matrices[0]), first.shape[1]
        shape = (len(matrices), rows, columns)[not is_stacked :]
        return Joined(matrices, shape, (range(rows),), range(columns))

    @property
    def pieces(self) -> list[Tensor]:
        return [piece for pieces in self.matrices for piece in pieces]

    @property
    def has_codes(self) -> bool:
        """Whether all its pieces are quantised alike, so that one product can read them."""
        return {piece.format for piece in self.pieces} in ({"fp8"}, {"fp4"})

    @property
    def codes_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.shape[-1] // self.matrices[0][0].values_per_element)

    @property
    def single_scale(self) -> float | None:
        """The scale, if its pieces are FP8 and all share one that is stored once."""
        first, *others = self.pieces
        is_single = first.format == "fp8" and first.scales and first.scales.shape == (1, 1)
        if is_single and all(piece.scales == first.scales for piece in others):
            return float(first.read_scales()[0, 0])
        return None

    def share(self, axis: int, kept: Sequence[slice]) -> Joined:
        """Some runs of rows, if `axis` is -2, or one run of columns, if it is -1."""
        runs = tuple(range(self.shape[axis])[each] for each in kept)
        shape = list(self.shape)
        shape[axis] = sum(map(len, runs))
        if axis == -1:
            return replace(self, shape=tuple(shape), columns=runs[0])
        return replace(self, shape=tuple(shape), rows=runs)

    def read_values(self, out: NDArray[Any]) -> None:
        """`out` is contiguous, has this many elements, of any type. Codes are widened."""
        columns = slice(self.columns.start, self.columns.stop)
        for piece, rows, target in self._chunks(out):
            target[...] = piece.read_values(rows)[:, columns]

    def read_codes(self, out: NDArray[Any]) -> None:
        """`out` is contiguous, and has `codes_shape`."""
        unit = self.matrices[0][0].values_per_element
        columns = slice(self.columns.start // unit, self.columns.stop // unit)
        for piece, rows, target in self._chunks(out.view(np.uint8)):
            target[...] = piece.stored[rows].read().view(np.uint8)[:, columns]

    def read_scales(self, groups: int = 1) -> tuple[NDArray[Any], Block]:
        """The scales of the blocks that it touches, as `linear` takes them, and their block.

        `groups` says into how many equal parts the caller may later cut a matrix's rows.
        """
        height, width = self._block_height(groups), self._block_width()
        columns = range(self.columns.start // width * width, self.columns.stop, width)
        dtypes = {piece.scales_dtype for piece in self.pieces}
        dtype = numpy_type(dtypes.pop() if len(dtypes) == 1 else "float32")
        down = count_blocks(self.shape[-2], height)
        grid = np.empty((len(self.matrices), down, len(columns)), dtype)
        for piece, rows, matrix, first_row in self._spans():
            scales = piece.read_scales(rows[::height], columns)
            grid[matrix, first_row // height :][: len(scales)] = scales
        return grid.reshape(*self.shape[:-2], down, len(columns)), (height, width)

    def _block_height(self, groups: int) -> int:
        """The stored height, or 1 where pieces, groups or shares meet inside a block."""
        heights = {piece.block[0] for piece in self.pieces if piece.block}
        height, rows, spans = min(heights), self.shape[-2], list(self._spans())
        if len(heights) > 1 or any(span.rows.start % height for span in spans):
            return 1
        if groups == 1 and len(spans) == len(self.matrices):
            return height if _is_inferred(rows, height) else 1
        lengths = (rows // groups, *(len(span.rows) for span in spans))
        is_power_of_two = height & (height - 1) == 0
        return height if is_power_of_two and not any(each % height for each in lengths) else 1

    def _block_width(self) -> int:
        depth = self.matrices[0][0].shape[1]
        widths = {piece.block[1] for piece in self.pieces if piece.block}
        return min(widths) if len(widths) == 1 and _is_inferred(depth, min(widths)) else RUN

    def _spans(self) -> Iterator[_Span]:
        for matrix, pieces in enumerate(self.matrices):
            done = 0
            for run in self.rows:
                start = 0  # of the piece, among the matrix's rows
                for piece in pieces:
                    size = piece.shape[0]
                    if rows := range(max(run.start - start, 0), min(run.stop - start, size)):
                        yield _Span(piece, rows, matrix, done)
                    start, done = start + size, done + len(rows)

    def _chunks(self, out: NDArray[Any]) -> Iterator[tuple[Tensor, slice, NDArray[Any]]]:
        if math.prod(self.shape) == 0:
            return
        stack = out.reshape(len(self.matrices), sum(map(len, self.rows)), -1)
        for piece, rows, matrix, first_row in self._spans():
            step = max(CHUNK_BYTES // (4 * piece.shape[1]), 1)
            for start in range(0, len(rows), step):
                part = rows[start : start + step]
                target = stack[matrix, first_row + start :][: len(part)]
                yield piece, slice(part.start, part.stop), target


def _is_inferred(size: int, length: int) -> bool:
    """Whether `linear` finds this length of a block from the number of scales alone."""
    return default_length(size, count_blocks(size, length)) == min(length, size)
