"""Plait's operators on tensors, `HyperConnection` for any model, and `patch` for transformers'.

They run on torch's own threads, so `torch.set_num_threads` rules, or on its current CUDA stream.
"""

from plait._group import Group, Plan
from plait._prepared import Prepared
from plait._variant import Variant
from plait.torch._collectives import (
    all_gather,
    all_gather_matmul,
    all_reduce,
    matmul_all_reduce,
    matmul_reduce_scatter,
    reduce_scatter,
)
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
from plait.torch._parallel import ColumnParallelLinear, RowParallelLinear
from plait.torch._patch import patch, unpatch
from plait.torch._prepare import prepare

__all__ = [
    "ColumnParallelLinear",
    "Group",
    "HyperConnection",
    "Plan",
    "Prepared",
    "RowParallelLinear",
    "Streams",
    "Variant",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "collapse_streams",
    "expand_streams",
    "matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "mhc_head",
    "mhc_mix",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "mhc_weights",
    "patch",
    "prepare",
    "reduce_scatter",
    "sinkhorn",
    "static_post",
    "static_pre",
    "static_res",
    "unpatch",
]
