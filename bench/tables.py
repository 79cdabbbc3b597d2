"""The generated parts of docs/benchmarks.md. Each function fills the place that has its name."""

# ruff: noqa: RUF001

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from plait.cli.bench import model, tuner
from plait.cli.bench.static import SHAPES

Reports = Mapping[str, Any]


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


def _paragraph(*sentences: str) -> str:
    return textwrap.fill(" ".join(sentences), width=110)


def _share(row: Any, seconds: str = "seconds") -> str:
    return f"{row['floor_seconds'] / row[seconds]:.0%}"


def _span(gains: Iterable[float]) -> str:
    least, *_, most = sorted(gains)
    return f"{ratio(least)} to {ratio(most)}"


def _name(row: Any) -> str:
    return "SmolLM2" if "SmolLM2" in row["model"] else "DeepSeek-V4"


def machine(reports: Reports) -> str:
    report = reports["mhc"]
    limits = {name: f"{rate / 1e9:.0f}" for name, rate in report["limits"].items()}
    return _paragraph(
        "The machine is {threads} virtual cores of an {cpu},".format(**report),
        "with {isa} kernels and torch {torch}.".format(**report),
        "It reads {read} GB/s, writes {write} GB/s,".format(**limits),
        "and has a peak of {fp32} GFLOP/s in fp32.".format(**limits),
    )


def runtime(reports: Reports) -> str:
    lines, notes = [], []
    for name in ("v4", "smollm2", "long"):
        (row,) = reports[name]["model"]
        ours, *peers = row["seconds"].values()
        for key, work in model.name_works(row).items():
            if (key, name == "long") in (("token", True), ("later_token", False)):
                continue
            best = min(each[key] for each in peers)
            times = {"Plait": time(ours[key]), "llama.cpp": time(best)}
            lines.append(
                {"model": _name(row), "work": work, **times, "gain": ratio(best / ours[key])}
            )
        if name != "long":
            notes.append(
                f"A token of {_name(row)} reads its weights at {model.share_of_bandwidth(row):.0%} "
                f"of the machine's bandwidth, and {model.BATCH} sequences at once make "
                f"{model.batch_gain(row):.1f} times the tokens a second of one."
            )
    return f"{_table(lines, 2)}\n\n{_paragraph(*notes)}"


def torch(reports: Reports) -> str:
    def line(row: Any, key: str) -> dict[str, object]:
        seconds = {name: each[key] for name, each in row["seconds"].items()}
        return {
            "model": _name(row),
            "work": model.name_works(row)[key],
            "the runtime over `plait.torch`": ratio(seconds["plait.torch"] / seconds["Plait"]),
            "`plait.torch` over transformers": ratio(
                seconds["transformers"] / seconds["plait.torch"]
            ),
            "two ranks over two threads": ratio(seconds["Plait"] / seconds["2 ranks"]),
        }

    rows = reports["v4_torch"]["model"] + reports["smollm2_torch"]["model"]
    return _table((line(row, key) for row in rows for key in ("token", "prompt")), 2)


def cores(reports: Reports) -> str:
    return _table(
        {
            "call": row["call"],
            "1 worker": time(row["one_worker_seconds"]),
            "64 workers": time(row["simulated_seconds"]),
            "efficiency": f"{row['efficiency']:.0%}",
        }
        for row in reports["cores"]["cores"]
        if row["call"].startswith(("a step", "linear")) or row["call"].endswith("D=4096")
    )


def linear(reports: Reports) -> str:
    lines: dict[str, dict[str, str]] = {}
    for row in reports["linear"]["linear"]:
        line, rows = lines.setdefault(row["format"], {"weight": row["format"]}), row["rows"]
        line[f"{rows} row{'s' * (rows > 1)}"] = time(row["seconds"])
        if rows == 1:
            share = row["bytes"] / row["seconds"] / row["read_limit"]
            line["share of read bandwidth"] = f"{share:.0%}"
    return _table(lines.values())


def mhc(reports: Reports) -> str:
    kinds = {"post_pre": "", "post_pre cold": ", cold", "post_pre and backward": ", with backward"}
    rows = reports["mhc"]["mhc"]
    return _table(
        {
            "tokens": f"{row['tokens']}{label}",
            "Plait": time(row["seconds"]),
            "`torch.compile`": time(row["torch_compile_seconds"]),
            "gain": _gain(row, "torch_compile"),
            "share of the limit": "" if "peak_bytes" in row else _share(row),
        }
        for call, label in kinds.items()
        for row in rows
        if row["call"] == call
    )


def static(reports: Reports) -> str:
    def line(operator: str) -> dict[str, object]:
        rows = [row for row in reports["static"]["static"] if row["operator"] == operator]
        cells = {"operator": operator}
        for dtype in ("fp32", "bf16"):
            own = [row for row in rows if row["dtype"] == dtype]
            large = next(row for row in own if row["shape"] == list(SHAPES[-1]))
            gains = (min(row["torch_seconds"].values()) / row["seconds"] for row in own)
            cells[f"{dtype}: gain"] = _span(gains)
            cells[f"share of the limit#{dtype}"] = _share(large, "seconds_with_out")
        return dict(cells)

    return _table(map(line, ("pre", "post", "res")))


def matmul(reports: Reports) -> str:
    lines: dict[str, dict[str, str]] = defaultdict(dict)
    small = defaultdict(list)
    for row in reports["matmul"]["matmul"]:
        layout = row["b_layout"]
        lines[_sizes(row)] |= {
            f"`b` as `{layout}`": time(row["seconds"]),
            f"gain#{layout}": _gain(row, "torch"),
        }
        if row["kind"] == "small":
            small[f"gain#{layout}"].append(row["torch_seconds"] / row["seconds"])
    lines["the first five, geometric mean"] = {
        key: ratio(geometric_mean(each)) for key, each in small.items()
    }
    return _table({"M, N, K": sizes, **cells} for sizes, cells in lines.items())


def collectives(reports: Reports) -> str:
    return _table(
        {
            "operator": f"`{row['operator']}`",
            "size": f"{row['bytes'] >> 10} KiB",
            "Plait": time(row["seconds"]),
            "gain over Open MPI": _gain(row, "mpi"),
            "the back end's gain over Gloo": ratio(row["gloo_seconds"] / row["backend_seconds"]),
        }
        for row in reports["comm"]["collectives"]
        if row["bytes"] in (8 << 10, 4 << 20)
    )


def fused(reports: Reports) -> str:
    rows = reports["comm"]["fused"]
    longer = [row["seconds"] / row["matmul_seconds"] for row in rows]
    gains = _span(row["unfused_seconds"] / row["seconds"] for row in rows)
    return _paragraph(
        f"Over {len(rows)} calls, a fused operator takes {min(longer):.2f} to {max(longer):.2f}",
        f"times as long as its matmul alone. Its gain over the two steps apart is {gains}.",
    )


def search(reports: Reports) -> str:
    rows: Sequence[Any] = reports["tune"]["tune"] + reports["tune_fused"]["tune"]
    means = tuner.summarise(rows)
    worst = max(tuner.summarise([row])["untuned"] for row in rows)
    return _paragraph(
        f"Over {len(rows)} shapes, the untuned plan takes {means['untuned']:.2f} times as long as",
        f"the exhaustive search's winner, and at worst {worst:.2f}.",
        f"The quick search's winner takes {means['quick']:.2f} times as long,",
        f"and is found in {means['share_of_time']:.0%} of the time.",
    )
