"""Time the kernels against this machine's limits, and beside PyTorch where it is installed."""

from __future__ import annotations

import argparse

from plait.cli.array_files import DTYPES
from plait.cli.bench import comm, matmul, mhc, static
from plait.cli.bench.gpu import GpuHarness
from plait.cli.bench.harness import Harness, positive
from plait.cli.info import add_device_flag, describe_machine
from plait.cli.output import add_json_flag, print_json

_SUITES = {"mhc": mhc, "static": static, "matmul": matmul}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite", nargs="?", choices=[*_SUITES, "comm"], help="default: all but comm"
    )
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, help="default: the suite's own")
    parser.add_argument("--threads", type=positive(int, 1024), help="default: all usable cores")
    parser.add_argument(
        "--seconds", type=positive(float, 3600), default=0.5, help="for each figure (default: 0.5)"
    )
    parser.add_argument("--no-torch", action="store_true", help="time plait on NumPy, alone")
    add_device_flag(parser)
    add_json_flag(parser)
    for name, suite in {**_SUITES, "comm": comm}.items():
        suite.add_arguments(parser.add_argument_group(name))


def run(options: argparse.Namespace) -> int:
    if options.suite == "comm":
        return comm.run(options)
    kind = GpuHarness if options.device == "cuda" else Harness
    harness = kind(options.threads, options.seconds, with_torch=not options.no_torch)
    report = {
        **describe_machine(),
        "device": options.device,
        "torch": harness.torch_version,
        "limits": harness.limits,
    }
    if not options.json:
        print(harness.describe(report))
        print(f"beside torch {harness.torch_version}" if harness.torch else "without PyTorch")
    for name in [options.suite] if options.suite else _SUITES:
        report[name] = _SUITES[name].measure(harness, options)
        if not options.json:
            _SUITES[name].show(report[name])
    if options.json:
        print_json(report)
    return 0
