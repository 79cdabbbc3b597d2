"""Time the kernels against this machine's limits, and beside PyTorch where it is installed."""

from __future__ import annotations

import argparse

from plait.cli.array_files import DTYPES
from plait.cli.bench import comm, cores, linear, matmul, mhc, model, roofline, split, static, tuner
from plait.cli.bench.gpu import GpuHarness
from plait.cli.bench.harness import Harness
from plait.cli.info import add_device_flag, describe_machine, name_machine
from plait.cli.options import add_threads_flag, positive
from plait.cli.output import add_json_flag, print_json
from plait.cli.plots import add_plot_flag

_DEFAULT_SUITES = {"mhc": mhc, "static": static, "matmul": matmul}
_SUITES = {**_DEFAULT_SUITES, "linear": linear, "model": model, "cores": cores}
_RANKED_SUITES = {"comm": comm, "split": split, "tune": tuner}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite", nargs="?", choices=[*_SUITES, *_RANKED_SUITES], help="default: the first three"
    )
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, help="default: the suite's own")
    add_threads_flag(parser)
    parser.add_argument(
        "--seconds",
        type=positive(float, 3600),
        help="for each figure (default: 0.5; for matmul, 0.15)",
    )
    parser.add_argument("--no-torch", action="store_true", help="time plait on NumPy, alone")
    add_device_flag(parser)
    add_plot_flag(parser, "a roofline; for comm, bandwidth by size")
    add_json_flag(parser)
    for name, suite in {**_SUITES, "comm": comm}.items():
        suite.add_arguments(parser.add_argument_group(name))


def harness_for(device: str, threads: int | None, seconds: float, *, with_torch: bool) -> Harness:
    return (GpuHarness if device == "cuda" else Harness)(threads, seconds, with_torch=with_torch)


def run(options: argparse.Namespace) -> int:
    options.seconds = options.seconds or (0.15 if options.suite == "matmul" else 0.5)
    if options.plot and options.suite not in (None, *_DEFAULT_SUITES, "comm", "tune"):
        raise ValueError(f"--plot was given, but the {options.suite} suite has no plot")
    if options.suite in _RANKED_SUITES:
        return int(_RANKED_SUITES[options.suite].run(options))
    harness = harness_for(
        options.device, options.threads, options.seconds, with_torch=not options.no_torch
    )
    report = {
        **describe_machine(),
        "device": options.device,
        "torch": harness.torch_version,
        "limits": harness.limits,
    }
    if not options.json:
        print(harness.describe(report))
        print(f"beside torch {harness.torch_version}" if harness.torch else "without PyTorch")
    for name in [options.suite] if options.suite else _DEFAULT_SUITES:
        report[name] = _SUITES[name].measure(harness, options)
        if not options.json:
            _SUITES[name].show(report[name])
    if options.plot:
        suites = {name: report[name] for name in _DEFAULT_SUITES if name in report}
        roofline.plot(options.plot, suites, report["limits"], name_machine(options.device))
    if options.json:
        print_json(report)
    return 0
