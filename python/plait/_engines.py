"""MPI and torch.distributed as carriers of bytes. python/bindings/groups.cpp calls these."""

from __future__ import annotations

import atexit
import importlib
import itertools
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, ClassVar


class MpiEngine:
    """It has a duplicate of the communicator, so that it meets no message of the program's."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self._mpi = importlib.import_module("mpi4py.MPI")
        if not isinstance(comm, self._mpi.Intracomm):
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
        return self._comm.Isend((memory, self._mpi.BYTE), peer, 0)

    def receive(self, peer: int, memory: memoryview) -> Any:
        return self._comm.Irecv((memory, self._mpi.BYTE), peer, 0)

    def test(self, request: Any) -> bool:
        return bool(request.Test())

    def close(self) -> None:
        if not self._mpi.Is_finalized():
            self._comm.Free()


class TorchEngine:
    """Gloo says that a message is done only by returning from a wait, so each peer has a thread."""

    # Gloo closes all its connections when a wait times out. The group keeps its own time.
    _FOR_EVER = timedelta(days=3650)
    # Each group has a tag of its own, far from those that programs use. Every rank counts alike.
    _tags: ClassVar[dict[str, itertools.count[int]]] = defaultdict(lambda: itertools.count(1 << 30))

    def __init__(self, process_group: Any) -> None:
        self._torch = importlib.import_module("torch")
        distributed = self._torch.distributed
        if not distributed.is_initialized():
            raise ValueError("torch.distributed is not initialised: call init_process_group first")
        group = distributed.group.WORLD if process_group is None else process_group
        if not isinstance(group, distributed.ProcessGroup):
            raise TypeError(f"process_group is {group!r}; expected one that this rank is in")
        if "gloo" not in (backend := distributed.get_backend_config(group)):
            raise ValueError(
                f"process_group has the backend {backend}, which cannot carry host memory; "
                'pass new_group(backend="gloo"), or for GPUs backend="cpu:gloo,cuda:nccl"'
            )
        self.process_group = group
        self.rank, self.size = group.rank(), group.size()
        self._tag = next(self._tags[group.group_name])
        self._waiters: dict[int, tuple[threading.Thread, SimpleQueue[Any]]] = {}
        # A broken group never closes its engine, and a wait that ends as Python does aborts it.
        atexit.register(self.close)

    def send(self, peer: int, memory: memoryview) -> Future[None]:
        return self._start(self.process_group.send, peer, memory)

    def receive(self, peer: int, memory: memoryview) -> Future[None]:
        return self._start(self.process_group.recv, peer, memory)

    def test(self, request: Future[None]) -> bool:
        return request.done() and request.result() is None

    def close(self) -> None:
        atexit.unregister(self.close)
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
