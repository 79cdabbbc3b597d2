from collections.abc import Callable, Sequence
from typing import Any, TypedDict

class CpuInfo(TypedDict):
    model: str
    features: list[str]
    levels: list[str]
    isa: str

class GpuInfo(TypedDict):
    model: str
    architecture: str
    multiprocessors: int
    memory_bytes: int

class CudaInfo(TypedDict):
    architectures: list[str]
    gpus: list[GpuInfo]
    problem: str

class Snapshot:
    is_in_panels: bool
    def to_dlpack(self) -> Any: ...
    def to_bits(self) -> tuple[Any, str]: ...

class Frontend:
    def prepare(self, w: object, /) -> Snapshot: ...
    def measure_limits(self) -> dict[str, float]: ...
    def bind(
        self,
        name: str,
        parameters: Sequence[tuple[str, bool]],
        results: Sequence[str],
        takes_panels: bool,
        /,
    ) -> Callable[..., Any]: ...

class NumpyFrontend(Frontend): ...
class ShapeFrontend(Frontend): ...

class TorchFrontend(Frontend):
    def are_ordinary(
        self, values: tuple[Any, ...], out: Any, recording: bool, on_cuda: bool, /
    ) -> bool: ...

HAS_CUDA: bool
OPERANDS: dict[str, list[str]]
STORAGE_TYPES: list[tuple[int, str, str, int]]
ALL_TYPES: list[tuple[int, str, str, int]]
MAX_STREAMS: int
MAX_LINK_BLOCKS: int
DEFAULT_TIMEOUT: float
TUNED_OPERATORS: list[str]

_Values = Sequence[float]
_Joined = tuple[int, int, int, int, int]

def version() -> str: ...
def cpu_info() -> CpuInfo: ...
def cuda_info() -> CudaInfo: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int, /) -> None: ...
def set_result_cache_size(bytes: int, /) -> None: ...
def release_memory() -> None: ...
def simulate(
    workers: int, repeats: int, calls: Callable[[], object], /
) -> tuple[float, float, int, int]: ...
def variant_named(name: str, /) -> list[float]: ...
def group_from_engine(engine: object, timeout: float, is_forced: bool, /) -> _Joined: ...
def group_from_name(name: str, rank: int, size: int, timeout: float, /) -> _Joined: ...
def check_group(number: int, /) -> None: ...
def set_group_timeout(number: int, seconds: float, /) -> None: ...
def close_group(number: int, /) -> None: ...
def calls_counted() -> int: ...
def skip_call(number: int, /) -> None: ...
def advise_huge_pages(address: int, bytes: int) -> None: ...
def stop_other_threads() -> None: ...
def tune(
    op: str,
    dtype: int,
    gpu: int,
    transpose_a: bool,
    transpose_b: bool,
    sizes: Sequence[int],
    search: int,
    saves: bool,
    plans: Sequence[str] | None,
    group: int,
    progress: Callable[[float], object] | None,
    /,
) -> list[tuple[str, bool, str, float, list[float]]]: ...
def tuning_info() -> tuple[str, int, int, str]: ...
def measure_link(
    group: int,
    is_put: bool,
    gpu: int,
    active: int,
    passive: int,
    blocks: int,
    shared_bytes: int,
    engine_bytes: int,
    staging_bytes: int,
    count: int,
    /,
) -> tuple[list[int], float]: ...
def run_checks(on_cuda: bool, /) -> list[tuple[str, str, float]]: ...
def reference_mix(x: _Values, pre: _Values, /) -> list[float]: ...
def reference_post(y: _Values, x: _Values, post: _Values, comb: _Values, /) -> list[float]: ...
def reference_weights(
    x: _Values, n: int, fn: _Values, scale: _Values, base: _Values, /
) -> tuple[list[float], list[float], list[float]]: ...
