"""Moves transformers' models onto Plait's kernels, and back."""

from typing import TypeVar

from torch import nn

from plait.torch._models.patch import classes, decoder, parts
from plait.torch._models.patch import whole as whole_model
from plait.torch._models.patch.connections import Connection, Head
from plait.torch._models.patch.families import origin_of
from plait.torch._models.patch.gated_residual import GatedLayer, GatedResidual
from plait.torch._models.patch.layers import Layer
from plait.torch._models.patch.streamed_layer import StreamedLayer

Model = TypeVar("Model", bound=nn.Module)

_OF_MHC = {"DecoderLayer": Layer, "HyperConnection": Connection, "HyperHead": Head}
_OF_QWEN4 = {"DecoderLayer": GatedLayer, "GatedResidual": GatedResidual}


def _replacement_of(module: nn.Module, whole: bool) -> type[classes.Patched] | None:
    origin = origin_of(type(module))
    if origin is None or origin.kind == "Model":
        return decoder.replacement_of(module, whole)
    return (_OF_QWEN4 if origin.family == "qwen4" else _OF_MHC).get(origin.kind)


def patch(model: Model, *, whole: bool = False) -> Model:
    """Moves a DeepSeek-V4, GLM-5.3-Flash, Hy4 or Qwen4 model's hyper-connections onto Plait.

    It works in place, and returns the model. Parameters, the state dict and outputs keep their
    names and shapes. Each module's numbers are first compared with ours, and one that differs is
    left to torch, with a warning.

    Args:
        model: The model, or any module that holds its layers.
        whole: On the CPU, also its linears, experts, attention, norms, activations and routing,
            and any added later. Then it may be a Llama-like model too. `left_to_torch` lists what
            remains.
    """
    unpatch(model)
    if whole:
        whole_model.adopt_parts(model)
    found = [(each, ours) for each in model.modules() if (ours := _replacement_of(each, whole))]
    if not found and not (whole and any(isinstance(each, parts.Part) for each in model.modules())):
        unpatch(model)
        raise ValueError(
            f"model is a {type(model).__name__}, which has nothing to patch; expected a "
            "DeepSeek-V4, GLM-5.3-Flash, Hy4 or Qwen4 model from transformers, or with whole=True "
            "a Llama-like one"
        )
    for module, replacement in found:
        classes.adopt(module, replacement)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place, and returns the model. An unpatched model is left as it is.

    Modules with quantised or split weights, or added streams, stay with Plait, as torch could not
    run them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    for module in model.modules():
        vars(module).pop(whole_model.MARK, None)
        must_stay = isinstance(module, StreamedLayer) or (
            isinstance(module, parts.Product)
            and (module._plait_is_quantised() or module.plait_split is not None)
        )
        if isinstance(module, classes.Patched) and not must_stay:
            classes.release(module)
    return model
