"""Moves transformers' models onto Plait's kernels, and back."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from plait.torch._models.patch import attention, classes, gated_residual, parts
from plait.torch._models.patch.connections import Connection, Head
from plait.torch._models.patch.families import origin_of
from plait.torch._models.patch.layers import Layer
from plait.torch._models.patch.relay import has_known_loop, start_relay
from plait.torch._models.patch.streamed_layer import StreamedLayer
from plait.torch._models.patch.whole import adopt_parts

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[str, type[classes.Patched]] = {
    "DecoderLayer": Layer,
    "HyperConnection": Connection,
    "HyperHead": Head,
}


def _replacement_of(module: nn.Module) -> type[classes.Patched] | None:
    origin = origin_of(type(module))
    return _REPLACEMENTS.get(origin.kind) if origin else gated_residual.replacement_of(module)


def patch(model: Model, frozen: bool = False, *, whole: bool = False) -> Model:
    """Moves a DeepSeek-V4, GLM-5, Hy4 or Qwen4 model's hyper-connections onto Plait, in place.

    Its parameters, state dict and outputs keep their names and shapes. Each module's numbers are
    first compared with ours, and one that differs is left to torch, with a warning.

    Args:
        model: The model, or any module that holds its layers.
        frozen: Has no effect. The kernels read the live weights as fast as prepared ones.
        whole: On the CPU, also its linears, experts, attention, norms, activations and routing.
            Then it may be a Llama-like model too. `left_to_torch` lists what remains.
    """
    unpatch(model)
    if whole:
        adopt_parts(model)
    found = [(module, ours) for module in model.modules() if (ours := _replacement_of(module))]
    if not found and not (whole and any(isinstance(each, parts.Part) for each in model.modules())):
        raise ValueError(
            f"model is a {type(model).__name__}, which has nothing to patch; expected a "
            "DeepSeek-V4, GLM-5, Hy4 or Qwen4 model from transformers, or with whole=True a "
            "Llama-like one"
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
    """Undoes `patch`, in place, and returns the model. An unpatched model is left as it is.

    Modules with quantised or split weights, or added streams, stay with Plait, as torch could not
    run them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    for module in model.modules():
        if handle := vars(module).pop("_plait_hook", None):
            handle.remove()
        attention.turn_off(module)
        must_stay = isinstance(module, StreamedLayer) or (
            isinstance(module, parts.Product)
            and (module._plait_is_quantised() or module.plait_split is not None)
        )
        if isinstance(module, classes.Patched) and not must_stay:
            classes.release(module)
    return model
