"""`plait tune` and `plait sweep`."""

import csv
import functools
import json
import re
import signal
import subprocess

import pytest
from commands import PLAIT, attempt, plait
from matplotlib.image import imread
from support import run_python

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLAIT_TUNING", str(tmp_path / "tuning.txt"))


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def test_tune_writes_its_files(tmp_path):
    (tmp_path / "s.csv").write_text("M,K,N\n70,32,300\n")
    gathers = "all_gather_matmul,AllGatherMatmulWithGatherResult"
    plait(f"tune --op matmul_all_reduce s.csv --op {gathers} --ranks 3 --out a/b --plot c/d.png")
    (header, *results), (same, *best) = (rows_of(f"a/b/{name}result.csv") for name in ("", "best_"))
    assert header == same
    assert header[:6] == ["Op", "M", "K", "N", "Transpose A", "Transpose B"]
    assert header[6:] == ["commTileM", "commTileN", "lag", "M0", "N0", "Time(us)"]
    names = ["MatmulAllReduce", "AllGatherMatmul", "AllGatherMatmulWithGatherResult"]
    assert [row[:6] for row in best] == [[name, "70", "32", "300", "0", "1"] for name in names]
    for row in best:
        times = [float(other[-1]) for other in results if other[0] == row[0]]
        assert len(times) > 5
        assert float(row[-1]) == min(times)
    reasons = {row[-1] for row in rows_of("a/b/dropped.csv")}
    assert "lag is as much as there are tiles" in reasons
    assert not any("WRONG" in reason for reason in reasons)
    assert (tmp_path / "tuning.txt").read_text().count(" ranks=3 hosts=1 sizes=70x32x300 ") == 3
    assert json.loads(plait("info --json"))["tuning"]["entries"] == 3
    assert imread("c/d.png").std() > 0


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_tune_resumes(ending, tmp_path):
    (tmp_path / "s.csv").write_text(
        "Tokens,Streams,D\n" + "".join(f"{t},4,600\n" for t in range(9, 21))
    )
    command = [*PLAIT, "tune", "s.csv", "--op", "mhc_pre", "--json"]
    # A shell's background job ignores SIGINT, and so would its children.
    hear = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear) as process:
        assert process.stderr.readline().startswith("[1/12] mhc_pre 9x4x600")
        process.send_signal(ending)
        rest = process.stderr.read()  # it ends when the rank has gone too
    assert "Traceback" not in rest
    assert process.returncode == (130 if ending == signal.SIGINT else -ending)
    header, *before = rows_of("best_result.csv")
    assert header[:4] == ["Op", "Tokens", "Streams", "D"]
    with open("search.jsonl", "a") as journal:
        journal.write('\n{"settings": {"for')

    done = attempt(*command)
    assert "of 12 are already done" in done.stderr
    assert " 9x4x600" not in done.stderr
    assert len(json.loads(done.stdout)["results"]) == 12
    _, *after = rows_of("best_result.csv")
    assert (len(after), after[: len(before)]) == (12, before)


@pytest.mark.parametrize(
    ("header", "first", "second", "options"),
    [
        ("M,K,N,TA,TB,Notes", "8,8,8,0,0,x", "8,8,8,0,1", ""),
        ("M,K,N,TA,TB,Notes", "1,8,8,1,1,x", "2,8,8", "--op matmul,all_gather_matmul --ranks 2"),
        ("B,S,D,N,Notes", "2,3,4,2,x", "2,3,8,2", "--op static_post"),
    ],
)
def test_a_shape_is_done_only_while_the_tuning_file_has_it(
    header, first, second, options, tmp_path
):
    def tune(row):
        (tmp_path / "s.csv").write_text(f"{header}\n{row}\n")
        done = attempt(*PLAIT, "tune", "s.csv", *options.split())
        assert done.returncode == 0, done.stderr
        return done.stderr

    assert "s.csv: these columns are ignored: " in tune(first)
    (tmp_path / "tuning.txt").unlink()
    tune(second)
    assert "already done" not in tune(first)
    assert re.search(r"(\d) of \1 are already done", tune(first))


