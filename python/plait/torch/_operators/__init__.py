"""The operators on tensors. `plait._frontend.Frontend` has their signatures and docstrings."""

from plait._frontend import NAMES
from plait.torch._operators.frontend import TENSORS

__all__ = [*NAMES]

activation = TENSORS.activation
all_gather = TENSORS.all_gather
all_gather_matmul = TENSORS.all_gather_matmul
all_reduce = TENSORS.all_reduce
attention = TENSORS.attention
gated_mix = TENSORS.gated_mix
grouped_linear = TENSORS.grouped_linear
linear = TENSORS.linear
linear_all_reduce = TENSORS.linear_all_reduce
linear_reduce_scatter = TENSORS.linear_reduce_scatter
matmul = TENSORS.matmul
matmul_all_reduce = TENSORS.matmul_all_reduce
matmul_reduce_scatter = TENSORS.matmul_reduce_scatter
mhc_delayed_post_pre = TENSORS.mhc_delayed_post_pre
mhc_head = TENSORS.mhc_head
mhc_mix = TENSORS.mhc_mix
mhc_post = TENSORS.mhc_post
mhc_post_pre = TENSORS.mhc_post_pre
mhc_pre = TENSORS.mhc_pre
mhc_weights = TENSORS.mhc_weights
reduce_scatter = TENSORS.reduce_scatter
rms_norm = TENSORS.rms_norm
sinkhorn = TENSORS.sinkhorn
static_post = TENSORS.static_post
static_pre = TENSORS.static_pre
static_res = TENSORS.static_res
stream_norm = TENSORS.stream_norm
