"""`plait bench comm`: the collectives, on several ranks."""

import argparse
import itertools
from pathlib import Path

from plait import Group
from plait.cli import plots, ranks
from plait.cli.bench import collectives, fused
from plait.cli.bench.harness import Row
from plait.cli.bench.ranks import RankHarness
from plait.cli.info import describe_machine, name_machine
from plait.cli.options import byte_count, positive, sizes_between
from plait.cli.output import print_json

_OPERATORS = (*collectives.OPERATORS, *fused.SHAPES)


def add_arguments(group: argparse._ArgumentGroup) -> None:
    ranks.add_arguments(group)
    group.add_argument(
        "--op", nargs="+", choices=_OPERATORS, metavar="NAME", help=", ".join(_OPERATORS)
    )
    group.add_argument("-b", "--minbytes", type=byte_count, default="8K", help="default: 8K")
    group.add_argument("-e", "--maxbytes", type=byte_count, default="4M", help="default: 4M")
    group.add_argument(
        "-f", "--stepfactor", type=positive(int, 1 << 20), default=8, help="default: 8"
    )


def run(options: argparse.Namespace) -> None:
    if options.stepfactor < 2:
        raise ValueError(f"--stepfactor is {options.stepfactor}; expected at least 2")
    options.sizes = sizes_between(options.minbytes, options.maxbytes, options.stepfactor)
    ranks.run(_measure, options)


def _plot(path: Path, plain: list[Row], products: list[Row], machine: str) -> None:
    with plots.panels(
        path, f"Collectives\n{machine}", bool(plain) + bool(products), size=(6.5, 4.5)
    ) as panels:
        if plain:
            collectives.plot(panels[0], plain)
        if products:
            fused.plot(panels[-1], products)


def _measure(group: Group, options: argparse.Namespace) -> None:
    harness = RankHarness(group, options)
    harness.require_memory(
        f"{options.maxbytes} bytes", 16 * options.maxbytes * group.size * group.host_ranks
    )
    for m, n, k in options.mnk or []:
        needed = 32 * (group.size * m * (k + n) + k * n) * group.host_ranks
        harness.require_memory(f"the shape {[m, n, k]}", needed)
    plain, products = [], []
    for dtype, operator in itertools.product(options.dtype or ["bf16"], options.op or _OPERATORS):
        if operator in fused.SHAPES:
            shapes = options.mnk or fused.SHAPES[operator]
            products += [fused.measure(harness, operator, shape, dtype) for shape in shapes]
        else:
            plain += [collectives.measure(harness, operator, size, dtype) for size in options.sizes]
    if harness.gloo:
        harness.gloo.destroy_process_group()
    if group.rank > 0:
        return
    machine = {**describe_machine(group), "torch": harness.torch_version}
    if options.plot:
        _plot(options.plot, plain, products, name_machine(options.device, group))
    if options.json:
        print_json({**machine, "collectives": plain, "fused": products})
    else:
        print(name_machine(options.device, group))
        for suite, rows in ((collectives, plain), (fused, products)):
            if rows:
                suite.show(rows)
    if wrong := sum(row["wrong"] for row in plain + products):
        raise RuntimeError(f"{wrong} values were wrong")
