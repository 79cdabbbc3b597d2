"""The process group behind `init_process_group("plait")`."""

# mypy: disable-error-code="override"

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ProcessGroupGloo, Work

from plait import _core
from plait._engines import TorchEngine
from plait._group import Group, _seconds
from plait.torch import _private
from plait.torch._distributed.backend import buffers, collectives
from plait.torch._distributed.backend.queue import CallQueue
from plait.torch._distributed.backend.request import KIND_OF_METHOD, Request


class _Receipt(Work):
    """A receive into a buffer, which is copied to the caller's tensor when it is waited for."""

    def __init__(self, start: Callable[[list[Tensor]], Work], tensor: Tensor) -> None:
        super().__init__()
        buffers.require_writable("recv", tensor)
        self._waiting, self._buffer = [tensor], buffers.buffer_for([tensor], tensor)
        self._work = start([self._buffer])
        for name in ("is_completed", "is_success", "exception", "source_rank", "_source_rank"):
            setattr(self, name, getattr(self._work, name))

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._waiting:
            self._work.wait(timeout)
            with torch.inference_mode():
                buffers.write_back(self._buffer, [self._waiting.pop()])
        return True


def _receive(start: Callable[[list[Tensor]], Work], tensors: list[Tensor]) -> Work:
    return start(tensors) if all(map(buffers.is_dense, tensors)) else _Receipt(start, *tensors)


class PlaitProcessGroup(ProcessGroup):
    """Collectives take turns in one queue. Sends and receives go straight to Gloo."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # older torches cannot give a subclass a store
        self.gloo = ProcessGroup(store, rank, size)
        backend = ProcessGroupGloo(store, rank, size, timeout)
        for group in (self, self.gloo):
            _private.put_on_gloo(group, backend)
        self._seconds = _seconds(timeout.total_seconds())
        self._group = Group._over(TorchEngine(self.gloo), self._seconds, is_forced=False)
        self._calls = CallQueue()

    def getBackendName(self) -> str:
        return "plait"

    def get_group_store(self) -> Any:
        return self.gloo.get_group_store()

    def merge_remote_group(self, *arguments: Any, **named: Any) -> NoReturn:
        raise NotImplementedError("a group of the plait back end cannot be merged; use new_group")

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = _seconds(timeout.total_seconds())
        self.gloo.set_timeout(timeout)

    def shutdown(self) -> None:
        self._calls.close()
        self._group.close()

    def abort(self) -> None:
        with contextlib.suppress(RuntimeError):  # the group may be closed already
            _core.set_group_timeout(self._group._number, 1e-9)  # ends a wait that is under way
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

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self.gloo.send([buffers.read([each], each) for each in tensors], dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return _receive(lambda into: self.gloo.recv(into, srcRank, tag), tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return _receive(lambda into: self.gloo.recv_anysource(into, tag), tensors)

    def _start(self, method: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Work:
        try:
            request = Request(method, arguments, named)
        except Exception:  # it still takes its turn, or the next call would pair with the others'
            self._calls.run(lambda: _core.skip_call(self._group._number), [], is_async=False)
            raise
        seconds = request.timeout.total_seconds() if request.timeout else self._seconds

        def job() -> None:
            _core.set_group_timeout(self._group._number, seconds)
            with torch.inference_mode():  # in which any tensor may be written
                collectives.run(request, self._group, self.gloo)

        return self._calls.run(job, request.results, request.is_async)


def _collective(method: str) -> Callable[..., Work]:
    return lambda self, *arguments, **named: self._start(method, arguments, named)


for _method in KIND_OF_METHOD:
    if hasattr(ProcessGroup, _method):
        setattr(PlaitProcessGroup, _method, _collective(_method))
