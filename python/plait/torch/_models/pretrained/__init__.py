"""Loads a transformers model onto Plait, with its weights left as they are stored."""

import os
from typing import Any

import torch

from plait import _checkpoint as reader
from plait._group import Group, counted, place_of
from plait.torch._models.add_streams import restore_streams
from plait.torch._models.patch import patch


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
    # These import transformers, which the rest of plait.torch does without.
    from plait.torch._models.pretrained import agreement, blank, names, settings, split, weights

    # Whatever the options and the small files rule out is refused before any weights are fetched.
    hub = {name: kwargs.pop(name) for name in reader.HUB_OPTIONS if name in kwargs}
    folder = reader.Folder(path, kwargs.pop("subfolder", None), **hub)
    if group is not None:
        place_of(group, None)
        group = group if group.size > 1 else None
    former = reader.dtype_named(kwargs.pop("torch_dtype", None))
    settings.drop_harmless(kwargs)
    if (adapter := reader.find_adapter(folder, hub)) and group:
        raise ValueError(f"{folder} has an adapter, which a model that is split over ranks refuses")
    stated, variant = reader.read_config(kwargs.get("config"), hub), kwargs.pop("variant", None)
    checkpoint = reader.Checkpoint(adapter.base if adapter else folder, stated, variant)
    dtype = reader.dtype_named(dtype) or former or checkpoint.stated_dtype()
    generation = settings.generation_of(checkpoint, kwargs.pop("generation_config", None))
    config = settings.config_of(checkpoint, kwargs.pop("config", None), kwargs)
    named = settings.class_of(config)
    adapter_config = adapter and settings.adapter_config_of(adapter)

    adapted, tensors = adapter.list_tensors() if adapter else {}, checkpoint.list_tensors()
    model_class = settings.class_for_files(config, named, tensors, adapter, adapted)
    dtype = getattr(torch, dtype or reader.stored_dtype(tensors))
    tensors |= (head := reader.new_head(tensors, adapted))
    if (labels := reader.count_labels(head)) and not {"num_labels", "id2label"} & {*kwargs}:
        config.num_labels = labels
    model = blank.build(model_class, config, dtype, len(tensors))
    restore_streams(model)
    sources = names.match(model, checkpoint, tensors)
    blank.untie_what_differs(model, sources)
    blank.compute_the_rest(model, sources)
    patch(model, whole=True)
    cuts = split.plan(model, group) if group else {}
    weights.load(model, sources, cuts)
    weights.describe_quantisation(model, checkpoint.fp8_settings(tensors))
    if model.can_generate():
        model.generation_config = generation
    if adapter:
        with settings.refusing(f"the adapter in {folder} cannot be loaded"):
            weights.load_adapter(model, adapter_config, adapted)
        patch(model, whole=True)
    if group:
        agreement.guard(model, group, list(cuts), tensors)
    return model.eval()
