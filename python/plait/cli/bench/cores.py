"""`plait bench cores`: how well calls divide among more workers than this machine has."""

import argparse
import functools
import itertools
import statistics
import time
import uuid
from collections.abc import Callable, Iterator

import plait
from plait import _core
from plait.cli.bench import model as whole
from plait.cli.bench.harness import FEWEST_ROUNDS, ROUNDS, WEIGHT_SETS, Harness, Row
from plait.cli.bench.mhc import Problem, training_step
from plait.cli.output import format_time, print_table

Call = Callable[[], object]


def _mhc_calls(harness: Harness, dim: int, dtype: str) -> Iterator[tuple[str, Call]]:
    post_pre = harness.plait.mhc_post_pre
    one = Problem(harness, 1, 4, dim, dtype)
    sets = itertools.cycle([one.new_fn() for _ in range(WEIGHT_SETS)])
    yield f"mHC, 1 token, D={dim}", lambda: post_pre(*one.inputs, *one.params)
    yield f"mHC, 1 token, D={dim}, cold", lambda: post_pre(*one.inputs, next(sets), *one.params[1:])
    many = Problem(harness, 256, 4, dim, dtype)
    arguments = (*many.inputs, *many.params)
    yield f"mHC, 256 tokens, D={dim}", lambda: post_pre(*arguments)
    if harness.torch:
        step = training_step(harness.torch, post_pre, arguments)
        yield f"mHC, 256 tokens, D={dim}, with backward", step


def _products(harness: Harness, dtype: str) -> Iterator[tuple[str, Call]]:
    library = harness.plait
    row, weight = harness.normal((1, 7168), dtype), harness.normal((4096, 7168), dtype)
    along_k, along_n = weight.T, harness.normal((7168, 4096), dtype)
    yield "linear, 1 4096 7168", lambda: library.linear(row, weight)
    yield "matmul, 1 4096 7168, [N,K]", lambda: library.matmul(row, along_k)
    yield "matmul, 1 4096 7168, [K,N]", lambda: library.matmul(row, along_n)
    a, b = harness.normal((1024, 2048), dtype), harness.normal((4096, 2048), dtype).T
    with plait.Group.from_name(uuid.uuid4().hex, 0, 1) as group:
        yield "matmul_all_reduce, 1024 4096 2048", lambda: library.matmul_all_reduce(a, b, group)


def _steps(options: argparse.Namespace, dtype: str) -> Iterator[tuple[str, Call]]:
    """Whole steps of the runtime, from the embedding to the sampled token."""
    with whole.model_path(options) as path:
        for has_context in (True, False):
            model = plait.Model(path, dtype, ranks=1, prefix_cache=has_context)
            prompt = whole.random_prompt(model.vocabulary, options.prompt + has_context)
            step = functools.partial(model.generate, prompt, 1, temperature=0)
            step()  # With the prefix cache, each later call has only the last page to read.
            tokens = len(prompt) - step()[0].cached_tokens if has_context else len(prompt)
            yield f"a step of the model, {tokens} of {len(prompt)} tokens", step


def _measure(name: str, call: Call, fork_join: float, options: argparse.Namespace) -> Row:
    alone: list[tuple[float, float, int, int]] = []
    shared = []
    deadline = time.perf_counter() + 2 * options.seconds
    while not alone or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        repeats = ROUNDS if time.perf_counter() < start + 1 else FEWEST_ROUNDS
        alone.append(_core.simulate(1, repeats, call))
        shared.append(_core.simulate(options.workers, repeats, call))
    one = statistics.median(sample[0] for sample in alone)
    many, caller, fork_joins, meetings = map(statistics.median, zip(*shared, strict=True))
    # A fork-join sends a signal there and back, and a meeting only one way.
    many += (fork_joins + meetings / 2) * fork_join
    return {
        "call": name,
        "workers": options.workers,
        "one_worker_seconds": one,
        "simulated_seconds": many,
        "caller_seconds": caller,
        "fork_joins": int(fork_joins),
        "fork_join_seconds": fork_join,
        "efficiency": one / many / options.workers,
    }


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    if harness.device != "cpu":
        raise ValueError(f"--device is {harness.device}, but the cores suite is for the CPU")
    if plait.get_num_threads() < 2:
        raise ValueError("--threads is 1; it takes at least 2 to measure a fork-join")
    return [
        {"dtype": dtype, **_measure(name, call, 1 / harness.limits["fork_join"], options)}
        for dtype in options.dtype or ["bf16"]
        for name, call in itertools.chain(
            *(_mhc_calls(harness, dim, dtype) for dim in options.dim),
            _products(harness, dtype),
            _steps(options, dtype),
        )
    ]


def show(rows: list[Row]) -> None:
    def line(row: Row) -> dict[str, object]:
        return {
            "call": row["call"],
            "type": row["dtype"],
            "1 worker": format_time(row["one_worker_seconds"]),
            f"{row['workers']} workers": format_time(row["simulated_seconds"]),
            "fork-joins": row["fork_joins"],
            "efficiency": f"{row['efficiency']:.0%}",
            "Python": format_time(row["caller_seconds"]),
        }

    print(f"\nSimulated on {rows[0]['workers']} workers\n")
    print_table(map(line, rows), labels=2)
    print(
        "\nTasks run one by one, and each goes to the worker that would be free first. A fork-join"
        f" costs\n{format_time(rows[0]['fork_join_seconds'])}, as on this machine's threads."
        " The simulation is blind to shared bandwidth and to NUMA."
        "\nThe last column is not in the others: it is the caller's own code, the checks and the"
        " allocations,\nwhich run here with caches that all the workers' data has passed through."
    )
