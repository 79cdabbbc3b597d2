"""The generated parts of docs/benchmarks.md. Each function fills the place that has its name."""

# ruff: noqa: RUF001

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from plait.cli.bench import tuner
from plait.cli.bench.static import SHAPES

Reports = Mapping[str, Any]
DTYPES = ("fp32", "fp16", "bf16")


def _three_digits(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def time(seconds: float) -> str:
    return (
        f"{_three_digits(seconds * 1e6)} µs"
        if seconds < 1e-3
        else f"{_three_digits(seconds * 1e3)} ms"
    )


def ratio(value: float) -> str:
    """A loss is in bold."""
    return f"{_three_digits(value)}×" if value >= 0.995 else f"**{value:.2f}×**"


def _gain(row: Any, peer: str) -> str:
    theirs = row[f"{peer}_seconds"]
    return "–" if theirs is None else ratio(theirs / row["seconds"])


def _sizes(row: Any) -> str:
    return ", ".join(map(str, row["shape"]))


def _table(rows: Iterable[Mapping[str, object]], labels: int = 1) -> str:
    """Each row has its cells by their headings, and the first has them all.

    Headings that look the same differ in what follows a "#".
    """
    first, *others = rows
    rule = ["---" if index < labels else "---:" for index in range(len(first))]
    cells = ([row.get(heading, "") for heading in first] for row in (first, *others))
    lines: list[Any] = [[heading.partition("#")[0] for heading in first], rule, *cells]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _share(row: Any, seconds: str = "seconds") -> str:
    return f"{row['floor_seconds'] / row[seconds]:.0%}"


def _steps(report: Any) -> dict[str, str]:
    return {"prefill_seconds": f"a prompt of {report['prompt']}", "decode_seconds": "a later token"}


def _machine_of(report: Any) -> str:
    rates = ", ".join(
        f"{name} {report['limits'][name] / 1e9:.0f} GB/s" for name in ("read", "write", "copy")
    )
    return (
        "{cpu}, {isa} kernels, {threads} threads, torch {torch}.\n".format(**report)
        + f"Measured limits: {rates}, fp32 {report['limits']['fp32'] / 1e9:.0f} GFLOP/s."
    )


def summary(reports: Reports) -> dict[str, str]:
    """The lines that these reports renew, by their first cells."""
    gains: dict[str, tuple[str, str, list[float]]] = {}
    if "model" in reports:
        (row,) = reports["model"]["model"]
        for name, key in (("a prompt", "prefill_seconds"), ("a later token", "decode_seconds")):
            gain = row["transformers"][key] / row["plait"][key]
            gains[f"DeepSeek-V4, {name}"] = ("model", "transformers", [gain])
    if "mhc" in reports:
        for name, call in (("mHC", "post_pre"), ("mHC with backward", "post_pre and backward")):
            rows = [row for row in reports["mhc"]["mhc"] if row["call"] == call]
            found = [row["torch_compile_seconds"] / row["seconds"] for row in rows]
            gains[name] = ("mhc", "`torch.compile`", found)
    if "static" in reports:
        rows = reports["static"]["static"]
        found = [min(row["torch_seconds"].values()) / row["seconds"] for row in rows]
        gains["static mHC"] = ("static", "torch's best", found)
    if "matmul" in reports:
        rows = [row for row in reports["matmul"]["matmul"] if row["dtype"] == "fp32"]
        gains["fp32 matmul"] = (
            "matmul",
            "MKL",
            [row["torch_seconds"] / row["seconds"] for row in rows],
        )
    if "comm" in reports:
        rows = [row for row in reports["comm"]["collectives"] if row["operator"] == "all_reduce"]
        rows = [row for row in rows if row["bytes"] in (8 << 10, 4 << 20)]
        for peer, key in (("Gloo", "gloo_seconds"), ("Open MPI", "mpi_seconds")):
            gains[f"all-reduce beside {peer}"] = (
                "comm",
                peer,
                [row[key] / row["seconds"] for row in rows],
            )
    lines = {}
    for name, (suite, peer, found) in gains.items():
        span = " to ".join(map(ratio, sorted({min(found), max(found)})))
        lines[name] = f"| {name} | {peer} | {span} | {reports[suite]['isa']} |"
    return lines


def cores(reports: Reports) -> str:
    rows = reports["cores"]["cores"]
    table = _table(
        {
            "call": row["call"],
            "1 worker": time(row["one_worker_seconds"]),
            "64 workers": time(row["simulated_seconds"]),
            "fork-joins": row["fork_joins"],
            "efficiency": f"{row['efficiency']:.0%}",
            "Python": time(row["caller_seconds"]),
        }
        for row in rows
    )
    return f"{table}\n\nA fork-join cost {time(rows[0]['fork_join_seconds'])}."


def machine(reports: Reports) -> str:
    return _machine_of(reports["mhc"])


def model(reports: Reports) -> str:
    lines = []
    for row in reports["model"]["model"] + reports["smollm2"]["model"]:
        name = row["model"].rpartition("/")[2]
        for key, step in (*_steps(row).items(), ("weight_bytes", "weights")):
            both = {"Plait": row["plait"][key], "transformers": row["transformers"][key]}
            cells = {
                who: f"{value / 1e6:.0f} MB" if step == "weights" else time(value)
                for who, value in both.items()
            }
            gain = ratio(both["transformers"] / both["Plait"])
            lines.append({"model": name, "": step, **cells, "gain": gain})
            name = ""
    return f"{_machine_of(reports['model'])}\n\n{_table(lines, 2)}"


def linear(reports: Reports) -> str:
    lines: dict[str, dict[str, str]] = {}
    for row in reports["linear"]["linear"]:
        line, rows = lines.setdefault(row["format"], {"weight": row["format"]}), row["rows"]
        line[f"{rows} row{'s' * (rows > 1)}"] = time(row["seconds"])
        if rows == 1:
            share = row["bytes"] / row["seconds"] / row["read_limit"]
            line["share of read bandwidth"] = f"{share:.0%}"
        line[f"gain#{rows}"] = _gain(row, "stored")
    return f"{_machine_of(reports['linear'])}\n\n{_table(lines.values(), 1)}"


def mhc(reports: Reports) -> str:
    found = {(row["call"], row["dim"], row["tokens"]): row for row in reports["mhc"]["mhc"]}
    lines = []
    for (call, dim, tokens), row in found.items():
        line = {
            "D": dim,
            "tokens": tokens,
            "Plait": time(row["seconds"]),
            "`torch.compile`": time(row["torch_compile_seconds"] or 0),
            "gain": _gain(row, "torch_compile"),
        }
        if call == "post_pre":
            into = found["post_pre out=", dim, tokens]
            line |= {"with `out=`": time(into["seconds"]), "share of the limit": _share(into)}
            line["error: x′, u"] = f"{max(row['streams_error'], row['u_error']):.0e}"
            lines.append(line | {"post, comb": f"{row['weights_error']:.0e}"})
        elif call == "post_pre cold":
            lines.append(line | {"tokens": "1, cold", "share of the limit": _share(row)})
    return _table(lines, 0)


def training(reports: Reports) -> str:
    def line(row: Any) -> dict[str, object]:
        return {
            "D": row["dim"],
            "tokens": row["tokens"],
            "Plait": time(row["seconds"]),
            "over its forward": ratio(row["seconds"] / row["forward_seconds"]),
            "`torch.compile`": time(row["torch_compile_seconds"]),
            "gain": _gain(row, "torch_compile"),
            "peak memory": f"{row['peak_bytes'] / 1e6:.0f} MB",
            "`torch.compile`'s": f"{row['torch_compile_peak_bytes'] / 1e6:.0f} MB",
        }

    return _table((line(row) for row in reports["mhc"]["mhc"] if "peak_bytes" in row), 0)


def static(reports: Reports) -> str:
    def span(rows: Sequence[Any], peer: Callable[[Any], float]) -> str:
        gains = [peer(row["torch_seconds"]) / row["seconds"] for row in rows]
        return f"{ratio(min(gains))} to {ratio(max(gains))}"

    def line(operator: str, dtype: str) -> dict[str, object]:
        every = reports["static"]["static"]
        rows = [row for row in every if (row["operator"], row["dtype"]) == (operator, dtype)]
        large = next(row for row in rows if row["shape"] == list(SHAPES[-1]))
        return {
            "operator": operator,
            "type": dtype,
            "GB/s": f"{large['bytes'] / large['seconds_with_out'] / 1e9:.0f}",
            "share of the limit": _share(large, "seconds_with_out"),
            "gain over torch's best": span(rows, lambda times: min(times.values())),
            "over `einsum`": span(rows, lambda times: times["einsum"]),
            "error": f"{max(row['error'] for row in rows):.0e}",
        }

    return _table((line(name, dtype) for name in ("pre", "post", "res") for dtype in DTYPES), 2)


def matmul(reports: Reports) -> str:
    rows = reports["matmul"]["matmul"]
    lines: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row in rows:
        cells = {row["dtype"]: time(row["seconds"]), f"gain#{row['dtype']}": _gain(row, "torch")}
        lines[_sizes(row), f"`{row['b_layout']}`"] |= cells
    for dtype in DTYPES:
        own = [row for row in rows if row["dtype"] == dtype]
        gains = [row["torch_seconds"] / row["seconds"] for row in own if row["kind"] == "small"]
        lines["the first five", "geometric mean"][f"gain#{dtype}"] = ratio(geometric_mean(gains))
        lines["all", "largest error"][dtype] = f"{max(row['error'] for row in own):.0e}"
    return _table(({"M, N, K": sizes, "`b`": b, **each} for (sizes, b), each in lines.items()), 2)


def collectives(reports: Reports) -> str:
    return _table(
        {
            "operator": f"`{row['operator']}`",
            "size": f"{row['bytes'] >> 10} KiB",
            "Plait": time(row["seconds"]),
            "gain over Gloo": _gain(row, "gloo"),
            "gain over Open MPI": _gain(row, "mpi"),
            "the back end's gain over Gloo": ratio(row["gloo_seconds"] / row["backend_seconds"]),
        }
        for row in reports["comm"]["collectives"]
        if row["bytes"] in (8 << 10, 4 << 20)
    )


def split(reports: Reports) -> str:
    lines = []
    pairs = (("split", "one process"), ("DTensor on plait", "DTensor on gloo"))
    for report in (reports[name]["split"] for name in ("split", "split_smollm2")):
        name, runs = report["model"].rpartition("/")[2], report["runs"]
        for (ours, theirs), (key, step) in itertools.product(pairs, _steps(report).items()):
            if ours in runs and (seconds := runs[ours][key]):
                other = runs[theirs][key]
                labels = {"model": name, "#step": step, "#runs": f"{ours}, beside {theirs}"}
                times = {"time": time(seconds), "the other's": time(other)}
                lines.append({**labels, **times, "gain": ratio(other / seconds)})
                name = ""
    return _table(lines, 3)


def fused(reports: Reports) -> str:
    def line(row: Any) -> dict[str, object]:
        return {
            "operator": f"`{row['operator']}`",
            "M, N, K on each rank": _sizes(row),
            "Plait": time(row["seconds"]),
            "time over its matmul's alone": f"{row['seconds'] / row['matmul_seconds']:.2f}",
            "gain over unfused": _gain(row, "unfused"),
            "gain over torch and Gloo": _gain(row, "torch"),
        }

    return _table(map(line, reports["comm"]["fused"]), 2)


def search(reports: Reports) -> str:
    def figures(rows: Sequence[Any]) -> dict[str, str]:
        summary = tuner.summarise(rows)
        means = {f"{name}, over it": f"{summary[name]:.2f}" for name in ("quick", "untuned")}
        return {**means, "quick's share of the time": f"{summary['share_of_time']:.0%}"}

    def line(row: Any) -> dict[str, object]:
        labels = {"operator": f"`{row['operator']}`", "shape": _sizes(row), "type": row["dtype"]}
        best = time(row["seconds"]["exhaustive"])
        return {
            **labels,
            "candidates": row["candidates"],
            "exhaustive best": best,
            **figures([row]),
        }

    rows = reports["tune"]["tune"] + reports["tune_fused"]["tune"]
    total = {"operator": "all", "shape": "geometric mean; total", **figures(rows)}
    return _table([*map(line, rows), total], 3)
