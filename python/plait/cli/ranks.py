"""Runs a command on several ranks: those of mpiexec or torchrun, or else local ones."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import secrets
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import wait

from plait import Group
from plait.cli.output import FAILURES

Work = Callable[[Group, argparse.Namespace], None]


def launcher() -> str | None:
    """Which of "mpi" and "torch" started this process, if either did."""
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return "torch"
    return "mpi" if {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"} & os.environ.keys() else None


def add_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--ranks", type=int, help="start this many here (default: 2, or the launcher's)"
    )
    parser.add_argument(
        "--link", choices=["auto", "engine"], default="auto", help="engine: share no memory"
    )


def run(work: Work, options: argparse.Namespace) -> int:
    if launcher() is None:
        return _start_local_ranks(work, options)
    if launcher() == "mpi":
        group = Group.from_mpi(importlib.import_module("mpi4py.MPI").COMM_WORLD, link=options.link)
    else:
        importlib.import_module("torch.distributed").init_process_group("gloo")
        group = Group.from_torch(link=options.link)
    with group:
        if options.ranks not in (None, group.size):
            raise ValueError(f"--ranks is {options.ranks}, but the launcher started {group.size}")
        work(group, options)
    return 0


def _start_local_ranks(work: Work, options: argparse.Namespace) -> int:
    size = 2 if options.ranks is None else options.ranks
    if not 1 <= size <= 1024:
        raise ValueError(f"--ranks is {size}; expected 1 to 1024")
    if options.link == "engine":
        raise ValueError("--link is engine, which needs mpiexec or torchrun")
    name, spawn = secrets.token_hex(16), multiprocessing.get_context("spawn")
    ranks = [
        spawn.Process(target=_local_rank, args=(work, options, name, rank, size), daemon=True)
        for rank in range(size)
    ]
    try:
        for process in ranks:
            process.start()
        running = list(ranks)
        while running and not any(process.exitcode for process in ranks):
            wait([process.sentinel for process in running])
            running = [process for process in running if process.is_alive()]
        for rank, process in enumerate(ranks):
            if (process.exitcode or 0) < 0:
                raise RuntimeError(f"rank {rank} was ended by signal {-(process.exitcode or 0)}")
        return 1 if any(process.exitcode for process in ranks) else 0
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()


def _local_rank(work: Work, options: argparse.Namespace, name: str, rank: int, size: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    cores = sorted(os.sched_getaffinity(0))
    each = len(cores) // size
    os.sched_setaffinity(0, cores[rank * each : (rank + 1) * each] or [cores[rank % len(cores)]])
    try:
        with Group.from_name(name, rank, size) as group:
            work(group, options)
    except FAILURES as error:
        sys.exit(f"plait: rank {rank}: {error}")
