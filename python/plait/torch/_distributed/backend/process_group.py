"""The process group behind `init_process_group("plait")`.

Sums, gathers and scatters of fp32, fp16 and bf16 run on Plait. Other collectives run on Gloo, once
the ranks have compared them on Plait, so they too find a rank that is dead or disagrees.
"""

# mypy: disable-error-code="override"

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ProcessGroupGloo, ReduceOp, Work

from plait._engines import TorchEngine
from plait._group import Group, _seconds, agree, counted
from plait.torch import _private
from plait.torch._distributed.backend import collectives
from plait.torch._distributed.backend.collectives import can_take
from plait.torch._distributed.backend.queue import CallQueue

_SUMS = (ReduceOp.SUM, ReduceOp.AVG)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def _is_average(options: Any) -> bool | None:
    """None unless it is a sum or an average."""
    operation = getattr(options, "reduceOp", options)
    if operation is None or operation == _SUMS[0]:
        return False
    return True if operation == _SUMS[1] else None


def _is_like(many: Any, one: Tensor) -> bool:
    """Whether it is a tensor, or a list of some that each have the other's type and size."""
    return isinstance(many, Tensor) or all(
        can_take(each) and (each.dtype, each.numel()) == (one.dtype, one.numel()) for each in many
    )


def _on_gloo(name: str, compared: int | None) -> Callable[..., Work]:
    """The sizes of argument number `compared` must be the same on every rank."""

    def method(self: PlaitProcessGroup, *arguments: Any, **named: Any) -> Work:
        options = named.get("opts", arguments[-1])
        tensors = _tensors_in(arguments[compared or 0])
        facts = [(each.dtype, *[each.numel()] * (compared is not None)) for each in tensors]
        settings = [getattr(options, "rootRank", None), getattr(options, "reduceOp", None)]
        settings[1] = settings[1] and settings[1].op.name

        def job(group: Group) -> None:
            agree(group, name, *facts, *(each for each in settings if each is not None))
            with torch.inference_mode():
                getattr(self.gloo, name)(*arguments, **named).wait()

        return self._run(job, _tensors_in(arguments[0]), options)

    return method


@counted
def _run_counted(job: Callable[[Group], None], group: Group) -> None:
    job(group)


class PlaitProcessGroup(ProcessGroup):
    """Sends and receives need nothing of ours, and go straight to Gloo."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # older torches cannot give a subclass a store
        self.gloo = ProcessGroup(store, rank, size)
        backend = ProcessGroupGloo(store, rank, size, timeout)
        for group in (self, self.gloo):
            _private.put_on_gloo(group, backend)
        seconds = _seconds(timeout.total_seconds())
        self._group = Group._over(TorchEngine(self.gloo), seconds, is_forced=False)
        self._calls = CallQueue()

    def getBackendName(self) -> str:
        return "plait"

    def get_group_store(self) -> Any:
        return self.gloo.get_group_store()

    def merge_remote_group(self, *arguments: Any, **named: Any) -> NoReturn:
        raise NotImplementedError("a group of the plait back end cannot be merged; use new_group")

    def shutdown(self) -> None:
        self._calls.close()
        self._group.close()

    def abort(self) -> None:
        self._group.close()
        self.gloo.abort()

    def split_group(
        self, ranks: list[int], timeout: Any, group_name: str, group_desc: Any, **_: Any
    ) -> Any:
        if self.rank() not in ranks:
            return None
        store = torch.distributed.PrefixStore(f"{group_name}/", self.get_group_store())  # type: ignore[attr-defined]
        group = PlaitProcessGroup(store, ranks.index(self.rank()), len(ranks), timeout)
        _private.name_group(group, group_name, group_desc or "")
        return group

    def _run(self, job: Callable[[Group], None], results: Any, options: Any) -> Work:
        is_async = getattr(options, "asyncOp", True)
        return self._calls.run(lambda: _run_counted(job, self._group), results, is_async)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        opts = op if opts is None else opts
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if len(tensors) == 1 and can_take(tensors[0]) and (mean := _is_average(opts)) is not None:
            return self._run(
                lambda group: collectives.all_reduce(tensors[0], group, mean), tensors, opts
            )
        return self._by_gloo("allreduce", 0, [tensors], opts)

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        if not all(map(can_take, tensors)) or (mean := _is_average(opts)) is None:
            return self._by_gloo("allreduce_coalesced", 0, [tensors], opts)

        def job(group: Group) -> None:
            for tensor in tensors:
                collectives.all_reduce(tensor, group, mean)

        return self._run(job, tensors, opts)

    def _by_gloo(self, name: str, compared: int, arguments: Any, opts: Any) -> Work:
        return _on_gloo(name, compared)(self, *arguments, *[opts] * (opts is not None))

    def _gather(self, name: str, outs: Any, ins: Any, opts: Any) -> Work:
        pairs = [(outs, ins)] if isinstance(ins, Tensor) else list(zip(outs, ins, strict=True))
        if not all(can_take(x) and _is_like(out, x) for out, x in pairs):
            return self._by_gloo(name, 1, (outs, ins), opts)

        def job(group: Group) -> None:
            for out, x in pairs:
                collectives.all_gather(out, x, group)

        return self._run(job, _tensors_in(outs), opts)

    def _scatter(self, name: str, outs: Any, ins: Any, opts: Any) -> Work:
        pairs = [(outs, ins)] if isinstance(outs, Tensor) else list(zip(outs, ins, strict=True))
        mean = _is_average(opts)
        if mean is None or not all(can_take(out) and _is_like(x, out) for out, x in pairs):
            return self._by_gloo(name, 1, (outs, ins), opts)

        def job(group: Group) -> None:
            for out, x in pairs:
                collectives.reduce_scatter(out, x, group, mean)

        return self._run(job, _tensors_in(outs), opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._run(lambda group: agree(group, "barrier"), [], opts)


def _on_plait(method: Any, name: str) -> Callable[..., Work]:
    return lambda self, outs, ins, opts=None: method(self, name, outs, ins, opts)


# torch has renamed several, and calls whichever it knows.
_GATHERS = (
    "allgather",
    "_allgather_base",
    "allgather_into_tensor_coalesced",
    "all_gather_single",
    "all_gather_single_coalesced",
)
_SCATTERS = (
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
)
_OTHERS = {
    **dict.fromkeys(("broadcast", "reduce", "scatter"), 0),
    **dict.fromkeys(("allgather_coalesced", "gather", "gather_into_tensor", "gather_single"), 1),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single")),
}
for _name, _method in (
    *((name, _on_plait(PlaitProcessGroup._gather, name)) for name in _GATHERS),
    *((name, _on_plait(PlaitProcessGroup._scatter, name)) for name in _SCATTERS),
    *((name, _on_gloo(name, compared)) for name, compared in _OTHERS.items()),
):
    if hasattr(ProcessGroup, _name):
        setattr(PlaitProcessGroup, _name, _method)
