"""How the commands print: a table for people, or JSON for programs."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

# These reach the user as one line, with no traceback.
FAILURES = (ValueError, TypeError, RuntimeError, MemoryError, OSError)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, labels: int = 1) -> None:
    """The first `labels` columns are text, and the rest numbers."""
    columns = [
        Column(header, justify="left" if index < labels else "right", no_wrap=True)
        for index, header in enumerate(headers)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    # Wider than any table, so that no figure is ever cut short to fit.
    Console(file=sys.stdout, markup=False, width=200).print(table)
