"""What the benchmark suites share: the library under test, data, timing and the limits."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import math
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plait
from plait._arrays import FRONTEND
from plait.cli.array_files import DTYPES, dtype_of

ROUNDS = 9
# For calls so slow that the time for all the rounds has passed.
FEWEST_ROUNDS = 3
# DeepSeek-V4-Flash has two hyper-connections in each of 43 layers.
WEIGHT_SETS = 86

Row = dict[str, Any]


def format_ratio(theirs: float | None, ours: float) -> str:
    return "-" if theirs is None else f"{theirs / ours:.2f}x"


def relative_error(got: NDArray[np.float64], expected: Sequence[float]) -> float:
    """The largest error, over the largest expected value."""
    return float(np.abs(got.ravel() - expected).max() / np.abs(expected).max())


class Harness:
    """Runs plait.torch where there is a torch, so that both sides share tensors and threads."""

    device = "cpu"

    def __init__(self, threads: int | None, seconds: float, *, with_torch: bool) -> None:
        plait.set_num_threads(threads or plait.get_num_threads())
        self._seconds = seconds
        self._random = np.random.default_rng(0)
        self.torch: Any = None
        self.torch_version: str | None = None
        self.plait: Any = plait
        frontend: Any = FRONTEND
        if with_torch and importlib.util.find_spec("torch"):
            self.torch = importlib.import_module("torch")
            self.torch.set_num_threads(plait.get_num_threads())
            self.torch_version = str(self.torch.__version__)
            self.plait = importlib.import_module("plait.torch")
            frontend = importlib.import_module("plait.torch._operators.library").FRONTEND
        self._frontend = frontend
        self.limits, self._limits_time = self.measure_limits(), time.monotonic()

    def measure_limits(self) -> dict[str, float]:
        return dict(self._frontend.measure_limits())

    def refresh_limits(self, case_bytes: int) -> None:
        """Before a case beyond the caches. A virtual machine's bandwidth changes by the minute."""
        if case_bytes >= 64 << 20 and time.monotonic() > self._limits_time + 20:
            self.limits, self._limits_time = self.measure_limits(), time.monotonic()

    def describe(self, machine: Mapping[str, Any]) -> str:
        limits = self.limits
        return (
            f"{machine['cpu']}, {machine['isa']} kernels, {machine['threads']} threads\n"
            f"read {limits['read'] / 1e9:.1f} GB/s, write {limits['write'] / 1e9:.1f} GB/s, "
            f"copy {limits['copy'] / 1e9:.1f} GB/s, fp32 peak {limits['fp32'] / 1e9:.0f} GFLOP/s"
        )

    def memory_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def require_memory(self, what: str, needed: int) -> None:
        if needed > self.memory_bytes():
            raise ValueError(
                f"{what} needs about {needed / 1e9:.0f} GB; "
                f"the {self.device} device has {self.memory_bytes() / 1e9:.0f} GB"
            )

    def torch_dtype(self, dtype: str) -> Any:
        return getattr(self.torch, DTYPES[dtype])

    def array(self, values: NDArray[Any], dtype: str = "fp32") -> Any:
        if self.torch is None:
            return values.astype(dtype_of(dtype))
        return self.torch.from_numpy(values).to(self.torch_dtype(dtype), copy=True)

    def normal(self, shape: Sequence[int], dtype: str = "fp32", deviation: float = 1) -> Any:
        values = self._random.standard_normal(shape, dtype=np.float32)
        return self.array(values * np.float32(deviation), dtype)

    def float64(self, array: Any) -> NDArray[np.float64]:
        return np.asarray(array.detach().double() if self.torch else array, dtype=np.float64)

    def values(self, array: Any) -> list[float]:
        return list(self.float64(array).ravel().tolist())

    def floor(self, read_bytes: int, written_bytes: int, flops: int) -> float:
        """The least time that the machine's limits allow."""
        limits = self.limits
        return max(
            (read_bytes + written_bytes) / limits["copy"],
            read_bytes / limits["read"],
            written_bytes / limits["write"],
            flops / limits["fp32"],
        )

    def peak_memory(self, step: Callable[[], object]) -> int:
        """How far one step raises the resident memory, results included.

        It runs on a new thread, so that scratch memory kept from earlier calls is counted again.
        """

        def resident(field: str) -> int:
            status = Path("/proc/self/status").read_text()
            return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024

        plait.release_memory()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = resident("VmRSS")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(step).result()
        return resident("VmHWM") - before

    def time(self, contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """Each one's median seconds a call. They take turns, so that noise falls on all alike."""
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for function in contenders.values():
            function()  # compiles, and touches fresh memory
        late = time.perf_counter() + 3 * self._seconds * len(contenders)
        for done in range(ROUNDS):
            if done >= FEWEST_ROUNDS and time.perf_counter() > late:
                break
            for name, function in contenders.items():
                deadline = time.perf_counter() + self._seconds / ROUNDS
                end = -math.inf
                while end < deadline:
                    start = time.perf_counter()
                    function()
                    end = time.perf_counter()
                    samples[name].append(end - start)
        return {name: statistics.median(times) for name, times in samples.items()}
