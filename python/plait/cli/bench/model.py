"""`plait bench model`: a whole model from `from_pretrained`, beside transformers' own load."""

import argparse
import importlib
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plait.cli.bench.harness import Harness, Row, format_ratio
from plait.cli.output import format_time, print_table, with_progress

ROUNDS = 5
# On some CPUs torch's 16-bit matmul is a plain loop. After this long, no more rounds are begun.
PATIENCE_SECONDS = 90
DECODED_TOKENS = 16
DEFAULT_MODEL = "DeepSeek-V4, 2 layers, 16 experts"


@contextmanager
def model_path(options: argparse.Namespace) -> Iterator[str]:
    """Yields --model, or else a temporary folder that has the default model."""
    has_packages = all(map(importlib.util.find_spec, ("torch", "transformers")))
    if options.device != "cpu" or options.no_torch or not has_packages:
        raise ValueError(f"the {options.suite} suite needs the CPU, torch and transformers")
    importlib.import_module("transformers").logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            importlib.import_module("torch").manual_seed(0)
            importlib.import_module("plait.cli.bench.checkpoint").write(Path(folder))
        yield options.model or folder


def _load(harness: Harness, path: str, dtype: Any) -> dict[str, Any]:
    theirs = importlib.import_module("transformers").AutoModelForCausalLM
    ours = harness.plait.from_pretrained(path, dtype=dtype)
    widened = sum(
        each.numel() * (1 if each.is_floating_point() else 2) for each in ours.parameters()
    )
    harness.require_memory(f"{path}, which transformers widens,", 3 * widened * dtype.itemsize // 2)
    return {"plait": ours, "transformers": theirs.from_pretrained(path, dtype=dtype)}


def generate(model: Any, ids: Any, prompt: int) -> tuple[float, list[float], Any]:
    """The prompt's seconds, each later token's, and the prompt's last logits."""
    start = time.perf_counter()
    first = result = model(ids[:, :prompt], use_cache=True, logits_to_keep=1)
    prefill, steps = time.perf_counter() - start, []
    cache_name = "cache" if "cache" in first else "past_key_values"  # it was renamed
    for position in range(prompt, ids.shape[1]):
        start = time.perf_counter()
        result = model(
            ids[:, position : position + 1], use_cache=True, **{cache_name: result[cache_name]}
        )
        steps.append(time.perf_counter() - start)
    return prefill, steps, first.logits.double()


def random_ids(torch: Any, model: Any, prompt: int) -> Any:
    words, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    return torch.randint(words, (1, prompt + DECODED_TOKENS), generator=generator)


def medians(runs: list[Any]) -> dict[str, float | None]:
    """Of the times from `generate`, but for the first run's, which only warms up."""
    return {
        "prefill_seconds": statistics.median(run[0] for run in runs[1:]),
        "decode_seconds": statistics.median(step for run in runs[1:] for step in run[1]),
    }


def _measure(harness: Harness, path: str, label: str, dtype: str, prompt: int) -> Row:
    torch = harness.torch
    models = _load(harness, path, harness.torch_dtype(dtype))
    ids = random_ids(torch, models["plait"], prompt)
    runs: dict[str, list[Any]] = {name: [] for name in models}
    with torch.inference_mode():
        deadline = time.monotonic() + PATIENCE_SECONDS
        for done in with_progress(range(1 + ROUNDS), "model"):  # the first warms up
            if done > 1 and time.monotonic() > deadline:
                break
            for name, model in models.items():
                runs[name].append(generate(model, ids, prompt))
    row: Row = {"model": label, "dtype": dtype, "prompt": prompt}
    for name, model in models.items():
        weight_bytes = sum(each.nbytes for each in model.parameters())
        row[name] = {**medians(runs[name]), "weight_bytes": weight_bytes}
    ours, theirs = (run[0][2] for run in runs.values())
    return row | {"logits_difference": float((ours - theirs).norm() / theirs.norm())}


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    label, dtypes = options.model or DEFAULT_MODEL, options.dtype or ["bf16"]
    with model_path(options) as path:
        return [_measure(harness, path, label, dtype, options.prompt) for dtype in dtypes]


def show(rows: list[Row]) -> None:
    for row in rows:
        ours, theirs = row["plait"], row["transformers"]
        print(f"\n{row['model']}, {row['dtype']}\n")
        figures = [
            (f"a prompt of {row['prompt']}", "prefill_seconds", format_time),
            ("each later token", "decode_seconds", format_time),
            ("weights", "weight_bytes", lambda count: f"{count / 1e6:.0f} MB"),
        ]
        print_table(
            {
                "": label,
                "Plait": as_text(ours[key]),
                "transformers": as_text(theirs[key]),
                "gain": format_ratio(theirs[key], ours[key]),
            }
            for label, key, as_text in figures
        )
        print(f"\nThe logits differ by {row['logits_difference']:.1e} of their size.")
