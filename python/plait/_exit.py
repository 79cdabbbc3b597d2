"""What happens as Python ends: after every exit handler, so that any of them can use a group."""

import atexit
import contextlib
from collections.abc import Callable

from plait import _core
from plait._engines import TorchEngine
from plait._group import OPEN_GROUPS

# Each finishes the calls that a program has started and not waited for, as other ranks need them.
BEFORE_CLOSING: list[Callable[[], None]] = []


class _Ending:
    """atexit lets go of its handlers only when all of them have run."""

    has_begun = False  # multiprocessing drops a new child's handlers without running them

    def __call__(self) -> None:
        self.has_begun = True

    def __del__(self) -> None:
        if not self.has_begun:
            return
        with contextlib.suppress(KeyboardInterrupt):
            for finish in list(BEFORE_CLOSING):
                finish()
        _core.stop_other_threads()
        for group in list(OPEN_GROUPS.values()):
            group.close()
        # A broken group never closes its engine, and a wait that ends as Python does aborts it.
        for engine in list(TorchEngine.in_use):
            engine.close()


def register() -> None:
    atexit.register(_Ending())
