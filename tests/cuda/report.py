"""Builds Plait in build/gpu for the first GPU alone, and runs the named steps there, or else all.

The riskiest steps come first. The whole run has a time limit, and names the steps that it had no
time for. Each step adds to the report as it runs, and ends when this script does, so a run that is
killed loses nothing and leaves nothing running.

It needs no network, and installs nothing. It needs nvcc, CMake, Ninja, and a Python with torch,
NumPy, ml_dtypes, psutil, rich, charset-normalizer, pytest, pytest-xdist, hypothesis, and nanobind
2.15 or later.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from enum import IntEnum
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BUILD = "build/gpu"
PYTHON = shlex.quote(sys.executable)
PLAIT, PYTEST = f"{PYTHON} -m plait", f"{PYTHON} -m pytest -q --tb=short"
CHECKS = f"{BUILD}/tests/cpp/run_checks cuda"

TOTAL_SECONDS = 540  # leaves a minute to spare, where a command may take ten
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


class Verdict(IntEnum):
    PASSED = 0
    FAILED = 1
    TIMED_OUT = 2  # at the step's own limit, so it may have hung
    CUT_SHORT = 3  # by the end of the whole run, which says nothing against the step


def first_gpus_architecture() -> str:
    query = "nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader"
    status, answer = subprocess.getstatusoutput(query)
    if status != 0:
        sys.exit(f"no GPU was found, so set CUDAARCHS to build for one: {answer}")
    number = answer.strip().replace(".", "")
    return f"{number}{'a' * (number == '90')}-real"


def build_command() -> str:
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


def end_descendants() -> None:
    """Killing a process group would miss Ninja's compilers and torchrun's ranks, which leave it."""
    for _ in range(3):  # one may start another just before it is killed
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=2)


def supervise(report: Path, name: str, command: str, limit: float, deadline: float) -> None:
    """Runs in a process of its own, which can end the step even after this script gets SIGKILL."""
    os.setsid()  # so that a signal to the script's process group spares it
    set_child_subreaper = 36  # Linux then makes a step's orphans children of this process
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Verdict.CUT_SHORT))
    script, start, verdict = multiprocessing.parent_process(), time.monotonic(), Verdict.CUT_SHORT
    paths = [str(ROOT / BUILD / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "MAKEFLAGS": ""}
    with report.open("a") as file:
        print(f"\n## {name}\n\n```", file=file, flush=True)
        step = subprocess.Popen(
            command, shell=True, cwd=ROOT, env=os.environ | settings, stdout=file, stderr=file
        )
        try:
            while (
                verdict == Verdict.CUT_SHORT and script.is_alive() and time.monotonic() < deadline
            ):
                time.sleep(0.05)
                if step.poll() is not None:
                    verdict = Verdict.FAILED if step.returncode else Verdict.PASSED
                elif time.monotonic() > start + limit:
                    verdict = Verdict.TIMED_OUT
        finally:
            end_descendants()
            print(f"\n```\n\n**{summary_of(name, verdict, start)}**", file=file)
    sys.exit(verdict)


def summary_of(name: str, verdict: Verdict, start: float) -> str:
    return f"{name}: {verdict.name.replace('_', ' ')}, {time.monotonic() - start:.0f} s"


def run_step(report: Path, name: str, command: str, limit: float, deadline: float) -> Verdict:
    """Its output goes straight into the report, and is also printed if it does not pass."""
    start, offset = time.monotonic(), report.stat().st_size
    supervisor = multiprocessing.get_context("fork").Process(
        target=supervise, args=(report, name, command, limit, deadline), daemon=True
    )
    supervisor.start()
    supervisor.join()
    verdict = Verdict(supervisor.exitcode) if supervisor.exitcode >= 0 else Verdict.FAILED
    if verdict != Verdict.PASSED:
        print(report.read_bytes()[offset:][-6000:].decode(errors="replace"))
    print(summary_of(name, verdict, start), flush=True)
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of build, {', '.join(STEPS)}")
    parser.add_argument("--report", type=Path, default=ROOT / BUILD / "report.md")
    parser.add_argument(
        "--seconds", type=int, default=TOTAL_SECONDS, help="for the whole run (%(default)s)"
    )
    options = parser.parse_args()
    if unknown := set(options.steps) - {"build", *STEPS}:
        parser.error(f"no step is called {min(unknown)}; the steps are build, {', '.join(STEPS)}")
    if options.seconds < 1:
        parser.error(f"--seconds is {options.seconds}; expected 1 or more")
    deadline = time.monotonic() + options.seconds
    # The build has no limit of its own, and the next run carries on with one that was cut short.
    steps = {"build": (float("inf"), build_command())} | STEPS
    left, failed = list(dict.fromkeys(["build", *(options.steps or STEPS)])), []
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with options.report.open("a") as file:
        print(f"# Plait on a GPU, {time.strftime('%Y-%m-%d %H:%M:%S %Z')}", file=file)
    while left and "build" not in failed and time.monotonic() < deadline:
        limit, command = steps[left[0]]
        verdict = run_step(options.report, left[0], command, limit, deadline)
        if verdict == Verdict.CUT_SHORT:
            break
        name = left.pop(0)
        if verdict != Verdict.PASSED:
            failed.append(name)
    ending = f"Failed: {' '.join(failed) or 'none'}. Still to run: {' '.join(left) or 'none'}."
    with options.report.open("a") as file:
        print(f"\n{ending}\n", file=file)
    print(f"{ending} The report is {options.report}")
    return 1 if failed or left else 0


if __name__ == "__main__":
    sys.exit(main())
