"""Gives torch as many threads as this rank has cores, unless the user has chosen a number."""

import contextlib
import os

import psutil  # type: ignore[import-untyped]
import torch

from plait._group import OPEN_GROUPS, WHEN_JOINED, Group

_untouched = torch.get_num_threads()  # any other number is the program's own
_has_resized = False  # from then on it only shrinks, as a subgroup's ranks still share their host


def _is_set_by_user() -> bool:
    """torchrun sets OMP_NUM_THREADS to 1 unless it was started with that variable."""
    if "MKL_NUM_THREADS" in os.environ:
        return True
    if os.environ.get("OMP_NUM_THREADS") == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with contextlib.suppress(psutil.Error):
            return "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
    return "OMP_NUM_THREADS" in os.environ


def _follow(group: Group) -> None:
    global _has_resized, _untouched
    if group.host_ranks == 1 or torch.get_num_threads() != _untouched or _is_set_by_user():
        return
    is_torchruns = not _has_resized and "OMP_NUM_THREADS" in os.environ
    _has_resized = True
    _untouched = group.cores if is_torchruns else min(group.cores, _untouched)
    torch.set_num_threads(_untouched)


WHEN_JOINED.append(_follow)
for _group in OPEN_GROUPS.values():
    _follow(_group)
