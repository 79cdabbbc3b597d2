"""What a search leaves in its folder: three CSV files, and the journal by which it resumes."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from plait import Candidate
from plait.cli.files import append_csv, make_room, write_csv
from plait.cli.tune.shapes import Shape

JOURNAL = "search.jsonl"
FILES = ("result.csv", "best_result.csv", "dropped.csv")
_FORMAT = 1


class Task(NamedTuple):
    op: str
    shape: Shape

    def __str__(self) -> str:
        layout = "".join("NT"[flag] for flag in self.shape.transposes if "matmul" in self.op)
        return f"{self.op} {'x'.join(map(str, self.shape.sizes))} {layout}".strip()


def title_of(op: str) -> str:
    return op.title().replace("_", "")


class Results:
    """A finished task is written at once, so an interruption loses only the one under way.

    Args:
        settings: All else that a task's result depends on. Other runs' records are left alone.
        columns: The shapes'.
    """

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        columns: Sequence[str],
        knobs: Sequence[str],
    ) -> None:
        self.found: dict[Task, list[Candidate]] = {}
        self._journal = make_room(folder / JOURNAL)
        self._paths = [make_room(folder / name) for name in FILES]
        self._settings = {"format": _FORMAT, **settings}
        self._knobs = knobs
        self._header = ["Op", *columns, *knobs]

    def read_journal(self) -> None:
        """Takes up what earlier runs with these settings have finished, under any Plait."""
        ours = {**self._settings, "version": None}
        for line in self._journal.read_bytes().splitlines() if self._journal.exists() else []:
            with suppress(ValueError, KeyError, TypeError):  # cut short by a kill
                record = json.loads(line)
                if {**record["settings"], "version": None} == ours:
                    task = Task(record["op"], Shape(*map(tuple, record["shape"])))
                    self.found[task] = [Candidate(*fields) for fields in record["candidates"]]

    def start(self, finished: Collection[Task]) -> None:
        """Writes the CSV files afresh, with the journal's results for those tasks alone."""
        self.found = {task: self.found[task] for task in finished}
        self._journal.touch()
        for index, last in enumerate(("Time(us)", "Time(us)", "Reason")):
            rows = [row for task in self.found for row in self._rows(task)[index]]
            write_csv(self._paths[index], [[*self._header, last], *rows])

    def add(self, task: Task, candidates: list[Candidate]) -> None:
        self.found[task] = candidates
        record = {"settings": self._settings, **task._asdict(), "candidates": candidates}
        with self._journal.open("a") as file:
            file.write("\n" + json.dumps(record))
        for path, rows in zip(self._paths, self._rows(task), strict=True):
            append_csv(path, rows)

    def _rows(self, task: Task) -> tuple[list[list[object]], ...]:
        def row(candidate: Candidate) -> list[object]:
            knobs = (candidate.knobs.get(name, "") for name in self._knobs)
            last = candidate.dropped or f"{(candidate.seconds or 0) * 1e6:.3f}"
            return [title_of(task.op), *task.shape.sizes, *task.shape.transposes, *knobs, last]

        timed = [row(candidate) for candidate in self.found[task] if not candidate.dropped]
        return timed, timed[:1], [row(each) for each in self.found[task] if each.dropped]
