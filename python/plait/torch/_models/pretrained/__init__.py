"""Loads a transformers model onto Plait, with its weights left as they are stored."""

from __future__ import annotations

import os
from typing import Any

from plait._checkpoint import Folder
from plait._checkpoint.folder import HUB_OPTIONS
from plait._group import Group, counted, place_of


@counted
def from_pretrained(
    path: str | os.PathLike[str], *, dtype: Any = None, group: Group | None = None, **kwargs: Any
) -> Any:
    """Returns a transformers model on the CPU, as `patch(model, whole=True)` leaves one.

    FP8 and MXFP4 weights stay quantised, so the model takes the memory that its files do.

    Args:
        path: A folder, or a name on the Hugging Face hub, of a model or of a peft adapter.
        dtype: Of the activations and the unquantised weights. The default is the checkpoint's.
        group: Splits the model over these ranks, for inference. All of them call this, and then
            call the model with the same inputs.
        kwargs: As for transformers: the hub's options, `variant`, `config`, `generation_config`,
            `attn_implementation`, and changes to the config. A checkpoint's own code is never run.
    """
    from plait.torch._models.pretrained import steps  # which imports transformers

    hub = {name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs}
    folder = Folder(path, kwargs.pop("subfolder", None), **hub)
    if group is not None and place_of(group, None) and group.size == 1:
        group = None
    return steps.load(folder, hub, group, kwargs | {"dtype": dtype})
