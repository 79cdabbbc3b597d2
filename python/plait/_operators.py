"""The operators on NumPy and DLPack arrays. `Frontend` has their signatures and docstrings."""

from plait._arrays import ARRAYS as _ARRAYS

activation = _ARRAYS.activation
all_gather = _ARRAYS.all_gather
all_gather_matmul = _ARRAYS.all_gather_matmul
all_reduce = _ARRAYS.all_reduce
attention = _ARRAYS.attention
gated_mix = _ARRAYS.gated_mix
grouped_linear = _ARRAYS.grouped_linear
linear = _ARRAYS.linear
linear_all_reduce = _ARRAYS.linear_all_reduce
linear_reduce_scatter = _ARRAYS.linear_reduce_scatter
matmul = _ARRAYS.matmul
matmul_all_reduce = _ARRAYS.matmul_all_reduce
matmul_reduce_scatter = _ARRAYS.matmul_reduce_scatter
mhc_delayed_post_pre = _ARRAYS.mhc_delayed_post_pre
mhc_head = _ARRAYS.mhc_head
mhc_mix = _ARRAYS.mhc_mix
mhc_post = _ARRAYS.mhc_post
mhc_post_pre = _ARRAYS.mhc_post_pre
mhc_pre = _ARRAYS.mhc_pre
mhc_weights = _ARRAYS.mhc_weights
reduce_scatter = _ARRAYS.reduce_scatter
rms_norm = _ARRAYS.rms_norm
sinkhorn = _ARRAYS.sinkhorn
static_post = _ARRAYS.static_post
static_pre = _ARRAYS.static_pre
static_res = _ARRAYS.static_res
stream_norm = _ARRAYS.stream_norm
