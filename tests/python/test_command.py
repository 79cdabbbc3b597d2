"""The `plait` command, and the programs that are built with its flags."""

import json
import shlex
from pathlib import Path

import pytest
from commands import ROOT, plait, run
from plait.cli.bench import checkpoint

pytestmark = pytest.mark.slow

CLIENTS = ROOT.parent / "shared" / "clients"


def test_info_follows_the_environment():
    info = json.loads(plait("info --json", PLAIT_ISA="Portable", PLAIT_NUM_THREADS="3"))
    assert (info["isa"], info["threads"]) == ("portable", 3)
    assert f"kernels   {info['levels'][-1]} " in plait("info", PLAIT_ISA="amx")


@pytest.mark.parametrize(("name", "value"), [("PLAIT_ISA", "sse9"), ("PLAIT_NUM_THREADS", "2x")])
def test_a_bad_setting_is_named(name, value):
    assert f"{name} is '{value}'" in plait("info", status=1, **{name: value})


@pytest.mark.parametrize("command", ["info", "check", "bench", "sweep", "tune shapes.csv", "link"])
def test_asking_for_a_gpu_that_is_not_there(command):
    message = plait(f"{command} --device cuda", status=1, CUDA_VISIBLE_DEVICES="")
    assert "--device is cuda, but" in message
    assert "no usable GPU" in message or "rebuild" in message


def test_check():
    report = json.loads(plait("check --json"))
    assert report["failed"] == 0
    assert {"mhc_post_pre", "static_res"} <= {case["subject"] for case in report["cases"]}
    assert plait("check").endswith(f"{len(report['cases'])} passed, 0 failed\n")


SMALL = "--seconds 0.01 --tokens 1 --dim 64 --shape 2 3 16 4 --mnk 20 8 64 --dtype bf16"


def test_bench_beside_torch():
    # The peer runs eagerly here, as compiling it takes over a minute on a slow machine.
    report = json.loads(plait(f"bench {SMALL} --tokens 64 --json", TORCHDYNAMO_DISABLE=1))
    fused = next(row for row in report["mhc"] if row["call"] == "post_pre")
    assert fused["torch_compile_seconds"] > 0
    assert 0 < fused["u_error"] < 2**-8
    assert fused["weights_error"] < 5e-5
    assert report["mhc"][-1]["call"] == "post_pre and backward"
    assert [row["b_layout"] for row in report["matmul"]] == ["[K,N]", "[N,K]"]
    assert all(0 < row["error"] < 2**-8 and row["torch_seconds"] for row in report["matmul"])
    assert [row["operator"] for row in report["static"]] == ["pre", "post", "res"]
    assert all(
        row["error"] < 2**-8 and "einsum" in row["torch_seconds"] for row in report["static"]
    )


def test_bench_without_torch(tmp_path):
    text = plait(f"bench {SMALL} --no-torch --plot {tmp_path}/roofline.svg")
    assert "mhc_post_pre" in (tmp_path / "roofline.svg").read_text()
    assert all(
        words in text for words in ("without PyTorch", "post_pre cold", "Static mHC", "Matmul")
    )


def test_bench_simulates_many_cores(tmp_path):
    checkpoint.write(tmp_path, **checkpoint.NARROW)
    rows = json.loads(
        plait(
            f"bench cores --model {tmp_path} --prompt 128 --dim 1024 --workers 16 "
            "--seconds 0.001 --json"
        )
    )["cores"]
    assert {row["fork_joins"] for row in rows if "1 token" in row["call"]} == {1}
    assert all(row["workers"] == 16 and row["efficiency"] > 0 for row in rows)


def test_bench_refuses_what_cannot_fit():
    assert "16000000 tokens" in plait("bench mhc --no-torch --tokens 16000000", status=1)
    assert "0 is not above 0" in plait("bench mhc --tokens 0", status=2)


def test_only_a_plot_needs_matplotlib(tmp_path):
    # Python takes None for a module that is not installed. The commands' ranks read this file too.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['matplotlib'] = None\n")
    (tmp_path / "s.csv").write_text("M,K,N\n8,8,8\n")
    settings = {"cwd": tmp_path, "PYTHONPATH": tmp_path, "PLAIT_TUNING": tmp_path / "tuning.txt"}
    for command in (
        "tune s.csv",
        "sweep 1 2 8 2 fp32",
        "link --no-torch --maxbytes 16 --count 1",
        "bench comm --no-torch --op all_reduce --maxbytes 8K --seconds 0.001",
    ):
        before = set(tmp_path.iterdir()) | {tmp_path / "__pycache__"}
        message = plait(f"{command} --plot new/a.png", status=2, **settings)
        assert "--plot: drawing needs matplotlib: pip install 'plait[plot]'" in message
        assert set(tmp_path.iterdir()) <= before
        plait(command, **settings)


def test_config_builds_a_c_program(tmp_path):
    flags = shlex.split(plait("config --cflags --libs"))
    run("cc", ROOT / "examples" / "sublayer.c", *flags, "-o", tmp_path / "program")
    assert run(tmp_path / "program") == "x[0][1][0] = 3.000\n"
    assert "--cflags" in plait("config", status=1)


def test_config_leads_cmake_to_the_package():
    assert (Path(plait("config --cmake-dir").strip()) / "plait-config.cmake").exists()


def test_a_program_in_the_ascend_style(tmp_path):
    flags = shlex.split(plait("config --acl --cflags --libs"))
    run("g++", ROOT / "tests" / "cpp" / "ascend_program.cpp", *flags, "-o", tmp_path / "program")
    assert run(tmp_path / "program") == "mode 1: 30.5 41 0"


@pytest.mark.parametrize(
    ("name", "words"), [("pre_edge_cases", "ALL PASS"), ("post_sweep", "Sweep Complete")]
)
def test_programs_written_for_the_ascend_runtime(name, words, tmp_path):
    source = CLIENTS / f"{name}.cpp"
    if not source.exists():
        pytest.skip(f"{source} is someone else's program, and is not here")
    flags = shlex.split(plait("config --acl --cflags --libs"))
    run("g++", "-O2", source, *flags, "-o", tmp_path / name)
    assert words in run(tmp_path / name)
