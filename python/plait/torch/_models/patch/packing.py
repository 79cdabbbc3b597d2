"""Refuses several documents in one row, where the model would attend from one to another.

A mask keeps packed documents apart in ordinary attention. It cannot in a layer that summarises
earlier tokens, or that makes a mask of its own.
"""

from typing import Any

import torch
from torch import Tensor

from plait.torch import _private

_COMPRESSED = {"compressed_sparse_attention", "heavily_compressed_attention"}


def leaking_layers(config: Any) -> set[str]:
    """The model's types of layer that a mask does not keep within a document."""
    types = set(getattr(config, "layer_types", None) or ())
    return types & {*_COMPRESSED, "indexed_attention", "linear_attention"}


def require_one_document(config: Any, call: dict[str, Any], is_cpu: bool) -> None:
    mask, positions = call.get("attention_mask"), call.get("position_ids")
    leaking, ends = leaking_layers(config), call.get("cu_seq_lens_q")
    # transformers keeps documents apart in an indexer that is told their ends, and has kernels for
    # a GPU that do so in all but DeepSeek-V4's layers.
    leaking -= {"indexed_attention"} if ends is not None else set()
    leaking &= leaking if is_cpu else _COMPRESSED
    if not leaking or isinstance(mask, dict):  # `generate` makes those, and does not pack
        return
    why = f"but {min(leaking)} would mix packed documents; give each document a row of its own"
    if ends is not None and len(ends) > 2:
        raise ValueError(f"cu_seq_lens_q marks {len(ends) - 1} documents, {why}")
    padding = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None
    if padding is not None:
        _private.require((padding <= 1).all(), f"attention_mask numbers several documents, {why}")
    if positions is None or positions.dim() != 2 or positions.shape[1] < 2:
        return
    padding = torch.ones_like(positions) if padding is None else padding.to(positions.device)
    is_real = padding[:, -positions.shape[1] :] != 0
    highest = torch.where(is_real, positions, -1).cummax(1).values
    starts_again = is_real[:, 1:] & (positions[:, 1:] <= highest[:, :-1])
    _private.require(~starts_again.any(), f"position_ids start again within a row, {why}")
