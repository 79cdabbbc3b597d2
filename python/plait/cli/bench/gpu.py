"""The harness for `--device cuda`. It needs torch, for the GPU's memory, graphs and clock."""

from __future__ import annotations

import importlib
import importlib.util
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.cli.bench.harness import ROUNDS, WEIGHT_SETS, Harness


class GpuHarness(Harness):
    """Times replays of CUDA graphs, so that neither side pays for Python or for launching."""

    device = "cuda"

    def __init__(self, threads: int | None, seconds: float, *, with_torch: bool) -> None:
        if not (
            with_torch
            and importlib.util.find_spec("torch")
            and importlib.import_module("torch").cuda.is_available()
        ):
            raise ValueError("--device is cuda, which needs a CUDA build of PyTorch")
        super().__init__(threads, seconds, with_torch=True)
        self.torch.manual_seed(0)

    def measure_limits(self) -> dict[str, float]:
        source, square = self.normal((1 << 28,)), self.normal((8192, 8192), "bf16")
        target = source.clone()
        times = self.time({"copy": lambda: target.copy_(source), "bf16": lambda: square @ square})
        return {"copy": 2 * source.nbytes / times["copy"], "bf16": 2 * 8192**3 / times["bf16"]}

    def refresh_limits(self, case_bytes: int) -> None:
        """A GPU's bandwidth is its own."""

    def describe(self, machine: Mapping[str, Any]) -> str:
        gpu = machine["gpus"][0]
        return (
            f"{gpu['model']}, {gpu['architecture']} kernels\n"
            f"copy {self.limits['copy'] / 1e9:.0f} GB/s, "
            f"a large bf16 matmul {self.limits['bf16'] / 1e12:.0f} TFLOP/s\n"
            "times are of replayed CUDA graphs"
        )

    def memory_bytes(self) -> int:
        return int(self.torch.cuda.get_device_properties().total_memory)

    def normal(self, shape: Sequence[int], dtype: str = "fp32", deviation: float = 1) -> Any:
        return (self.torch.randn(shape, device="cuda") * deviation).to(self.torch_dtype(dtype))

    def float64(self, array: Any) -> NDArray[np.float64]:
        return super().float64(array.cpu())

    def floor(self, read_bytes: int, written_bytes: int, flops: int) -> float:
        return max((read_bytes + written_bytes) / self.limits["copy"], flops / self.limits["bf16"])

    def peak_memory(self, step: Callable[[], object]) -> int:
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        step()
        return int(self.torch.cuda.max_memory_allocated() - before)

    def time(self, contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        graphs = {name: self._capture(function) for name, function in contenders.items()}
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, (graph, calls) in graphs.items():
                spent = 0.0
                while spent < self._seconds / ROUNDS:
                    seconds = self._clock(graph.replay)
                    samples[name].append(seconds / calls)
                    spent += seconds
        return {name: statistics.median(times) for name, times in samples.items()}

    def _clock(self, function: Callable[[], object]) -> float:
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def _capture(self, function: Callable[[], object]) -> tuple[Any, int]:
        """A graph of enough calls to drown the cost of starting it, and how many they are."""
        cuda = self.torch.cuda
        stream, graph = cuda.Stream(), cuda.CUDAGraph()
        stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream):
            function()  # compiles
            calls = WEIGHT_SETS if min(self._clock(function) for _ in range(3)) < 1e-3 else 8
            graph.capture_begin()
            for _ in range(calls):
                function()
            graph.capture_end()
        return graph, calls
