"""Lets any number of threads share a model's steps.

There is no thread of our own. Whichever caller finds the model idle runs the next step, for all the
requests that there are, and the others wait for it.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from plait._runtime.generation import NEW_TOKEN, Event, Generation


class Backend(Protocol):
    """The library's model, in this process or in others."""

    def describe(self) -> dict[str, Any]: ...
    def submit(self, prompt: Any, settings: Any, logits: Any, inbox: Any, /) -> int: ...
    def cancel(self, number: int, /) -> None: ...
    def step(self) -> None: ...


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._stepped = threading.Condition()
        self._stepper: object = None

    def step_until(self, is_done: Callable[[], object]) -> None:
        this_call = object()
        try:
            with self._stepped:
                self._stepped.wait_for(lambda: is_done() or self._stepper is None)
                if is_done():
                    return
                self._stepper = this_call
            while not is_done():
                self.backend.step()
                with self._stepped:
                    self._stepped.notify_all()
        finally:
            with self._stepped:
                if self._stepper is this_call:
                    self._stepper = None
                    self._stepped.notify_all()


class Batch:
    """One caller's requests. Those that are still open when it is left are cancelled."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[int, Generation] = {}
        self.inbox: deque[Event] = deque()

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __len__(self) -> int:
        return len(self._open)

    def cancel(self) -> None:
        while self._open:
            self._engine.backend.cancel(self._open.popitem()[0])

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def start(self, generation: Generation) -> None:
        request = generation.prompt, generation.sampling, generation.logits
        self._open[self._engine.backend.submit(*request, self.inbox)] = generation

    def advance(self) -> None:
        """Waits for some events, and takes them."""
        self._engine.step_until(lambda: self.inbox)
        self.take_events()

    def take_events(self) -> None:
        while self.inbox:
            event = self.inbox.popleft()
            if (generation := self._open.get(event[0])) is None:
                continue
            generation.hear(event)
            if generation.finish_reason is not None:
                if event[1] == NEW_TOKEN:  # a stop string, of which the library knows nothing
                    self._engine.backend.cancel(event[0])
                del self._open[event[0]]
