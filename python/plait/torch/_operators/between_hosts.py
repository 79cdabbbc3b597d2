"""The collectives on the GPUs of several hosts: NCCL carries the bytes, and Plait's tree adds them.

The bits are those of one host. Rows go in a few parts, so that one travels while the next is
multiplied. Each function takes what its namesake in the extension does.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from plait._group import OPEN_GROUPS, Group, agree, counted
from plait._schema import Schema
from plait.torch._operators.definition import require_out
from plait.torch._operators.library import FRONTEND
from plait.torch._operators.plain_collectives import tree_sum
from plait.torch._operators.routes import DTYPES

_matmul = Schema("matmul(Tensor a, Tensor b, Tensor? bias, int out_dtype) -> out").bind(FRONTEND)
_FP32 = DTYPES.index(torch.float32)
_PART_ROWS = 2048
_Rows = Callable[[Sequence[range]], Tensor]


def _agree(group: Group, name: str, *facts: object) -> None:
    """Ranks that disagree would wait in NCCL until its own timeout."""
    if group._process_group is None:
        raise ValueError(f"{name}: GPUs of several hosts need a group from Group.from_torch")
    agree(group, name, *facts)


def _shares(group: Group, first_axis: int, unit: int) -> list[range]:
    slices = (group.share(first_axis, rank) for rank in range(group.size))
    return [range(share.start * unit, share.stop * unit) for share in slices]


def _parts(shares: Sequence[range], plan: Sequence[int]) -> Iterator[list[range]]:
    """Some rows of each rank's share at a time."""
    least = math.ceil(len(shares[0]) / 8)
    height = math.ceil(plan[0] / len(shares)) or max(_PART_ROWS // len(shares), least, 1)
    for top in range(0, len(shares[0]), height):
        yield [share[top : top + height] for share in shares]


def _rows(matrix: Tensor, rows: range) -> Tensor:
    return matrix[rows.start : rows.start + len(rows)]


def _scatter(
    group: Group, shares: Sequence[range], plan: Sequence[int], values: _Rows
) -> Iterator[Tensor]:
    """Yields each part of this rank's share of the sum of all ranks' `values`."""
    started: list[tuple[Any, Tensor]] = []
    for part in _parts(shares, plan):
        sent, sizes, taken = values(part), [len(rows) for rows in part], len(part[group.rank])
        received = sent.new_empty((group.size * taken, sent.shape[1]))
        work = distributed.all_to_all_single(
            received, sent, [taken] * group.size, sizes, group._process_group, async_op=True
        )
        started.append((work, received.view(group.size, taken, sent.shape[1])))
    for transfer, received in started:
        transfer.wait()
        yield tree_sum(received)


def _gather(
    group: Group, shares: Sequence[range], plan: Sequence[int], own: Tensor
) -> Iterator[tuple[list[range], Tensor]]:
    """Yields each part's rows, and their values as [rank, row, column], padded to the tallest."""
    started: list[tuple[list[range], Any, Tensor]] = []
    for part in _parts(shares, plan):
        top, rows = part[0].start, len(part[group.rank])
        sent = own.new_zeros((len(part[0]), own.shape[1]))
        sent[:rows] = own[top : top + rows]
        received = own.new_empty((group.size * len(sent), own.shape[1]))
        work = distributed.all_gather_into_tensor(received, sent, group._process_group, True)
        started.append((part, work, received.view(group.size, *sent.shape)))
    for part, transfer, received in started:
        transfer.wait()
        yield part, received


def _place(matrix: Tensor, part: Sequence[range], values: Tensor) -> None:
    for rows, theirs in zip(part, values, strict=True):
        _rows(matrix, rows).copy_(theirs[: len(rows)])


def _result(name: str, result: Tensor, shape: Sequence[int], out: Tensor | None) -> Tensor:
    result = result.view(shape)
    return result if out is None else out.copy_(require_out(name, out, result))


def _matrix(x: Tensor, b: Tensor | None, is_shared_out: bool) -> tuple[Tensor, int, int]:
    """x's rows, the size of the axis that is shared out, and the rows for each index of that."""
    if x.dtype not in DTYPES or x.dim() < is_shared_out + (b is not None):
        raise ValueError(f"x is {x.dtype} {list(x.shape)}; expected rows of fp32, fp16 or bf16")
    axes = x.dim() - 1 if b is not None else 1 if is_shared_out else x.dim()
    matrix = x.reshape(math.prod(x.shape[:axes]), math.prod(x.shape[axes:]))
    if is_shared_out:
        return matrix, len(x), math.prod(x.shape[1:axes])
    return matrix, len(matrix), 1


def _reduce(
    name: str,
    x: Tensor,
    b: Any,
    bias: Any,
    number: int,
    plan: Sequence[int],
    out_dtype: int,
    slices: int,
    out: Tensor | None = None,
) -> Tensor:
    group, is_scattered = OPEN_GROUPS[number], name.endswith("scatter")
    if slices not in (0, group.size):
        raise ValueError(f"{name}: slices is {slices}; only the CPU cuts a rank's K")
    matrix, first_axis, unit = _matrix(x, b, is_scattered)
    like = matrix if b is None else _matmul(matrix[:0], b, bias, out_dtype)
    dtype = like.dtype if out is None or out_dtype or b is None else out.dtype
    shape = list(x.shape) if b is None else [*x.shape[:-1], like.shape[1]]
    _agree(group, name, x.dtype, dtype, shape, f"bias {bias is not None}", f"plan {plan[0]}")

    def values(part: Sequence[range]) -> Tensor:
        rows = torch.cat([_rows(matrix, some) for some in part])
        return rows if b is None else _matmul(rows, b, None, _FP32)

    shares = _shares(group, first_axis, unit)
    own = x.new_empty((len(shares[group.rank]), like.shape[1]), dtype=dtype)
    top = 0
    for total in _scatter(group, shares, plan, values):
        own[top : top + len(total)] = total if bias is None else total + bias
        top += len(total)
    if is_scattered:
        return _result(name, own, [len(_shares(group, first_axis, 1)[group.rank]), *shape[1:]], out)
    whole = own.new_empty((len(matrix), like.shape[1]))
    for part, received in _gather(group, shares, plan, own):
        _place(whole, part, received)
    return _result(name, whole, shape, out)


def _all_gather(
    name: str,
    x: Tensor,
    b: Any,
    bias: Any,
    number: int,
    plan: Sequence[int],
    out_dtype: int,
    total_rows: int,
    keeps_rows: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    group = OPEN_GROUPS[number]
    matrix, own_rows, unit = _matrix(x, b, True)
    out_dtype = out_dtype or (0 if out is None or out.dtype != torch.float32 else _FP32)
    like = matrix if b is None else _matmul(matrix[:0], b, bias, out_dtype)
    total = own_rows * group.size if total_rows < 0 else total_rows
    extra = own_rows - len(_shares(group, total, 1)[group.rank])
    _agree(group, name, x.dtype, [total, *x.shape[1:]], f"{extra} extra rows", f"plan {plan[0]}")
    if extra:
        raise ValueError(f"{name}: total_rows is {total}, but this rank has {own_rows} rows")
    result = like.new_empty((total * unit, like.shape[1]))
    rows = matrix.new_empty((total * unit, matrix.shape[1])) if keeps_rows else None
    for part, received in _gather(group, _shares(group, total, unit), plan, matrix):
        _place(result, part, received if b is None else _matmul(received, b, bias, out_dtype))
        if rows is not None:
            _place(rows, part, received)
    shape = [total, *x.shape[1:]]
    gathered = None if rows is None else rows.view(shape)
    shape = shape if b is None else [*shape[:-1], like.shape[1]]
    return _result(name, result, shape, out), gathered


KERNELS: dict[str, Callable[..., Any]] = {
    "all_reduce": lambda x, group, plan, out=None: _reduce(
        "all_reduce", x, None, None, group, plan, 0, 0, out
    ),
    "reduce_scatter": lambda x, group, plan, out=None: _reduce(
        "reduce_scatter", x, None, None, group, plan, 0, 0, out
    ),
    "all_gather": lambda x, group, plan, total_rows, out=None: _all_gather(
        "all_gather", x, None, None, group, plan, 0, total_rows, False, out
    )[0],
    "matmul_all_reduce": functools.partial(_reduce, "matmul_all_reduce"),
    "matmul_reduce_scatter": functools.partial(_reduce, "matmul_reduce_scatter"),
    "all_gather_matmul": functools.partial(_all_gather, "all_gather_matmul"),
}


def routed(schema: Schema, native: Callable[..., Any]) -> Callable[..., Any]:
    """The extension's kernel, unless the tensors are on a GPU and the group on several hosts."""
    name, position = schema.name, schema.names.index("group")

    def kernel(*arguments: Any) -> Any:
        is_cuda = getattr(arguments[0], "is_cuda", False)
        group = OPEN_GROUPS.get(arguments[position]) if is_cuda else None
        if group is None or group.hosts == 1:
            return native(*arguments)  # which counts its own failures
        # Compiled graphs and backward passes go round the public functions' own `counted`.
        return counted(lambda _group: KERNELS[name](*arguments))(group)

    return kernel
