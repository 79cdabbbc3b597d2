"""From a checkpoint's settings and the caller's options: the config, and the model's class."""

from __future__ import annotations

import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig

from plait._checkpoint import Checkpoint, read_config
from plait._checkpoint.checkpoint import require_limits

# Model cards give these, and with these values, or None, they ask for nothing more than is done.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "device_map": ("cpu", "auto", "balanced", "balanced_low_0", "sequential"),
    **dict.fromkeys(("low_cpu_mem_usage", "trust_remote_code", "weights_only"), (True, False)),
    **dict.fromkeys(("ignore_mismatched_sizes", "output_loading_info", "use_kernels"), (False,)),
    **dict.fromkeys(("quantization_config", "gguf_file", "max_memory", "proxies", "tp_plan"), ()),
    "use_safetensors": (True,),
}
_GENERATORS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM")


def drop_harmless(options: dict[str, Any]) -> None:
    for name, harmless in _HARMLESS.items():
        given = options.pop(name, None)
        values = given.values() if name == "device_map" and isinstance(given, dict) else [given]
        if not {str(each) for each in values} <= {"None", *map(str, harmless)}:
            expected = " or ".join(map(repr, (*harmless, None)))
            raise ValueError(f"{name} is {given!r}; Plait's from_pretrained takes only {expected}")


def stated_in(config: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(config, PreTrainedConfig):
        return dict(config.to_dict())
    return None if config is None else read_config(config, hub)


def _parse(owner: Any, settings: dict[str, Any], **options: Any) -> Any:
    """Through a file, as transformers mends older configs only when it reads one."""
    name = "generation_config.json" if owner is GenerationConfig else "config.json"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(json.dumps(settings))
        try:
            return owner.from_pretrained(folder, **options)
        except Exception as error:  # each family checks its settings in its own way
            raise ValueError(f"transformers cannot read {name}: {error}") from error


def generation_of(checkpoint: Checkpoint, given: Any) -> Any:
    if not isinstance(given, GenerationConfig | None):
        raise TypeError(f"generation_config is {given!r}; expected a GenerationConfig")
    if given is not None:
        return copy.deepcopy(given)
    if checkpoint.generation is None:  # older checkpoints have these settings in config.json
        return _parse(GenerationConfig, checkpoint.config, _from_model_config=True)
    return _parse(GenerationConfig, checkpoint.generation)


def config_of(checkpoint: Checkpoint, given: Any, changes: dict[str, Any]) -> Any:
    require_limits(changes)
    if isinstance(given, PreTrainedConfig):
        config, unknown = copy.deepcopy(given), set()
        for name, value in changes.items():
            own = f"_{name}" if name.endswith("_implementation") else name
            setattr(config, own, value) if hasattr(config, own) else unknown.add(name)
    else:
        stated = checkpoint.config | {"dtype": None, "torch_dtype": None}  # the reader reads those
        options = changes | {"return_unused_kwargs": True, "trust_remote_code": False}
        config, unknown = _parse(transformers.AutoConfig, stated, **options)
    for name in set(unknown) & set(changes):
        if hasattr(GenerationConfig(), name):  # it belongs there, and transformers says just this
            model = class_of(config).__name__
            raise TypeError(f"{model}.__init__() got an unexpected keyword argument {name!r}")
        raise TypeError(f"from_pretrained has no option {name}, nor has {type(config).__name__}")
    config.name_or_path = checkpoint.folder.name
    return config


def class_of(config: Any) -> Any:
    """The one that `architectures` names, or if that is absent, one that generates text."""
    named = config.architectures or [""]
    if not isinstance(named, list | tuple) or not isinstance(name := named[0], str):
        raise ValueError(f"architectures is {named!r}; expected a list of classes' names")
    found = getattr(transformers, name, None)
    wanted = getattr(found, "config_class", None)
    if wanted and isinstance(config, wanted) | isinstance(config.get_text_config(), wanted):
        return found
    # Such a name may be misspelt, as LLaMAForCausalLM is, or be of a family that this one copies.
    kinds: tuple[str, ...] = _GENERATORS if not name else ()
    if (found or not hasattr(config, "auto_map")) and (head := re.search(r"For([A-Z]\w+)", name)):
        kinds = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", head[1]).upper(),)
    for kind in kinds:
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{kind}_MAPPING", {})):
            return classes[type(config)]
    raise ValueError(
        f"architectures is {config.architectures!r}, but transformers has no such class for a "
        f"{type(config).__name__}, and Plait never runs a checkpoint's own code. To choose a class "
        "yourself, pass architectures=[its name]"
    )


def text_class_of(config: Any, stored: list[str], adapted: list[str] | None) -> Any:
    """For a model of text and images whose files, or whose adapter, know only its text model."""
    lacks_images = not any(re.search("vis(ual|ion)", name) for name in stored)
    is_text = lacks_images or (adapted and not any("language_model" in name for name in adapted))
    is_both = "vision_config" in config.sub_configs and class_of(config).can_generate()
    return is_text and is_both and transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
