"""`plait bench split`: a model of `plait.torch` on several ranks, beside one process.

An unquantised model is also run by transformers, with its MLPs under DTensor, on both back ends.
"""

import argparse
import importlib
import importlib.util
import os
import statistics
from collections.abc import Callable
from typing import Any

from plait import Group
from plait.cli import ranks
from plait.cli.bench import model as whole
from plait.cli.bench.contenders import of_transformers, time_steps
from plait.cli.bench.ranks import RankHarness
from plait.cli.info import describe_machine, name_machine
from plait.cli.output import format_time, print_json, print_table

ROUNDS = 7
_SHORT_PROMPT = 16  # for transformers, of which only decoding is compared

Run = Callable[[], Any]  # returns what `time_steps` does, or None on a rank that takes no part


def run(options: argparse.Namespace) -> None:
    if options.no_torch or not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ValueError("the split suite needs torch and transformers")
    options.cores = os.sched_getaffinity(0)
    with whole.model_path(options) as options.path:
        ranks.run(_measure, options)


def _in_one_process(harness: RankHarness, options: argparse.Namespace, ids: Any, model: Any) -> Run:
    """The first rank borrows the others' cores, while they sleep."""
    if model is None:
        return lambda: None
    torch = harness.torch
    own, threads = os.sched_getaffinity(0), torch.get_num_threads()

    def use(cores: set[int], count: int) -> None:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)
        torch.set_num_threads(count)

    def run() -> Any:
        use(options.cores, threads * harness.group.host_ranks)
        result = time_steps(of_transformers(model)(ids))
        use(own, threads)
        return result

    return run


def _under_dtensor(harness: RankHarness, path: str, backend: str, ids: Any, dtype: Any) -> Run:
    parallel = importlib.import_module("torch.distributed.tensor.parallel")
    group = harness.on_plait if backend == "plait" else harness.gloo.group.WORLD
    # DTensor's caches would take two meshes of one name for the same, whatever their back ends.
    mesh = harness.gloo.DeviceMesh.from_group(group, "cpu", mesh_dim_names=(backend,))
    model = importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(
        path, dtype=dtype
    )
    plan = dict.fromkeys(("gate_proj", "up_proj"), parallel.ColwiseParallel())
    for layer in model.model.layers:
        parallel.parallelize_module(
            layer.mlp, mesh, plan | {"down_proj": parallel.RowwiseParallel()}, src_data_rank=None
        )
    return lambda: time_steps(of_transformers(model)(ids[:_SHORT_PROMPT]))


def _medians(runs: list[Any]) -> dict[str, float | None]:
    """Leaves out the first run, which only warms up."""
    return {
        "prefill_seconds": statistics.median(run[0] for run in runs[1:]),
        "decode_seconds": statistics.median(step for run in runs[1:] for step in run[1]),
    }


def _measure(group: Group, options: argparse.Namespace) -> None:
    harness = RankHarness(group, options)
    torch, dtype = harness.torch, harness.torch_dtype((options.dtype or ["bf16"])[0])
    importlib.import_module("transformers").logging.disable_progress_bar()
    model = harness.plait.from_pretrained(options.path, dtype=dtype, group=group)
    alone = harness.plait.from_pretrained(options.path, dtype=dtype) if group.rank == 0 else None
    ids = whole.random_prompt(model.config.get_text_config().vocab_size, options.prompt)
    logits = next(of_transformers(model)(ids))
    contenders = {
        "split": lambda: time_steps(of_transformers(model)(ids)),
        "one process": _in_one_process(harness, options, ids, alone),
    }
    has_plain_mlps = all(hasattr(layer.mlp, "gate_proj") for layer in model.model.layers)
    if (
        has_plain_mlps
        and not hasattr(model.config, "quantization_config")
        and options.prompt >= _SHORT_PROMPT
    ):
        for backend in ("plait", "gloo"):
            contenders[f"DTensor on {backend}"] = _under_dtensor(
                harness, options.path, backend, ids, dtype
            )
    runs: dict[str, list[Any]] = {name: [] for name in contenders}
    with torch.no_grad():
        for _ in range(1 + ROUNDS):  # the first warms up
            for name, contender in contenders.items():
                runs[name].append(contender())
                harness.gather(0)  # the others wait while one process runs
    harness.gloo.destroy_process_group()
    if group.rank > 0:
        return
    report = {
        "model": options.model or whole.DEFAULT_MODEL,
        "prompt": options.prompt,
        "same_bits": torch.equal(logits, next(of_transformers(alone)(ids))),
        "weight_bytes": sum(each.nbytes for each in model.parameters()),
        "runs": {
            name: _medians(each) | ({"prefill_seconds": None} if "DTensor" in name else {})
            for name, each in runs.items()
        },
    }
    if options.json:
        print_json({**describe_machine(group), "split": report})
        return
    print(name_machine("cpu", group))
    show(report)


def show(report: dict[str, Any]) -> None:
    print(f"\n{report['model']}\n")
    steps = {
        "prefill_seconds": f"a prompt of {report['prompt']}",
        "decode_seconds": "each later token",
    }
    print_table(
        {"": name, **{step: format_time(times[key]) for key, step in steps.items()}}
        for name, times in report["runs"].items()
    )
    megabytes = report["weight_bytes"] / 1e6
    verdict = "the same bits as" if report["same_bits"] else "other bits than"
    print(f"\nA rank holds {megabytes:.0f} MB. Its logits have {verdict} one process's.")
