"""Fast, bit-reproducible kernels for the work between a transformer's sublayers.

These functions take NumPy arrays (bfloat16 through ml_dtypes) or any DLPack array, and return
NumPy arrays. `plait.torch` has the same functions for tensors.
"""

from plait import _core, _exit
from plait._collectives import (
    all_gather,
    all_gather_matmul,
    all_reduce,
    matmul_all_reduce,
    matmul_reduce_scatter,
    reduce_scatter,
)
from plait._group import Group, Plan
from plait._matmul import matmul
from plait._mhc import (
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
from plait._numpy import get_num_threads, prepare, set_num_threads
from plait._prepared import Prepared
from plait._tune import Candidate, TuningInfo, tune, tuning_info
from plait._variant import Variant

__version__ = _core.version()
_exit.register()

__all__ = [
    "Candidate",
    "Group",
    "Plan",
    "Prepared",
    "TuningInfo",
    "Variant",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "get_num_threads",
    "matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "mhc_head",
    "mhc_mix",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "mhc_weights",
    "prepare",
    "reduce_scatter",
    "set_num_threads",
    "sinkhorn",
    "static_post",
    "static_pre",
    "static_res",
    "tune",
    "tuning_info",
]
