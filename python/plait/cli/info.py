"""Show the CPU, the kernels chosen for it, and the threads."""

from __future__ import annotations

import argparse
from typing import Any

import plait
from plait import _core
from plait.cli.output import add_json_flag, print_json


def describe_machine() -> dict[str, Any]:
    cpu = _core.cpu_info()
    return {
        "version": plait.__version__,
        "cpu": cpu["model"],
        "features": cpu["features"],
        "levels": cpu["levels"],
        "isa": cpu["isa"],
        "threads": plait.get_num_threads(),
        "gpus": [],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    machine = describe_machine()
    if options.json:
        print_json(machine)
        return 0
    print(f"Plait     {machine['version']}")
    print(f"CPU       {machine['cpu']}")
    print(f"features  {' '.join(machine['features']) or 'none that Plait uses'}")
    print(f"kernels   {machine['isa']} (this CPU can run: {', '.join(machine['levels'])})")
    print(f"threads   {machine['threads']}")
    print("GPUs      none: this build runs on the CPU only")
    return 0
