"""A search's results, as a table, as JSON and as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plait import Candidate
from plait.cli import plots
from plait.cli.output import format_time, print_note, print_table
from plait.cli.tune.results import Task

Found = Mapping[Task, Sequence[Candidate]]


def knobs_of(candidate: Candidate) -> str:
    return " ".join(f"{name}={value}" for name, value in candidate.knobs.items())


def summary_of(candidates: Sequence[Candidate]) -> dict[str, object]:
    best, dropped = candidates[0], sum(each.dropped is not None for each in candidates)
    untuned = next(each.seconds or 0 for each in candidates if each.is_untuned)
    return {
        "fastest plan": knobs_of(best) + (" (untuned)" if best.is_untuned else ""),
        "time": format_time(best.seconds),
        "over untuned": f"{untuned / (best.seconds or 1):.2f}x",
        "timed": len(candidates) - dropped,
        "dropped": dropped,
    }


def show_outcome(label: str, candidates: Sequence[Candidate]) -> None:
    outcome = "{time}, {over untuned} untuned, with {fastest plan}"
    print_note(f"{label}: {outcome.format_map(summary_of(candidates))}")
    for candidate in candidates:
        if "WRONG" in (candidate.dropped or ""):
            print_note(f"plait: {knobs_of(candidate)}: {candidate.dropped}")


def show(found: Found) -> None:
    print_table(({"": task, **summary_of(each)} for task, each in found.items()), labels=2)


def show_lists(found: Found) -> None:
    for task, candidates in found.items():
        print(f"\n{task}\n")
        plans = [("the untuned plan" if c.is_untuned else knobs_of(c), c) for c in candidates]
        print_table(
            ({"candidate": plan, "dropped, as": c.dropped or ""} for plan, c in plans), labels=2
        )


def as_json(found: Found) -> list[dict[str, Any]]:
    return [
        {"op": task.op, **task.shape._asdict(), "candidates": [c._asdict() for c in candidates]}
        for task, candidates in found.items()
    ]


def _draw_knobs(axes: Any, timed: Sequence[Candidate]) -> None:
    """A line for each knob, through the least time that each of its values allows."""
    best, untuned = timed[0].seconds or 1, next(each for each in timed if each.is_untuned)
    start = 0
    ticks: dict[int, str] = {}
    for knob in timed[0].knobs:
        own = sorted({each.knobs[knob] for each in timed})
        if len(own) == 1:
            continue
        place = {value: start + index for index, value in enumerate(own)}
        points = [(place[each.knobs[knob]], (each.seconds or 0) / best) for each in timed]
        least = [min(y for x, y in points if x == place[value]) for value in own]
        (line,) = axes.plot(
            place.values(), least, marker="o", label=f"{knob}: up to {max(least):.2f}x"
        )
        axes.plot(*zip(*points, strict=True), ".", color=line.get_color(), alpha=0.25)
        axes.plot(place[untuned.knobs[knob]], (untuned.seconds or 0) / best, "kx")
        ticks |= {at: str(value) for value, at in place.items()}
        start += len(own) + 1
    axes.plot([], [], "kx", label="untuned")
    axes.set_xticks(list(ticks), list(ticks.values()), rotation=90, fontsize=7)
    axes.legend(fontsize=8)
    axes.set(xlabel="each knob's values", ylabel="time over the best")


def plot(path: Path, found: Found, machine: str) -> None:
    shown = list(found.items())[: plots.MOST_PANELS]
    part = f" (the first {len(shown)} of {len(found)})" if len(shown) < len(found) else ""
    title = f"The least time that each value of a knob allows{part}\n{machine}"
    with plots.panels(path, title, len(shown)) as panels:
        for axes, (task, candidates) in zip(panels, shown, strict=True):
            timed = [each for each in candidates if not each.dropped]
            _draw_knobs(axes, timed)
            axes.set_title(
                f"{task}\n{format_time(timed[0].seconds)} with {knobs_of(timed[0])}", fontsize=9
            )
