"""Ranks in network namespaces: the bits are one host's, and a byte crosses the link once."""

import ctypes
import os
import re
from pathlib import Path

import numpy as np
import plait
import plait.torch as pt
import pytest
import torch
from launching import HERE, by_hand, local_ranks, mpiexec, needs_mpi, torch_ranks, torchrun
from models import decode, smollm2
from operators import check_shape
from support import assert_same_bits
from test_any_number_of_ranks import write_model

pytestmark = pytest.mark.slow

EXAMPLE = HERE.parents[2] / "examples" / "tensor_parallel.py"
BYTES = 4 << 20


def on_hosts(two_hosts, hosts, job):
    """`hosts` has each rank's."""

    def move(rank):
        with open(f"/run/netns/{two_hosts[hosts[rank]][-1]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"

    return [each and each[0] for each in torch_ranks(len(hosts), job, "plait", prepare=move)]


def bytes_sent(group):
    """By this rank's host, so far."""
    plait.all_reduce(np.zeros(1, np.float32), group)
    line = re.search(r"wire:(.*)", Path("/proc/thread-self/net/dev").read_text())[1]
    plait.all_reduce(np.zeros(1, np.float32), group)
    return int(line.split()[8])


def check_some(group):
    cases = [(np.float16, None), (np.float32, plait.Plan(16, 100, 3))]
    return [check_shape(group, (37,), 288, 53, *case).tobytes() for case in cases]


@pytest.mark.parametrize(
    ("hosts", "shares"),
    [
        ([0] * 4 + [1] * 4, [1 / 2, 1 / 2, 1]),
        ([0, 1] * 4, [2, 2, 4]),  # these are no subtrees of the sum, so the exchange is flat
        ([0] * 4 + [1] * 2, None),
    ],
)
def test_bytes_on_the_link(two_hosts, hosts, shares):
    def job(rank):
        group, x = plait.Group.from_torch(), np.ones(BYTES // 4, np.float32)
        counts = [bytes_sent(group)]
        for call in (
            lambda: plait.reduce_scatter(x, group),
            lambda: plait.all_gather(x[group.share(len(x))], group, total_rows=len(x)),
            lambda: torch.distributed.all_reduce(torch.from_numpy(x)),
        ):
            call()
            counts.append(bytes_sent(group))
        assert group.hosts == 2
        assert (x == len(hosts)).all()
        return np.diff(counts) / BYTES, check_some(group) if hosts[1] == 0 else None

    sent, digest = on_hosts(two_hosts, hosts, job)[0]
    if shares is not None:
        np.testing.assert_allclose(sent, shares, rtol=0.05)
    if digest is not None:
        assert digest == local_ranks(len(hosts), check_some)[0]


def test_a_whole_model_keeps_its_bits(two_hosts, tmp_path):
    write_model("published", tmp_path)
    ids = torch.randint(3, 96, (1, 21))

    def job(rank):
        return decode(pt.from_pretrained(tmp_path, group=pt.Group.from_torch()), ids, 19)

    with torch.no_grad():
        expected = decode(pt.from_pretrained(tmp_path), ids, 19)
    for logits in on_hosts(two_hosts, [0, 0, 1, 1], job):
        assert_same_bits(logits, expected)


def test_a_death_on_another_host_reaches_every_rank(two_hosts):
    def job(rank):
        torch.distributed.barrier()
        if rank == 3:
            os._exit(0)
        with pytest.raises(RuntimeError, match=r"rank [23]"):
            torch.distributed.all_reduce(torch.ones(9))
        return "told"

    assert on_hosts(two_hosts, [0, 0, 1, 1], job) == ["told"] * 3 + [None]


def test_a_hosts_ranks_divide_its_cores():
    source = (
        "import plait, plait.torch, torch; torch.distributed.init_process_group('plait');"
        "print('threads', plait.get_num_threads(), torch.get_num_threads());"
        "torch.distributed.destroy_process_group()"
    )
    share = max(len(os.sched_getaffinity(0)) // 2, 1)
    for settings, expected in (
        ({}, share),
        ({"PLAIT_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}, 2),
    ):
        printed = by_hand(["-c", source], [[], []], **settings)
        assert all(f"threads {expected} {expected}" in each for each in printed), printed


def test_torchruns_default_of_one_thread_is_not_the_users_choice(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, types\n"
        "from plait.torch._distributed.cores import _follow\n"
        "for cores in (5, 3, 4):\n"
        "    _follow(types.SimpleNamespace(host_ranks=2, cores=cores))\n"
        "print(f'threads {torch.get_num_threads()}')"
    )
    assert "threads 3" in torchrun(2, tmp_path / "job.py")


@pytest.mark.parametrize("launcher", [torchrun, pytest.param(mpiexec, marks=needs_mpi)])
def test_the_example(launcher):
    assert "2 ranks gave the same bits" in launcher(2, EXAMPLE, "--model", smollm2())
