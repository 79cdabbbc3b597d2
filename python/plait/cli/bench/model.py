"""`plait bench model`: a whole model from `from_pretrained`, beside transformers' own load."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from plait.cli.bench.harness import Harness, Row, format_ratio
from plait.cli.options import positive
from plait.cli.output import format_time, print_table, with_progress

ROUNDS = 5
# On some CPUs torch's 16-bit matmul is a plain loop. After this long, no more rounds are begun.
PATIENCE_SECONDS = 90
DECODED_TOKENS = 16
DEFAULT_MODEL = "DeepSeek-V4, 2 layers, 16 experts"


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--model", help="a folder or a hub name (default: two random layers of DeepSeek-V4)"
    )
    group.add_argument(
        "--prompt", type=positive(int, 1 << 20), default=512, help="tokens (default: 512)"
    )


def write_default(folder: Path) -> str:
    importlib.import_module("torch").manual_seed(0)
    importlib.import_module("plait.cli.bench.checkpoint").write(folder)
    return str(folder)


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


def _measure(harness: Harness, path: str, label: str, dtype: str, prompt: int) -> Row:
    torch = harness.torch
    models = _load(harness, path, harness.torch_dtype(dtype))
    words = models["plait"].config.get_text_config().vocab_size
    ids = torch.randint(
        words, (1, prompt + DECODED_TOKENS), generator=torch.Generator().manual_seed(0)
    )
    runs: dict[str, list[Any]] = {name: [] for name in models}
    with torch.inference_mode():
        deadline = time.monotonic() + PATIENCE_SECONDS
        for done in with_progress(range(1 + ROUNDS), "model"):  # the first warms up
            if done > 1 and time.monotonic() > deadline:
                break
            for name, model in models.items():
                runs[name].append(generate(model, ids, prompt))
    row: Row = {"model": label, "dtype": dtype, "prompt": prompt}
    for name, (_, *timed) in runs.items():
        row[name] = {
            "prefill_seconds": statistics.median(run[0] for run in timed),
            "decode_seconds": statistics.median(step for run in timed for step in run[1]),
            "weight_bytes": sum(each.nbytes for each in models[name].parameters()),
        }
    ours, theirs = (run[0][2] for run in runs.values())
    return row | {"logits_difference": float((ours - theirs).norm() / theirs.norm())}


def measure(harness: Harness, options: argparse.Namespace) -> list[Row]:
    if (
        harness.torch is None
        or harness.device != "cpu"
        or not importlib.util.find_spec("transformers")
    ):
        raise ValueError("the model suite runs on the CPU, and needs torch and transformers")
    importlib.import_module("transformers").logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        path, label = options.model or write_default(Path(folder)), options.model or DEFAULT_MODEL
        return [
            _measure(harness, path, label, dtype, options.prompt)
            for dtype in options.dtype or ["bf16"]
        ]


def show(rows: list[Row]) -> None:
    for row in rows:
        ours, theirs = row["plait"], row["transformers"]
        print(f"\n{row['model']}, {row['dtype']}\n")
        lines = [
            (
                label,
                format_time(ours[key]),
                format_time(theirs[key]),
                format_ratio(theirs[key], ours[key]),
            )
            for label, key in [
                (f"a prompt of {row['prompt']}", "prefill_seconds"),
                ("each later token", "decode_seconds"),
            ]
        ]
        sizes = [each["weight_bytes"] for each in (ours, theirs)]
        lines.append(
            (
                "weights",
                f"{sizes[0] / 1e6:.0f} MB",
                f"{sizes[1] / 1e6:.0f} MB",
                format_ratio(sizes[1], sizes[0]),
            )
        )
        print_table(["", "Plait", "transformers", "gain"], lines)
        print(f"\nThe logits differ by {row['logits_difference']:.1e} of their size.")
