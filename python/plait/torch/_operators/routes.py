"""Whether a call runs on a kernel or on its plain definition, and a way to see which."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from plait import _core
from plait._types import ALL_TYPES, TYPES
from plait.torch import _private

# By plait_dtype's numbers.
DTYPES = (None, *(getattr(torch, each.full_name) for each in TYPES.values()))
ALL_DTYPES = (None, *(getattr(torch, each.full_name) for each in ALL_TYPES))
# AMD's GPUs go by the name "cuda" too.
HAS_CUDA = _core.HAS_CUDA and torch.version.hip is None

# Launchers for other devices, by their type, that a user has turned on.
DEVICE_KERNELS: dict[str, Any] = {}

COUNTERS: list[Counter[tuple[str, str]]] = []


def has_kernels(x: Tensor) -> bool:
    return x.dtype in DTYPES and (x.is_cpu or (x.is_cuda and HAS_CUDA))


def has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return any(
        each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


def needs_plain(main: Tensor, tensors: Sequence[Tensor], has_cuda_kernel: bool) -> bool:
    """Only the `main` operand's type counts, so a stray float64 weight is an error, not slow."""
    if main.is_cuda and not (_core.HAS_CUDA or torch.version.hip or torch.compiler.is_compiling()):
        warnings.warn("this Plait was built without CUDA, so it runs plain PyTorch", stacklevel=1)
    if main.dtype == torch.float64:
        return True
    if not (main.is_cpu or main.is_meta or (main.is_cuda and has_cuda_kernel)):
        return True
    is_differentiating = _private.is_func_differentiating()
    if is_differentiating is None:
        is_differentiating = any(torch.func.debug_unwrap(each) is not each for each in tensors)
    return is_differentiating or has_tangent(tensors)


def run_on_device(name: str, arguments: Sequence[Any]) -> Any:
    """None unless there is such a kernel. They have no gradients, and nothing can trace them."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    launcher = getattr(DEVICE_KERNELS.get(tensors[0].device.type), name, None)
    if (
        launcher is None
        or _private.is_observed()
        or any(
            each.dtype not in DTYPES or (each.requires_grad and torch.is_grad_enabled())
            for each in tensors
        )
    ):
        return None
    return launcher(*arguments)


def count(operator: str, route: str) -> None:
    for counter in COUNTERS:
        counter[operator, route] += 1


@contextlib.contextmanager
def count_routes() -> Iterator[Counter[tuple[str, str]]]:
    """Counts all threads' calls meanwhile, by operator and route: "kernel" or "plain".

    A plain definition that `torch.compile` has taken into a graph is no longer a call.
    """
    counter: Counter[tuple[str, str]] = Counter()
    COUNTERS.append(counter)
    try:
        yield counter
    finally:
        COUNTERS[:] = [each for each in COUNTERS if each is not counter]
