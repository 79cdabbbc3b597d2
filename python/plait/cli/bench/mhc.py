"""`plait bench mhc`: the dynamic operators."""

import argparse
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait import _core
from plait.cli.array_files import ITEM_BYTES
from plait.cli.bench.harness import WEIGHT_SETS, Harness, Row, format_ratio, relative_error
from plait.cli.output import format_time, print_table, with_progress

# Nobody trains on fewer.
TRAINING_TOKENS = 64
TOKENS = {"cpu": [1, 16, 256, 2048], "cuda": [1, 16, 256, 2048, 8192]}


class Problem:
    """The arguments of one `mhc_post_pre`, and the least that it must move and compute."""

    def __init__(self, harness: Harness, tokens: int, n: int, dim: int, dtype: str) -> None:
        rows = n * (n + 2)
        size = ITEM_BYTES[dtype]
        self.label = {"dtype": dtype, "tokens": tokens, "streams": n, "dim": dim}
        self.harness = harness
        self.y = harness.normal((tokens, dim), dtype)
        self.x = harness.normal((tokens, n, dim), dtype)
        self.params = (self.new_fn(), harness.normal((3,)), harness.normal((rows,)))
        _, self.post, self.comb = harness.plait.mhc_pre(self.x, *self.params)
        self.inputs = (self.y, self.x, self.post, self.comb)

        streams_bytes, row_bytes, fn_bytes = n * dim * size, dim * size, rows * n * dim * 4
        post_flops, pre_flops = 2 * (n + 1) * n * dim, 2 * (rows + 2) * n * dim
        harness.refresh_limits(tokens * streams_bytes)
        work = {  # for each token: bytes read, bytes written, arithmetic
            "post": (streams_bytes + row_bytes, streams_bytes, post_flops),
            "pre": (streams_bytes, row_bytes, pre_flops),
            "post_pre": (streams_bytes + row_bytes,) * 2 + (post_flops + pre_flops,),
        }
        self.costs = {}
        for name, (read, written, flops) in work.items():
            moved = tokens * read + fn_bytes * (name != "post"), tokens * written
            self.costs[name] = {
                "bytes": sum(moved),
                "flops": tokens * flops,
                "floor_seconds": harness.floor(*moved, tokens * flops),
            }

    def new_fn(self) -> Any:
        n, dim = self.x.shape[1:]
        return self.harness.normal((n * (n + 2), n * dim), deviation=(n * dim) ** -0.5)

    def errors(self) -> dict[str, float]:
        """Of the last token, against float64."""
        harness = self.harness
        results = harness.plait.mhc_post_pre(*self.inputs, *self.params)
        x, u, post, comb = (harness.float64(result[-1]) for result in results)
        streams = _core.reference_post(*(harness.values(given[-1]) for given in self.inputs))
        rounded = x.ravel().tolist()
        pre, *weights = _core.reference_weights(
            rounded, x.shape[0], *(harness.values(parameter) for parameter in self.params)
        )
        return {
            "streams_error": relative_error(x, streams),
            "u_error": relative_error(u, _core.reference_mix(rounded, pre)),
            "weights_error": float(np.abs(np.append(post, comb) - np.concatenate(weights)).max()),
        }


def compiled_peer(harness: Harness) -> Callable[..., Any]:
    """Compiled afresh for one shape, which is when torch.compile is at its best."""
    harness.torch.compiler.reset()
    peer = importlib.import_module("plait.torch._operators.plain").mhc_post_pre
    compiled: Callable[..., Any] = harness.torch.compile(peer, dynamic=False, fullgraph=True)
    return compiled


def _measure(problem: Problem) -> list[Row]:
    harness, inputs, params = problem.harness, problem.inputs, problem.params
    plait = harness.plait
    out = plait.mhc_post(*inputs)
    contenders: dict[str, Callable[[], object]] = {
        "post_pre": lambda: plait.mhc_post_pre(*inputs, *params),
        "post_pre out=": lambda: plait.mhc_post_pre(*inputs, *params, out=out),
        "pre": lambda: plait.mhc_pre(problem.x, *params),
        "post out=": lambda: plait.mhc_post(*inputs, out=out),
    }
    if harness.torch:
        peer = compiled_peer(harness)
        contenders["torch post_pre"] = lambda: peer(*inputs, *params)
    if problem.label["tokens"] == 1:
        sets = itertools.cycle([problem.new_fn() for _ in range(WEIGHT_SETS)])
        contenders["post_pre cold"] = lambda: plait.mhc_post_pre(*inputs, next(sets), *params[1:])
        if harness.torch:
            contenders["torch post_pre cold"] = lambda: peer(*inputs, next(sets), *params[1:])
    times = harness.time(contenders)
    errors = problem.errors()
    return [
        {
            "call": name,
            **problem.label,
            "seconds": seconds,
            **problem.costs[name.split()[0]],
            "limits": harness.limits,
            "torch_compile_seconds": times.get(f"torch {name}"),
            **(errors if name == "post_pre" else {}),
        }
        for name, seconds in times.items()
        if not name.startswith("torch")
    ]


