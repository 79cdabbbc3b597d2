"""Turns a caller's tensors into flat buffers, and back.

Gloo takes a tensor for one run of memory, whatever its strides. So any other tensor, and any list
of tensors, travels through a buffer.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for each in value for tensor in tensors_in(each)]


def is_dense(x: Tensor) -> bool:
    """Whether its memory holds its values, in order and with no gaps."""
    return x.is_contiguous() and not (x.is_conj() or x.is_neg())


def require_writable(name: str, out: Tensor) -> None:
    reach = 1
    for stride, size in [] if is_dense(out) else sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(
                f"{name}: an output has shape {list(out.shape)} and strides {list(out.stride())}, "
                "so some of its values share memory; pass a clone"
            )
        reach += stride * (size - 1)


def _is_own_buffer(tensors: Sequence[Tensor]) -> bool:
    return len(tensors) == 1 and is_dense(tensors[0])


def _places(buffer: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that has to be copied, with its place in the buffer."""
    start = 0
    for tensor in [] if _is_own_buffer(tensors) else tensors:
        # Through `data`, a result does not count as a change for autograd, just as on Gloo.
        yield tensor.data, buffer[start : start + tensor.numel()].view(tensor.shape)
        start += tensor.numel()


def buffer_for(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """Room for all their values. A single dense tensor is its own buffer."""
    if _is_own_buffer(tensors):
        return tensors[0].data.as_strided((tensors[0].numel(),), (1,))
    return torch.empty(sum(map(Tensor.numel, tensors)), dtype=like.dtype, device=like.device)


def read(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    buffer = buffer_for(tensors, like)
    for tensor, place in _places(buffer, tensors):
        place.copy_(tensor)
    return buffer


def write_back(buffer: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, place in _places(buffer, tensors):
        tensor.copy_(place)
