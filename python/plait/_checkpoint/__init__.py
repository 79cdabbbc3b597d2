"""Reads a model's config and weights from a folder or the hub, with neither torch nor transformers.

    checkpoint = Checkpoint(Folder("Qwen/Qwen3-30B-A3B-FP8"))  # reads and checks the settings
    tensors = checkpoint.list_tensors()  # downloads the weights, and reads the files' headers
    weight = tensors["model.layers.0.self_attn.q_proj.weight"]
    codes, scales = weight.stored[:128].read(), weight.read_scales()

No file stays open or mapped, so only the arrays that a caller keeps take memory.
"""

from plait._checkpoint.adapters import find_adapter
from plait._checkpoint.checkpoint import Checkpoint, dtype_named, read_config, stored_dtype
from plait._checkpoint.folder import HUB_OPTIONS, Folder
from plait._checkpoint.joined import Joined
from plait._checkpoint.tasks import count_labels, new_head
from plait._checkpoint.tensor import Tensor

__all__ = [
    "HUB_OPTIONS",
    "Checkpoint",
    "Folder",
    "Joined",
    "Tensor",
    "count_labels",
    "dtype_named",
    "find_adapter",
    "new_head",
    "read_config",
    "stored_dtype",
]
