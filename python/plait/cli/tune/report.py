"""A search's results, as a table, as JSON and as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plait import Candidate
from plait.cli import plots
from plait.cli.output import format_time, print_table
from plait.cli.tune.results import Task

Found = Mapping[Task, Sequence[Candidate]]


def knobs_of(candidate: Candidate) -> str:
    return " ".join(f"{name}={value}" for name, value in candidate.knobs.items())


def untuned_seconds(candidates: Sequence[Candidate]) -> float:
    return next(each.seconds or 0 for each in candidates if each.is_untuned)


def summary_of(task: Task, candidates: Sequence[Candidate]) -> tuple[str, ...]:
    best, dropped = candidates[0], sum(each.dropped is not None for each in candidates)
    return (
        str(task),
        knobs_of(best) + (" (untuned)" if best.is_untuned else ""),
        format_time(best.seconds),
        f"{untuned_seconds(candidates) / (best.seconds or 1):.2f}x",
        str(len(candidates) - dropped),
        str(dropped),
    )


def show(found: Found) -> None:
    headers = ["", "fastest plan", "time", "over untuned", "timed", "dropped"]
    print_table(headers, (summary_of(*item) for item in found.items()), labels=2)


def show_lists(found: Found) -> None:
    for task, candidates in found.items():
        print(f"\n{task}\n")
        rows = [
            ("the untuned plan" if c.is_untuned else knobs_of(c), c.dropped or "")
            for c in candidates
        ]
        print_table(["candidate", "dropped, as"], rows, labels=2)


def as_json(found: Found) -> list[dict[str, Any]]:
    return [
        {"op": task.op, **task.shape._asdict(), "candidates": [c._asdict() for c in candidates]}
        for task, candidates in found.items()
    ]


def plot(path: Path, found: Found, machine: str) -> None:
    shown = list(found.items())[: plots.MOST_PANELS]
    part = f" (the first {len(shown)} of {len(found)})" if len(shown) < len(found) else ""
    with plots.panels(path, f"Candidates, ranked{part}\n{machine}", len(shown)) as panels:
        for axes, (task, candidates) in zip(panels, shown, strict=True):
            timed = [each for each in candidates if not each.dropped]
            scale, unit = (1e6, "µs") if (timed[0].seconds or 0) < 1e-3 else (1e3, "ms")
            bars = axes.bar(
                range(1, len(timed) + 1),
                [(each.seconds or 0) * scale for each in timed],
                color=[plots.ACCENT if each.is_untuned else plots.MAIN for each in timed],
            )
            untuned = next(bar for bar, each in zip(bars, timed, strict=True) if each.is_untuned)
            axes.legend([untuned], ["untuned"], frameon=False, loc="upper left")
            axes.set_title(f"{task}\nbest: {knobs_of(timed[0])}", fontsize=9)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.margins(y=0.12)
            axes.set(xlabel="place", ylabel=f"time ({unit})")
