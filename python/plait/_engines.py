"""MPI and torch.distributed as carriers of bytes. python/bindings/groups.cpp calls these."""

from __future__ import annotations

import importlib
import itertools
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, ClassVar


class MpiEngine:
    """It has a duplicate of the communicator, so that it meets no message of the program's."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self._mpi = importlib.import_module("mpi4py.MPI")
        if not self._mpi.Is_initialized() or self._mpi.Is_finalized():
            raise ValueError("MPI is not initialised, or is finalised")
        if not isinstance(comm, self._mpi.Intracomm) or comm == self._mpi.COMM_NULL:
            raise TypeError(f"comm is {comm!r}; expected an mpi4py intracommunicator")
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._comm, request = comm.Idup()
        deadline = time.monotonic() + timeout
        while not request.Test():
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"timed out after {timeout:g} s of waiting for comm's other ranks"
                )
            time.sleep(1e-4)
        self._comm.Set_errhandler(self._mpi.ERRORS_RETURN)

    def send(self, peer: int, memory: memoryview) -> Any:
        self._require_mpi()
        return self._comm.Isend((memory, self._mpi.BYTE), peer, 0)

    def receive(self, peer: int, memory: memoryview) -> Any:
        self._require_mpi()
        return self._comm.Irecv((memory, self._mpi.BYTE), peer, 0)

    def test(self, request: Any) -> bool:
        self._require_mpi()
        return bool(request.Test())

    def _require_mpi(self) -> None:
        if self._mpi.Is_finalized():  # any other call would abort the process
            raise RuntimeError("MPI is finalised")

    def close(self) -> None:
        if not self._mpi.Is_finalized():
            self._comm.Free()


def process_group_of(given: Any) -> Any:
    """One that can carry host memory, from what `Group.from_torch` takes."""
    distributed = importlib.import_module("torch.distributed")
    if not distributed.is_initialized():
        raise ValueError("torch.distributed is not initialised: call init_process_group first")
    group = distributed.group.WORLD if given is None else given
    if isinstance(group, distributed.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"process_group is {group}; expected a mesh of one axis, as mesh['tp']"
            )
        group = group.get_group()
    if not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"process_group is {group!r}; expected one that this rank is in")
    backend = distributed.get_backend_config(group)
    if "gloo" not in backend and "plait" not in backend:
        raise ValueError(
            f"process_group has the backend {backend}, which cannot carry host memory; "
            'pass new_group(backend="gloo"), or for GPUs backend="cpu:gloo,cuda:nccl"'
        )
    return group


class TorchEngine:
    """Gloo says that a message is done only by returning from a wait, so each peer has a thread."""

    # Gloo closes all its connections when a wait times out. The group keeps its own time.
    _FOR_EVER = timedelta(days=3650)
    # Each group has a tag of its own, far from those that programs use. The ranks of a process
    # group count alike; its name would not do, as names start again when torch.distributed does.
    _tags: ClassVar[weakref.WeakKeyDictionary[Any, Iterator[int]]] = weakref.WeakKeyDictionary()
    in_use: ClassVar[weakref.WeakSet[TorchEngine]] = weakref.WeakSet()

    def __init__(self, process_group: Any) -> None:
        self._torch = importlib.import_module("torch")
        # Plait's own back end has a group on Gloo inside it.
        self._group = group = getattr(process_group, "gloo", process_group)
        self.rank, self.size = group.rank(), group.size()
        self._tag = next(self._tags.setdefault(group, itertools.count(1 << 30)))
        self._waiters: dict[int, tuple[threading.Thread, SimpleQueue[Any]]] = {}
        self.in_use.add(self)

    def send(self, peer: int, memory: memoryview) -> Future[None]:
        return self._start(self._group.send, peer, memory)

    def receive(self, peer: int, memory: memoryview) -> Future[None]:
        return self._start(self._group.recv, peer, memory)

    def test(self, request: Future[None]) -> bool:
        return request.done() and request.result() is None

    def close(self) -> None:
        self.in_use.discard(self)
        deadline = time.monotonic() + 1  # a wait for a peer that never calls has no end
        for thread, queue in self._waiters.values():
            queue.put(None)
            thread.join(deadline - time.monotonic())

    def _start(self, function: Any, peer: int, memory: memoryview) -> Future[None]:
        if peer not in self._waiters:
            queue: SimpleQueue[Any] = SimpleQueue()
            thread = threading.Thread(target=self._await_each, args=(queue,), daemon=True)
            thread.start()
            self._waiters[peer] = thread, queue
        work = function([self._torch.frombuffer(memory, dtype=self._torch.uint8)], peer, self._tag)
        request: Future[None] = Future()
        self._waiters[peer][1].put((work, request))
        return request

    def _await_each(self, queue: SimpleQueue[Any]) -> None:
        for work, request in iter(queue.get, None):
            try:
                work.wait(self._FOR_EVER)
                request.set_result(None)
            except RuntimeError as error:
                request.set_exception(error)
