"""Print the flags that build a C or C++ program against this installation."""

import argparse
import shlex
from pathlib import Path

from plait import _core
from plait.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cflags", action="store_true", help="compiler flags")
    parser.add_argument("--libs", action="store_true", help="linker flags, run path included")
    parser.add_argument("--acl", action="store_true", help="for the Ascend-style runtime")
    parser.add_argument("--cmake-dir", action="store_true", help="the value for plait_DIR")


def run(options: argparse.Namespace) -> None:
    root = Path(_core.__file__).resolve().parent
    include, lib = root / "include", root / "lib"
    cflags = [f"-I{include}", *([f"-I{include}/plait/ascend"] if options.acl else [])]
    libs = [f"-L{lib}", f"-Wl,-rpath,{lib}", *(["-lplait_acl"] if options.acl else []), "-lplait"]
    cmake_dir = str(lib / "cmake" / "plait")
    flags = (cflags if options.cflags else []) + (libs if options.libs else [])
    if options.json:
        print_json({"cflags": cflags, "libs": libs, "cmake_dir": cmake_dir})
    elif options.cmake_dir == bool(flags):
        raise ValueError("config needs either --cmake-dir, or one or both of --cflags and --libs")
    else:
        print(cmake_dir if options.cmake_dir else shlex.join(flags))
