"""Time an mHC operator by its number of work blocks."""

import argparse
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import plait
from plait import _core
from plait.cli import plots
from plait.cli.array_files import DTYPES, ITEM_BYTES
from plait.cli.bench import harness_for
from plait.cli.bench.static import SHAPES
from plait.cli.info import describe_machine, name_machine
from plait.cli.options import add_timing_flags
from plait.cli.output import print_json, print_table, with_progress

Sweep = dict[str, Any]

_STATIC = ("pre", "post", "res")
# For n streams: the rows that a token reads and writes, and the rows of fn.
_TRAFFIC: dict[str, Callable[[int], tuple[int, int]]] = {
    "pre": lambda n: (n + 1, 0),
    "post": lambda n: (n + 1, 0),
    "res": lambda n: (2 * n, 0),
    "mhc_mix": lambda n: (n + 1, 0),
    "mhc_post": lambda n: (2 * n + 1, 0),
    "mhc_weights": lambda n: (n, n * (n + 2)),
    "mhc_pre": lambda n: (n + 1, n * (n + 2)),
    "mhc_post_pre": lambda n: (2 * n + 2, n * (n + 2)),
    "mhc_head": lambda n: (n + 1, n),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="B S D N dtype",
        help="batch, length, width and streams (default: four shapes); fp32, fp16, bf16 or all",
    )
    parser.add_argument(
        "--op",
        choices=list(_TRAFFIC),
        default="post",
        help="the first three are static (default: post)",
    )
    parser.add_argument("--save", action="store_true", help="keep each best in the tuning file")
    add_timing_flags(parser, plot="time by block count")


def _cases(words: Sequence[str]) -> list[tuple[Sequence[int], str]]:
    *sizes, dtype = words if len(words) in (1, 5) else (*words, "all")
    dtype = dtype.lower()
    if len(sizes) not in (0, 4) or not all(
        size.isascii() and size.isdigit() and len(size) < 20 for size in sizes
    ):
        raise ValueError(f"the arguments are {' '.join(words)!r}; expected [B S D N] [dtype]")
    if dtype not in (*DTYPES, "all"):
        raise ValueError(f"dtype is {dtype!r}; expected fp32, fp16, bf16 or all")
    shapes = [tuple(map(int, sizes))] if sizes else SHAPES[:4]
    return list(itertools.product(shapes, DTYPES if dtype == "all" else [dtype]))


def _workers(device: str) -> int:
    is_cpu = device == "cpu"
    return plait.get_num_threads() if is_cpu else _core.cuda_info()["gpus"][0]["multiprocessors"]


def _block_counts(tasks: int, device: str) -> list[int]:
    """Those that the Ascend sweep tries, and multiples of this machine's own workers."""
    counts = {tasks} | {count for count in range(1, 65) if tasks % count == 0}
    counts |= {count for count in (2, 4, 8, 16, 32, 48) if count < tasks}
    powers = range(1 if device == "cpu" else 6)
    return sorted(counts | {_workers(device) << power for power in powers})


