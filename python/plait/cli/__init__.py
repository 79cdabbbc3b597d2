"""The `plait` command."""

import argparse
import sys
from collections.abc import Sequence

import plait
from plait.cli import bench, chat, check, config, generate, info, link, matmul, serve, sweep, tune
from plait.cli.output import FAILURES


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="plait", description=plait.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=plait.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, chat, serve, info, config, check, bench, matmul, tune, sweep, link):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        if getattr(module, "HAS_JSON", True):
            command.add_argument("--json", action="store_true", help="print JSON in place of text")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    try:
        if getattr(options, "device", None) == "cuda":
            info.kernels_of("cuda")  # raises if there is no GPU
        return options.run(options) or 0  # only `check` has a status of its own
    except FAILURES as error:
        print(f"plait: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
