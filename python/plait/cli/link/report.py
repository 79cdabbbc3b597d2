"""The link profile as tables, CSV files and a picture. Its GB is 2**30 bytes, as in Ascend's."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plait.cli import plots
from plait.cli.files import write_csv
from plait.cli.link.probes import BOTH, SHARED, Frame, slow_blocks
from plait.cli.output import print_table

GB = 2**30
Series = Mapping[tuple[str, str], Sequence[Frame]]  # by operation and link
Matrix = Sequence[Mapping[str, Any]]

_COLUMNS = "B/PerBlock,DataSize/B,Blocks,UBsize/KB,Bandwidth/GB/s,CoreMaxTime/us,CoreAvgTime/us"


def name_of(frame: Frame) -> str:
    if frame.link == BOTH:
        return f"both links ({frame.share:.0%} over shared memory)"
    return "shared memory" if frame.link == SHARED else "the engine's link"


def write_files(folder: Path, series: Series, matrix: Matrix) -> None:
    for (operation, link), frames in series.items():
        blocks = len(frames[0].cycles)
        rows: list[Sequence[object]] = [
            [*_COLUMNS.split(","), *(f"Core{k}Time/us" for k in range(blocks))]
        ]
        for frame in frames:
            times = [max(frame.seconds), statistics.mean(frame.seconds), *frame.seconds]
            sizes = [frame.size, frame.size * blocks, blocks, f"{frame.staging / 1024:g}"]
            rows.append(
                [*sizes, f"{frame.bandwidth / GB:.6g}", *(f"{time * 1e6:.6g}" for time in times)]
            )
        write_csv(folder / f"{operation}_{link}.csv", rows)
    if matrix:
        rows = [["From", "To", "Link", "Latency/us", "Bandwidth/GB/s"]]
        for cell in matrix:
            latency, rate = cell["latency_seconds"] * 1e6, cell["bytes_per_second"] / GB
            rows.append([cell["from"], cell["to"], cell["link"], f"{latency:.6g}", f"{rate:.6g}"])
        write_csv(folder / "matrix.csv", rows)


def _show_frame(number: int, frame: Frame) -> None:
    print(f"\n{frame.operation} over {name_of(frame)}; clock {frame.clock_rate / 1e6:.0f} MHz\n")
    headings = ["BlockID", "FrameID", "B/PerBlock", "Cycles", "Count", "AvgTime(us)"]
    rows = (
        (block, number, frame.size, cycles, frame.repeats, f"{frame.seconds[block] * 1e6:.3f}")
        for block, cycles in enumerate(frame.cycles)
    )
    print_table((dict(zip(headings, row, strict=True)) for row in rows), labels=0)
    print(
        f"slowest block {max(frame.seconds) * 1e6:.3f} us, "
        f"average {statistics.mean(frame.seconds) * 1e6:.3f} us, "
        f"bandwidth {frame.bandwidth / GB:.4g} GB/s"
    )


def _show_matrix(title: str, matrix: Matrix, field: str, scale: float) -> None:
    ranks = range(max(cell["to"] for cell in matrix) + 1)
    cells = {(cell["from"], cell["to"]): f"{cell[field] * scale:.3g}" for cell in matrix}
    print(f"\n{title}\n")
    print_table(
        {"": f"from {row}", **{f"to {to}": cells.get((row, to), "-") for to in ranks}}
        for row in ranks
    )


def show_frames(series: Series) -> None:
    for number, frame in enumerate(itertools.chain(*series.values())):
        _show_frame(number, frame)


def _summary(frames: Sequence[Frame]) -> dict[str, object]:
    best, slow = max(frames, key=lambda frame: frame.bandwidth), slow_blocks(frames)
    return {
        "": best.operation,
        "over": name_of(best),
        "slow blocks": ", ".join(f"{block} ({by:.1f}x)" for block, by in slow.items()) or "none",
        "least time (us)": f"{min(max(frame.seconds) for frame in frames) * 1e6:.3f}",
        "most GB/s": f"{best.bandwidth / GB:.4g}",
        "at B/PerBlock": best.size,
    }


def show(series: Series, matrix: Matrix) -> None:
    print("\nSummary\n")
    print_table(map(_summary, series.values()), labels=3)
    if matrix:
        _show_matrix("A put's latency (us), at the least size", matrix, "latency_seconds", 1e6)
        _show_matrix("Its bandwidth (GB/s), at the greatest", matrix, "bytes_per_second", 1 / GB)
    print("\nEvery byte was verified. GB is 2^30 bytes, here and in the CSV files.")


def as_json(series: Series, matrix: Matrix) -> dict[str, Any]:
    def fields(frame: Frame) -> dict[str, Any]:
        return {**frame._asdict(), "seconds": frame.seconds, "bytes_per_second": frame.bandwidth}

    profiles = [
        {
            "operation": operation,
            "link": link,
            "slow_blocks": list(slow_blocks(frames)),
            "frames": [fields(frame) for frame in frames],
        }
        for (operation, link), frames in series.items()
    ]
    return {"profiles": profiles, "matrix": matrix}


def plot(path: Path, series: Series, heading: str) -> None:
    operations = list(dict.fromkeys(operation for operation, _ in series))
    title = f"Bandwidth by size; the bands reach up to the fastest block's pace\n{heading}"
    with plots.panels(path, title, len(operations), size=(5.6, 4.2)) as panels:
        for (operation, _), frames in series.items():
            axes, sizes = panels[operations.index(operation)], [frame.size for frame in frames]
            slowest = [frame.bandwidth / GB for frame in frames]
            fastest = [
                frame.bandwidth / GB * max(frame.seconds) / min(frame.seconds) for frame in frames
            ]
            (line,) = axes.plot(sizes, slowest, marker=".", label=name_of(frames[0]))
            axes.fill_between(
                sizes, slowest, fastest, color=line.get_color(), alpha=0.25, linewidth=0
            )
        for axes, operation in zip(panels, operations, strict=True):
            plots.by_size(axes, "bytes in each block")
            axes.set(title=operation, ylabel="GB/s (2³⁰ bytes)")
            axes.legend(frameon=False, fontsize=9, loc="lower right")
