"""The harness for `--device cuda`. It needs torch, for the GPU's memory, graphs and clock."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from plait.cli.bench.harness import WEIGHT_SETS, Harness


class GpuHarness(Harness):
    """Times replays of CUDA graphs, so that neither side pays for Python or for launching."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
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

    def normal(self, shape: Sequence[int], dtype: str = "fp32", deviation: float = 1) -> Any:
        return (self.torch.randn(shape, device="cuda") * deviation).to(self.torch_dtype(dtype))

    def floor(self, read_bytes: int, written_bytes: int, flops: int) -> float:
        return max((read_bytes + written_bytes) / self.limits["copy"], flops / self.limits["bf16"])

    def peak_memory(self, step: Callable[[], object]) -> int:
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        step()
        return int(self.torch.cuda.max_memory_allocated() - before)

    def _clock(self, function: Callable[[], object]) -> float:
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def _stopwatch(self, function: Callable[[], object]) -> tuple[Callable[[], float], int]:
        """A batch is a graph of enough calls to drown the cost of starting it."""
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
        return lambda: self._clock(graph.replay), calls
