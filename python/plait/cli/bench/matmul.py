"""`plait bench matmul`."""

import argparse
import itertools
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from plait.cli.array_files import DTYPES, ITEM_BYTES
from plait.cli.bench.harness import Harness, Row, format_ratio, relative_error
from plait.cli.output import format_time, print_table, with_progress

# M, N, K.
SHAPES = {
    "small": [(16, 16, 1024), (16, 16, 65536), (1, 24, 16384), (64, 24, 16384), (2048, 24, 16384)],
    "thin": [(100000, 16, 16), (2048, 4096, 16)],
    "decoding": [(1, 4096, 4096), (16, 4096, 4096)],
    "large": [(1024, 4096, 4096), (4084, 4096, 2048)],
}
LAYOUTS = ("[K,N]", "[N,K]")
# On some CPUs torch's 16-bit matmul is a plain loop, which takes minutes for a large shape.
PEER_PATIENCE_SECONDS = 1.0


def peer_seconds(harness: Harness, a: Any, b: Any) -> float:
    """A guess at torch.matmul's time on a CPU, from its first few rows. 0 if it is surely fast."""
    rows = min(len(a), 16)
    if harness.device != "cpu" or rows == len(a) or a.itemsize == 4:
        return 0
    return min(timeit.repeat(lambda: a[:rows] @ b, number=1, repeat=2)) * len(a) / rows


def _measure(harness: Harness, kind: str, shape: Sequence[int], dtype: str, layout: str) -> Row:
    m, n, k = shape
    a = harness.normal((m, k), dtype)
    b = harness.normal((k, n), dtype) if layout == "[K,N]" else harness.normal((n, k), dtype).T
    matmul, prepared = harness.plait.matmul, harness.plait.prepare(b)
    contenders: dict[str, Callable[[], object]] = {
        "plait": lambda: matmul(a, b),
        "prepared": lambda: matmul(a, prepared),
    }
    if harness.torch and peer_seconds(harness, a, b) <= PEER_PATIENCE_SECONDS:
        contenders["torch"] = lambda: harness.torch.matmul(a, b)
    harness.refresh_limits(2 * (a.nbytes + b.nbytes))
    times = harness.time(contenders)
    result = matmul(a, b)
    size = ITEM_BYTES[dtype]
    expected = harness.float64(a[-1]) @ harness.float64(b[:, -64:])
    return {
        "kind": kind,
        "dtype": dtype,
        "shape": list(shape),
        "b_layout": layout,
        "seconds": times["plait"],
        "prepared_seconds": times["prepared"],
        "torch_seconds": times.get("torch"),
        "flops": 2 * m * n * k,
        "bytes": ((m + n) * k + m * n) * size,
        "floor_seconds": harness.floor((m + n) * k * size, m * n * size, 2 * m * n * k),
        "limits": harness.limits,
        "error": relative_error(harness.float64(result[-1, -64:]), expected.tolist()),
    }


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    groups = {"given": options.mnk} if options.mnk else SHAPES
    shapes = [(kind, shape) for kind, some in groups.items() for shape in some]
    for _, (m, n, k) in shapes:
        harness.require_memory(f"the shape {[m, n, k]}", 12 * (m * k + k * n + m * n))
    cases = list(itertools.product(options.dtype or DTYPES, shapes, LAYOUTS))
    return [
        _measure(harness, kind, shape, dtype, layout)
        for dtype, (kind, shape), layout in with_progress(cases, "matmul")
    ]


def show(rows: list[Row]) -> None:
    def line(row: Row) -> dict[str, object]:
        return {
            "type": row["dtype"],
            "M N K": " ".join(map(str, row["shape"])),
            "b": row["b_layout"],
            "time": format_time(row["seconds"]),
            "prepared": format_time(row["prepared_seconds"]),
            "GFLOP/s": f"{row['flops'] / row['seconds'] / 1e9:.0f}",
            "of limit": f"{row['floor_seconds'] / row['seconds']:.0%}",
            "torch.matmul": format_time(row["torch_seconds"]),
            "gain": format_ratio(row["torch_seconds"], row["seconds"]),
            "error": f"{row['error']:.0e}",
        }

    print("\nMatmul\n")
    print_table(map(line, rows), labels=3)
    print()
    for (dtype, kind), some in itertools.groupby(rows, lambda row: (row["dtype"], row["kind"])):
        if gains := [row["torch_seconds"] / row["seconds"] for row in some if row["torch_seconds"]]:
            mean = statistics.geometric_mean(gains)
            print(f"{dtype}, {kind}: geometric mean {mean:.2f}x, least {min(gains):.2f}x")
    print(f"torch is left out where a call of it would take over {PEER_PATIENCE_SECONDS:.0f} s.")
