"""Checks that the ranks of a group have the same settings and the same weights."""

import hashlib
from collections.abc import Iterator
from typing import Any

from plait._checkpoint.tensor import Tensor
from plait._group import Group, agree


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _lines(facts: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from _lines(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name} = {value}"


def _are_same(group: Group, call: str, lines: list[str]) -> bool:
    try:
        agree(group, "a comparison", _digest("\n".join([call, *lines])))
    except ValueError as error:
        if str(error).count("calls a comparison") < 2:  # a rank has failed, or makes another call
            raise
        return False
    return True


def require_same(group: Group, call: str, facts: dict[str, Any], advice: str = "") -> None:
    """Raises on every rank, with the first fact that differs. If none does, it is one exchange."""
    lines = sorted(_lines(facts))
    if _are_same(group, call, lines):
        return
    try:
        for line in (*lines, "nothing more"):
            agree(group, call, line if len(line) < 300 else f"{line[:280]}... ({_digest(line)})")
    except ValueError as error:
        raise ValueError(f"{error}{advice}") from None


def require_same_tensors(group: Group, call: str, tensors: dict[str, Tensor]) -> None:
    """Unless all ranks have the very same files on one host, each reads all of its own."""
    arrays = [array for each in tensors.values() for array in (each.stored, each.scales) if array]
    states = [file.stat() for file in sorted({array.file for array in arrays})]
    files = [f"{each.st_dev} {each.st_ino} {each.st_size} {each.st_mtime_ns}" for each in states]
    if group.hosts > 1 or not _are_same(group, call, files):
        sums = {array.key: f"{array} with checksum {array.checksum()}" for array in arrays}
        require_same(group, call, sums)
