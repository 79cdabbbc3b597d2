"""Runs transformers' own forwards on small made-up weights, to compare their numbers with ours.

The real weights are never touched, so they may be offloaded, sharded or not yet loaded.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

WIDTH = 8


@contextmanager
def probing() -> Iterator[None]:
    """Sets aside the caller's default device, autocast and gradient mode."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.inference_mode(False):  # noqa: SIM117
        with torch.enable_grad():
            yield


def normal(*shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def tokens(*shape: int) -> Tensor:
    """Four of them, from small enough to show an epsilon to large enough to show a clamp."""
    sizes = torch.tensor([0.1, 1, 30, 1e5], dtype=torch.float32)
    return (normal(1, 4, *shape) * sizes.view(4, *[1] * len(shape))).requires_grad_()


def function(seed: int) -> Callable[[Tensor], Tensor]:
    """Stands in for a part of a layer. Each seed gives another, so that their order shows."""
    return lambda u: u @ normal(WIDTH, WIDTH, seed=seed) / 3


def stand_in(module: nn.Module, module_class: type[nn.Module], **members: Any) -> Any:
    """Has the module's plain settings and `members`. A forward that needs anything else raises."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    if unknown := [name for name, _ in own if name not in members]:
        raise ValueError(f"it has a tensor named {unknown[0]}")
    probe = object.__new__(module_class)
    nn.Module.__init__(probe)
    plain = bool | int | float | str | None
    settings = {
        name: value
        for name, value in vars(module).items()
        if (isinstance(value, plain) or name == "config") and not name.startswith("_plait")
    }
    vars(probe).update(settings | {"training": True} | members)
    return probe


def require_same(theirs: Callable[[Tensor], Any], ours: Callable[[Tensor], Any], x: Tensor) -> None:
    """The tensors that they return for x, and x's gradient, token by token."""

    def outcome(function: Callable[[Tensor], Any]) -> list[Tensor]:
        returned = function(x)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        weights = [normal(*result.shape, seed=1) for result in results]
        return [*results, *torch.autograd.grad(results, x, weights)]

    for expected, got in zip(outcome(theirs), outcome(ours), strict=True):
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            raise ValueError(f"it gives {expected.dtype} {list(expected.shape)}")
        gap, size = (each[0].detach().flatten(1).norm(dim=1) for each in (got - expected, expected))
        error = float((gap / size.clamp(min=1e-30)).max())
        if not error < 1e-4:
            raise ValueError(f"its numbers differ by {error:.1g} of their size")


def require_rms_norm(norm: nn.Module, norm_class: type[nn.Module], weight: Tensor | None) -> bool:
    """Returns whether its result has its input's type, whatever its weight's."""
    eps = 0.2
    probe = stand_in(norm, norm_class, weight=weight, eps=eps, variance_epsilon=eps)
    x = tokens(WIDTH)
    require_same(probe.forward, lambda x: torch.rms_norm(x, x.shape[-1:], weight, eps), x)
    return bool(probe.forward(x.bfloat16()).dtype == torch.bfloat16)
