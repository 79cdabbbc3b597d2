"""How the commands print: a table for people, or JSON for programs."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

# These reach the user as one line, with no traceback.
FAILURES = (
    ValueError,
    TypeError,
    RuntimeError,
    MemoryError,
    OSError,
    ImportError,
    FloatingPointError,
)

_Case = TypeVar("_Case")


def print_note(text: str) -> None:
    """On standard error, so that it is no part of a report."""
    print(text, file=sys.stderr)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_table(rows: Iterable[Mapping[str, object]], *, labels: int = 1) -> None:
    """Each row has its cells by their headings. The first `labels` are text, the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, header_style="")
    for row in rows:
        for index, heading in enumerate([] if table.columns else row):
            table.add_column(heading, justify="left" if index < labels else "right", no_wrap=True)
        table.add_row(*map(str, row.values()))
    # Wider than any table, so that no figure is ever cut short to fit.
    Console(file=sys.stdout, markup=False, width=200).print(table)


def format_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share that is done."""
    console, drawn = Console(stderr=True), time.monotonic()
    # It has no thread, and is seldom drawn, as either would take a core from the kernels.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(escape(label), total=1)

        def advance(done: float) -> None:
            nonlocal drawn
            if time.monotonic() > drawn + 0.25:
                bar.update(task, completed=done, refresh=True)
                drawn = time.monotonic()

        yield advance


def with_progress(cases: Sequence[_Case], label: str) -> Iterator[_Case]:
    with progress_bar(label) as advance:
        for index, case in enumerate(cases):
            advance(index / len(cases))
            yield case
