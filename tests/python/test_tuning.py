"""The search, and what live calls make of the tuning file."""

import json
import os
import sys
import tempfile
from pathlib import Path

import plait
import pytest
from commands import attempt, run

# Prints a digest of some results, and how many of the calls found an entry.
CALLS = """
import hashlib, json, numpy as np, plait
random = np.random.default_rng(0)
def normal(*shape): return random.standard_normal(shape, dtype=np.float32)
a, w, x = normal(40, 700), normal(90, 700), normal(30, 4, 1100)
fn, scale, base = normal(24, 4400) / 66, normal(3), normal(24)
results = [plait.matmul(a, w.T), plait.static_res(x.reshape(120, -1), normal(4, 4))]
results += plait.mhc_post_pre(x[:, 0], x, normal(30, 4), normal(30, 4, 4), fn, scale, base)
digest = hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()
print(json.dumps([digest, plait.tuning_info().uses]))
"""
KEY = "dtype=fp32 aligned=1 threads=3 ranks=1 hosts=1 us=1"


def tuning_text(matmul, static, mhc, version=plait.__version__):
    cpu = plait._core.cpu_info()
    return (
        f"plait-tuning 1\ncpu {cpu['model']}, {cpu['isa']}\n"
        f"matmul {KEY} version={version} layout=NT sizes=33x700x100 {matmul}\n"
        f"static_res {KEY} version={version} layout=dense sizes=30x4x1100 {static}\n"
        f"mhc_post_pre {KEY} version={version} layout=dense sizes=32x4x1024 {mhc}\n"
    )


GOOD = tuning_text("M0=12 N0=32 splitK=3 workers=2", "blockDim=7 stores=2", "M0=4 splitK=2")


def calls_with(path, threads=3):
    done = attempt(sys.executable, "-c", CALLS, PLAIT_TUNING=path, PLAIT_NUM_THREADS=threads)
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), done.stderr.splitlines()


@pytest.fixture(scope="module")
def untuned():
    digest, uses, warnings = calls_with("/dev/null")
    assert (uses, warnings) == (0, [])
    return digest


MOST = 2**31 - 1


@pytest.mark.parametrize(
    "text",
    [
        GOOD,
        tuning_text("M0=1 N0=1 splitK=1 workers=1", "blockDim=1 stores=1", "M0=1 workers=1"),
        tuning_text(
            f"M0={MOST} N0={MOST} splitK={MOST} workers=1024",
            f"blockDim={MOST}",
            f"M0={MOST} splitK={MOST} workers=1024",
        ),
    ],
    ids=["usual", "least", "most"],
)
def test_nearby_calls_use_any_plan_and_keep_their_bits(text, untuned, tmp_path):
    (tmp_path / "tuning").write_text(text)
    assert calls_with(tmp_path / "tuning") == (untuned, 3, [])
    assert (tmp_path / "tuning").read_text() == text


def test_entries_for_other_threads_are_not_used(untuned, tmp_path):
    (tmp_path / "tuning").write_text(GOOD)
    assert calls_with(tmp_path / "tuning", threads=2) == (untuned, 0, [])


@pytest.mark.parametrize(
    ("data", "uses", "words"),
    [
        (GOOD.replace("cpu ", "cpu Another ").encode(), 0, "for another machine, 'cpu Another"),
        (GOOD.replace(plait.__version__, "0.0.1").encode(), 3, "from version '0.0.1'"),
        (GOOD.replace("tuning 1", "tuning 2").encode(), 0, "format 2, which needs a later Plait"),
        (GOOD.replace("M0=12", "M0=-1").encode(), 2, "line 3 is damaged: M0 is '-1'"),
        (GOOD[: GOOD.index("sizes=32") + 9].encode(), 2, "line 5 is damaged"),
        (GOOD.encode("utf-16"), 0, "UTF-16"),
        (bytes(range(256)) * 9, 0, "no tuning file"),
        (b"\n" * (17 << 20), 0, "the limit is"),
    ],
    ids=["foreign", "older", "newer", "damaged", "cut", "utf-16", "binary", "vast"],
)
@pytest.mark.slow
def test_a_foreign_or_damaged_file_costs_one_warning(data, uses, words, untuned, tmp_path):
    (tmp_path / "tuning").write_bytes(data)
    digest, found, (warning,) = calls_with(tmp_path / "tuning")
    assert (digest, found) == (untuned, uses)
    assert words in warning
    assert str(tmp_path / "tuning") in warning


