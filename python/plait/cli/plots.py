"""What the commands' `--plot` pictures share. matplotlib is optional, so only they load it."""

import argparse
import importlib.util
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plait.cli.files import make_room, replacing

_SUFFIXES = (".png", ".svg", ".pdf")
MOST_PANELS = 24
MAIN, FAINT = "tab:blue", "0.55"


def picture_path(text: str) -> Path:
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("drawing needs matplotlib: pip install 'plait[plot]'")
    if Path(text).suffix.lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text} does not end in one of {', '.join(_SUFFIXES)}")
    try:
        make_room(Path(text))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)


@contextmanager
def panels(
    path: Path, title: str, count: int, across: int = 3, size: tuple[float, float] = (4.6, 3.4)
) -> Iterator[list[Any]]:
    """Yields `count` axes, and then saves them."""
    from matplotlib.figure import Figure

    across = min(across, count)
    down = math.ceil(count / across)
    width = max(size[0] * across, 7)
    figure = Figure(figsize=(width, size[1] * down + 0.4), layout="constrained", dpi=110)
    figure.suptitle(title)
    axes = [figure.add_subplot(down, across, index + 1) for index in range(count)]
    for each in axes:
        each.grid(alpha=0.25)
        each.set_axisbelow(True)
        each.spines[["top", "right"]].set_visible(False)
    yield axes
    with replacing(path) as draft:
        figure.savefig(draft)


def format_bytes(count: float, _position: object = None) -> str:
    power = min(int(math.log2(max(count, 1))) // 10, 3)
    return f"{count / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def plain_numbers(axis: Any) -> None:
    """For a logarithmic axis, however short its range."""
    from matplotlib.ticker import LogLocator

    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def by_size(axes: Any, label: str) -> None:
    """Gives a panel sizes across, and a bandwidth up."""
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.xaxis.set_major_formatter(format_bytes)
    plain_numbers(axes.yaxis)
    axes.set_xlabel(label)
