"""Kinds of option that several commands have."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from plait.cli.plots import picture_path


def positive(kind: Callable[[str], Any], most: int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not 0 < value <= most:
            raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most {most}")
        return value

    return number


def byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15})([KMG]?)", text.upper())
    if not found or int(found[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 8, 64K or 4M")
    return int(found[1]) << 10 * " KMG".index(found[2] or " ")


def sizes_between(least: int, most: int, factor: int) -> list[int]:
    """From --minbytes up to --maxbytes."""
    if least > most:
        raise ValueError(f"--minbytes is {least}, above --maxbytes, {most}")
    return [size for power in range(most.bit_length()) if (size := least * factor**power) <= most]


def add_device_flag(parser: argparse.ArgumentParser, meaning: str, *others: str) -> None:
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda", *others],
        default="cpu",
        help=f"{meaning} (default: cpu)",
    )


def add_timing_flags(parser: argparse.ArgumentParser, *, plot: str) -> None:
    """The flags of every command that measures something. `plot` says what its picture shows."""
    parser.add_argument(
        "--threads", type=positive(int, 1024), help="default: each rank's share of the usable cores"
    )
    add_device_flag(parser, "where to run")
    parser.add_argument("--plot", type=picture_path, metavar="FILE", help=f"draw {plot}")
