"""Runs a collective, on Plait or on Gloo.

Plait compares the ranks' calls in a plain sum or gather of floats. Before any other call they
compare a description of it, as Gloo would hang, abort or give wrong values where they disagree.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from plait._group import AUTOMATIC_PLAN, Group, agree, counted
from plait.torch._distributed.backend import buffers
from plait.torch._distributed.backend.request import IN_PLACE, Request
from plait.torch._operators.frontend import OPERATORS
from plait.torch._operators.routes import DTYPES

_ROOTED = ("reduce", "broadcast", "gather", "scatter")


@counted
def run(request: Request, group: Group, gloo: ProcessGroup) -> None:
    kind, pairs = request.kind, request.steps
    if kind == "all_reduce" and request.op_name == "SUM" and len(request.results) == 1:
        (x,) = request.results
        if _is_for_plait(x) and buffers.is_dense(x):  # the commonest call needs no checks of ours
            return _explained(
                lambda: OPERATORS["all_reduce"].kernel(x, group._number, AUTOMATIC_PLAN, x),
                kind,
                lambda: _Step(request, [x], [x], group, gloo).facts(),
                group,
            )
    if len(pairs) > 1:  # one step's output may be a later step's input
        pairs = [(outs, [x.clone() for x in ins]) for outs, ins in pairs]
    steps = [_Step(request, outs, ins, group, gloo) for outs, ins in pairs]
    if len(steps) != 1:
        facts = [f"{len(steps)} tensors"] if steps else []
        _explained(lambda: agree(group, kind, *facts), kind, lambda: facts, group)
    for step in steps:
        _explained(step.run, kind, step.facts, group)


def _explained(
    call: Callable[[], object], kind: str, facts: Callable[[], Sequence[object]], group: Group
) -> None:
    """The library words a disagreement in its own calls, so the ranks then compare the user's."""
    try:
        call()
        return
    except ValueError as error:
        if "rank 0 calls" not in str(error):  # only that error reaches every rank
            raise
        disagreement = error
    agree(group, kind, *facts())
    raise disagreement


def _is_for_plait(x: Tensor) -> bool:
    return x.dtype in DTYPES and x.is_cpu and x.layout == torch.strided


