"""`plait bench model`: a whole model in the runtime, beside the machine's limit and any peers."""

import argparse
import importlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import plait
from plait.cli.bench import checkpoint, contenders
from plait.cli.bench.contenders import Contender
from plait.cli.bench.harness import FEWEST_ROUNDS, ROUNDS, Harness, Row, format_ratio
from plait.cli.output import format_time, print_table, with_progress

DEFAULT_MODEL = "DeepSeek-V4, 2 layers, 16 experts"
PEERS = ("plait.torch", "transformers")
SHORT_PROMPT, BATCH = 16, 8
_SECONDS_FOR_ROUNDS = 120  # times --seconds. After this long, no more are begun


@contextmanager
def model_path(options: argparse.Namespace) -> Iterator[str]:
    """Yields --model, or else a temporary folder that has the default model."""
    if options.device != "cpu":
        raise ValueError(
            f"--device is {options.device}, but the {options.suite} suite is for the CPU"
        )
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            checkpoint.write(Path(folder))
        yield options.model or folder


def random_prompt(vocabulary: int, tokens: int) -> list[int]:
    return list(np.random.default_rng(0).integers(vocabulary, size=tokens).tolist())


def _peers(
    harness: Harness, path: str, dtype: str, options: argparse.Namespace
) -> dict[str, Contender]:
    peers = {}
    if options.gguf:
        # Its flash attention is the faster for a prompt, and the slower after a long one.
        longest = max(options.prompt, SHORT_PROMPT)
        for name, is_flash in (("llama.cpp", False), ("llama.cpp -fa", True)):
            peers[name] = contenders.llama_cpp(options.gguf, longest, is_flash)
    if options.ranks:
        split = plait.Model(path, dtype, ranks=options.ranks, prefix_cache=False)
        peers[f"{options.ranks} ranks"] = contenders.runtime(split)
    for name in options.beside:
        if harness.torch is None:
            raise ValueError(f"--beside is {name}, which needs torch")
        loader = importlib.import_module(name)
        load = getattr(loader, "AutoModelForCausalLM", loader).from_pretrained
        peers[name] = contenders.of_transformers(load(path, dtype=harness.torch_dtype(dtype)))
    return peers


def _measure(harness: Harness, path: str, dtype: str, options: argparse.Namespace) -> Row:
    model = plait.Model(path, dtype, ranks=1 if options.ranks else None, prefix_cache=False)
    everyone = {"Plait": contenders.runtime(model), **_peers(harness, path, dtype, options)}
    short, long = (random_prompt(model.vocabulary, each) for each in (SHORT_PROMPT, options.prompt))
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    bandwidths, deadline = [], time.monotonic() + _SECONDS_FOR_ROUNDS * options.seconds
    for run in everyone.values():
        contenders.time_steps(run(long[:512]))  # which warms it up
    for done in with_progress(range(ROUNDS), "model"):
        if done >= FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        bandwidths.append(harness.measure_limits()["read"])
        for name, run in everyone.items():
            times[name, "token"] += contenders.time_steps(run(short))[1]
        times["Plait", "batch"] += contenders.time_steps(contenders.runtime(model, BATCH)(short))[1]
        for name, run in everyone.items():
            prompt, tokens = contenders.time_steps(run(long))
            times[name, "prompt"].append(prompt)
            times[name, "later_token"] += tokens
    seconds: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, work), samples in times.items():
        seconds[name][work] = statistics.median(samples)
    return {
        "model": options.model or DEFAULT_MODEL,
        "dtype": dtype,
        "prompt": options.prompt,
        "seconds": seconds,
        "token_bytes": model.info()["token_bytes"] * model.ranks,
        "read_limit": statistics.median(bandwidths),
    }


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    with model_path(options) as path:
        return [_measure(harness, path, dtype, options) for dtype in options.dtype or ["bf16"]]


def name_works(row: Row) -> dict[str, str]:
    length = row["prompt"]
    return {
        "token": "a token",
        "prompt": f"a prompt of {length}",
        "later_token": f"a token after {length}",
    }


def share_of_bandwidth(row: Row) -> float:
    return float(row["token_bytes"] / row["seconds"]["Plait"]["token"] / row["read_limit"])


def batch_gain(row: Row) -> float:
    return float(BATCH * row["seconds"]["Plait"]["token"] / row["seconds"]["Plait"]["batch"])


def show(rows: list[Row]) -> None:
    for row in rows:
        (_, ours), *peers = row["seconds"].items()
        print(f"\n{row['model']}, {row['dtype']}\n")
        print_table(
            {"": label, "Plait": format_time(ours[work])}
            | {
                heading: cell
                for name, theirs in peers
                for heading, cell in (
                    (name, format_time(theirs[work])),
                    (f"gain over {name}", format_ratio(theirs[work], ours[work])),
                )
            }
            for work, label in name_works(row).items()
        )
        print(
            f"\nA token reads {row['token_bytes'] / 1e6:.0f} MB of weights, at "
            f"{share_of_bandwidth(row):.0%} of this machine's limit, "
            f"{row['read_limit'] / 1e9:.1f} GB/s."
            f"\n{BATCH} sequences at once make {batch_gain(row):.1f} times the tokens "
            "a second of one."
        )
