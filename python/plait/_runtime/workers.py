"""A model whose ranks are child processes, each pinned to its cores.

The caller's own process is none of them, so its threads and its affinity stay as they were. The
children run `worker.py` in a fresh interpreter, and never import the caller's script.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from plait import _core
from plait._checkpoint import Checkpoint, Tensor
from plait._runtime.generation import NEW_TOKEN
from plait._runtime.loading import Options, Progress
from plait._runtime.topology import Core

# Pinning comes before any import can start a thread.
_PROGRAM = """
import os, sys
os.sched_setaffinity(0, map(int, sys.argv[1].split(",")))
sys.path[:] = sys.argv[4:]
from plait._runtime.worker import main
main(*map(int, sys.argv[2:4]))
"""


class Assignment(NamedTuple):
    checkpoint: Checkpoint
    tensors: dict[str, Tensor]
    options: Options
    group: tuple[str, int, int, float]  # the arguments of `Group.from_name`
    threads: int


class _Worker:
    """Steps go over one connection, and requests over another, so that they need not wait."""

    def __init__(self, cores: list[Core]) -> None:
        pairs = [socket.socketpair() for _ in range(2)]
        self.steps, self.requests = (Connection(ours.detach()) for ours, _ in pairs)
        cpus = ",".join(str(cpu) for core in cores for cpu in core)
        with pairs[0][1], pairs[1][1]:
            theirs = [pair[1].fileno() for pair in pairs]
            # In a session of its own, so that Ctrl-C reaches only the caller.
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _PROGRAM,
                    cpus,
                    *map(str, theirs),
                    *sys.path,
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=theirs,
                start_new_session=True,
            )


def _end(workers: list[_Worker], parent: int) -> None:
    for worker in workers if os.getpid() == parent else ():
        worker.process.kill()
        worker.process.wait()


class Workers:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: dict[str, Tensor],
        options: Options,
        places: list[list[Core]],
        timeout: float,
        progress: Progress,
    ) -> None:
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _end, self._workers, os.getpid())
        self._failure: BaseException | None = None
        self._timeout = timeout
        # Ctrl-C interrupts only the main thread, so on these a message is never cut in two.
        self._stepper, self._submitter = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._open: dict[int, tuple[Any, Any]] = {}  # each request's inbox, and where its logits go
        self._open_lock = threading.Lock()
        self._cancelled: deque[int] = deque()
        name, threads = f"model-{secrets.token_hex(16)}", _core.get_num_threads() // len(places)
        try:
            self._workers.extend(map(_Worker, places))
            for rank, cores in enumerate(places):
                group = name, rank, len(places), timeout
                own = max(min(threads, len(cores)), 1)
                self._send(rank, Assignment(checkpoint, tensors, options, group, own))
            self._facts: dict[str, Any] = self._collect(progress)[0]
        except BaseException:
            self.close()
            raise

    def describe(self) -> dict[str, Any]:
        return self._facts

    def submit(self, prompt: Any, settings: Any, logits: Any, inbox: Any, /) -> int:
        number = self._submitter.submit(self._submit, prompt, settings, logits, inbox).result()
        if isinstance(number, Exception):
            raise type(number)(*number.args)  # a copy, or a cycle would keep the model alive
        return number

    def cancel(self, number: int, /) -> None:
        self._open.pop(number, None)
        self._cancelled.append(number)

    def step(self) -> None:
        self._stepper.submit(self._step).result()

    def _submit(self, prompt: Any, settings: Any, logits: Any, inbox: Any) -> int | Exception:
        self._require_alive()
        connection = self._workers[0].requests
        with self._open_lock:
            try:
                connection.send((prompt, settings, None if logits is None else logits.shape))
                if not connection.poll(self._timeout):
                    raise self._fail(
                        RuntimeError(f"timed out after {self._timeout} s of waiting for rank 0")
                    )
                number = connection.recv()
            except (EOFError, OSError):
                raise self._fail(self._death_of(0)) from None
            if isinstance(number, Exception):
                return number
            self._open[number] = inbox, logits
        return int(number)

    def _step(self) -> None:
        self._require_alive()
        cancelled = [self._cancelled.popleft() for _ in range(len(self._cancelled))]
        for rank in range(len(self._workers)):
            self._send(rank, cancelled)
        events, all_logits, self._facts = self._collect()[0]
        with self._open_lock:
            requests = {event[0]: self._open.get(event[0]) for event in events}
        delivered: dict[int, tuple[Any, list[Any]]] = {}
        for event in events:
            if (request := requests[number := event[0]]) is None:
                continue
            if event[1] > NEW_TOKEN and self._open.pop(number, None) and number in all_logits:
                request[1][...] = all_logits[number]
            delivered.setdefault(id(request[0]), (request[0], []))[1].append(event)
        for inbox, own in delivered.values():
            inbox.extend(own)

    def _send(self, rank: int, message: Any) -> None:
        try:
            self._workers[rank].steps.send(message)
        except OSError:
            raise self._fail(self._death_of(rank)) from None

    def _collect(self, progress: Progress | None = None) -> list[Any]:
        """Every rank's reply. The first failure ends them all."""
        pending = {worker.steps: rank for rank, worker in enumerate(self._workers)}
        replies: dict[int, Any] = {}
        while pending:
            # While they load, one may be far slower than another. Afterwards they finish together.
            ready: list[Any] = wait(pending, self._timeout if replies and not progress else None)
            if not ready:
                late = min(pending.values())
                raise self._fail(
                    RuntimeError(f"timed out after {self._timeout} s of waiting for rank {late}")
                )
            for connection in ready:
                try:
                    kind, value = connection.recv()
                except (EOFError, OSError):
                    raise self._fail(self._death_of(pending[connection])) from None
                if kind == "error":
                    raise self._fail(value)
                if kind == "done":
                    replies[pending.pop(connection)] = value
                elif progress is not None:
                    progress(*(count * len(self._workers) for count in value))
        return [replies[rank] for rank in sorted(replies)]

    def _death_of(self, rank: int) -> RuntimeError:
        status = self._workers[rank].process.wait()
        how = (
            f"was killed: {signal.strsignal(-status)}"
            if status < 0
            else f"exited with status {status}"
        )
        return RuntimeError(f"rank {rank} of the model {how}")

    def _fail(self, error: BaseException) -> BaseException:
        self._failure = self._failure or error
        self.close()
        return self._failure

    def _require_alive(self) -> None:
        if not self.close.alive:
            raise RuntimeError(f"the model's ranks have ended: {self._failure or 'it was closed'}")
