"""Runs the benchmarks, and rewrites the tables and the chart of docs/benchmarks.md.

    python bench/page.py [SUITE ...] [--gguf FOLDER]

The tables of suites that are not named stay as they are. The suite `llama.cpp` needs the two
models as v4.gguf and smollm2.gguf in that folder, and is left out without it.
"""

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
MODEL, SMOLLM2 = (*BENCH, "model"), ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct")
TORCH = ("--beside", "plait.torch", "transformers", "--ranks", "2", "--seconds", "0.1")
# Each suite's commands, by the names of their reports.
SUITES: dict[str, dict[str, tuple[str, ...]]] = {
    "llama.cpp": {
        "v4": (*MODEL, "--gguf", "{gguf}/v4.gguf"),
        "smollm2": (*MODEL, *SMOLLM2, "--gguf", "{gguf}/smollm2.gguf"),
        "long": (*MODEL, *SMOLLM2, "--gguf", "{gguf}/smollm2.gguf", "--prompt", "4096"),
    },
    "torch": {"v4_torch": (*MODEL, *TORCH), "smollm2_torch": (*MODEL, *SMOLLM2, *TORCH)},
    "cores": {"cores": (*BENCH, "cores", "--dim", "4096", "--seconds", "1")},
    "linear": {"linear": (*BENCH, "linear", "--seconds", "2")},
    "mhc": {"mhc": (*BENCH, "mhc", "--dim", "4096", "--seconds", "0.7")},
    "static": {"static": (*BENCH, "static", "--seconds", "0.2")},
    "matmul": {"matmul": (*BENCH, "matmul", "--dtype", "fp32", "--seconds", "0.5")},
    "comm": {"comm": ("mpiexec", "-n", "2", *BENCH, "comm", "--seconds", "0.3")},
    "tune": {"tune": (*BENCH, "tune"), "tune_fused": (*BENCH, "tune", "--ranks", "2")},
}
# Other tables have their suite's name.
SUITE_OF_TABLE = {
    "machine": "mhc",
    "runtime": "llama.cpp",
    "collectives": "comm",
    "fused": "comm",
    "search": "tune",
}


def draw(report: Any) -> None:
    rows = [row for row in report["mhc"] if row["torch_compile_seconds"]]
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
    parser.add_argument("--gguf", metavar="FOLDER")
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    suites = options.suites or [each for each in SUITES if options.gguf or each != "llama.cpp"]
    reports = {}
    for name, command in (each for suite in suites for each in SUITES[suite].items()):
        print(name, file=sys.stderr)
        words = [word.replace("{gguf}", str(options.gguf)) for word in command]
        output = subprocess.check_output(("env", "PLAIT_TUNING=/dev/null", *words, "--json"))
        (RESULTS / f"{name}.json").write_bytes(output)
        reports[name] = json.loads(output)

    def fill(found: re.Match[str]) -> str:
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
