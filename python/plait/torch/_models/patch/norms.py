"""The norms in front of a layer's sublayers, which the pre kernels can do in their own pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait.torch._models.patch import probes, watchers
from plait.torch._models.patch.families import origin_of
from plait.torch._models.patch.parts import Norm
from plait.torch._operators.routes import has_kernels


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
    if isinstance(norm, Norm):
        is_usable = norm._plait_is_checked() and norm._plait_has_weight
        return KnownNorm(type(norm).forward, norm._plait_keeps_dtype) if is_usable else None
    origin = origin_of(type(norm))
    if origin is None or origin.kind != "RMSNorm":
        return None
    base = next(each for each in type(norm).__mro__ if "forward" in vars(each))
    try:
        keeps_dtype = probes.require_rms_norm(norm, base, probes.normal(probes.WIDTH, seed=5))
    except (AttributeError, ValueError):
        return None
    return KnownNorm(type(norm).forward, keeps_dtype)
