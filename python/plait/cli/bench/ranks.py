"""What `plait bench comm` needs of several ranks: a common clock, and the peers' connections."""

import argparse
import importlib
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plait
from plait.cli import ranks
from plait.cli.bench.harness import ROUNDS, Harness
from plait.cli.info import device_of


class RankHarness(Harness):
    """Every figure is the slowest rank's. `gloo` and `mpi` are None where there is none.

    Ranks take the GPUs in turn. There, times include launching, and no peer runs beside them.
    """

    def __init__(self, group: plait.Group, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.group, self._random = group, np.random.default_rng(group.rank)
        self.mpi: Any = None
        self.gloo: Any = ranks.connect_gloo(group) if self.torch and self.device == "cpu" else None
        self.on_plait: Any = self.gloo and ranks.quietly(self.gloo.new_group, backend="plait")
        if self.device == "cuda":
            self.torch.cuda.set_device(device_of("cuda", group.rank))
        elif ranks.launcher() == "mpi":
            self.mpi = importlib.import_module("mpi4py.MPI")

    def measure_limits(self) -> dict[str, float]:
        return {}

    def gather(self, *values: Any) -> NDArray[np.float32]:
        return plait.all_gather(np.array([values], np.float32), self.group)

    def _synchronize(self) -> None:
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def _slowest(self, function: Callable[[], object], calls: int) -> float:
        self._synchronize()
        self.gather(0)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        self._synchronize()
        return float(self.gather(time.perf_counter() - start).max())

    def _stopwatch(self, function: Callable[[], object]) -> tuple[Callable[[], float], int]:
        function()  # touches fresh memory
        calls = math.ceil(self._seconds / ROUNDS / self._slowest(function, 1))
        return lambda: self._slowest(function, calls), calls