def test_a_pipe_in_place_of_the_file_does_not_block(untuned, tmp_path):
    os.mkfifo(tmp_path / "tuning")
    digest, _, (warning,) = calls_with(tmp_path / "tuning")
    assert digest == untuned
    assert "not a regular file" in warning


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.parametrize("folder_mode", [0o777, 0o1777, 0o755], ids=["open", "sticky", "closed"])
@pytest.mark.slow
def test_two_users_share_a_tuning_file(folder_mode):
    source = """
import os, sys, plait
os.setgid(int(sys.argv[1])), os.setuid(int(sys.argv[1])), os.umask(0o077)
plait.tune("matmul", (8, 8, int(sys.argv[2])))
print(plait.tuning_info().entries)
"""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, folder_mode)
        path = Path(folder, "tuning.txt")
        path.touch()
        path.chmod(0o666)
        for count, user in enumerate((60001, 60002, 60001), 1):
            printed = run(sys.executable, "-c", source, user, 8 * count, PLAIT_TUNING=path)
            assert printed == f"{count}\n"


def test_live_calls_write_nothing(untuned, tmp_path):
    assert calls_with(tmp_path / "new" / "tuning") == (untuned, 0, [])
    assert not list(tmp_path.iterdir())


def test_a_search_serves_this_process_and_later_ones(untuned, tmp_path):
    script = "import plait\nplait.tune('matmul', (40, 700, 90), 'fp32')\n" + CALLS
    settings = {"PLAIT_TUNING": "", "XDG_CACHE_HOME": tmp_path, "PLAIT_NUM_THREADS": 3}
    assert json.loads(run(sys.executable, "-c", script, **settings)) == [untuned, 1]
    assert calls_with(tmp_path / "plait" / "tuning.txt") == (untuned, 1, [])


@pytest.mark.parametrize(
    "op",
    [op for op in plait._core.TUNED_OPERATORS if "_all_" not in f"_{op}" and "scatter" not in op],
)
def test_every_candidate_is_right(op):
    shape = {"sta": (3, 5, 700, 3), "mhc": (21, 4, 1100)}.get(op[:3], (37, 900, 70))
    shares = []
    found = plait.tune(op, shape, "fp16", save=False, progress=shares.append)
    timed = [candidate for candidate in found if not candidate.dropped]
    assert not any("WRONG" in (candidate.dropped or "") for candidate in found)
    assert sum(candidate.is_untuned for candidate in timed) == 1
    assert [each.seconds for each in timed] == sorted(each.seconds for each in timed)
    assert len(timed) > 3
    assert len(timed[0].samples) == 25
    assert shares == sorted(shares)


def test_an_exception_in_progress_ends_the_search():
    def interrupt(done):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        plait.tune("matmul", (8, 8, 8), progress=interrupt)
    assert plait.tuning_info().entries == 0


@pytest.mark.parametrize(
    ("op", "shape", "options", "words"),
    [
        ("gemm", (1, 1, 1), {}, "op is 'gemm'"),
        ("matmul", (1, 1), {}, r"shape is \(1, 1\); matmul expects \(M, K, N\)"),
        ("matmul", (1, 0, 1), {}, "K is 0"),
        ("matmul", (MOST // 2,) * 3, {}, "GB of memory"),
        ("static_res", (MOST // 2, 1, 1, MOST // 2), {}, "GB of memory"),
        ("mhc_pre", (1, 17, 1), {}, "at most 16 streams"),
        ("matmul_all_reduce", (1, 1, 1), {}, "group is missing"),
        ("matmul", (1, 1, 1), {"dtype": "int8"}, "dtype is 'int8'"),
        ("matmul", (1, 1, 1), {"device": "npu"}, "device is 'npu'"),
        ("matmul", (1, 1, 1), {"candidates": [{"lag": 1}]}, "'lag' is not one of .* M0, N0"),
    ],
)
def test_bad_arguments_are_named(op, shape, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        plait.tune(op, shape, **options)
