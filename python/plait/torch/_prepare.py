"""Prepared weights, as torch sees them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from plait._prepared import Prepared
from plait.torch._library import FRONTEND


def prepare(w: Tensor) -> Prepared:
    """Copies the matrix `w` into the kernels' own layout, to be passed in its place."""
    prepared = Prepared(FRONTEND.prepare(w.resolve_neg() if isinstance(w, Tensor) else w))
    unwrap(prepared)  # now, as torch.compile could not trace it later
    return prepared


# So that pickles name the public path.
prepare.__module__ = "plait.torch"


def unwrap(weights: Tensor | Prepared | None) -> Tensor | None:
    if not isinstance(weights, Prepared):
        return weights
    if weights._tensor is None:
        with torch.inference_mode(False):
            weights._tensor = from_dlpack(weights._snapshot.to_dlpack())
    tensor: Tensor = weights._tensor
    return tensor
