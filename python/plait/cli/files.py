"""Writing files whole or not at all."""

import csv
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def make_room(path: Path) -> Path:
    """Makes the folder for a file, and returns where any link leads."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a file, so it cannot take the result")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write. What was there stays until that is complete."""
    target = make_room(path)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def append_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as draft:
        append_csv(draft, rows)
