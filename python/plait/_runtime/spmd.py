"""Runs a model's calls on all the ranks of a group, each of which makes the same calls.

Rank 0 does as it would alone. The others take part in its steps, and it then sends them its result
or its error. So their own arguments are never read, and they cannot drift apart.
"""

import contextlib
import pickle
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


class Together(Alone):
    def __init__(self, model: _core.Model, rank: int) -> None:
        self._model, self.rank = model, rank
        self._lock = threading.Lock()

    def call(self, name: str, work: Callable[[], Result]) -> Result:
        with self._lock:
            return self._lead(name, work) if self.rank == 0 else self._follow(name)  # type: ignore[no-any-return]

    def iterate(self, name: str, start: Callable[[], Iterator[Result]]) -> Iterator[Result]:
        items: list[Iterator[Result]] = []
        self.call(name, lambda: items.append(start()))
        return iter(
            lambda: self.call(f"the next item of {name}", lambda: next(items[0], None)), None
        )

    def wait_for_release(self) -> None:
        """For the other ranks, while rank 0 does as it likes, for as long as it likes."""
        self._follow("release", is_patient=True)

    def release(self) -> None:
        self._lead("release", lambda: None)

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
