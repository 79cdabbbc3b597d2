"""The tuner and the link profile on several ranks."""

import csv
import json

import pytest
from commands import PLAIT, plait
from launching import mpiexec, needs_mpi, torchrun
from plait.cli.link.probes import Frame, slow_blocks

pytestmark = pytest.mark.slow

COLUMNS = "B/PerBlock,DataSize/B,Blocks,UBsize/KB,Bandwidth/GB/s,CoreMaxTime/us,CoreAvgTime/us"

# Only one rank has the entry, and its tiles are not the heuristics'.
ONE_HAS_AN_ENTRY = """
import os, sys, numpy as np, plait
from mpi4py import MPI
group = plait.Group.from_mpi(MPI.COMM_WORLD)
folder = sys.argv[1]
os.environ["PLAIT_TUNING"] = f"{folder}/{group.rank}"
if group.rank == int(sys.argv[2]):
    cpu = plait._core.cpu_info()
    with open(os.environ["PLAIT_TUNING"], "w") as file:
        file.write(
            f"plait-tuning 1\\ncpu {cpu['model']}, {cpu['isa']}\\nmatmul_all_reduce dtype=fp32 "
            f"layout=NN aligned=1 threads={plait.get_num_threads()} ranks=2 hosts=1 sizes=50x20x70 "
            f"commTileM=7 commTileN=16 lag=3 version={plait.__version__} us=1"
        )
a, b = np.arange(1000, dtype=np.float32).reshape(50, 20), np.ones((20, 70), np.float32)
assert (plait.matmul_all_reduce(a, b, group) == 2 * a @ b).all()
assert plait.tuning_info().uses == (group.rank == int(sys.argv[2]))
"""


@needs_mpi
@pytest.mark.parametrize("owner", [0, 1])
def test_one_rank_has_an_entry_that_the_other_lacks(owner, tmp_path):
    mpiexec(2, "-c", ONE_HAS_AN_ENTRY, tmp_path, owner)


@pytest.mark.parametrize("launch", [pytest.param(mpiexec, marks=needs_mpi), torchrun])
def test_tune_under_a_launcher(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_TUNING", str(tmp_path / "tuning"))
    (tmp_path / "s.csv").write_text("M,K,N\n9,32,130\n")
    arguments = ("tune", tmp_path / "s.csv", "--out", tmp_path, "--json")
    report = json.loads(launch(2, *PLAIT[1:], *arguments))
    assert [result["op"] for result in report["results"]] == [
        "matmul_all_reduce",
        "matmul_reduce_scatter",
        "all_gather_matmul",
    ]
    assert (tmp_path / "tuning").read_text().count("ranks=2") == 3


def check_files(folder, links, blocks, sizes):
    names = {f"{operation}_{link}.csv" for operation in ("put", "get") for link in links}
    assert {path.name for path in folder.glob("[pg]*.csv")} == names
    for name in names:
        header, *rows = csv.reader((folder / name).read_text().splitlines())
        assert (header[:7], len(header)) == (COLUMNS.split(","), 7 + blocks)
        assert [int(row[0]) for row in rows] == sizes
        for size, total, count, staging, bandwidth, slowest, mean, *times in (
            map(float, row) for row in rows
        ):
            assert (total, count, staging, slowest) == (size * blocks, blocks, 16, max(times))
            assert mean == pytest.approx(sum(times) / blocks, 1e-4)
            assert bandwidth == pytest.approx(total / 2**30 / slowest * 1e6, 1e-4)


def test_link_on_three_local_ranks(tmp_path):
    command = f"link --ranks 3 --no-torch --count 2 --blocks 3 --threads 2 --out {tmp_path}/new"
    summary, text = plait(f"{command} -e 64"), plait(f"{command} --tables")
    assert "Summary" in summary
    assert "BlockID" not in summary
    check_files(tmp_path / "new", ["shared"], 3, [16 << power for power in range(17)])
    assert text.count("get over shared memory; clock 1000 MHz") == 17
    assert all(words in text for words in ("BlockID", "AvgTime(us)", "from 2", "have no engine"))
    _, *cells = csv.reader((tmp_path / "new" / "matrix.csv").read_text().splitlines())
    assert [cell[:2] for cell in cells] == [[a, b] for a in "012" for b in "012" if a != b]


def test_link_over_gloo(tmp_path):
    report = json.loads(plait(f"link -b 20K -e 40K --count 2 --blocks 2 --out {tmp_path} --json"))
    check_files(tmp_path, ["shared", "engine", "both"], 2, [20 << 10, 40 << 10])
    assert [profile["frames"][0]["share"] for profile in report["profiles"]] == [1, 0, 0.6] * 2


@needs_mpi
def test_link_under_mpi(tmp_path):
    small = ("link", "-b", "64K", "-e", "64K", "--blocks", 2, "--out")
    text = mpiexec(
        2, *PLAIT[1:], *small, tmp_path / "a", "--split", "auto", "--plot", tmp_path / "link.pdf"
    )
    check_files(tmp_path / "a", ["shared", "engine", "both"], 2, [64 << 10])
    assert "% over shared memory" in text
    assert (tmp_path / "link.pdf").read_bytes().startswith(b"%PDF")
    mpiexec(2, *PLAIT[1:], *small, tmp_path / "b", "--link", "engine")
    check_files(tmp_path / "b", ["engine"], 2, [64 << 10])


def test_slow_blocks_are_pointed_out():
    def frame(size, *cycles):
        return Frame("put", "shared", 1, size, 16, 1, list(cycles), 1e9)

    frames = [
        frame(16, 1, 9, 9),
        frame(128, 10, 30, 20),
        frame(256, 10, 11, 20),
        frame(512, 10, 10, 22),
    ]
    assert list(slow_blocks(frames)) == [2]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--ranks 1", 1, "--pair is 0 1"),
        ("--split 1.5", 2, "1.5 is not auto"),
        ("-e 1G --no-torch", 1, "shared_bytes is 1073741824"),
    ],
)
def test_link_refuses(arguments, status, words, tmp_path):
    assert words in plait(f"link --out {tmp_path} {arguments}", status=status)
