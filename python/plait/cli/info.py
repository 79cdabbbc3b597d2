"""Show the CPU, the kernels chosen for it, the threads, the GPUs and the tuning file."""

import argparse
from typing import Any

import plait
from plait import _core
from plait.cli.options import add_device_flag
from plait.cli.output import print_json


def kernels_of(device: str) -> str:
    """The instruction-set level, or the first GPU's architecture. Raises if there is no GPU."""
    if device == "cpu":
        return _core.cpu_info()["isa"]
    cuda = _core.cuda_info()
    if not cuda["gpus"]:
        raise ValueError(f"--device is cuda, but {cuda['problem']}")
    return cuda["gpus"][0]["architecture"]


def device_of(kind: str, rank: int) -> str:
    """Ranks take the GPUs in turn."""
    return kind if kind == "cpu" else f"cuda:{rank % len(_core.cuda_info()['gpus'])}"


def name_machine(device: str, group: plait.Group | None = None) -> str:
    model = (_core.cpu_info() if device == "cpu" else _core.cuda_info()["gpus"][0])["model"]
    threads = f", threads: {plait.get_num_threads()}" if device == "cpu" else ""
    ranks = f"; ranks: {group.size}, hosts: {group.hosts}" if group else ""
    return f"{model}, {kernels_of(device)}{threads}{ranks}"


def describe_machine(group: plait.Group | None = None) -> dict[str, Any]:
    cpu, cuda = _core.cpu_info(), _core.cuda_info()
    return {
        "version": plait.__version__,
        "cpu": cpu["model"],
        "features": cpu["features"],
        "levels": cpu["levels"],
        "isa": cpu["isa"],
        "threads": plait.get_num_threads(),
        "cuda_architectures": cuda["architectures"],
        "gpus": cuda["gpus"],
        "tuning": plait.tuning_info()._asdict(),
        **({"ranks": group.size, "hosts": group.hosts} if group else {}),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_flag(parser, "fail unless this device can be used")


def run(options: argparse.Namespace) -> None:
    machine = describe_machine()
    if options.json:
        print_json(machine)
        return
    print(f"Plait     {machine['version']}")
    print(f"CPU       {machine['cpu']}")
    print(f"features  {' '.join(machine['features']) or 'none that Plait uses'}")
    print(f"kernels   {machine['isa']} (this CPU can run: {', '.join(machine['levels'])})")
    print(f"threads   {machine['threads']}")
    if built := machine["cuda_architectures"]:
        print(f"CUDA      built for {', '.join(built)}; these kernels have not yet run on a GPU")
    for index, gpu in enumerate(machine["gpus"]):
        print(
            f"cuda:{index:<4} {gpu['model']}, {gpu['architecture']}, "
            f"{gpu['multiprocessors']} multiprocessors, {gpu['memory_bytes'] / 1e9:.0f} GB"
        )
    if not machine["gpus"]:
        print(f"GPUs      none: {_core.cuda_info()['problem']}")
    tuning = machine["tuning"]
    print(f"tuning    {tuning['path'] or 'no file'}, entries for this machine: {tuning['entries']}")
    if tuning["problem"]:
        print(f"          {tuning['problem']}")
