"""Plait's operators on torch tensors, and `patch`, which moves transformers' models onto them.

They run on torch's own threads, so `torch.set_num_threads` rules.
"""

from plait._prepared import Prepared
from plait._variant import Variant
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
from plait.torch._patch import patch, unpatch
from plait.torch._prepare import prepare

__all__ = [
    "Prepared",
    "Variant",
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
