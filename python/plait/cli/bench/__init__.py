"""Time the kernels against this machine's limits, and beside PyTorch where it is installed."""

import argparse
from collections.abc import Callable

from plait.cli.array_files import DTYPES
from plait.cli.bench import comm, cores, linear, matmul, mhc, model, roofline, split, static, tuner
from plait.cli.bench.gpu import GpuHarness
from plait.cli.bench.harness import Harness
from plait.cli.info import describe_machine, name_machine
from plait.cli.options import add_timing_flags, positive
from plait.cli.output import print_json

_DEFAULT_SUITES = {"mhc": mhc, "static": static, "matmul": matmul}
_SUITES = {**_DEFAULT_SUITES, "linear": linear, "model": model, "cores": cores}
_RANKED_SUITES = {"comm": comm, "split": split, "tune": tuner}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite", nargs="?", choices=[*_SUITES, *_RANKED_SUITES], help="default: the first three"
    )
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, help="default: the suite's own")
    parser.add_argument(
        "--seconds",
        type=positive(float, 3600),
        help="for each figure (default: 0.5; for matmul, 0.15)",
    )
    parser.add_argument("--no-torch", action="store_true", help="time plait on NumPy, alone")
    add_timing_flags(parser, plot="a roofline; for comm, bandwidth by size")
    _add_sizes(parser.add_argument_group("sizes").add_argument)
    comm.add_arguments(parser.add_argument_group("comm"))


def _add_sizes(add: Callable[..., object]) -> None:
    """Several suites read some of these, so the help of each says which."""
    size = positive(int, 1 << 24)
    add("--tokens", nargs="+", type=size, help="for mhc (default: 1 to 2048, on cuda to 8192)")
    add("--dim", nargs="+", type=size, default=[4096, 7168], help="for mhc and cores")
    add("--streams", type=positive(int, 16), default=4, help="for mhc")
    for flag, axes, most, suites in (
        ("--shape", ("B", "S", "D", "N"), 1 << 31, "static"),
        ("--mnk", ("M", "N", "K"), 1 << 30, "matmul and comm"),
    ):
        size, use = positive(int, most), f"for {suites}; may be repeated"
        add(flag, nargs=len(axes), action="append", type=size, metavar=axes, help=use)
    add("--rows", nargs="+", type=positive(int, 1 << 16), default=[1, 16, 512], help="for linear")
    add(
        "--model",
        help="for model, split and cores: a folder or hub name (default: a small DeepSeek-V4)",
    )
    add("--prompt", type=positive(int, 1 << 20), default=512, help="its tokens (default: 512)")
    add("--gguf", metavar="FILE", help="for model: the same model, to time in llama.cpp too")
    add("--beside", nargs="+", choices=model.PEERS, default=[], help="for model: time these too")
    add("--workers", type=positive(int, 1024), default=64, help="for cores (default: 64)")


def harness_for(options: argparse.Namespace) -> Harness:
    return GpuHarness(options) if options.device == "cuda" else Harness(options)


def run(options: argparse.Namespace) -> None:
    options.seconds = options.seconds or (0.15 if options.suite == "matmul" else 0.5)
    if options.plot and options.suite not in (None, *_DEFAULT_SUITES, "comm", "tune"):
        raise ValueError(f"--plot was given, but the {options.suite} suite has no plot")
    if options.suite in _RANKED_SUITES:
        _RANKED_SUITES[options.suite].run(options)
        return
    options.no_torch |= options.suite == "model" and not options.beside
    harness = harness_for(options)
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
