"""Run every operator's edge cases against the float64 reference, on this machine."""

import argparse
import importlib
import math
from collections import defaultdict

from plait import _core
from plait.cli.info import kernels_of
from plait.cli.options import add_device_flag
from plait.cli.output import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_flag(parser, "where to run", "npu")


def run(options: argparse.Namespace) -> int:
    if options.device == "npu":
        isa, results = "ascend", importlib.import_module("plait.torch.ascend").check()
    else:
        isa, results = kernels_of(options.device), _core.run_checks(options.device == "cuda")
    failures = [(subject, case, error) for subject, case, error in results if error > 1]
    if options.json:
        cases = [
            {
                "subject": subject,
                "case": case,
                "passed": error <= 1,
                "share_of_tolerance": error if math.isfinite(error) else None,
            }
            for subject, case, error in results
        ]
        print_json({"device": options.device, "isa": isa, "failed": len(failures), "cases": cases})
        return 1 if failures else 0

    errors: dict[str, list[float]] = defaultdict(list)
    for subject, _, error in results:
        errors[subject].append(error)
    worst = {name: f"{max(each):.3f}" if max(each) else "exact" for name, each in errors.items()}
    print_table(
        {"": name, "cases": len(errors[name]), "worst error / tolerance": worst[name]}
        for name in errors
    )
    for subject, case, error in failures:
        print(f"FAILED {subject}, {case}: {error:.3g} times the tolerance")
    if isa == "portable":
        print("portable has bits of its own, so its results were not compared with other CPUs'.")
    print(f"{isa}: {len(results) - len(failures)} passed, {len(failures)} failed")
    return 1 if failures else 0
