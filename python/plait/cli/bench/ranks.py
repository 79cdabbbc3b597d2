"""What `plait bench comm` needs of several ranks: a common clock, and the peers' connections."""

from __future__ import annotations

import importlib
import math
import os
import socket
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plait
from plait.cli import ranks
from plait.cli.bench.harness import ROUNDS, Harness


class RankHarness(Harness):
    """Every figure is the slowest rank's. `gloo` and `mpi` are None where there is none."""

    def __init__(
        self, group: plait.Group, threads: int | None, seconds: float, *, with_torch: bool
    ) -> None:
        self.group = group
        cores = len(os.sched_getaffinity(0))
        share = max(min(cores, (os.cpu_count() or 1) // group.host_ranks), 1)
        super().__init__(threads or share, seconds, with_torch=with_torch)
        self._random = np.random.default_rng(group.rank)
        self.mpi: Any = importlib.import_module("mpi4py.MPI") if ranks.launcher() == "mpi" else None
        self.gloo: Any = self._connect_gloo() if self.torch else None

    def measure_limits(self) -> dict[str, float]:
        return {}

    def gather(self, *values: Any) -> NDArray[np.float32]:
        return plait.all_gather(np.array([values], np.float32), self.group)

    def _connect_gloo(self) -> Any:
        distributed, group = self.torch.distributed, self.group
        if not distributed.is_initialized():
            name = socket.gethostname().encode().ljust(255, b"\0")
            first = self.gather(*name)[0].astype(np.uint8).tobytes().rstrip(b"\0").decode()
            address = os.environ.get(
                "MASTER_ADDR", "localhost" if first == socket.gethostname() else first
            )
            store = None
            if group.rank == 0:
                store = distributed.TCPStore(address, 0, group.size, True, wait_for_workers=False)
            port = int(self.gather(store.port if store else 0)[0, 0])
            store = store or distributed.TCPStore(address, port, group.size)
            distributed.init_process_group(
                "gloo", store=store, rank=group.rank, world_size=group.size
            )
        return distributed

    def _clock(self, function: Callable[[], object], calls: int) -> float:
        self.gather(0)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return float(self.gather((time.perf_counter() - start) / calls).max())

    def time(self, contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        calls = {}
        for name, function in contenders.items():
            function()  # touches fresh memory
            calls[name] = math.ceil(self._seconds / ROUNDS / self._clock(function, 1))
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, function in contenders.items():
                samples[name].append(self._clock(function, calls[name]))
        return {name: statistics.median(times) for name, times in samples.items()}
