"""Moves transformers' mHC models onto Plait's kernels, and back."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from plait.torch._patch import classes
from plait.torch._patch.connections import Connection, Head
from plait.torch._patch.families import origin_of
from plait.torch._patch.layers import Layer
from plait.torch._patch.relay import has_known_loop, start_relay

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[str, type[classes.Patched]] = {
    "DecoderLayer": Layer,
    "HyperConnection": Connection,
    "HyperHead": Head,
}


def patch(model: Model, frozen: bool = False) -> Model:
    """Makes a DeepSeek-V4, GLM-5 or Hy4 model run its mHC on Plait, in place, and returns it.

    Its parameters, state dict and outputs keep their names and shapes. Each module's numbers are
    first compared with ours, and one that differs is left to torch, with a warning.

    Args:
        model: The model, or any module that holds its layers.
        frozen: Has no effect. The kernels read the live weights as fast as prepared ones.
    """
    unpatch(model)
    found = [
        (module, _REPLACEMENTS[origin.kind])
        for module in model.modules()
        if (origin := origin_of(type(module))) and origin.kind in _REPLACEMENTS
    ]
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__}, which has nothing to patch; expected a "
            "DeepSeek-V4, GLM-5 or Hy4 model from transformers"
        )
    for module, replacement in found:
        classes.adopt(module, replacement)
    for module in model.modules():
        # A multimodal wrapper has no layers of its own.
        origin = origin_of(type(module))
        is_model = origin is not None and origin.kind == "Model" and hasattr(module, "layers")
        if is_model and has_known_loop(module):
            handle = module.register_forward_pre_hook(start_relay, with_kwargs=True)
            vars(module)["_plait_hook"] = handle
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place, and returns the model. An unpatched model is left as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    for module in model.modules():
        if handle := vars(module).pop("_plait_hook", None):
            handle.remove()
        if isinstance(module, classes.Patched):
            classes.release(module)
    return model
