"""Starts real processes as ranks, in each of the ways that users do."""

import datetime
import functools
import multiprocessing.connection
import os
import pickle
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import plait
import pytest
from commands import run

HERE = Path(__file__).parent

needs_mpi = pytest.mark.skipif(not shutil.which("mpiexec"), reason="there is no mpiexec")
# Open MPI 4 and 5 name these differently.
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def mpiexec(ranks, *arguments):
    return run("mpiexec", "-n", ranks, sys.executable, *arguments, **MPI_SETTINGS)


def torchrun(ranks, *arguments):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1")
    return run(*launcher, f"--master-port={free_port()}", f"--nproc-per-node={ranks}", *arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def by_hand(script, prefixes, address="127.0.0.1", **environment):
    """Ranks of torch.distributed that no launcher ends. Returns what each one printed."""
    common = {
        "WORLD_SIZE": str(len(prefixes)),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(free_port()),
    }
    ranks = [
        subprocess.Popen(
            [*prefix, sys.executable, *map(str, script)],
            env=os.environ | common | environment | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, prefix in enumerate(prefixes)
    ]
    try:
        return [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def forked(functions, limit=60):
    """Each function's result, or its exception, or None if its process died."""

    def report(function, pipe):
        try:
            pipe.send(function())
        except BaseException as error:
            pipe.send(error)

    context, started = multiprocessing.get_context("fork"), []
    try:
        for function in functions:
            ours, theirs = context.Pipe(duplex=False)
            started.append((context.Process(target=report, args=(function, theirs)), ours))
            started[-1][0].start()
            theirs.close()
        results = []
        for process, pipe in started:
            assert multiprocessing.connection.wait([pipe], limit), "a rank hangs"
            try:
                results.append(pipe.recv())
            except EOFError:
                results.append(None)
            process.join(1)
        return results
    finally:
        for process, _ in started:
            process.kill()
            process.join()


def local_ranks(size, function, timeout=30):
    name = secrets.token_hex(8)

    def join(rank):
        return lambda: function(plait.Group.from_name(name, rank, size, timeout))

    return forked([join(rank) for rank in range(size)])


def torch_ranks(size, function, *backends, timeout=60, prepare=None):
    """Runs function(rank) under each back end in turn. Returns each rank's list of results."""
    import plait.torch  # noqa: F401
    import torch

    def run_under(backend, rank, store):
        limit = datetime.timedelta(seconds=timeout)
        torch.distributed.init_process_group(backend, store, limit, size, rank)
        torch.manual_seed(0)
        result = function(rank)
        torch.distributed.destroy_process_group()
        return result

    def start(rank, folder):
        torch.set_num_threads(1)  # the parent's threads are not here
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
        try:
            if prepare is not None:
                prepare(rank)
            # A pickled tensor would be a handle to memory that ends with this process.
            return pickle.dumps(
                [run_under(each, rank, f"file://{folder}/{each}") for each in backends]
            )
        except Exception:
            return traceback.format_exc()

    with tempfile.TemporaryDirectory() as folder:
        results = forked([functools.partial(start, rank, folder) for rank in range(size)], 180)
    failures = [each for each in results if not isinstance(each, bytes | None)]
    assert not failures, "\n".join(map(str, failures))
    return [each and pickle.loads(each) for each in results]
