"""A model whose tensors have shapes but no memory, until the files have been found to fit it."""

import itertools
import threading
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import initialization

from plait.torch._models.pretrained.names import Source
from plait.torch._models.pretrained.settings import refusing


def put(model: Any, name: str, tensor: torch.Tensor) -> None:
    path, _, own = name.rpartition(".")
    setattr(model.get_submodule(path), own, tensor)


def build(model_class: Any, config: Any, dtype: torch.dtype, stored: int) -> Any:
    """It gives up once the config has asked for far more tensors than the `stored` ones."""
    thread, count = threading.get_ident(), itertools.count()

    def note_parameter(*_: Any) -> None:
        # A stored tensor may be cut into four, as when it holds Q, K, V and a gate.
        if threading.get_ident() == thread and next(count) > 4 * stored + 256:
            raise ValueError(f"it has far more layers or experts than the {stored} stored tensors")

    if not isinstance(config, model_class.config_class):  # the text part of a larger model
        config.get_text_config().name_or_path = config.name_or_path
        config = config.get_text_config()
    hook = register_module_parameter_registration_hook(note_parameter)
    refusal = refusing(f"the config makes no {model_class.__name__}")
    with hook, refusal, torch.device("meta"), initialization.meta_device_safe_creation_ops():
        return model_class._from_config(config, dtype=dtype)


def untie_what_differs(model: Any, sources: dict[str, Source]) -> None:
    """The config may tie two weights, and the files hold different ones. The files then decide."""
    state, firsts = model.state_dict(keep_vars=True), dict[int, str]()
    for name in (name for name in state if name in sources):
        first = firsts.setdefault(id(state[name]), name)
        pairs = zip(sources[name].pieces, sources[first].pieces, strict=False)
        if name != first and not all(ours.equals(theirs) for ours, theirs in pairs):
            warnings.warn(f"{name} is not tied to {first}, as the files hold both", stacklevel=1)
            put(model, name, nn.Parameter(torch.empty_like(state[name])))
            model.all_tied_weights_keys.pop(name, None)
            # Or whatever next calls tie_weights would lose one. T5 reads more into this setting.
            if not model.config.is_encoder_decoder:
                model.config.tie_word_embeddings = False


def compute_the_rest(model: Any, sources: dict[str, Source]) -> None:
    """Gives values to what is not stored, such as rotary tables, by the family's own code."""
    tensors = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict(keep_vars=True)
    stored = {id(tensors[name]) for name in sources}
    for name, blank in tensors.items():
        if blank.is_meta and id(blank) not in stored:
            zeros = torch.zeros_like(blank, device="cpu")
            is_parameter = isinstance(blank, nn.Parameter)
            put(model, name, nn.Parameter(zeros, blank.requires_grad) if is_parameter else zeros)
    with torch.device("cpu"):
        model.initialize_weights()
