"""Runs a process group's calls in order, the asynchronous ones among them.

Most of those are waited for at once, and handing them to a thread would cost more than they do. So
whoever waits for a call runs it, and a thread runs those that nobody has come for.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import Work

_DELAY_SECONDS = 0.01


class Call(Work):
    """`results` are what its future holds."""

    def __init__(self, queue: CallQueue, job: Callable[[], None] | None, results: Any) -> None:
        super().__init__()
        self._queue, self._job, self._results = queue, job, results
        self._error: BaseException | None = None
        self._future: torch.futures.Future[Any] | None = None

    def run(self) -> None:
        try:
            self._job()  # type: ignore[misc]
        except BaseException as error:
            self._error = error
        with self._queue.finished:
            self._job, future = None, self._future
            self._queue.finished.notify_all()
        if future is not None:
            future.set_result(None)
        if not isinstance(self._error, Exception | None):  # Ctrl-C is for whoever is here now
            raise self._error

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._job is not None and not timeout:
            self._queue.run_through(self)
        elif self._job is not None and timeout:
            self._queue.hurry()
            with self._queue.finished:
                if not self._queue.finished.wait_for(self.is_completed, timeout.total_seconds()):
                    raise RuntimeError(f"timed out after {timeout} of waiting for a collective")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if self._job is not None:
            self._queue.hurry()
        return self._job is None

    def result(self) -> Any:
        return self._results

    def get_future(self) -> torch.futures.Future[Any]:
        with self._queue.finished:
            if self._future is None:
                self._future = torch.futures.Future()
                if self.is_completed():
                    self._future.set_result(None)
        # C++ sees only the failure of a callback, and would take `set_exception` for a result.
        return self._future.then(lambda _: self.wait() and self._results)


class CallQueue:
    def __init__(self) -> None:
        self.finished = threading.Condition()
        self._pending: deque[Call] = deque()
        self._running = threading.RLock()
        self._runner: int | None = None  # the thread that is running a call, or its callbacks
        self._has_calls, self._is_hurried = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._done = Call(self, None, [])

    def run(self, job: Callable[[], None], results: Any, is_async: bool) -> Call:
        """A future's callback may make a call and wait for it, so such a call goes first."""
        is_in_callback = self._runner == threading.get_ident()
        if not is_async:
            with self._running:
                if self._pending and not is_in_callback:
                    self.run_through()
                job()
            return self._done
        call = Call(self, job, results)
        if is_in_callback:
            call.run()
            return call
        self._pending.append(call)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="plait", daemon=True)
            self._thread.start()
        if not self._has_calls.is_set():
            self._has_calls.set()
        return call

    def run_through(self, last: Call | None = None) -> None:
        """By default, all of them."""
        with self._running:
            outer, self._runner = self._runner, threading.get_ident()
            try:
                while self._pending and (last is None or last in self._pending):
                    self._pending.popleft().run()
            finally:
                self._runner = outer

    def hurry(self) -> None:
        self._is_hurried.set()

    def close(self) -> None:
        self.run_through()
        self._thread = None
        self._has_calls.set()

    def _serve(self) -> None:
        while self._thread is threading.current_thread():
            self._has_calls.wait()
            self._is_hurried.wait(_DELAY_SECONDS)
            self._is_hurried.clear()
            self._has_calls.clear()
            if self._pending:
                self.run_through()
