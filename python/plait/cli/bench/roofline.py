"""`plait bench --plot`: each call's rate against the machine's limits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from plait.cli import plots
from plait.cli.bench.harness import Row


def _point(suite: str, row: Row) -> tuple[str, float]:
    """Its series, and its seconds."""
    if suite == "static":
        return f"static_{row['operator']}", row["seconds_with_out"]
    return f"matmul, {row['kind']}" if suite == "matmul" else f"mhc_{row['call']}", row["seconds"]


def plot(
    path: Path, suites: Mapping[str, Sequence[Row]], limits: Mapping[str, float], machine: str
) -> None:
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for suite, rows in suites.items():
        for row in (row for row in rows if "flops" in row):
            name, seconds = _point(suite, row)
            series[name].append((row["flops"] / row["bytes"], row["flops"] / seconds / 1e9))
    kind = "fp32" if "fp32" in limits else "bf16"
    peak, bandwidth = limits[kind] / 1e9, limits["copy"] / 1e9
    ridge = peak / bandwidth
    intensities = [ridge, *(point[0] for points in series.values() for point in points)]
    edge = np.array([min(intensities) / 2, ridge, max(intensities) * 2])
    with plots.panels(path, f"Roofline\n{machine}", 1, size=(9.5, 5)) as (axes,):
        label = f"copy {bandwidth:.0f} GB/s, {kind} {peak:.0f} GFLOP/s\n(data in cache can beat it)"
        axes.loglog(edge, np.minimum(edge * bandwidth, peak), color=plots.FAINT, label=label)
        for index, (name, points) in enumerate(series.items()):
            axes.plot(*np.transpose(points), "os^D"[index % 4], alpha=0.75, label=name)
        for axis in (axes.xaxis, axes.yaxis):
            plots.plain_numbers(axis)
        axes.set(xlabel="operations for each compulsory byte", ylabel="GFLOP/s")
        axes.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
