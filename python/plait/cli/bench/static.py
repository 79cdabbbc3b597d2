"""`plait bench static`: the static operators."""

import argparse
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from plait import _core
from plait.cli.array_files import DTYPES
from plait.cli.bench.harness import Harness, Row, format_ratio, relative_error
from plait.cli.output import format_time, print_table, with_progress

# B, S, D, N. The last is beyond the caches.
SHAPES = [
    (4, 128, 256, 4),
    (8, 128, 256, 4),
    (4, 512, 1024, 4),
    (16, 64, 4096, 4),
    (16, 512, 4096, 4),
]


def _error(harness: Harness, operator: str, data: Any, h: Any, out: Any) -> float:
    """Of the first position of the first batch item, against float64."""
    n, dim = h.shape[0], data.shape[-1]
    x, weights = harness.values(data[: 1 if operator == "post" else n, 0]), harness.values(h)
    if operator == "pre":
        return relative_error(harness.float64(out[0, 0]), _core.reference_mix(x, weights))
    if operator == "post":
        expected = _core.reference_post(x, [0.0] * (n * dim), weights, [])
    else:
        expected = _core.reference_post([0.0] * dim, x, [0.0] * n, weights)
    return relative_error(harness.float64(out[:n, 0]), expected)


def _measure(harness: Harness, operator: str, x: Any, shape: Sequence[int], dtype: str) -> Row:
    batch, n = shape[0], shape[3]
    data = x[:batch] if operator == "post" else x
    h = harness.normal((n, n) if operator == "res" else (n,))
    function = getattr(harness.plait, f"static_{operator}")
    out = function(data, h)
    harness.refresh_limits(x.nbytes)
    ours = {"plait": lambda: function(data, h), "out=": lambda: function(data, h, out=out)}
    theirs = _torch_forms(harness.torch, operator, data, h) if harness.torch else {}
    times = harness.time({**ours, **theirs})
    flops = math.prod(shape) * {"pre": 2, "post": 1, "res": 2 * n}[operator]
    return {
        "operator": operator,
        "dtype": dtype,
        "shape": list(shape),
        "seconds": times["plait"],
        "seconds_with_out": times["out="],
        "flops": flops,
        "bytes": data.nbytes + out.nbytes,
        "floor_seconds": harness.floor(data.nbytes, out.nbytes, flops),
        "limits": harness.limits,
        "torch_seconds": {name: times[name] for name in theirs},
        "error": _error(harness, operator, data, h, out),
    }


def _torch_forms(torch: Any, operator: str, data: Any, h: Any) -> dict[str, Callable[[], object]]:
    """The ways to write it. h takes the data's type, which is quickest for torch."""
    n, h = h.shape[0], h.to(data.dtype)
    if operator == "post":
        y = data.flatten(1)
        return {
            "einsum": lambda: torch.einsum("bd,n->bnd", y, h),
            "broadcast": lambda: y.unsqueeze(1) * h.unsqueeze(1),
        }
    x = data.view(data.shape[0] // n, n, -1)
    if operator == "pre":
        return {
            "einsum": lambda: torch.einsum("bnd,n->bd", x, h),
            "broadcast": lambda: (x * h.unsqueeze(1)).sum(1),
            "matmul": lambda: h.unsqueeze(0) @ x,
        }
    return {"einsum": lambda: torch.einsum("brd,rt->btd", x, h), "matmul": lambda: h.T @ x}


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    shapes = options.shape or SHAPES
    for shape in shapes:
        harness.require_memory(
            f"the shape {list(shape)}", 20 * math.prod(shape) + 40 * shape[3] ** 2
        )
    cases = list(itertools.product(options.dtype or DTYPES, shapes))
    rows = []
    for dtype, shape in with_progress(cases, "static mHC"):
        x = harness.normal((shape[0] * shape[3], shape[1], shape[2]), dtype)
        rows += [_measure(harness, name, x, shape, dtype) for name in ("pre", "post", "res")]
    return rows


def show(rows: list[Row]) -> None:
    def line(row: Row) -> dict[str, object]:
        theirs = row["torch_seconds"]
        best = min(theirs, key=theirs.get, default=None)
        return {
            "": row["operator"],
            "type": row["dtype"],
            "B S D N": " ".join(map(str, row["shape"])),
            "time": format_time(row["seconds"]),
            "with out=": format_time(row["seconds_with_out"]),
            "GB/s": f"{row['bytes'] / row['seconds_with_out'] / 1e9:.1f}",
            "of limit": f"{row['floor_seconds'] / row['seconds_with_out']:.0%}",
            "over einsum": format_ratio(theirs.get("einsum"), row["seconds"]),
            "over torch's best": f"{best or ''} {format_ratio(theirs.get(best), row['seconds'])}",
            "error": f"{row['error']:.0e}",
        }

    print("\nStatic mHC\n")
    print_table(map(line, rows), labels=3)
    print(
        "\nGB/s and the share of the limit are with out=. The limit is copy bandwidth, or read"
        " or write\nbandwidth where that binds first. Data in cache can pass 100%."
    )
