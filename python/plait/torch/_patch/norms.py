"""The norms in front of a layer's sublayers, which the pre kernels can do in their own pass."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait.torch._patch import probes, watchers
from plait.torch._patch.families import origin_of
from plait.torch._routes import has_kernels


class KnownNorm(NamedTuple):
    """A forward whose numbers are those of the kernels' norm."""

    forward: Any
    keeps_dtype: bool  # whatever its weight's

    def can_fold(self, norm: Any, x: Tensor) -> bool:
        return watchers.runs_only(norm, self.forward) and (
            norm.weight.shape == x.shape[-1:]
            and has_kernels(norm.weight)
            and (self.keeps_dtype or x.dtype in (norm.weight.dtype, torch.float32))
        )


def recognise(norm: nn.Module) -> KnownNorm | None:
    origin = origin_of(type(norm))
    if origin is None or origin.kind != "RMSNorm":
        return None
    weight, eps, forward = probes.normal(probes.WIDTH, seed=5), 0.2, type(norm).forward
    base = next(each for each in type(norm).__mro__ if "forward" in vars(each))
    probe = probes.stand_in(norm, base, weight=weight, eps=eps, variance_epsilon=eps)
    x = probes.tokens(probes.WIDTH)
    try:
        probes.require_same(
            probe.forward, lambda x: torch.rms_norm(x, x.shape[-1:], weight, eps), x
        )
    except (AttributeError, ValueError):
        return None
    return KnownNorm(forward, probe.forward(x.bfloat16()).dtype == torch.bfloat16)
