"""Prepared weights, as torch sees them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from plait._arguments import layout_of
from plait._prepared import PackedWeight, Prepared
from plait.torch._operators.library import FRONTEND
from plait.torch._operators.routes import DTYPES, has_kernels


def prepare(w: Tensor) -> Prepared:
    """Copies the matrix `w` into the kernels' own layout, to be passed in its place."""
    is_matrix = isinstance(w, Tensor) and w.dim() == 2 and w.dtype in (*DTYPES, torch.float64)
    if is_matrix and not has_kernels(w):
        prepared = Prepared(None)
        with torch.inference_mode(False):
            prepared._tensor = w.detach().clone()
        return prepared
    prepared = Prepared(FRONTEND.prepare(w.resolve_neg() if isinstance(w, Tensor) else w))
    tensor_of(prepared)  # now, as torch.compile could not trace it later
    return prepared


def prepare_linear(
    weight: Tensor,
    *,
    scales: Tensor | None = None,
    block: tuple[int, int] | None = None,
    part: tuple[int, int] | None = None,
) -> PackedWeight:
    """Packs a weight of `linear` or `grouped_linear`, to be passed in its place with no scales.

    It gives the same bits, and is read faster. The arguments are those of `linear`.
    """
    weight = weight.resolve_neg() if isinstance(weight, Tensor) else weight
    packed = PackedWeight(FRONTEND, weight, scales, layout_of(block, part))
    tensor_of(packed)
    return packed


# So that pickles name the public path.
prepare.__module__ = "plait.torch"


def tensor_of(prepared: Prepared) -> Any:
    """It shares the snapshot's memory, and so holds the matrix, its panels or its packed bytes."""
    if prepared._tensor is None and prepared._snapshot is not None:
        with torch.inference_mode(False):
            prepared._tensor = from_dlpack(prepared._snapshot.to_dlpack())
    return prepared._tensor
