"""The generated parts of docs/benchmarks.md. Each function fills the place that has its name."""

# ruff: noqa: RUF001

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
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


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    rule = ["---" if index < labels else "---:" for index in range(len(headers))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headers, rule, *rows))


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
    lines = (
        [
            row["call"],
            *(time(row[f"{name}_seconds"]) for name in ("one_worker", "simulated")),
            row["fork_joins"],
            f"{row['efficiency']:.0%}",
            time(row["caller_seconds"]),
        ]
        for row in reports["cores"]["cores"]
    )
    table = _table(["call", "1 worker", "64 workers", "fork-joins", "efficiency", "Python"], lines)
    return f"{table}\n\nA fork-join cost {time(reports['cores']['cores'][0]['fork_join_seconds'])}."


def machine(reports: Reports) -> str:
    return _machine_of(reports["mhc"])


def model(reports: Reports) -> str:
    lines = []
    for row in reports["model"]["model"] + reports["smollm2"]["model"]:
        ours, theirs = row["plait"], row["transformers"]
        name = row["model"].rpartition("/")[2]
        steps = {
            "prefill_seconds": f"a prompt of {row['prompt']}",
            "decode_seconds": "a later token",
        }
        for key, step in steps.items():
            lines.append(
                [name, step, time(ours[key]), time(theirs[key]), ratio(theirs[key] / ours[key])]
            )
            name = ""
        sizes = [each["weight_bytes"] for each in (ours, theirs)]
        lines.append(
            ["", "weights", *(f"{size / 1e6:.0f} MB" for size in sizes), ratio(sizes[1] / sizes[0])]
        )
    table = _table(["model", "", "Plait", "transformers", "gain"], lines, 2)
    return f"{_machine_of(reports['model'])}\n\n{table}"


def linear(reports: Reports) -> str:
    lines = []
    for report in (reports["linear_amx"], reports["linear_avx2"]):
        found = {(row["format"], row["rows"]): row for row in report["linear"]}
        for (name, rows), one in found.items():
            if rows == 1:
                share = one["bytes"] / one["seconds"] / one["read_limit"]
                many = [found[name, count] for count in (16, 512)]
                cells = [
                    cell for row in many for cell in (time(row["seconds"]), _gain(row, "matmul"))
                ]
                lines.append([report["isa"], name, time(one["seconds"]), f"{share:.0%}", *cells])
    headers = ["kernels", "weight", "1 row", "share of read bandwidth"]
    table = _table([*headers, "16 rows", "gain", "512 rows", "gain"], lines, 2)
    return f"{_machine_of(reports['linear_amx'])}\n\n{table}"


def mhc(reports: Reports) -> str:
    found = {(row["call"], row["dim"], row["tokens"]): row for row in reports["mhc"]["mhc"]}
    lines = []
    for (call, dim, tokens), row in found.items():
        timed = [
            time(row["seconds"]),
            time(row["torch_compile_seconds"] or 0),
            _gain(row, "torch_compile"),
        ]
        if call == "post_pre":
            into = found["post_pre out=", dim, tokens]
            errors = [
                f"{max(row['streams_error'], row['u_error']):.0e}",
                f"{row['weights_error']:.0e}",
            ]
            lines.append(
                [
                    dim,
                    tokens,
                    *timed,
                    time(into["seconds"]),
                    f"{into['floor_seconds'] / into['seconds']:.0%}",
                    *errors,
                ]
            )
        elif call == "post_pre cold":
            lines.append(
                [dim, "1, cold", *timed, "", f"{row['floor_seconds'] / row['seconds']:.0%}", "", ""]
            )
    headers = [
        "D",
        "tokens",
        "Plait",
        "`torch.compile`",
        "gain",
        "with `out=`",
        "share of the limit",
    ]
    return _table([*headers, "error: x′, u", "post, comb"], lines, 0)


def training(reports: Reports) -> str:
    headers = ["D", "tokens", "Plait", "over its forward", "`torch.compile`", "gain"]
    lines = (
        [
            row["dim"],
            row["tokens"],
            time(row["seconds"]),
            ratio(row["seconds"] / row["forward_seconds"]),
            time(row["torch_compile_seconds"]),
            _gain(row, "torch_compile"),
            *(f"{row[f'{who}peak_bytes'] / 1e6:.0f} MB" for who in ("", "torch_compile_")),
        ]
        for row in reports["mhc"]["mhc"]
        if "peak_bytes" in row
    )
    return _table([*headers, "peak memory", "`torch.compile`'s"], lines, 0)