def test_the_library_says_which_plan_is_saved_for_exactly_a_shape():
    run_python("""
        import plait
        def saved(rows, **options):
            return plait.tune("matmul", (rows, 8, 8), search="saved", **options)
        assert saved(16) == []
        plait.tune("matmul", (16, 8, 8), candidates=[])
        assert [each.is_untuned for each in saved(16)] == [True]
        assert saved(17) == saved(16, transpose_b=False) == saved(16, dtype="fp32") == []
    """)


@pytest.mark.parametrize(
    ("line", "words"),
    [("1,x,1", "s.csv line 3, column 2 (K)"), ("900000,900000,900000", "s.csv line 3: matmul on")],
)
def test_tune_refuses_before_any_timing(line, words, tmp_path):
    (tmp_path / "s.csv").write_text(f"M,K,N\n8,8,8\n{line}\n")
    assert words in plait("tune s.csv --out out", status=1)
    assert not (tmp_path / "out").exists()
    assert not (tmp_path / "tuning.txt").exists()


def test_tune_loses_no_file(tmp_path):
    (tmp_path / "result.csv").write_text("M,K,N\n8,8,8\n")
    assert "would be overwritten" in plait("tune result.csv", status=1)
    assert "no tuning file" in plait("tune result.csv --out o", status=1, PLAIT_TUNING="result.csv")
    assert "splitK is more than K has slices" in plait("tune result.csv --out o --list --threads 2")
    assert [path.name for path in tmp_path.iterdir()] == ["result.csv"]
    assert rows_of("result.csv") == [["M", "K", "N"], ["8", "8", "8"]]


@pytest.mark.parametrize(("op", "arrays"), [("pre", 4), ("post", 4), ("res", 6)])
def test_sweep(op, arrays, tmp_path):
    report = json.loads(plait(f"sweep 4 16 512 3 FP16 --op {op} --threads 2 --json --save"))
    (sweep,) = report["sweeps"]
    rows = {row["blocks"]: row for row in sweep["rows"]}
    assert {1, 2, 3, 4, 6, 8, 12, sweep["automatic"]} == set(rows)
    assert (sweep["total_tasks"], rows[12]["vs_max"]) == (12, 1)
    assert sweep["bytes"] == 4 * 16 * 512 * 2 * arrays
    assert rows[sweep["best"]]["seconds"] == min(row["seconds"] for row in rows.values())
    assert all(
        row["quartiles"][0] <= row["seconds"] <= row["quartiles"][1] for row in rows.values()
    )
    assert f"static_{op} dtype=fp16 " in (tmp_path / "tuning.txt").read_text()


@pytest.mark.parametrize(("op", "knob"), [("mhc_post", "blockDim"), ("mhc_post_pre", "workers")])
def test_sweep_of_a_dynamic_operator(op, knob, tmp_path):
    report = json.loads(plait(f"sweep 2 8 1024 4 bf16 --op {op} --threads 2 --json --save"))
    (sweep,) = report["sweeps"]
    assert sweep["knob"] == knob
    assert {1, 2} <= {row["blocks"] for row in sweep["rows"]}
    assert re.search(f"{op} dtype=bf16 .* sizes=16x4x1024 ", (tmp_path / "tuning.txt").read_text())


def test_sweep_as_text(tmp_path):
    text = plait("sweep 1 2 8 2 --plot sweep.svg")
    assert all(
        f"[{name}] batch=1 seq=2 dim=8 streams=2" in text for name in ("fp32", "fp16", "bf16")
    )
    assert text.count(">> Best: blockDim=") == 3
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.svg"]
    assert "expected [B S D N] [dtype]" in plait("sweep 1 2 3", status=1)
    assert "S is 0" in plait("sweep 1 0 3 4", status=1)
    assert "GB of memory" in plait("sweep 99999 9999 9999 4", status=1)
    assert "does not end in" in plait("sweep --plot sweep.txt", status=2)
