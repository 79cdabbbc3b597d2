"""tests/cuda/report.py, with shell commands in place of the build and of the steps on a GPU."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from commands import ROOT

# The sleeper leaves its step's process group, and its parent ends, as a daemon's does.
HANG = "(setsid sleep 60 & echo $! > {folder}/new && mv {folder}/new {folder}/pid); sleep 60"


def start(folder, *arguments, build="true"):
    steps = {
        "good": (30, "echo all is well"),
        "bad": (30, "echo all is lost; false"),
        "stuck": (1, HANG.format(folder=folder)),
        "long": (60, HANG.format(folder=folder)),
    }
    source = (
        f"import report; report.STEPS = {steps!r}; report.build_command = lambda: {build!r}\n"
        "raise SystemExit(report.main())"
    )
    return subprocess.Popen(
        [sys.executable, "-Bc", source, "--report", folder / "report.md", *arguments],
        cwd=ROOT / "tests" / "cuda",
        start_new_session=True,
    )


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def sleeper_has_ended(folder):
    return not psutil.pid_exists(int((folder / "pid").read_text()))


def test_each_run_adds_to_the_report(tmp_path):
    assert start(tmp_path, "good").wait() == 0
    first = (tmp_path / "report.md").read_text()
    assert "all is well" in first
    assert start(tmp_path, "bad", "stuck", "good").wait() == 1
    both = (tmp_path / "report.md").read_text()
    assert both.startswith(first)
    for words in ("all is lost", "stuck: TIMED OUT", "Failed: bad stuck. Still to run: none."):
        assert words in both
    assert sleeper_has_ended(tmp_path)


def test_the_whole_run_has_a_limit_and_names_what_is_left(tmp_path):
    assert start(tmp_path, "--seconds=3", "good", "long", "bad").wait(20) == 1
    assert "Failed: none. Still to run: long bad." in (tmp_path / "report.md").read_text()
    assert sleeper_has_ended(tmp_path)


def test_nothing_runs_after_a_build_that_fails(tmp_path):
    assert start(tmp_path, "good", build="false").wait() == 1
    assert "Failed: build. Still to run: good." in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["alone", "with its group"])
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_step_ends_with_the_script(tmp_path, kill, how):
    if signal.getsignal(how) == signal.SIG_IGN:
        pytest.skip("the script would ignore this signal, as a shell's background jobs do")
    script = start(tmp_path, "long")
    wait_until((tmp_path / "pid").exists)
    kill(script.pid, how)
    script.wait(20)
    wait_until(lambda: "long: CUT SHORT" in (tmp_path / "report.md").read_text())
    assert sleeper_has_ended(tmp_path)
