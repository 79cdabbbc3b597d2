"""Registers functions as `torch.ops.plait`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _core
from plait._schema import Parameter
from plait.torch._operators import routes

FRONTEND = _core.TorchFrontend()
LIBRARY = torch.library.Library("plait", "DEF")

Results = tuple[Tensor | None, ...]


def as_tuple(results: Tensor | Results) -> Results:
    return results if isinstance(results, tuple) else (results,)


def or_none(result: Tensor | None) -> Tensor | None:
    """torch's schemas have no optional results, so an empty vector stands in for None."""
    return None if result is None or (result.dim() == 1 and result.shape[0] == 0) else result


def require_writable(operator: str, out: Any) -> None:
    """torch refuses this write too, as it has no version counter to tell autograd of it."""
    if isinstance(out, Tensor) and out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{operator}: out is an inference tensor, which can be written only in inference mode"
        )


def empty_weight(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On huge pages, which are quicker to fill and to stream through."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    _core.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def counting(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        routes.count(name, "kernel")
        return kernel(*arguments)

    return call


def register(
    name: str,
    parameters: Sequence[Parameter],
    count: int,
    run: Callable[..., Tensor | Results],
    describe: Callable[..., Results] | None,
) -> Any:
    """Defines an operator that returns the last `count` results of `run`.

    `describe` makes empty ones of the same shapes. Without it, torch looks inside `run`.
    """

    def for_torch(function: Callable[..., Tensor | Results]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            every = as_tuple(function(*arguments))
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
