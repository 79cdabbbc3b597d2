"""Runs a command on several ranks: those of mpiexec or torchrun, or else local ones."""

import argparse
import functools
import importlib
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any

import numpy as np
from rich.console import Console

import plait
from plait import Group
from plait._extras import import_extra
from plait._group import Link
from plait.cli.output import FAILURES

Work = Callable[[Group, argparse.Namespace], None]


def launcher() -> str | None:
    """Which of "mpi" and "torch" started this process, if either did."""
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return "torch"
    return "mpi" if {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"} & os.environ.keys() else None


def add_arguments(parser: argparse._ActionsContainer, default: str = "2") -> None:
    parser.add_argument(
        "--ranks", type=int, help=f"start this many here (default: the launcher's, or {default})"
    )
    parser.add_argument(
        "--link", choices=["auto", "engine"], default="auto", help="engine: share no memory"
    )


def connect_gloo(group: Group) -> Any:
    """Returns torch.distributed, with these ranks as its world."""
    distributed = importlib.import_module("torch.distributed")
    if distributed.is_initialized():
        return distributed

    def first_ranks(*values: int) -> Any:
        return plait.all_gather(np.array([values], np.float32), group)[0]

    name = socket.gethostname()
    first = bytes(first_ranks(*name.encode().ljust(255)).astype(np.uint8)).decode().rstrip()
    address = os.environ.get("MASTER_ADDR", "localhost" if first == name else first)
    store = None
    if group.rank == 0:
        store = distributed.TCPStore(address, 0, group.size, True, wait_for_workers=False)
    port = int(first_ranks(store.port if store else 0)[0])
    store = store or distributed.TCPStore(address, port, group.size)
    return _start_gloo(store=store, rank=group.rank, world_size=group.size)


def quietly(connect: Callable[..., Any], **arguments: Any) -> Any:
    """Some versions of Gloo greet on standard output, which is the report's."""
    report = os.dup(1)
    os.dup2(2, 1)
    try:
        return connect(**arguments)
    finally:
        os.dup2(report, 1)
        os.close(report)


def _start_gloo(**arguments: Any) -> Any:
    distributed = importlib.import_module("torch.distributed")
    quietly(distributed.init_process_group, backend="gloo", **arguments)
    return distributed


def join_launched(ranks: int | None, link: Link = "auto") -> Group:
    if launcher() == "mpi":
        group = Group.from_mpi(import_extra("mpi4py.MPI", "mpi", "mpiexec").COMM_WORLD, link=link)
    else:
        _start_gloo()
        group = Group.from_torch(link=link)
    if ranks not in (None, group.size):
        raise ValueError(f"--ranks is {ranks}, but the launcher started {group.size}")
    return group


def run(work: Work, options: argparse.Namespace, default_ranks: int = 2) -> None:
    if launcher() is None:
        size = default_ranks if options.ranks is None else options.ranks
        return _start_local_ranks(work, options, size)
    with join_launched(options.ranks, options.link) as group:
        _run_on(group, work, options)


def _run_on(group: Group, work: Work, options: argparse.Namespace) -> None:
    plait.set_num_threads(options.threads or plait.get_num_threads())
    work(group, options)


def _start_local_ranks(work: Work, options: argparse.Namespace, size: int) -> None:
    if not 1 <= size <= 1024:
        raise ValueError(f"--ranks is {size}; expected 1 to 1024")
    if options.link == "engine":
        raise ValueError("--link is engine, which needs mpiexec or torchrun")
    name, spawn = secrets.token_hex(16), multiprocessing.get_context("spawn")
    failures, report = spawn.Pipe(duplex=False)
    start = functools.partial(spawn.Process, target=_local_rank, daemon=True)
    ranks = [start(args=(work, options, (name, rank, size), report)) for rank in range(size)]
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
        if failures.poll():  # the first is the cause of any others
            raise RuntimeError(failures.recv())
        if any(process.exitcode for process in ranks):
            raise RuntimeError("a rank has failed, with the traceback above")
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
        Console(stderr=True).show_cursor()  # which a killed rank's progress bar leaves hidden


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _local_rank(
    work: Work, options: argparse.Namespace, place: tuple[str, int, int], report: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _, rank, size = place
    cores = sorted(os.sched_getaffinity(0))
    each = len(cores) // size
    os.sched_setaffinity(0, cores[rank * each : (rank + 1) * each] or [cores[rank % len(cores)]])
    with ExitStack() as stack:
        try:
            _run_on(stack.enter_context(Group.from_name(*place)), work, options)
        except FAILURES as error:
            report.send(str(error)[:2000])  # before the others can see that this rank has gone
            sys.exit(1)
