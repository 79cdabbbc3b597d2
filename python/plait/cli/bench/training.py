"""Forward and backward of `mhc_post_pre`, for `plait bench mhc`. It needs torch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from plait.cli.bench.harness import Row, format_ratio
from plait.cli.output import format_time, print_table


def training_step(torch: Any, function: Any, arguments: Sequence[Any]) -> Callable[[], object]:
    """Every argument wants a gradient, and every result has one."""
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    incoming = [torch.randn_like(result) for result in function(*leaves)]
    return lambda: torch.autograd.grad(function(*leaves), leaves, incoming)


def show(rows: list[Row]) -> None:
    print("\nForward and backward of post_pre\n")
    headers = ["type", "D", "tokens", "time", "over forward", "torch.compile", "gain"]
    print_table(
        [*headers, "peak memory", "torch.compile's"],
        [
            (
                *(str(row[name]) for name in ("dtype", "dim", "tokens")),
                format_time(row["seconds"]),
                format_ratio(row["seconds"], row["forward_seconds"]),
                format_time(row["torch_compile_seconds"]),
                format_ratio(row["torch_compile_seconds"], row["seconds"]),
                f"{row['peak_bytes'] / 1e6:.0f} MB",
                f"{row['torch_compile_peak_bytes'] / 1e6:.0f} MB",
            )
            for row in rows
        ],
    )
