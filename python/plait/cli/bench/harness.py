"""What the benchmark suites share: the library under test, data, timing and the limits."""

import argparse
import ctypes
import importlib
import importlib.util
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil  # type: ignore[import-untyped]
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

    def __init__(self, options: argparse.Namespace) -> None:
        plait.set_num_threads(options.threads or plait.get_num_threads())
        self.device, self._seconds = options.device, options.seconds
        self._random = np.random.default_rng(0)
        self.torch: Any = None
        self.torch_version: str | None = None
        self.plait: Any = plait
        self._frontend: Any = FRONTEND
        if not options.no_torch and importlib.util.find_spec("torch"):
            self.torch = importlib.import_module("torch")
            self.torch.set_num_threads(plait.get_num_threads())
            self.torch_version = str(self.torch.__version__)
            self.plait = importlib.import_module("plait.torch")
            self._frontend = importlib.import_module("plait.torch._operators.library").FRONTEND
        if self.device == "cuda" and not (self.torch and self.torch.cuda.is_available()):
            raise ValueError("--device is cuda, which needs a CUDA build of PyTorch")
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

    def require_memory(self, what: str, needed: int) -> None:
        total = psutil.virtual_memory().total
        if self.device == "cuda":
            total = self.torch.cuda.get_device_properties().total_memory
        if needed > total:
            raise ValueError(
                f"{what} needs about {needed / 1e9:.0f} GB; "
                f"the {self.device} device has {total / 1e9:.0f} GB"
            )

    def torch_dtype(self, dtype: str) -> Any:
        return getattr(self.torch, DTYPES[dtype])

    def array(self, values: NDArray[Any], dtype: str = "fp32") -> Any:
        if self.torch is None:
            return values.astype(dtype_of(dtype))
        return self.torch.from_numpy(values).to(self.device, self.torch_dtype(dtype), copy=True)

    def normal(self, shape: Sequence[int], dtype: str = "fp32", deviation: float = 1) -> Any:
        values = self._random.standard_normal(shape, dtype=np.float32)
        return self.array(values * np.float32(deviation), dtype)

    def float64(self, array: Any) -> NDArray[np.float64]:
        return np.asarray(array.detach().cpu().double() if self.torch else array, dtype=np.float64)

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

    def _stopwatch(self, function: Callable[[], object]) -> tuple[Callable[[], float], int]:
        """Returns a function that times a batch of calls, and the number of calls in a batch."""
        function()  # compiles, and touches fresh memory

        def run() -> float:
            start = time.perf_counter()
            function()
            return time.perf_counter() - start

        return run, 1

    def time(self, contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """Each one's median seconds a call. They take turns, so that noise falls on all alike.

        Only the stopwatches' seconds decide when to stop, so all ranks make the same calls.
        """
        stopwatches = {name: self._stopwatch(function) for name, function in contenders.items()}
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        spent = 0.0
        for done in range(ROUNDS):
            if done >= FEWEST_ROUNDS and spent > 3 * self._seconds * len(contenders):
                break
            for name, (run, calls) in stopwatches.items():
                start = spent
                while spent - start < self._seconds / ROUNDS:
                    seconds = run()
                    samples[name].append(seconds / calls)
                    spent += seconds
        return {name: statistics.median(times) for name, times in samples.items()}
