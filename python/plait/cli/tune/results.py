"""What a search leaves in its folder: three CSV files, and the journal by which it resumes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from plait import Candidate
from plait._tune import sizes_of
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


def in_tuning_file(tasks: Iterable[Task], settings: Mapping[str, Any]) -> list[Task]:
    """Those that the tuning file has an entry for, under this machine's name."""
    path, entries, is_ours = Path(settings["tuning_file"]), set(), False
    machine = " ".join(settings["machine"].lower().split()) + ","
    for line in path.read_text(errors="replace").lower().splitlines() if path.is_file() else []:
        op, *words = line.split() or [""]
        fields = dict(word.split("=", 1) for word in words if "=" in word)
        if op in ("cpu", "gpu"):
            is_ours = machine.startswith(" ".join(words) + ",")
        elif is_ours and (
            fields.get("threads") == "0" or machine.endswith(f" {fields.get('threads')},")
        ):
            entries.add((op, *map(fields.get, ("dtype", "ranks", "hosts", "sizes", "layout"))))

    def has_entry(task: Task) -> bool:
        sizes = sizes_of(task.op, task.shape.sizes)
        # Only a collective's entry names the ranks, and a single row or column has one layout.
        is_collective = "matmul" in task.op and task.op != "matmul"
        place = [str(settings[name] if is_collective else 1) for name in ("ranks", "hosts")]
        layout = "".join(
            "nt"[flag and 1 not in sizes[axis : axis + 2]]
            for axis, flag in enumerate(task.shape.transposes)
            if "matmul" in task.op
        )
        return (
            task.op,
            settings["dtype"],
            *place,
            "x".join(map(str, sizes)),
            layout or "dense",
        ) in entries

    return [task for task in tasks if has_entry(task)]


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

    def start(self, tasks: Iterable[Task]) -> None:
        """Takes up whichever of `tasks` an earlier run has finished, under any version of Plait."""
        earlier = {}
        with self._journal.open("a+b") as file:
            file.seek(0)
            for line in file:
                with suppress(ValueError, KeyError, TypeError):  # cut short by a kill
                    record = json.loads(line)
                    if {**record["settings"], "version": None} == {
                        **self._settings,
                        "version": None,
                    }:
                        shape = Shape(*map(tuple, record["shape"]))
                        candidates = [Candidate(*fields) for fields in record["candidates"]]
                        earlier[Task(record["op"], shape)] = candidates
        self.found = {task: earlier[task] for task in tasks if task in earlier}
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
