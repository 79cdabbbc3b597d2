"""The collectives give the same bits on every link, with real processes and real engines."""

import functools
import json
import os
import shlex
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plait
import pytest
from commands import run
from launching import HERE, MPI_SETTINGS, by_hand, local_ranks, mpiexec, needs_mpi, torchrun
from operators import check_operators, check_shape, normal, same_bits

pytestmark = pytest.mark.slow

SCRIPT = HERE / "operators.py"
EXAMPLES = HERE.parents[2] / "examples"


@functools.cache
def digest_for(size):
    digests = local_ranks(size, check_operators)
    assert digests == [str(digests[0])] * size
    return digests[0]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_on_one_host(size):
    assert len(digest_for(size)) == 64


@needs_mpi
@pytest.mark.parametrize(
    ("size", "links", "hosts"),
    [(1, "auto", 1), (3, "auto", 1), (3, "engine", 3), (8, "auto auto engine", 3)],
)
def test_under_mpi(size, links, hosts):
    assert (
        mpiexec(size, SCRIPT, "mpi", *links.split()) == f"hosts {hosts} digest {digest_for(size)}\n"
    )


def test_under_torchrun():
    assert f"hosts 2 digest {digest_for(3)}" in torchrun(3, SCRIPT, "torch", "auto", "engine")


def test_two_hosts_are_found_by_themselves(two_hosts):
    first, second = two_hosts
    printed = by_hand(
        [SCRIPT, "torch", "auto"], [first, second, first], "192.0.2.1", GLOO_SOCKET_IFNAME="wire"
    )
    assert f"hosts 2 digest {digest_for(3)}" in printed[0], printed


def test_shapes_beyond_the_buffers():
    def rank(group):
        check_shape(group, (2301,), 600, 40, np.float16, None)
        check_shape(group, (3,), 2, 600_000, np.float32, None)  # not even one row fits
        return "done"

    assert local_ranks(2, rank) == ["done"] * 2


def test_a_product_in_several_slices_and_with_uneven_strides():
    a, b = normal(0, (2, 130, 40), "f4")[:, 1:], normal(1, (40, 40_000), "f4")

    def rank(group):
        plait.set_num_threads(1)
        out = np.zeros((4, 130, 40_000), "f4")[:, 1:]
        plait.all_gather_matmul(a, b, group, bias=b[0], out=out)
        same_bits(out[2:], plait.matmul(a, b, b[0]))
        same_bits(plait.matmul_all_reduce(a, b, group), 2 * plait.matmul(a, b))
        return "done"

    assert local_ranks(2, rank) == ["done"] * 2


def test_no_value_of_the_data_is_special():
    values = np.array([-0.0, np.nan, np.inf, 0, 1e-45], np.float32)

    def rank(group):
        same_bits(plait.all_gather(values, group), np.tile(values, 2))
        same_bits(plait.all_reduce(values, group), values + values)
        return "done"

    assert local_ranks(2, rank) == ["done"] * 2


def test_two_groups_back_to_back_until_the_counters_wrap():
    name = f"second-{os.getpid()}"

    def rank(group):
        other = plait.Group.from_name(name, group.rank, group.size)
        for step in range(70_000):
            x = np.full(1 + step % 5, step + group.rank, np.float32)
            assert plait.all_reduce(x, group)[-1] == 2 * step + 1
            assert step % 7 or plait.all_gather(-x, other)[0] == -step
        return "done"

    assert local_ranks(2, rank) == ["done"] * 2


def test_a_product_may_have_its_own_k_or_n_on_each_rank():
    a, b = normal(0, (6, 7), "f4"), normal(1, (7, 5), "f4")

    def rank(group):
        k, n = group.share(7), group.share(5)
        np.testing.assert_allclose(plait.matmul_all_reduce(a[:, k], b[k], group), a @ b, atol=1e-5)
        same_bits(
            plait.all_gather_matmul(a[group.share(6)], b[:, n], group), plait.matmul(a, b[:, n])
        )
        return "done"

    assert local_ranks(2, rank) == ["done"] * 2


def test_autograd_compile_and_modules():
    assert "torch side passed" in torchrun(2, HERE / "torch_side.py")


def test_compiling_and_saving(tmp_path):
    assert "compiled side passed" in torchrun(2, HERE / "compiled.py", tmp_path)


def test_a_cached_graph_never_serves_another_rank_or_size():
    """Inductor's cache goes by a graph's text, so that text must differ."""
    source = """
        import sys, torch, plait.torch as pt
        group = pt.Group.from_name(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
        show = lambda graph, _: print(graph.code) or graph
        torch.compile(lambda x: pt.reduce_scatter(x, group), backend=show)(torch.ones(5))
    """
    command = (sys.executable, "-c", textwrap.dedent(source))
    places = [(f"one-{os.getpid()}", 0, 1), *((f"two-{os.getpid()}", rank, 2) for rank in (0, 1))]
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda place: run(*command, *place), places))) == 3


def test_the_route_between_hosts_gpus_gives_one_hosts_bits():
    assert "same bits" in torchrun(3, HERE / "between_hosts.py")


@needs_mpi
def test_from_c_under_mpi(tmp_path):
    flags = shlex.split(run(sys.executable, "-m", "plait", "config", "--cflags", "--libs"))
    run("mpicc", EXAMPLES / "all_reduce_mpi.c", *flags, "-o", tmp_path / "program")
    output = run("mpiexec", "-n", 3, tmp_path / "program", **MPI_SETTINGS)
    assert output == "3 ranks: c[0][0] = 24\n"


@needs_mpi
def test_the_seam_example():
    assert "within" in mpiexec(3, EXAMPLES / "mhc_seam.py")


BENCH = "-m plait bench comm -b 8 -e 64k -f 64 --mnk 6 40 32 --seconds 0.005 --json"


@pytest.mark.parametrize("launcher", ["local", pytest.param("mpi", marks=needs_mpi)])
def test_bench(launcher):
    if launcher == "local":
        report = json.loads(run(sys.executable, *BENCH.split(), "--ranks=3", "--no-torch"))
    else:
        report = json.loads(mpiexec(2, *BENCH.split()))
        assert all(row["gloo_seconds"] and row["mpi_seconds"] for row in report["collectives"])
        assert all(row["torch_seconds"] for row in report["fused"])
    assert [row["wrong"] for row in report["collectives"] + report["fused"]] == [0] * 12
