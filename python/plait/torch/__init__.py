"""Plait's operators on tensors, `HyperConnection` for any model, and `patch` for transformers'.

They run on torch's own threads, so `torch.set_num_threads` rules, or on its current CUDA stream.
"""

from plait._prepared import Prepared
from plait._variant import Variant
from plait.torch._matmul import matmul
from plait.torch._mhc import (
    mhc_head,
    mhc_mix,
    mhc_post,
    mhc_post_pre,
    mhc_pre,
    mhc_weights,
    sinkhorn,
    static_post,
    static_pre,
    static_res,
)
from plait.torch._modules import HyperConnection, Streams, collapse_streams, expand_streams
from plait.torch._patch import patch, unpatch
from plait.torch._prepare import prepare

__all__ = [
    "HyperConnection",
    "Prepared",
    "Streams",
    "Variant",
    "collapse_streams",
    "expand_streams",
    "matmul",
    "mhc_head",
    "mhc_mix",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "mhc_weights",
    "patch",
    "prepare",
    "sinkhorn",
    "static_post",
    "static_pre",
    "static_res",
    "unpatch",
]
