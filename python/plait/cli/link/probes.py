"""The link profile's measurements."""

import argparse
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait import Group, _core
from plait._tune import gpu_of
from plait.cli.info import device_of

SHARED, ENGINE, BOTH = "shared", "engine", "both"
# A block that takes this much longer than the median one is pointed out.
SLOW = 1.25


class Frame(NamedTuple):
    """One measurement. `share` of each block's `size` bytes went over shared memory."""

    operation: str
    link: str
    share: float
    size: int
    staging: int
    repeats: int
    cycles: list[int]
    clock_rate: float

    @property
    def seconds(self) -> list[float]:
        return [cycles / self.repeats / self.clock_rate for cycles in self.cycles]

    @property
    def bandwidth(self) -> float:
        """Bytes a second: all blocks' bytes, over the slowest one's time."""
        return self.size * len(self.cycles) / max(self.seconds)


class Prober:
    """Every rank makes the same calls, and gets the same answers."""

    def __init__(self, group: Group, options: argparse.Namespace) -> None:
        self._group, self._options = group, options
        self._gpu = gpu_of(device_of(options.device, group.rank))

    def measure(
        self,
        operation: str,
        link: str,
        pair: Sequence[int],
        size: int,
        blocks: int,
        share: float = 1,
    ) -> Frame:
        share = {SHARED: 1, ENGINE: 0}.get(link, share)
        shared, staging = round(size * share), self._options.staging
        # Enough repeats to steady the small sizes, and few enough for a slow engine.
        budget = (16 << 20, 200) if link == SHARED else (1 << 20, 20)
        repeats = self._options.count or max(5, min(budget[0] // (size * blocks), budget[1]))
        route = self._group._number, operation == "put", self._gpu, pair[0], pair[1]
        cycles, rate = _core.measure_link(*route, blocks, shared, size - shared, staging, repeats)
        return Frame(operation, link, share, size, staging, repeats, cycles, rate)

    def links_of(self, pair: Sequence[int]) -> list[str]:
        links, refusals = [], []
        for link in (SHARED, ENGINE):
            try:
                self.measure("put", link, pair, 16, 1)
                links.append(link)
            except ValueError as refusal:
                refusals.append(refusal)
        if not links:
            raise refusals[0]
        return [*links, BOTH] if len(links) == 2 else links

    def find_split(self, operation: str, pair: Sequence[int], size: int, blocks: int) -> float:
        """The share over shared memory that moves the largest size fastest."""

        def speed(link: str, share: float = 1) -> float:
            return self.measure(operation, link, pair, size, blocks, share).bandwidth

        shared, engine = speed(SHARED), speed(ENGINE)
        balanced = shared / (shared + engine)  # where both would finish at once, were they apart
        shares = sorted({round(balanced, 2), *(step / 10 for step in range(11))})
        return max(shares, key=lambda share: speed(BOTH, share))

    def matrix(self, sizes: Sequence[int], blocks: int) -> list[dict[str, Any]]:
        """Puts between every two ranks, over the link that a collective would take."""
        cells = []
        for pair in itertools.permutations(range(self._group.size), 2):
            link = self.links_of(pair)[0]
            latency = self.measure("put", link, pair, sizes[0], 1).seconds[0]
            rate = self.measure("put", link, pair, sizes[-1], blocks).bandwidth
            figures = {"latency_seconds": latency, "bytes_per_second": rate}
            cells.append({"from": pair[0], "to": pair[1], "link": link, **figures})
        return cells


def slow_blocks(frames: Sequence[Frame]) -> dict[int, float]:
    """Those that are slow in the median of the three largest sizes, and by what factor.

    At small sizes, blocks that share a worker or the engine just wait their turn.
    """
    large = [frame for frame in frames if frame.size >= 8 * frame.staging][-3:]
    lags = [
        [time / statistics.median_low(frame.seconds) for time in frame.seconds] for frame in large
    ]
    factors = (statistics.median(each) for each in zip(*lags, strict=True))
    return {block: factor for block, factor in enumerate(factors) if factor > SLOW}
