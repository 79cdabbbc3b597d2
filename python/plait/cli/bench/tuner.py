"""`plait bench tune`: how near the quick search and the heuristics come to the exhaustive best."""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import plait
from plait import Group
from plait.cli import plots, ranks
from plait.cli.bench.harness import Row
from plait.cli.info import describe_machine, device_of, name_machine
from plait.cli.output import format_time, print_json, print_table, with_progress

# The operator, its shape, its type, and whether b is stored as [N, K].
Case = tuple[str, Sequence[int], str, bool]
ALONE: list[Case] = [
    ("matmul", (16, 1024, 16), "fp16", False),
    ("matmul", (16, 65536, 16), "fp16", False),
    ("matmul", (64, 16384, 24), "fp32", True),
    ("matmul", (1, 4096, 4096), "bf16", False),
    ("matmul", (16, 4096, 4096), "bf16", True),
    ("matmul", (128, 512, 512), "fp32", False),
    ("matmul", (1792, 768, 1280), "fp16", True),
    ("mhc_post_pre", (1, 4, 7168), "bf16", True),
    ("mhc_post_pre", (16, 4, 4096), "bf16", True),
    ("mhc_post_pre", (512, 4, 4096), "bf16", True),
    ("mhc_pre", (128, 4, 7168), "fp32", True),
    ("mhc_post", (256, 4, 4096), "bf16", True),
    ("static_pre", (4, 512, 1024, 4), "fp16", True),
    ("static_post", (4, 128, 256, 4), "fp32", True),
    ("static_res", (16, 64, 4096, 4), "bf16", True),
]
FUSED: list[Case] = [
    ("matmul_all_reduce", (512, 256, 4096), "bf16", True),
    ("matmul_all_reduce", (16, 2048, 4096), "bf16", True),
    ("matmul_reduce_scatter", (1792, 768, 1280), "fp16", True),
    ("all_gather_matmul", (512, 4096, 128), "bf16", True),
    ("all_gather_matmul", (256, 768, 1280), "fp16", False),
]
RETIMINGS = 5


def _measure(case: Case, group: Group, device: str) -> Row:
    op, shape, dtype, is_transposed = case
    settings: Any = {"transpose_b": is_transposed, "group": group, "device": device, "save": False}

    def search(kind: Any, candidates: Any = None) -> tuple[list[plait.Candidate], float]:
        start = time.perf_counter()
        found = plait.tune(op, shape, dtype, search=kind, candidates=candidates, **settings)
        return found, time.perf_counter() - start

    (quick, quick_seconds), (exhaustive, exhaustive_seconds) = search("quick"), search("exhaustive")
    # A search's own times favour its winner, which may have been lucky. So all are timed afresh.
    winners = {"quick": quick[0], "exhaustive": exhaustive[0]}
    plans = [winner.knobs for winner in winners.values() if not winner.is_untuned]
    samples: dict[str, list[float]] = {"untuned": [], "quick": [], "exhaustive": []}
    for _ in range(RETIMINGS):
        timed = [each for each in search("exhaustive", plans)[0] if not each.dropped]
        untuned = next(each for each in timed if each.is_untuned)
        samples["untuned"] += untuned.samples
        for name, winner in winners.items():
            samples[name] += next(
                (each for each in timed if each.knobs == winner.knobs), untuned
            ).samples
    return {
        "operator": op,
        "shape": list(shape),
        "dtype": dtype,
        "candidates": sum(not each.dropped for each in exhaustive),
        "plans": {"untuned": untuned.knobs, **{name: each.knobs for name, each in winners.items()}},
        "seconds": {name: statistics.median(times) for name, times in samples.items()},
        "search_seconds": {"quick": quick_seconds, "exhaustive": exhaustive_seconds},
    }


def _over_best(row: Row, name: str) -> float:
    return float(row["seconds"][name] / row["seconds"]["exhaustive"])


def _label(row: Row) -> str:
    return f"{row['operator']} {'x'.join(map(str, row['shape']))} {row['dtype']}"


def summarise(rows: Sequence[Row]) -> dict[str, float]:
    quick, exhaustive = (
        sum(row["search_seconds"][name] for row in rows) for name in ("quick", "exhaustive")
    )
    means = {
        name: statistics.geometric_mean(_over_best(row, name) for row in rows)
        for name in ("quick", "untuned")
    }
    return {**means, "share_of_time": quick / exhaustive}


def _plot(path: Path, rows: Sequence[Row], heading: str) -> None:
    title, labels = f"Time over the exhaustive search's best\n{heading}", list(map(_label, rows))
    with plots.panels(path, title, 1, size=(9, 5)) as (axes,):
        for name in ("untuned", "quick"):
            axes.plot([_over_best(row, name) for row in rows], labels, "o", label=name)
        axes.axvline(1, color=plots.FAINT)
        axes.invert_yaxis()
        axes.legend(frameon=False)


def _show(rows: Sequence[Row]) -> None:
    print_table(
        {
            "": _label(row),
            "candidates": row["candidates"],
            "exhaustive best": format_time(row["seconds"]["exhaustive"]),
            **{f"{name} over it": f"{_over_best(row, name):.3f}" for name in ("quick", "untuned")},
            "quick's share of the time": f"{summarise([row])['share_of_time']:.0%}",
        }
        for row in rows
    )
    print(
        "\ngeometric means: quick {quick:.3f}, untuned {untuned:.3f}; "
        "the quick searches took {share_of_time:.0%} of the time".format(**summarise(rows))
    )


def _measure_all(group: Group, options: argparse.Namespace) -> None:
    cases = ALONE if group.size == 1 else FUSED
    device = device_of(options.device, group.rank)
    rows = [
        _measure(case, group, device)
        for case in (with_progress(cases, "tune") if group.rank == 0 else cases)
    ]
    if group.rank > 0:
        return
    heading = name_machine(options.device, group)
    if options.plot:
        _plot(options.plot, rows, heading)
    if options.json:
        print_json({**describe_machine(group), "tune": rows, **summarise(rows)})
    else:
        print(f"{heading}\n")
        _show(rows)


def run(options: argparse.Namespace) -> None:
    ranks.run(_measure_all, options, 1)
