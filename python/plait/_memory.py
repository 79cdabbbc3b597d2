"""The memory that Plait keeps between calls."""

from plait import _core
from plait._arguments import whole_number


def set_result_cache_size(nbytes: int) -> None:
    """Keeps up to `nbytes` of freed CPU results of 32 MiB or more for reuse. It starts as 0.

    Those results cannot be resized in place.
    """
    _core.set_result_cache_size(whole_number("nbytes", nbytes, 2**62))


def release_memory() -> None:
    """Empties the result cache, and frees the workspace of the calling thread and its workers."""
    _core.release_memory()