def static(reports: Reports) -> str:
    def span(gains: Sequence[float]) -> str:
        return f"{ratio(min(gains))} to {ratio(max(gains))}"

    lines = []
    for operator, dtype in itertools.product(("pre", "post", "res"), DTYPES):
        rows = [
            row
            for row in reports["static"]["static"]
            if (row["operator"], row["dtype"]) == (operator, dtype)
        ]
        large = next(row for row in rows if row["shape"] == list(SHAPES[-1]))
        lines.append(
            [
                operator,
                dtype,
                f"{large['bytes'] / large['seconds_with_out'] / 1e9:.0f}",
                f"{large['floor_seconds'] / large['seconds_with_out']:.0%}",
                span([min(row["torch_seconds"].values()) / row["seconds"] for row in rows]),
                span([row["torch_seconds"]["einsum"] / row["seconds"] for row in rows]),
                f"{max(row['error'] for row in rows):.0e}",
            ]
        )
    headers = ["operator", "type", "GB/s", "share of the limit", "gain over torch's best"]
    return _table([*headers, "over `einsum`", "error"], lines, 2)


def matmul(reports: Reports) -> str:
    rows = reports["matmul"]["matmul"]
    cases: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        cases.setdefault((_sizes(row), f"`{row['b_layout']}`"), []).extend(
            [time(row["seconds"]), _gain(row, "torch")]
        )
    means, errors = ["the first five", "geometric mean"], ["all", "largest error"]
    for dtype in DTYPES:
        small = [row for row in rows if (row["dtype"], row["kind"]) == (dtype, "small")]
        means += [
            "",
            ratio(
                statistics.geometric_mean(row["torch_seconds"] / row["seconds"] for row in small)
            ),
        ]
        errors += [f"{max(row['error'] for row in rows if row['dtype'] == dtype):.0e}", ""]
    headers = ["M, N, K", "`b`", *itertools.chain(*((dtype, "gain") for dtype in DTYPES))]
    return _table(headers, [*([*case, *cells] for case, cells in cases.items()), means, errors], 2)


def collectives(reports: Reports) -> str:
    lines = (
        [
            f"`{row['operator']}`",
            f"{row['bytes'] >> 10} KiB",
            time(row["seconds"]),
            _gain(row, "gloo"),
            _gain(row, "mpi"),
            ratio(row["gloo_seconds"] / row["backend_seconds"]),
        ]
        for row in reports["comm"]["collectives"]
        if row["bytes"] in (8 << 10, 4 << 20)
    )
    headers = ["operator", "size", "Plait", "gain over Gloo", "gain over Open MPI"]
    return _table([*headers, "the back end's gain over Gloo"], lines)


def split(reports: Reports) -> str:
    lines = []
    for report in (reports[name]["split"] for name in ("split", "split_smollm2")):
        name, runs = report["model"].rpartition("/")[2], report["runs"]
        steps = {
            "prefill_seconds": f"a prompt of {report['prompt']}",
            "decode_seconds": "a later token",
        }
        for ours, theirs in (("split", "one process"), ("DTensor on plait", "DTensor on gloo")):
            for key, step in steps.items():
                if ours in runs and (seconds := runs[ours][key]):
                    other = runs[theirs][key]
                    lines.append(
                        [
                            name,
                            step,
                            f"{ours}, beside {theirs}",
                            time(seconds),
                            time(other),
                            ratio(other / seconds),
                        ]
                    )
                    name = ""
    return _table(["model", "", "", "time", "the other's", "gain"], lines, 3)


def fused(reports: Reports) -> str:
    headers = ["operator", "M, N, K on each rank", "Plait", "time over its matmul's alone"]
    lines = (
        [
            f"`{row['operator']}`",
            _sizes(row),
            time(row["seconds"]),
            f"{row['seconds'] / row['matmul_seconds']:.2f}",
            _gain(row, "unfused"),
            _gain(row, "torch"),
        ]
        for row in reports["comm"]["fused"]
    )
    return _table([*headers, "gain over unfused", "gain over torch and Gloo"], lines, 2)


def search(reports: Reports) -> str:
    def figures(rows: Sequence[Any]) -> list[str]:
        summary = tuner.summarise(rows)
        return [
            f"{summary['quick']:.2f}",
            f"{summary['untuned']:.2f}",
            f"{summary['share_of_time']:.0%}",
        ]

    rows = reports["tune"]["tune"] + reports["tune_fused"]["tune"]
    lines = [
        [
            f"`{row['operator']}`",
            _sizes(row),
            row["dtype"],
            row["candidates"],
            time(row["seconds"]["exhaustive"]),
            *figures([row]),
        ]
        for row in rows
    ]
    headers = ["operator", "shape", "type", "candidates", "exhaustive best", "quick, over it"]
    return _table(
        [*headers, "untuned, over it", "quick's share of the time"],
        [*lines, ["all", "geometric mean; total", "", "", "", *figures(rows)]],
        3,
    )
