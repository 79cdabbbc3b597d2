"""Plait's operators on tensors, `HyperConnection` for any model, and `patch` for transformers'.

They run on torch's own threads, so `torch.set_num_threads` rules, or on its current CUDA stream.
Where there is no kernel, they run their plain PyTorch definitions.
"""

from plait._group import Group, Plan
from plait._prepared import Prepared
from plait._variant import Variant
from plait.torch import (
    _operators,
    ascend,  # noqa: F401
)
from plait.torch._distributed import backend as _backend  # noqa: F401
from plait.torch._distributed import cores as _cores  # noqa: F401
from plait.torch._distributed.parallel import ColumnParallelLinear, RowParallelLinear
from plait.torch._models.add_streams import add_streams
from plait.torch._models.hyper_connection import (
    HyperConnection,
    Streams,
    collapse_streams,
    expand_streams,
)
from plait.torch._models.patch import patch, unpatch
from plait.torch._models.patch.report import left_to_torch
from plait.torch._models.pretrained import from_pretrained
from plait.torch._operators import *  # noqa: F403
from plait.torch._operators import gradients as _gradients  # noqa: F401
from plait.torch._operators.prepare import prepare, prepare_linear
from plait.torch._operators.routes import count_routes

__all__ = [
    "ColumnParallelLinear",
    "Group",
    "HyperConnection",
    "Plan",
    "Prepared",
    "RowParallelLinear",
    "Streams",
    "Variant",
    "add_streams",
    "collapse_streams",
    "count_routes",
    "expand_streams",
    "from_pretrained",
    "left_to_torch",
    "patch",
    "prepare",
    "prepare_linear",
    "unpatch",
]
__all__ += _operators.__all__
