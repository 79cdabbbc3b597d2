"""The steps of `from_pretrained`, in their order."""

from __future__ import annotations

from typing import Any

import torch

from plait._checkpoint import Checkpoint, Folder
from plait._checkpoint.adapters import find_adapter
from plait._checkpoint.checkpoint import dtype_named
from plait._checkpoint.streams import KEY
from plait._group import Group
from plait.torch._models.add_streams import restore_streams
from plait.torch._models.patch import patch
from plait.torch._models.pretrained import agreement, blank, names, settings, split, weights


def _add_adapter(model: Any, folder: Folder) -> None:
    report = model.load_adapter(str(folder.path))
    if strays := sorted(report.missing_keys | report.unexpected_keys):
        raise ValueError(
            f"the adapter in {folder} does not fit {type(model).__name__}: only one of the two has "
            f"{strays[0]}"
        )
    patch(model, whole=True)


def load(folder: Folder, hub: dict[str, Any], group: Group | None, options: dict[str, Any]) -> Any:
    # Whatever the options and the small files rule out is refused before any weights are fetched.
    dtypes = [dtype_named(options.pop(name, None)) for name in ("dtype", "torch_dtype")]
    variant, generation = options.pop("variant", None), options.pop("generation_config", None)
    given = settings.given_config(options.pop("config", None), hub)
    settings.drop_harmless(options)
    adapter = find_adapter(folder, hub)
    if adapter and group:
        raise ValueError(f"{folder} has an adapter, which a model that is split over ranks refuses")
    checkpoint = Checkpoint(adapter.base if adapter else folder, settings.as_dict(given), variant)
    config, generation = settings.read(checkpoint, given, generation, options)
    model_class = settings.class_of(config)

    tensors = checkpoint.list_tensors()
    dtype = getattr(torch, dtypes[0] or dtypes[1] or checkpoint.dtype(tensors))
    model = blank.build(model_class, config, dtype, len(tensors))
    has_own_names = checkpoint.config.get(KEY, {}).get("format", 1) > 1
    restore_streams(model)
    spare = checkpoint.spare(tensors, getattr(config.get_text_config(), "num_hidden_layers", 0))
    sources = names.match(model, tensors, spare, has_own_names)
    blank.untie_what_differs(model, sources)
    blank.compute_the_rest(model, sources)
    patch(model, whole=True)
    cuts = split.plan(model, group) if group else {}
    weights.load(model, sources, cuts)
    weights.describe_quantisation(model, checkpoint.fp8_settings(tensors))
    if model.can_generate():
        model.generation_config = generation
    if adapter:
        _add_adapter(model, adapter.fetch())
    if group:
        agreement.guard(model, group, list(cuts), tensors)
    return model.eval()
