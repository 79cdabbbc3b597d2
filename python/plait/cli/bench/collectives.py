"""`plait bench comm`, the plain collectives: nccl-tests' sizes and columns."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.cli import plots
from plait.cli.array_files import ITEM_BYTES
from plait.cli.bench.harness import Row, format_ratio
from plait.cli.bench.ranks import RankHarness
from plait.cli.output import print_table

OPERATORS = ("all_reduce", "reduce_scatter", "all_gather")


def _peers(
    harness: RankHarness, operator: str, x: Any, out: Any
) -> dict[str, Callable[[], object]]:
    peers: dict[str, Callable[[], object]] = {}
    if gloo := harness.gloo:
        source, target = x.new_zeros(x.shape), out.clone()
        call = {
            "all_reduce": functools.partial(gloo.all_reduce, source),
            "reduce_scatter": functools.partial(gloo.reduce_scatter_tensor, target, source),
            "all_gather": functools.partial(gloo.all_gather_into_tensor, target, source),
        }[operator]
        peers |= {"gloo": call, "backend": functools.partial(call, group=harness.on_plait)}
    if (mpi := harness.mpi) and min(x.nbytes, out.nbytes) % 4 == 0:  # it has no 16-bit floats
        # Written, as ours are, so that each page has memory of its own.
        sent, received = (np.full(array.nbytes // 4, 0, np.float32) for array in (x, out))
        comm = mpi.COMM_WORLD
        peers["mpi"] = {
            "all_reduce": lambda: comm.Allreduce(mpi.IN_PLACE, received),
            "reduce_scatter": lambda: comm.Reduce_scatter_block(sent, received),
            "all_gather": lambda: comm.Allgather(sent, received),
        }[operator]
    return peers


def measure(harness: RankHarness, operator: str, size: int, dtype: str) -> Row:
    """`size` is the bytes of the larger of a rank's input and result, as in nccl-tests."""
    group, item = harness.group, ITEM_BYTES[dtype]
    parts = 1 if operator == "all_reduce" else group.size
    count = max(size // item // parts, 1)

    def pattern(rank: int) -> Any:  # whole numbers, whose sums are exact
        return (np.arange(count * (1 if operator == "all_gather" else parts)) + rank) % 7 - 3.0

    everyone = [pattern(rank) for rank in range(group.size)]
    expected = np.concatenate(everyone) if operator == "all_gather" else np.sum(everyone, axis=0)
    if operator == "reduce_scatter":
        expected = expected[group.share(len(expected))]
    x, function = harness.array(everyone[group.rank], dtype), getattr(harness.plait, operator)
    out = harness.array(expected + 1, dtype)
    wrong = np.count_nonzero(harness.float64(function(x, group, out=out)) != expected)
    if operator == "all_reduce":
        # In place, as is fastest for all three, and on zeros, which stay finite.
        x = out = harness.array(np.zeros(count), dtype)
    times = harness.time(
        {"plait": lambda: function(x, group, out=out), **_peers(harness, operator, x, out)}
    )
    rate = count * parts * item / times["plait"]
    return {
        "operator": operator,
        "dtype": dtype,
        "bytes": count * parts * item,
        "count": count,
        "seconds": times["plait"],
        "algbw": rate,
        "busbw": rate * (group.size - 1) / group.size * (2 if operator == "all_reduce" else 1),
        "wrong": int(harness.gather(wrong).sum()),
        "gloo_seconds": times.get("gloo"),
        "backend_seconds": times.get("backend"),
        "mpi_seconds": times.get("mpi"),
    }


def show(rows: list[Row]) -> None:
    def line(row: Row) -> dict[str, object]:
        return {
            "": row["operator"],
            "type": row["dtype"],
            "size (B)": row["bytes"],
            "count": row["count"],
            "time (us)": f"{row['seconds'] * 1e6:.1f}",
            **{f"{name} (GB/s)": f"{row[name] / 1e9:.2f}" for name in ("algbw", "busbw")},
            "wrong": row["wrong"],
            "over Gloo": format_ratio(row["gloo_seconds"], row["seconds"]),
            "over MPI": format_ratio(row["mpi_seconds"], row["seconds"]),
            "back end": format_ratio(row["gloo_seconds"], row["backend_seconds"]),
        }

    print()
    print_table(map(line, rows), labels=2)
    print("\nMPI, which runs under mpiexec, moves the same bytes of fp32.")
    print('The last column is torch.distributed\'s call on the back end "plait", over Gloo.')


def plot(axes: Any, rows: list[Row]) -> None:
    for (operator, dtype), some in itertools.groupby(
        rows, lambda row: (row["operator"], row["dtype"])
    ):
        points = [(row["bytes"], row["algbw"] / 1e9) for row in some]
        axes.plot(*np.transpose(points), marker=".", label=f"{operator}, {dtype}")
    plots.by_size(axes, "size")
    axes.set_ylabel("algbw (GB/s)")
    axes.legend(frameon=False, fontsize=9)
