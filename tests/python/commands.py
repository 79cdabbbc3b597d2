"""Runs programs, and the `plait` command, as a user does."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLAIT = (sys.executable, "-m", "plait")


def attempt(*command, cwd=None, timeout=280, **environment):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run(*command, status=0, **environment):
    """Returns the output, or for a failure the message."""
    done = attempt(*command, **environment)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


def plait(arguments, **options):
    return run(*PLAIT, *arguments.split(), **options)
