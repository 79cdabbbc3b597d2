"""What `plait bench comm` needs of several ranks: a common clock, and the peers' connections."""

from __future__ import annotations

import importlib
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plait
from plait.cli import ranks
from plait.cli.bench.gpu import GpuHarness
from plait.cli.bench.harness import ROUNDS, Harness
from plait.cli.info import device_of


class RankHarness(Harness):
    """Every figure is the slowest rank's. `gloo` and `mpi` are None where there is none."""

    def __init__(
        self, group: plait.Group, threads: int | None, seconds: float, *, with_torch: bool
    ) -> None:
        self.group = group
        super().__init__(threads, seconds, with_torch=with_torch)
        self._random = np.random.default_rng(group.rank)
        self.mpi: Any = importlib.import_module("mpi4py.MPI") if ranks.launcher() == "mpi" else None
        self.gloo: Any = ranks.connect_gloo(group) if self.torch and self.device == "cpu" else None
        self.on_plait: Any = self.gloo and ranks.quietly(self.gloo.new_group, backend="plait")

    def measure_limits(self) -> dict[str, float]:
        return {}

    def gather(self, *values: Any) -> NDArray[np.float32]:
        return plait.all_gather(np.array([values], np.float32), self.group)

    def synchronize(self) -> None:
        """A call on the CPU has finished when it returns."""

    def _slowest(self, function: Callable[[], object], calls: int) -> float:
        self.synchronize()
        self.gather(0)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        self.synchronize()
        return float(self.gather((time.perf_counter() - start) / calls).max())

    def time(self, contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        calls = {}
        for name, function in contenders.items():
            function()  # touches fresh memory
            calls[name] = math.ceil(self._seconds / ROUNDS / self._slowest(function, 1))
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, function in contenders.items():
                samples[name].append(self._slowest(function, calls[name]))
        return {name: statistics.median(times) for name, times in samples.items()}


class GpuRankHarness(RankHarness, GpuHarness):
    """Ranks take the GPUs in turn. Times include launching, and there is no peer beside them."""

    def __init__(
        self, group: plait.Group, threads: int | None, seconds: float, *, with_torch: bool
    ) -> None:
        super().__init__(group, threads, seconds, with_torch=with_torch)
        self.torch.cuda.set_device(device_of("cuda", group.rank))
        self.mpi = None

    def array(self, values: NDArray[Any], dtype: str = "fp32") -> Any:
        return super().array(values, dtype).cuda()

    def synchronize(self) -> None:
        self.torch.cuda.synchronize()