def _worker_counts(device: str) -> list[int]:
    return sorted({-(-_workers(device) * eighths // 8) for eighths in range(1, 9)} | {1})


def _name_of(op: str) -> str:
    return f"static_{op}" if op in _STATIC else op


def _tune(
    shape: Sequence[int], dtype: str, options: argparse.Namespace, **more: Any
) -> list[plait.Candidate]:
    batch, length, width, streams = shape
    sizes = shape if options.op in _STATIC else (batch * length, streams, width)
    return plait.tune(_name_of(options.op), sizes, dtype, device=options.device, **more)


def _sweep(
    shape: Sequence[int], dtype: str, bandwidth: float, options: argparse.Namespace
) -> Sweep:
    tasks, streams = shape[0] * shape[3], shape[3]
    arrays, fn_rows = _TRAFFIC[options.op](streams)
    moved = math.prod(shape[:3]) * arrays * ITEM_BYTES[dtype] + fn_rows * streams * shape[2] * 4
    # A projection has one block of work for each worker.
    knob = "workers" if fn_rows else "blockDim"
    counts = _worker_counts(options.device) if fn_rows else _block_counts(tasks, options.device)
    tasks = counts[-1] if fn_rows else tasks

    def search(counts: Sequence[int], save: bool) -> list[plait.Candidate]:
        plans = [{knob: count} for count in counts]
        return _tune(shape, dtype, options, search="exhaustive", candidates=plans, save=save)

    rows: list[dict[str, Any]] = []
    for candidate in search(counts, False):
        if "WRONG" in (candidate.dropped or ""):
            raise RuntimeError(f"with {candidate.knobs}, {candidate.dropped}")
        if candidate.dropped:  # it comes to the automatic choice
            continue
        low, median, high = statistics.quantiles(candidate.samples, n=4)
        rows.append(
            {
                "blocks": candidate.knobs[knob],
                "is_automatic": candidate.is_untuned,
                "seconds": median,
                "quartiles": [low, high],
                "bytes_per_second": moved / median,
                "share_of_bandwidth": moved / median / bandwidth,
            }
        )
    automatic = next(row for row in rows if row["is_automatic"])
    maximal = next((row for row in rows if row["blocks"] == tasks), automatic)
    best = min(rows, key=lambda row: row["seconds"])
    if options.save:
        search([best["blocks"]], True)
    return {
        "dtype": dtype,
        "shape": list(shape),
        "knob": knob,
        "total_tasks": tasks,
        "bytes": moved,
        "automatic": automatic["blocks"],
        "best": best["blocks"],
        "rows": [
            {**row, "vs_max": row["seconds"] / maximal["seconds"]}
            for row in sorted(rows, key=lambda row: row["blocks"])
        ],
    }


def _show(sweep: Sweep) -> None:
    notes = {"maxBlk": "total_tasks", "automatic": "automatic", "best": "best"}
    lines = {
        row["blocks"]: {
            sweep["knob"]: row["blocks"],
            "time(us)": f"{row['seconds'] * 1e6:.1f}",
            "quartiles": " to ".join(f"{seconds * 1e6:.1f}" for seconds in row["quartiles"]),
            "vs_max": f"{row['vs_max']:.2f}x",
            "GB/s": f"{row['bytes_per_second'] / 1e9:.1f}",
            "of bandwidth": f"{row['share_of_bandwidth']:.0%}",
            "note": ", ".join(note for note, key in notes.items() if sweep[key] == row["blocks"]),
        }
        for row in sweep["rows"]
    }
    print("\n[{}] batch={} seq={} dim={} streams={}".format(sweep["dtype"], *sweep["shape"]))
    print(f"total_tasks={sweep['total_tasks']}, automatic={sweep['automatic']}\n")
    print_table(lines.values(), labels=0)
    best = lines[sweep["best"]]
    print(f">> Best: {sweep['knob']}={sweep['best']} ({best['time(us)']} us, {best['GB/s']} GB/s)")


def _plot(path: Path, sweeps: Sequence[Sweep], title: str) -> None:
    shapes = list(dict.fromkeys(tuple(sweep["shape"]) for sweep in sweeps))
    with plots.panels(path, title, len(shapes), across=2) as panels:
        for sweep in sweeps:
            axes, rows = panels[shapes.index(tuple(sweep["shape"]))], sweep["rows"]
            blocks, times = [row["blocks"] for row in rows], [row["seconds"] * 1e6 for row in rows]
            (line,) = axes.plot(blocks, times, marker=".", label=sweep["dtype"])
            spread = np.transpose([row["quartiles"] for row in rows]) * 1e6
            axes.fill_between(blocks, *spread, color=line.get_color(), alpha=0.2, linewidth=0)
            chosen = times[blocks.index(sweep["automatic"])]
            axes.plot(sweep["automatic"], chosen, "ko", markerfacecolor="none", markersize=9)
        for axes, shape in zip(panels, shapes, strict=True):
            axes.plot([], [], "ko", markerfacecolor="none", label="automatic")
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.set_title("B={} S={} D={} N={}".format(*shape), fontsize=10)
            axes.set(xlabel="blocks", ylabel="median time and quartiles (µs)", ylim=(0, None))
        panels[0].legend(frameon=False, fontsize=9)


def run(options: argparse.Namespace) -> None:
    cases = _cases(options.words)
    for shape, dtype in cases:  # refuses what cannot fit
        _tune(shape, dtype, options, search="list", save=options.save)
    options.seconds, options.no_torch = 0.1, options.device == "cpu"
    bandwidth = harness_for(options).limits["copy"]
    title = f"{_name_of(options.op)} by block count\n{name_machine(options.device)}"
    if not options.json:
        print(f"{title}; copy bandwidth {bandwidth / 1e9:.1f} GB/s, which data in cache can beat")
    sweeps = [_sweep(*case, bandwidth, options) for case in with_progress(cases, "sweep")]
    if options.plot:
        _plot(options.plot, sweeps, title)
    if options.json:
        facts = {"operator": options.op, "copy_bandwidth": bandwidth}
        print_json({**describe_machine(), **facts, "sweeps": sweeps})
        return
    for sweep in sweeps:
        _show(sweep)
