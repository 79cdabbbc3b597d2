"""Registers the extension's methods as `torch.ops.plait`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _core

FRONTEND = _core.TorchFrontend()
LIBRARY = torch.library.Library("plait", "DEF")

Results = tuple[Tensor | None, ...]


class Parameter(NamedTuple):
    kind: str  # in torch's schema language
    name: str

    @property
    def is_tensor(self) -> bool:
        return self.kind.startswith("Tensor")


def parse(schema: str) -> list[Parameter]:
    return [Parameter(*parameter.split()) for parameter in schema.split(", ")]


def require_axes(name: str, tensor: Tensor, least: int) -> None:
    if tensor.dim() < least:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected at least {least} axes")


def require_shape(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    """For tensors without data, which the kernels never see. Their sizes may be symbols."""
    if tensor is None:
        return

    def message() -> str:
        return f"{name} has shape {list(tensor.shape)}; expected {list(shape)}"

    torch._check_value(tensor.dim() == len(shape), message)
    for found, expected in zip(tensor.shape, shape, strict=True):
        torch._check_value(found == expected, message)


def register(
    name: str,
    parameters: Sequence[Parameter],
    count: int,
    run: Callable[..., Tensor | Results],
    describe: Callable[..., Results] | None,
) -> Any:
    """Defines an operator that returns the last `count` results of `run`.

    `describe` makes empty ones of the same shapes. A result that is None becomes an empty tensor,
    since torch's schemas have no optional results. Without `describe`, torch looks inside `run`.
    """

    def for_torch(function: Callable[..., Tensor | Results]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            results = function(*arguments)
            every = results if isinstance(results, tuple) else (results,)
            like = next(value for value in arguments if isinstance(value, Tensor))
            tensors = tuple(
                like.new_empty(0, dtype=torch.float32) if result is None else result
                for result in every[len(every) - count :]
            )
            return tensors if count > 1 else next(iter(tensors), None)

        return call

    takes = ", ".join(" ".join(parameter) for parameter in parameters)
    returns = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    LIBRARY.define(f"{name}({takes}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    if describe is None:
        LIBRARY.impl(name, for_torch(run), "CompositeImplicitAutograd")
    else:
        # On every device, so that the library itself says which ones it runs on.
        LIBRARY.impl(name, for_torch(run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"plait::{name}", for_torch(describe), lib=LIBRARY)
    return getattr(torch.ops.plait, name).default
