"""Runs the benchmarks, and rewrites the tables of docs/benchmarks.md and the README's chart.

    python bench/page.py [SUITE ...]

Suites that are not named keep the results that build/bench has from their last run.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import tables
from plait.cli import plots

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build" / "bench"
PLAIT = (sys.executable, "-m", "plait")
SUITES = {
    "mhc": (*PLAIT, "bench", "mhc", "--seconds", "0.7"),
    "static": (*PLAIT, "bench", "static", "--seconds", "0.2"),
    "matmul": (*PLAIT, "bench", "matmul", "--seconds", "0.3"),
    "comm": ("mpiexec", "-n", "2", *PLAIT, "bench", "comm", "--seconds", "0.3"),
    "tune": (*PLAIT, "bench", "tune"),
    "tune_fused": (*PLAIT, "bench", "tune", "--ranks", "2"),
}


def draw(report: Any) -> None:
    rows = [row for row in report["mhc"] if row["dim"] == 4096 and row["torch_compile_seconds"]]
    kinds = {
        "post_pre": "",
        "post_pre cold": ", cold weights",
        "post_pre and backward": ", with backward",
    }
    rows.sort(key=lambda row: row["call"].endswith("backward"))
    labels = [
        f"{row['tokens']} token{'s' * (row['tokens'] > 1)}{kinds[row['call']]}" for row in rows
    ]
    title = "mhc_post_pre, 4 bf16 streams of 4096\n{cpu}, {isa}, {threads} threads".format(**report)
    with plots.panels(ROOT / "docs" / "speed.png", title, 1, size=(7.5, 2.9)) as (axes,):
        gains = [row["torch_compile_seconds"] / row["seconds"] for row in rows]
        notes = [
            f"{tables.ratio(gain)}  ({tables.time(row['seconds'])})"
            for gain, row in zip(gains, rows, strict=True)
        ]
        axes.bar_label(axes.barh(labels, gains, color=plots.MAIN), notes, padding=4, fontsize=9)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.set_xlabel("speed over torch.compile's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().suites or SUITES:
        print(name, file=sys.stderr)
        command = ("env", "PLAIT_TUNING=/dev/null", *SUITES[name], "--json")
        (RESULTS / f"{name}.json").write_bytes(subprocess.check_output(command))
    reports = {name: json.loads((RESULTS / f"{name}.json").read_text()) for name in SUITES}

    def fill(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{getattr(tables, found[1])(reports)}\n<!-- end -->"

    page = ROOT / "docs" / "benchmarks.md"
    page.write_text(
        re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, page.read_text(), flags=re.DOTALL)
    )
    draw(reports["mhc"])


if __name__ == "__main__":
    main()
