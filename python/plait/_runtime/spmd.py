"""Runs a model's calls on all the ranks of a group, each of which makes the same calls.

Rank 0 does as it would alone. The others take part in its steps, and it then sends them its result
or its error. So their own arguments are never read, and they cannot drift apart.
"""

import contextlib
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from plait import _core

Result = TypeVar("Result")


class Alone:
    """For a model that has no group."""

    def call(self, name: str, work: Callable[[], Result]) -> Result:
        return work()

    def iterate(self, name: str, start: Callable[[], Iterator[Result]]) -> Iterator[Result]:
        return start()

    @contextlib.contextmanager
    def led_by_rank_0(self) -> Iterator[bool]:
        yield True


class Together(Alone):
    def __init__(self, model: _core.Model, rank: int) -> None:
        self._model, self.rank = model, rank
        self._lock = threading.Lock()

    def call(self, name: str, work: Callable[[], Result]) -> Result:
        with self._lock:
            return self._lead(name, work) if self.rank == 0 else self._follow(name)

    def iterate(self, name: str, start: Callable[[], Iterator[Result]]) -> Iterator[Result]:
        items: list[Iterator[Result]] = []
        self.call(name, lambda: items.append(start()))
        return iter(
            lambda: self.call(f"the next item of {name}", lambda: next(items[0], None)), None
        )

    @contextlib.contextmanager
    def led_by_rank_0(self) -> Iterator[bool]:
        """Rank 0 gets True, and uses the model as it likes for as long as it likes. The others help
        it until it has finished, and then get False."""
        if self.rank > 0:
            # A launcher passes these on to every rank, and rank 0 still needs the others to finish.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            self._follow("the end", is_patient=True)
        try:
            yield self.rank == 0
        finally:
            with contextlib.suppress(RuntimeError):  # the group may be what failed
                if self.rank == 0:
                    self._lead("the end", lambda: None)

    def _lead(self, name: str, work: Callable[[], Result]) -> Result:
        try:
            result = work()
        except BaseException as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            with contextlib.suppress(RuntimeError, ValueError):  # the group may be what failed
                self._model.announce(pickle.dumps((name, None, (kind, str(error)))))
            raise
        self._model.announce(pickle.dumps((name, result, None)))
        return result

    def _follow(self, name: str, is_patient: bool = False) -> Any:
        theirs, result, error = pickle.loads(self._model.follow(is_patient))
        if theirs != name:
            raise RuntimeError(
                f"the ranks disagree: rank 0 calls {theirs}, but rank {self.rank} calls {name}"
            )
        if error is not None:
            raise error[0](f"on rank 0: {error[1]}")
        return result
