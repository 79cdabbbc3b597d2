"""`plait bench linear`: each format of weights, out of the caches."""

import argparse
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

from plait.cli.bench.harness import Harness, Row, format_ratio, relative_error
from plait.cli.output import format_time, print_table, with_progress

SIZE = 4096  # N and K
# Each format cycles through this many bytes of copies, so that none is in a cache.
COLD_BYTES = 384 << 20


def _weights(harness: Harness) -> dict[str, tuple[Any, Any]]:
    torch = harness.torch
    torch.manual_seed(0)
    fp8 = (80 * torch.randn(SIZE, SIZE)).clamp(-448, 448).to(torch.float8_e4m3fn)
    mxfp4 = torch.randint(256, (SIZE, SIZE // 2), dtype=torch.uint8)
    return {
        "bf16": (harness.normal((SIZE, SIZE), "bf16"), None),
        "fp8": (fp8, torch.rand(SIZE // 128, SIZE // 128)),
        "mxfp4": (mxfp4, torch.randint(120, 123, (SIZE, SIZE // 32), dtype=torch.uint8)),
    }


def _cold(codes: Any, scales: Any) -> Callable[[], tuple[Any, ...]]:
    """Gives the next copy, in memory like that of `from_pretrained`, and the same packed."""
    empty = importlib.import_module("plait.torch._operators.library").empty_weight

    def copy() -> tuple[Any, ...]:
        own = [
            each if each is None else empty(each.shape, each.dtype).copy_(each)
            for each in (codes, scales)
        ]
        return *own, importlib.import_module("plait.torch").prepare_linear(codes, scales=scales)

    return itertools.cycle([copy() for _ in range(COLD_BYTES // codes.nbytes)]).__next__


def _measure(
    harness: Harness, weights: dict[str, Any], cold: dict[str, Any], rows: int, dtype: str
) -> list[Row]:
    x, plait = harness.normal((rows, SIZE), dtype), harness.plait

    def product(name: str, is_packed: bool) -> object:
        codes, scales, packed = cold[name]()
        return plait.linear(x, packed) if is_packed else plait.linear(x, codes, scales=scales)

    def error(codes: Any, scales: Any) -> float:
        got = plait.linear(x[-1], codes, scales=scales, out_dtype=harness.torch.float32)
        expected = plait.linear(x[-1].double(), codes, scales=scales)
        return relative_error(harness.float64(got), harness.values(expected))

    contenders: dict[str, Any] = {name: functools.partial(product, name, True) for name in weights}
    contenders |= {f"stored {name}": functools.partial(product, name, False) for name in weights}
    # Before and after, as a shared machine's bandwidth changes by the second.
    before = harness.measure_limits()["read"]
    times = harness.time(contenders)
    read = (before + harness.measure_limits()["read"]) / 2
    return [
        {
            "format": name,
            "dtype": dtype,
            "rows": rows,
            "seconds": times[name],
            "stored_seconds": times[f"stored {name}"],
            "bytes": codes.nbytes + (0 if scales is None else scales.nbytes),
            "read_limit": read,
            "error": error(codes, scales),
        }
        for name, (codes, scales) in weights.items()
    ]


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    if harness.torch is None or harness.device != "cpu":
        raise ValueError("the linear suite runs on the CPU, and needs torch")
    weights = _weights(harness)
    cold = {name: _cold(*weight) for name, weight in weights.items()}
    cases = list(itertools.product(options.dtype or ["bf16"], options.rows))
    return [
        row
        for dtype, rows in with_progress(cases, "linear")
        for row in _measure(harness, weights, cold, rows, dtype)
    ]


def show(rows: list[Row]) -> None:
    def line(row: Row) -> dict[str, object]:
        return {
            "x": row["dtype"],
            "weight": row["format"],
            "rows": row["rows"],
            "time": format_time(row["seconds"]),
            "GB/s": f"{row['bytes'] / row['seconds'] / 1e9:.1f}",
            "of read limit": f"{row['bytes'] / row['seconds'] / row['read_limit']:.0%}",
            "GFLOP/s": f"{2 * row['rows'] * SIZE**2 / row['seconds'] / 1e9:.0f}",
            "over unpacked": format_ratio(row["stored_seconds"], row["seconds"]),
            "error": f"{row['error']:.0e}",
        }

    print(f"\nlinear, N = K = {SIZE}, packed weights out of cache\n")
    print_table(map(line, rows), labels=2)
