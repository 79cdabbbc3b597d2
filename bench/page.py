"""Runs the benchmarks, and rewrites the tables and the chart of docs/benchmarks.md.

    python bench/page.py [SUITE ...]

The tables of suites that are not named stay as they are.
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
BENCH = (sys.executable, "-m", "plait", "bench")
# Each suite's commands, by the names of their reports.
SUITES: dict[str, dict[str, tuple[str, ...]]] = {
    "model": {
        "model": (*BENCH, "model"),
        "smollm2": (*BENCH, "model", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    },
    "linear": {"linear": (*BENCH, "linear", "--seconds", "2")},
    "mhc": {"mhc": (*BENCH, "mhc", "--seconds", "0.7")},
    "static": {"static": (*BENCH, "static", "--seconds", "0.2")},
    "matmul": {"matmul": (*BENCH, "matmul")},
    "cores": {"cores": (*BENCH, "cores", "--seconds", "1")},
    "comm": {"comm": ("mpiexec", "-n", "2", *BENCH, "comm", "--seconds", "0.3")},
    "split": {
        "split": (*BENCH, "split"),
        "split_smollm2": (*BENCH, "split", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    },
    "tune": {"tune": (*BENCH, "tune"), "tune_fused": (*BENCH, "tune", "--ranks", "2")},
}
# Other tables have their suite's name.
SUITE_OF_TABLE = {
    "machine": "mhc",
    "training": "mhc",
    "collectives": "comm",
    "fused": "comm",
    "search": "tune",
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
    suites, reports = parser.parse_args().suites or list(SUITES), {}
    for name, command in (each for suite in suites for each in SUITES[suite].items()):
        print(name, file=sys.stderr)
        output = subprocess.check_output(("env", "PLAIT_TUNING=/dev/null", *command, "--json"))
        (RESULTS / f"{name}.json").write_bytes(output)
        reports[name] = json.loads(output)

    def fill(found: re.Match[str]) -> str:
        if found[1] == "summary":
            fresh = tables.summary(reports)
            return re.sub(
                r"^\| (.+?) \|.*",
                lambda row: fresh.get(row[1], row[0]),
                found[0],
                flags=re.MULTILINE,
            )
        if SUITE_OF_TABLE.get(found[1], found[1]) not in suites:
            return found[0]
        return f"<!-- {found[1]} -->\n{getattr(tables, found[1])(reports)}\n<!-- end -->"

    page = ROOT / "docs" / "benchmarks.md"
    page.write_text(
        re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, page.read_text(), flags=re.DOTALL)
    )
    if "mhc" in suites:
        draw(reports["mhc"])


if __name__ == "__main__":
    main()
