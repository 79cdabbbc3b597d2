"""What a call on a process group asks for, in whichever of torch's forms it was written."""

from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from plait.torch._distributed.backend.buffers import tensors_in

# The methods of each kind of collective. torch has renamed several, and calls whichever it knows.
_METHODS = {
    "all_reduce": "allreduce allreduce_coalesced",
    "reduce": "reduce",
    "broadcast": "broadcast",
    "all_gather": "allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced "
    "all_gather_single all_gather_single_coalesced",
    "gather": "gather gather_into_tensor gather_single",
    "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced "
    "reduce_scatter_single reduce_scatter_single_coalesced",
    "scatter": "scatter",
    "all_to_all": "alltoall alltoall_base all_to_all_single",
    "barrier": "barrier",
}
KIND_OF_METHOD = {method: kind for kind, names in _METHODS.items() for method in names.split()}
IN_PLACE = ("all_reduce", "reduce", "broadcast")


class Request:
    """It copies the caller's lists and options, which may change before the call runs.

    Attributes:
        steps: Pairs of outputs and inputs. A coalesced call has several, and a barrier none.
        splits: For an all-to-all of one tensor, the rows that each rank gives and gets.
        results: What the call's future holds.
    """

    op: Any = ReduceOp.SUM
    root: int | None = None
    timeout: timedelta | None = None
    is_async = True

    def __init__(self, method: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.kind = KIND_OF_METHOD[method]
        # In every signature outputs come before inputs, and tensors before splits.
        for name in sorted(named, key=lambda name: ("split" in name, "input" in name)):
            arguments += (named[name],)
        operands: list[Any] = []
        for value in arguments:
            if isinstance(value, (list, tuple, Tensor)):
                operands.append(value)
            elif value is not None:
                self._take_setting(value)
        outs, ins, *splits = operands * 2 if self.kind in IN_PLACE else operands or ([], [])
        self.splits = [list(each) for each in splits]
        self.results = tensors_in(outs)
        self.steps = [(self.results, tensors_in(ins))] if operands else []
        if method == "allgather_coalesced":  # which has a list of outputs for each rank
            outs = zip(*outs, strict=True)
        if method.endswith("coalesced"):
            self.steps = [
                (tensors_in(out), tensors_in(x)) for out, x in zip(outs, ins, strict=True)
            ]
        self.op_name: str = getattr(self.op, "op", self.op).name

    def _take_setting(self, value: Any) -> None:
        if hasattr(value, "timeout"):  # a struct of options
            self.op = getattr(value, "reduceOp", self.op)
            self.root = getattr(value, "rootRank", 0)
            self.is_async = getattr(value, "asyncOp", True)
            value = value.timeout
        if isinstance(value, timedelta):
            self.timeout = value if value > timedelta(0) else None  # torch's "unset" is -1 ms
        elif isinstance(value, ReduceOp | ReduceOp.RedOpType):
            self.op = value
        else:
            self.root = value