def training_step(torch: Any, function: Any, arguments: Sequence[Any]) -> Callable[[], object]:
    """Every argument wants a gradient, and every result has one."""
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    incoming = [torch.randn_like(result) for result in function(*leaves)]
    return lambda: torch.autograd.grad(function(*leaves), leaves, incoming)


def _measure_training(problem: Problem) -> list[Row]:
    harness, arguments = problem.harness, (*problem.inputs, *problem.params)
    if harness.torch is None or len(problem.x) < TRAINING_TOKENS:
        return []
    ours = training_step(harness.torch, harness.plait.mhc_post_pre, arguments)
    theirs = training_step(harness.torch, compiled_peer(harness), arguments)
    times = harness.time(
        {"ours": ours, "forward": lambda: harness.plait.mhc_post_pre(*arguments), "theirs": theirs}
    )
    row = {
        "call": "post_pre and backward",
        **problem.label,
        "seconds": times["ours"],
        "forward_seconds": times["forward"],
        "torch_compile_seconds": times["theirs"],
        "peak_bytes": harness.peak_memory(ours),
        "torch_compile_peak_bytes": harness.peak_memory(theirs),
    }
    return [row]


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    n, batches = options.streams, options.tokens or TOKENS[harness.device]
    tokens, dim = max(batches), max(options.dim)
    sets = WEIGHT_SETS if 1 in batches else 1
    harness.require_memory(
        f"{tokens} tokens of {n} streams by {dim}",
        4 * n * dim * ((20 if harness.torch else 8) * tokens + sets * n * (n + 2)),
    )
    cases = list(itertools.product(options.dtype or ["bf16"], options.dim, batches))
    rows = []
    for dtype, dim, tokens in with_progress(cases, "mHC"):
        problem = Problem(harness, tokens, n, dim, dtype)
        rows += _measure(problem) + _measure_training(problem)
    return rows


def _line(row: Row, after_time: dict[str, str]) -> dict[str, object]:
    """The cells that both tables have."""
    return {
        "type": row["dtype"],
        "D": row["dim"],
        "tokens": row["tokens"],
        "time": format_time(row["seconds"]),
        **after_time,
        "torch.compile": format_time(row["torch_compile_seconds"]),
        "gain": format_ratio(row["torch_compile_seconds"], row["seconds"]),
    }


def show(rows: list[Row]) -> None:
    def error(row: Row, *names: str) -> str:
        return f"{max(row[name] for name in names):.0e}" if names[0] in row else ""

    def forward(row: Row) -> dict[str, object]:
        return {
            "call": row["call"],
            **_line(row, {"of limit": f"{row['floor_seconds'] / row['seconds']:.0%}"}),
            "error: x, u": error(row, "streams_error", "u_error"),
            "post, comb": error(row, "weights_error"),
        }

    def training(row: Row) -> dict[str, object]:
        return {
            **_line(row, {"over forward": format_ratio(row["seconds"], row["forward_seconds"])}),
            "peak memory": f"{row['peak_bytes'] / 1e6:.0f} MB",
            "torch.compile's": f"{row['torch_compile_peak_bytes'] / 1e6:.0f} MB",
        }

    print(f"\nDynamic mHC, {rows[0]['streams']} streams\n")
    print_table((forward(row) for row in rows if "floor_seconds" in row), labels=2)
    print(
        "\nThe limit is compulsory bytes over bandwidth, or arithmetic over its peak rate if"
        f" that is longer.\nData in cache can beat it. 'cold' cycles through {WEIGHT_SETS} sets of"
        " weights. Errors are against float64."
    )
    if trained := [row for row in rows if "peak_bytes" in row]:
        print("\nForward and backward of post_pre\n")
        print_table(map(training, trained))
