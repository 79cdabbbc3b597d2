"""Builds Plait in build/gpu for the first GPU alone, and runs the named steps there, or else all.

The riskiest steps come first, each has a time limit, and the report is written as they run. So a
run that is cut short has lost nothing. It needs no network, and installs nothing. It needs nvcc,
CMake, Ninja, and a Python with torch, NumPy, ml_dtypes, psutil, rich, matplotlib,
charset-normalizer, nanobind, pytest, pytest-xdist and hypothesis.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = "build/gpu"
PYTHON = shlex.quote(sys.executable)
PLAIT, PYTEST = f"{PYTHON} -m plait", f"{PYTHON} -m pytest -q --tb=short"
CHECKS = f"{BUILD}/tests/cpp/run_checks cuda"

BUILD_SECONDS = 420
# Each step's time limit in seconds, and its command.
STEPS = {
    "machine": (30, f"{PLAIT} info --device cuda"),
    "check": (90, CHECKS),
    "ranks": (60, f"{BUILD}/tests/cuda/ranks_cuda"),
    "streams": (180, f"{PYTEST} tests/python/test_cuda.py"),
    "kernels": (300, f"{PYTEST} -n 4 --device cuda tests/python/kernels"),
    "ascend": (30, f"PLAIT_ACL_DEVICE=cuda {BUILD}/tests/cpp/ascend_runtime"),
    **{
        tool: (240, f"compute-sanitizer --tool {tool} --error-exitcode 1 --print-limit 20 {CHECKS}")
        for tool in ("memcheck", "racecheck", "synccheck")
    },
    **{
        f"bench-{suite}": (240, f"{PLAIT} bench {suite} --device cuda --seconds 0.05")
        for suite in ("mhc", "static", "matmul", "comm")
    },
    "bench-tune": (180, f"{PLAIT} bench tune --device cuda"),
    "sweep": (60, f"{PLAIT} sweep 16 64 4096 4 --device cuda"),
    "link": (120, f"{PLAIT} link --device cuda --out {BUILD}/link"),
}


def first_gpus_architecture():
    query = "nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader"
    status, answer = subprocess.getstatusoutput(query)
    if status != 0:
        sys.exit(f"no GPU was found, so set CUDAARCHS to build for one: {answer}")
    number = answer.strip().replace(".", "")
    return f"{number}{'a' * (number == '90')}-real"


def build_command():
    """The library and the tests that need a GPU. Ninja prints only the compilers' messages."""
    architecture = shlex.quote(os.environ.get("CUDAARCHS") or first_gpus_architecture())
    return (
        f"cmake -S . -B {BUILD} -G Ninja --log-level=WARNING -DPLAIT_CUDA=ON -DPLAIT_PYTHON=ON"
        f" -DPLAIT_CUDA_ARCHITECTURES={architecture} -DPython_EXECUTABLE={PYTHON}"
        " -DCMAKE_INSTALL_LIBDIR=lib"
        f" && ninja -C {BUILD} --quiet -k 0 _core plait_acl run_checks ranks_cuda ascend_runtime"
        f" && cmake --install {BUILD} --prefix {BUILD}/site/plait >/dev/null"
        f" && cp -r python/plait {BUILD}/site/"
    )


def run_step(report, name, seconds, command):
    """Returns whether it passed. Its output goes straight into the report."""
    paths = [str(ROOT / BUILD / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "MAKEFLAGS": ""}
    with report.open("a") as file:
        print(f"\n## {name}\n\n```", file=file, flush=True)
        start, offset = time.monotonic(), file.tell()
        step = subprocess.Popen(
            command,
            shell=True,
            cwd=ROOT,
            env=os.environ | settings,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            verdict = "passed" if step.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)
        if verdict != "passed":
            print(report.read_bytes()[offset:][-6000:].decode(errors="replace"))
        summary = f"{name}: {verdict}, {time.monotonic() - start:.0f} s"
        print(f"```\n\n**{summary}**", file=file)
    print(summary, flush=True)
    return verdict == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of build, {', '.join(STEPS)}")
    parser.add_argument("--report", type=Path, default=ROOT / BUILD / "report.md")
    options = parser.parse_args()
    if unknown := set(options.steps) - {"build", *STEPS}:
        parser.error(f"no step is called {min(unknown)}; the steps are build, {', '.join(STEPS)}")
    command = build_command()
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text("# Plait on a GPU\n")
    if not run_step(options.report, "build", BUILD_SECONDS, command):
        return 1
    names = [name for name in options.steps or STEPS if name != "build"]
    failed = [name for name in names if not run_step(options.report, name, *STEPS[name])]
    print(f"{options.report}: {', '.join(failed) or 'none'} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
