"""Profile puts and gets between ranks: over shared memory, the engine's link, and both at once."""

import argparse
import importlib.util
import itertools
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import numpy as np

import plait
from plait import Group, _core
from plait.cli import ranks
from plait.cli.files import make_room
from plait.cli.info import describe_machine, name_machine
from plait.cli.link import report
from plait.cli.link.probes import BOTH, ENGINE, Frame, Prober
from plait.cli.options import add_timing_flags, byte_count, positive, sizes_between
from plait.cli.output import print_json, with_progress

_MOST_BYTES = 1 << 30


def _split(text: str) -> float | str:
    if text == "auto":
        return text
    with suppress(ValueError, ZeroDivisionError):
        # Fraction would take minutes over a large exponent.
        if len(text) < 20 and "e" not in text.lower() and 0 <= Fraction(text) <= 1:
            return float(Fraction(text))
    raise argparse.ArgumentTypeError(f"{text} is not auto, or a share such as 0.6 or 3/5")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ranks.add_arguments(parser)
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="default: here")
    parser.add_argument("--op", choices=["put", "get"], help="default: both")
    parser.add_argument(
        "--pair",
        nargs=2,
        type=int,
        default=[0, 1],
        metavar=("ACTIVE", "PASSIVE"),
        help="the ranks to profile (default: 0 1)",
    )
    parser.add_argument(
        "--blocks",
        type=positive(int, _core.MAX_LINK_BLOCKS),
        help="default: the threads, and at least 2; on cuda, 32",
    )
    parser.add_argument(
        "-b", "--minbytes", type=byte_count, default="16", help="of a block (default: 16)"
    )
    parser.add_argument("-e", "--maxbytes", type=byte_count, default="1M", help="default: 1M")
    parser.add_argument(
        "--staging", type=byte_count, default="16K", help="a block's buffer (default: 16K)"
    )
    parser.add_argument(
        "--split",
        type=_split,
        default="3/5",
        help="the share over shared memory when both links work, or auto to find it (default: 3/5)",
    )
    parser.add_argument(
        "--count", type=positive(int, 1 << 20), help="repeats (default: by the size)"
    )
    parser.add_argument(
        "--no-torch", action="store_true", help="do not give local ranks Gloo as their engine"
    )
    parser.add_argument("--tables", action="store_true", help="also print each size's blocks")
    add_timing_flags(parser, plot="bandwidth by size, with the blocks' spread")


def run(options: argparse.Namespace) -> None:
    options.sizes = sizes_between(options.minbytes, options.maxbytes, 2)
    for name in ("maxbytes", "staging"):
        if getattr(options, name) > _MOST_BYTES:
            raise ValueError(f"--{name} is {getattr(options, name)}; the limit is {_MOST_BYTES}")
    ranks.run(_profile, options)


def _profile(group: Group, options: argparse.Namespace) -> None:
    if len(set(options.pair)) < 2 or not set(options.pair) <= set(range(group.size)):
        pair, known = "{} {}".format(*options.pair), f"0 to {group.size - 1}"
        raise ValueError(f"--pair is {pair}, but a link joins two of the ranks, which are {known}")
    if group.rank == 0:
        make_room(options.out / "matrix.csv")
    lacks_engine = ranks.launcher() is None and options.device == "cpu"
    if not lacks_engine or options.no_torch or not importlib.util.find_spec("torch"):
        return _profile_links(group, options)
    gloo = ranks.connect_gloo(group)
    with Group.from_torch() as with_engine:
        _profile_links(with_engine, options)
    gloo.destroy_process_group()


def _profile_links(group: Group, options: argparse.Namespace) -> None:
    prober, pair, sizes = Prober(group, options), options.pair, options.sizes
    threads = int(plait.all_gather(np.array([plait.get_num_threads()], np.float32), group)[pair[0]])
    blocks = options.blocks or (
        32 if options.device == "cuda" else min(max(threads, 2), _core.MAX_LINK_BLOCKS)
    )
    links = prober.links_of(pair)
    series: dict[tuple[str, str], list[Frame]] = {}
    cases = list(itertools.product([options.op] if options.op else ["put", "get"], links))
    for operation, link in with_progress(cases, "link") if group.rank == 0 else cases:
        share = options.split
        if share == "auto":
            share = prober.find_split(operation, pair, sizes[-1], blocks) if link == BOTH else 1
        # The largest first, as that is the one that may be refused.
        frames = [
            prober.measure(operation, link, pair, size, blocks, share) for size in reversed(sizes)
        ]
        series[operation, link] = frames[::-1]
    matrix = prober.matrix(sizes, blocks) if group.size > 2 else []
    if group.rank > 0:
        return

    heading = f"{name_machine(options.device)}; rank {pair[0]} with rank {pair[1]}, {blocks} blocks"
    report.write_files(options.out, series, matrix)
    if options.plot:
        report.plot(options.plot, series, heading)
    if options.json:
        facts = {"pair": pair, "blocks": blocks, **report.as_json(series, matrix)}
        print_json(describe_machine(group) | facts)
        return
    print(heading)
    if options.tables:
        report.show_frames(series)
    report.show(series, matrix)
    if ENGINE not in links and options.device == "cpu":
        print("These ranks have no engine: install torch, or start them with mpiexec.")
    print(f"{options.out.resolve()} has the CSV files, and --tables prints every block's time.")
