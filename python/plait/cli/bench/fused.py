"""`plait bench comm`, the matmuls that are fused with a collective."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.cli.array_files import dtype_of
from plait.cli.bench.harness import Row, format_ratio
from plait.cli.bench.matmul import PEER_PATIENCE_SECONDS, peer_seconds
from plait.cli.bench.ranks import RankHarness
from plait.cli.output import format_time, print_table

# M, N, K on each rank.
_COMMON = [(16, 4096, 2048), (1024, 4096, 2048)]
SHAPES = {
    "matmul_all_reduce": [(512, 4096, 256), *_COMMON],
    "matmul_reduce_scatter": [(512, 4096, 256), *_COMMON],
    "all_gather_matmul": [(512, 128, 4096), *_COMMON],
}


def _parts(
    harness: RankHarness, operator: str, a: Any, b: Any, dtype: str
) -> dict[str, Callable[[], Any]]:
    """The unfused calls that give the same bits, and each of their halves alone."""
    plait, group = harness.plait, harness.group
    if operator == "all_gather_matmul":
        whole = plait.all_gather(a, group)
        return {
            "unfused": lambda: plait.matmul(plait.all_gather(a, group), b),
            "matmul": lambda: plait.matmul(whole, b),
            "collective": lambda: plait.all_gather(a, group),
        }
    reduce = getattr(plait, operator.removeprefix("matmul_"))
    wide, narrow = map(harness.torch_dtype if harness.torch else dtype_of, ("fp32", dtype))
    partial = plait.matmul(a, b, out_dtype=wide)

    def unfused() -> Any:
        total = reduce(plait.matmul(a, b, out_dtype=wide), group)
        return total.to(narrow) if harness.torch else total.astype(narrow, copy=False)

    return {
        "unfused": unfused,
        "matmul": lambda: plait.matmul(a, b),
        "collective": lambda: reduce(partial, group),
    }


def _with_gloo(harness: RankHarness, operator: str, a: Any, b: Any) -> Callable[[], object]:
    gloo, size = harness.gloo, harness.group.size

    def gather() -> Any:
        whole = a.new_empty((size * len(a), a.shape[1]))
        gloo.all_gather_into_tensor(whole, a)
        return whole @ b

    return {
        "matmul_all_reduce": lambda: gloo.all_reduce(a @ b),
        "matmul_reduce_scatter": lambda: gloo.reduce_scatter_tensor(
            a.new_empty((len(a) // size, b.shape[1])), a @ b
        ),
        "all_gather_matmul": gather,
    }[operator]


def measure(harness: RankHarness, operator: str, shape: Sequence[int], dtype: str) -> Row:
    """b is stored as [N, K], as a linear layer's weight is."""
    m, n, k = shape
    a, b = harness.normal((m, k), dtype), harness.normal((n, k), dtype).T
    function, group = getattr(harness.plait, operator), harness.group
    contenders = {"plait": lambda: function(a, b, group), **_parts(harness, operator, a, b, dtype)}
    if (
        harness.gloo
        and m % group.size == 0
        and harness.gather(peer_seconds(harness, a, b)).max() <= PEER_PATIENCE_SECONDS
    ):
        contenders["torch"] = _with_gloo(harness, operator, a, b)
    times = harness.time(contenders)
    got, expected = (harness.float64(contenders[name]()) for name in ("plait", "unfused"))
    return {
        "operator": operator,
        "dtype": dtype,
        "shape": list(shape),
        "seconds": times.pop("plait"),
        "torch_seconds": None,
        **{f"{name}_seconds": seconds for name, seconds in times.items()},
        "wrong": int(harness.gather(np.count_nonzero(got != expected)).sum()),
    }


def show(rows: list[Row]) -> None:
    def line(row: Row) -> dict[str, object]:
        return {
            "": row["operator"],
            "type": row["dtype"],
            "M N K": " ".join(map(str, row["shape"])),
            "time": format_time(row["seconds"]),
            "matmul alone": format_time(row["matmul_seconds"]),
            "collective alone": format_time(row["collective_seconds"]),
            "over unfused": format_ratio(row["unfused_seconds"], row["seconds"]),
            "over torch + Gloo": format_ratio(row["torch_seconds"], row["seconds"]),
            "wrong": row["wrong"],
        }

    print()
    print_table(map(line, rows), labels=3)
    print("\n'wrong' counts values whose bits differ from the unfused calls'.")


def plot(axes: Any, rows: list[Row]) -> None:
    labels = [
        f"{row['operator']} {'x'.join(map(str, row['shape']))} {row['dtype']}" for row in rows
    ]
    for name, field in (("fused", "seconds"), ("unfused", "unfused_seconds")):
        axes.plot([row[field] / row["matmul_seconds"] for row in rows], labels, "o", label=name)
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8)
    axes.set_xlabel("time over the matmul's alone")
    axes.legend(frameon=False, fontsize=9, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
