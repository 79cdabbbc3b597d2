"""One rank of `plait.Model(path, ranks=N)`, in a process that `workers.py` has started."""

import os
import signal
import threading
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from plait import _core
from plait._group import Group
from plait._runtime import loading
from plait._runtime.generation import NEW_TOKEN, Event
from plait._runtime.workers import Assignment

_JOINING_SECONDS = 300.0  # many interpreters may be slow to start


class _Rank:
    def __init__(self, steps: Connection, requests: Connection) -> None:
        self._steps, self._requests = steps, requests
        self._events: deque[Event] = deque()
        self._logits: dict[int, Any] = {}
        self._logits_lock = threading.Lock()

    def take_requests(self) -> None:
        """Only rank 0 gets any. On every rank, it ends the process once the parent has gone."""
        try:
            while True:
                prompt, settings, shape = self._requests.recv()
                self._requests.send(self._submit(prompt, settings, shape))
        finally:
            os._exit(0)

    def run(self) -> None:
        assignment: Assignment = self._steps.recv()
        name, rank, size, timeout = assignment.group
        _core.set_num_threads(assignment.threads)
        group = Group.from_name(name, rank, size, _JOINING_SECONDS)
        _core.set_group_timeout(group._number, timeout)

        def report(done: int, total: int) -> None:
            if rank == 0:
                self._steps.send(("progress", (done, total)))

        self._model = loading.load(*assignment[:3], report, group._number)
        self._steps.send(("done", self._model.describe()))
        while True:
            cancelled = self._steps.recv()
            self._steps.send(
                ("done", self._lead(cancelled) if rank == 0 else self._model.follow(False))
            )

    def _submit(self, prompt: Any, settings: Any, shape: Any) -> int | Exception:
        try:
            logits = shape and np.empty(shape, np.float32)
            with self._logits_lock:
                number = self._model.submit(prompt, settings, logits, self._events)
                if shape:
                    self._logits[number] = logits
        except (ValueError, TypeError, MemoryError) as error:
            return error
        return number

    def _lead(self, cancelled: list[int]) -> Any:
        for number in cancelled:
            self._model.cancel(number)
            self._logits.pop(number, None)
        self._model.step()
        self._model.announce(b"")
        events = [self._events.popleft() for _ in range(len(self._events))]
        with self._logits_lock:
            ended = self._logits.keys() & {event[0] for event in events if event[1] > NEW_TOKEN}
            return (
                events,
                {number: self._logits.pop(number) for number in ended},
                self._model.describe(),
            )


def main(steps_descriptor: int, requests_descriptor: int) -> None:
    # A service manager signals every process, and the parent may still have requests to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    steps = Connection(steps_descriptor)
    rank = _Rank(steps, Connection(requests_descriptor))
    watcher = threading.Thread(target=rank.take_requests)
    watcher.start()
    try:
        rank.run()
    except (EOFError, BrokenPipeError):
        os._exit(0)
    except Exception as error:
        steps.send(("error", error))
        watcher.join()  # were it to exit, the others would report that in place of the cause
