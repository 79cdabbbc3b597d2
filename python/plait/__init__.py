"""Fast CPU kernels, and a language-model runtime on them, with the same bits in any batch.

`Model` runs a language model. The functions are the kernels: they take NumPy arrays (bfloat16
through ml_dtypes) or any DLPack array, and return NumPy arrays. `plait.torch` has the same
functions for tensors.
"""

from plait import _core, _exit, _frontend, _pickles
from plait._arrays import get_num_threads, prepare, prepare_linear, set_num_threads
from plait._group import Group, Plan
from plait._memory import release_memory, set_result_cache_size
from plait._operators import *  # noqa: F403
from plait._prepared import Prepared
from plait._runtime import Completion, Model, Token
from plait._tune import Candidate, TuningInfo, tune, tuning_info
from plait._variant import Variant

__version__ = _core.version()
_exit.register()
_pickles.register()

__all__ = [
    "Candidate",
    "Completion",
    "Group",
    "Model",
    "Plan",
    "Prepared",
    "Token",
    "TuningInfo",
    "Variant",
    "get_num_threads",
    "prepare",
    "prepare_linear",
    "release_memory",
    "set_num_threads",
    "set_result_cache_size",
    "tune",
    "tuning_info",
]
__all__ += _frontend.NAMES
