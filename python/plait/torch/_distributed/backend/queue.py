"""Runs a process group's calls in order, the asynchronous ones among them.

Most of those are waited for at once, and handing them to a thread would cost more than they do. So
whoever waits for a call runs it, and a thread runs those that nobody has come for.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.distributed import Work

from plait._exit import BEFORE_CLOSING

_DELAY_SECONDS = 0.01
_SUCCESS, _COMM_ERROR = 0, 2  # the values of torch's WorkResult


class Call(Work):
    """`results` are what its future holds. Without a job, it is a call that has already run."""

    def __init__(self, queue: CallQueue, job: Callable[[], None] | None, results: Any) -> None:
        super().__init__()
        self._queue, self._job, self._results = queue, job, results
        self._is_completed = job is None  # the job has run, and so have the future's callbacks
        self._error: BaseException | None = None
        self._future: torch.futures.Future[Any] | None = None

    def run(self) -> None:
        try:
            self._job()  # type: ignore[misc]
        except BaseException as error:
            self._error = error
        with self._queue.finished:
            self._job, future = None, self._future
        if future is not None:
            future.set_result(None)
        with self._queue.finished:
            self._is_completed = True
            self._queue.finished.notify_all()
        if not isinstance(self._error, Exception | None):  # Ctrl-C is for whoever is here now
            raise self._error

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout and timeout > timedelta(0) else None
        # A wait with a limit leaves the call to the queue's thread, as a call cannot be paused.
        may_run = seconds is None or self._queue.is_in_callback()
        if not (self._is_completed or (may_run and self._queue.run_through(self, blocking=False))):
            with self._queue.finished:
                if not self._queue.finished.wait_for(self.is_completed, seconds):
                    raise RuntimeError(f"timed out after {timeout} of waiting for a collective")
        self._outcome()
        return True

    def _outcome(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._results

    def is_completed(self) -> bool:
        if not self._is_completed:
            self._queue.hurry()
        return self._is_completed

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Any:
        return self._error

    def result(self) -> Any:
        self.wait()
        return self._results

    def _when_run(self, value: Callable[[], Any]) -> torch.futures.Future[Any]:
        with self._queue.finished:
            if self._future is None:
                self._future = torch.futures.Future()
                if self._job is None:
                    self._future.set_result(None)
                else:
                    self._queue.hurry()
        # C++ sees only the failure of a callback, and would take `set_exception` for a result.
        return self._future.then(lambda _: value())

    def get_future(self) -> torch.futures.Future[Any]:
        return self._when_run(self._outcome)

    def get_future_result(self) -> torch.futures.Future[Any]:
        return self._when_run(lambda: _SUCCESS if self._error is None else _COMM_ERROR)


class CallQueue:
    def __init__(self) -> None:
        self.finished = threading.Condition()
        self._pending: deque[Call] = deque()
        self._running = threading.RLock()
        self._runner: int | None = None  # the thread that is running a call, or its callbacks
        self._has_calls, self._is_hurried = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._process = os.getpid()
        # A process that multiprocessing has forked runs its finalisers, but no exit handlers.
        self._finaliser = Finalize(None, self._at_exit, exitpriority=0)
        BEFORE_CLOSING.append(self._at_exit)

    def is_in_callback(self) -> bool:
        return self._runner == threading.get_ident()

    def run(self, job: Callable[[], None], results: Any, is_async: bool) -> Call:
        """A future's callback may make a call and wait for it, so such a call goes first."""
        is_in_callback = self.is_in_callback()
        if not is_async:
            with self._running:
                if self._pending and not is_in_callback:
                    self.run_through()
                job()
            return Call(self, None, results)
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

    def run_through(self, last: Call | None = None, *, blocking: bool = True) -> bool:
        """Runs the calls up to `last`, or else all. False if another thread is running some.

        A waiter must not block here: that thread may go on to later calls, which the other ranks
        join only after the waiter has moved on.
        """
        if not self._running.acquire(blocking):
            return False
        outer, self._runner = self._runner, threading.get_ident()
        try:
            while self._pending and (last is None or last in self._pending):
                self._pending.popleft().run()
        finally:
            self._runner = outer
            self._running.release()
        return True

    def hurry(self) -> None:
        self._is_hurried.set()

    def _at_exit(self) -> None:
        # A forked child must not repeat its parent's calls. A program that ends by an exception,
        # which leaves `sys.last_value`, must not be held up by them.
        if os.getpid() == self._process and not hasattr(sys, "last_value"):
            self.run_through()

    def close(self) -> None:
        self.run_through()
        if self._finaliser.still_active():
            self._finaliser.cancel()
            BEFORE_CLOSING.remove(self._at_exit)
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