class _Step:
    """One collective on one rank. Making it checks all that this rank can check alone.

    Attributes:
        shares: How many values belong to each rank, in the input of a scatter or all-to-all, or in
            the output of a gather.
    """

    def __init__(
        self, request: Request, outs: list[Tensor], ins: list[Tensor], group: Group, gloo: Any
    ) -> None:
        self._request, self.group, self._gloo = request, group, gloo
        self._kind = kind = request.kind
        if kind in _ROOTED and request.root not in range(group.size):
            self._refuse(f"the root is {request.root}; expected 0 to {group.size - 1}")
        own, whole = (outs, ins) if kind.endswith("scatter") else (ins, outs)
        if len(own) != 1 and not (own and kind == "all_to_all"):
            self._refuse(f"there are {len(own)} tensors for this rank; expected one")
        self._like = like = own[0]
        has_all_shares = kind not in _ROOTED or group.rank == request.root
        if not has_all_shares:
            outs, ins = (outs, []) if kind in ("broadcast", "scatter") else ([], ins)
        elif kind == "broadcast":
            outs = []
        self._outs, self._ins = outs, ins
        self._check_tensors()
        self.shares = [like.numel()] * group.size
        if kind == "all_to_all":
            splits = request.splits or [[], []]
            self._received = self._shares_of("output", outs, splits[0])
            self.shares = self._shares_of("input", ins, splits[1])
        elif has_all_shares and kind not in IN_PLACE:
            shares = self._shares_of("output" if kind.endswith("gather") else "input", whole)
            may_be_uneven = kind == "reduce_scatter" and shares[group.rank] == like.numel()
            if shares != self.shares and not may_be_uneven:
                self._refuse(f"the ranks' shares have {shares} values; expected {like.numel()}")
            self.shares = shares

    def _refuse(self, reason: str) -> None:
        raise ValueError(f"{self._kind}: {reason}")

    def _check_tensors(self) -> None:
        dtype = self._like.dtype
        if self._request.op_name == "AVG" and not (dtype.is_floating_point or dtype.is_complex):
            self._refuse(f"op is AVG, but an average of {dtype} need not be a whole number")
        for each in self._outs + self._ins:
            if each.dtype != dtype:
                self._refuse(f"the tensors have the types {dtype} and {each.dtype}; expected one")
            if each.layout != torch.strided and not (each.is_sparse and self._kind == "all_reduce"):
                self._refuse(f"a tensor has the layout {each.layout}; expected torch.strided")
        for out in [] if self._like.is_sparse else self._outs:
            buffers.require_writable(self._kind, out)

    def _shares_of(self, name: str, tensors: list[Tensor], rows: Sequence[int] = ()) -> list[int]:
        """From a list with a tensor for each rank, or one tensor that is cut evenly or by rows."""
        size = self.group.size
        if len(tensors) == size and not rows:
            return [each.numel() for each in tensors]
        if len(tensors) != 1:
            self._refuse(
                f"{name} has {len(tensors)} tensors; expected one for each of {size} ranks"
            )
        shape, count = list(tensors[0].shape), tensors[0].numel()
        if rows and (len(rows) != size or min(rows) < 0 or [sum(rows)] != shape[:1]):
            self._refuse(f"{name} has shape {shape}, which {size} ranks cannot split as {rows}")
        if not rows and (shape[0] if shape and self._kind == "all_to_all" else count) % size:
            self._refuse(f"{name} has shape {shape}, which {size} ranks cannot share evenly")
        return [each * count // max(sum(rows), 1) for each in rows] or [count // size] * size

    def facts(self) -> list[object]:
        """What must be the same on every rank."""
        like, request, kind = self._like, self._request, self._kind
        count = self.shares[0] if len(set(self.shares)) == 1 else self.shares
        facts = {
            f"{like.dtype}": True,
            f"{like.device.type}": not like.is_cpu,
            f"sparse {list(like.shape)}": like.is_sparse,
            f"{count} values": kind != "all_to_all",
            f"op {request.op_name}": "reduce" in kind,
            f"root {request.root}": kind in _ROOTED,
        }
        return [fact for fact, applies in facts.items() if applies]

    def _compare(self) -> None:
        agree(self.group, self._kind, *self.facts())

    def _on_gloo(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self._gloo, method)(*arguments, self._request.timeout).wait()
        except RuntimeError as error:
            call = f"{self._kind} on {', '.join(map(str, self.facts()))}"
            raise type(error)(f"{call}: {error}") from None

    @counted
    def run(self) -> None:
        kind, like, outs, ins = self._kind, self._like, self._outs, self._ins
        if like.is_sparse:
            self._compare()
            return self._on_gloo("allreduce", outs, self._request.op)
        if kind == "all_reduce" and self._request.op_name == "SUM" and _is_for_plait(like):
            # The library takes any strides, but does not know that torch negates a view lazily.
            x, out = ins[0].resolve_neg(), outs[0].resolve_neg()
            OPERATORS["all_reduce"].kernel(x, self.group._number, AUTOMATIC_PLAN, out)
            if out is not outs[0]:
                outs[0].data.copy_(out)
            return
        source, target = buffers.read(ins, like), buffers.buffer_for(outs, like)
        is_aliased = source.untyped_storage().data_ptr() == target.untyped_storage().data_ptr()
        if is_aliased and kind not in IN_PLACE:
            source = source.clone()
        (self._reduce if "reduce" in kind else self._move)(source, target)
        buffers.write_back(target, outs)

    def _reduce(self, source: Tensor, target: Tensor) -> None:
        group, op, values = self.group, self._request.op_name, source
        # For an average, each term is first divided by a power of two that is at least the number
        # of ranks. That is exact, and the sum cannot overflow. In fp32 it is rounded only once.
        divisor = 1 << (group.size - 1).bit_length()
        if op == "AVG":
            is_exact = source.dtype == torch.bfloat16 and divisor == group.size
            values = (source if is_exact or source.itemsize >= 4 else source.float()) / divisor
        is_on_plait = op in ("SUM", "AVG") and _is_for_plait(values)
        place = group._number, AUTOMATIC_PLAN
        if is_on_plait and self._kind == "reduce_scatter" and len(set(self.shares)) == 1:
            total = target if values.dtype == target.dtype else values.new_empty(len(target))
            if op == "AVG":
                self._compare()
            OPERATORS["reduce_scatter"].kernel(values, *place, total)
        else:
            total = source.clone() if values is source else values
            self._compare()
            if is_on_plait:
                OPERATORS["all_reduce"].kernel(total, *place, total)
            else:
                self._on_gloo("allreduce", total, ReduceOp.SUM if op == "AVG" else self._request.op)
            if self._kind == "reduce_scatter":
                total = total.split_with_sizes(self.shares)[group.rank]
        if op == "AVG" and divisor != group.size:
            total /= group.size / divisor
        if self._outs and total is not target:
            target.copy_(total)

    def _move(self, source: Tensor, target: Tensor) -> None:
        """Gloo is given bytes, as it does not know every type."""
        kind, group, root = self._kind, self.group, self._request.root
        if kind == "all_gather" and _is_for_plait(source):
            OPERATORS["all_gather"].kernel(source, group._number, AUTOMATIC_PLAN, -1, target)
            return
        self._compare()
        item, source, target = source.itemsize, source.view(torch.uint8), target.view(torch.uint8)
        if kind == "broadcast":
            self._on_gloo("broadcast", source if group.rank == root else target, root)
        elif kind == "all_gather":
            self._on_gloo("allgather", list(target.view(group.size, len(source))), source)
        else:
            counts = ([item * count for count in each] for each in self._traffic())
            self._on_gloo("alltoall_base", target, source, *counts)

    def _traffic(self) -> tuple[list[int], list[int]]:
        """How many values this rank receives from each rank, and how many it sends to each."""
        group, root = self.group, self._request.root
        if self._kind != "all_to_all":
            with_root = [count * (rank == root) for rank, count in enumerate(self.shares)]
            with_all = [count * (group.rank == root) for count in self.shares]
            return (with_all, with_root) if self._kind == "gather" else (with_root, with_all)
        own = torch.tensor([[self._received, self.shares]], device="cpu").view(torch.float32)
        every = (
            OPERATORS["all_gather"].kernel(own, group._number, AUTOMATIC_PLAN, -1).view(torch.int64)
        )
        expected, sent = every[:, 0].T, every[:, 1]
        for sender, receiver in (expected != sent).nonzero()[:1].tolist():
            self._refuse(
                f"the ranks disagree: rank {sender} sends {sent[sender, receiver]} values to "
                f"rank {receiver}, which expects {expected[sender, receiver]}"
            )
        return self._received, self.shares
