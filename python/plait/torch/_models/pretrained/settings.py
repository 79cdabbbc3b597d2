"""From a checkpoint's settings and the caller's options: the config, and the model's class."""

import contextlib
import copy
import json
import re
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig

from plait._checkpoint import Checkpoint, tasks
from plait._checkpoint.checkpoint import require_limits

# Model cards give these. With any value that matches, they ask for nothing more than is done.
_HARMLESS = {
    "device_map": "cpu|auto|balanced|balanced_low_0|sequential|None",
    "low_cpu_mem_usage|offload_.*|ignore_mismatched_sizes|trust_remote_code|weights_only": ".*",
    "output_loading_info|use_kernels": "False|None",
    "quantization_config|gguf_file|max_memory|proxies|tp_plan": "None",
    "use_safetensors": "True|None",
}
_GENERATORS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM")


def drop_harmless(options: dict[str, Any]) -> None:
    for (names, harmless), name in product(_HARMLESS.items(), list(options)):
        if re.fullmatch(names, name):
            given = options.pop(name)
            values = given.values() if name == "device_map" and type(given) is dict else [given]
            if not all(re.fullmatch(harmless, str(each)) for each in values):
                raise ValueError(f"{name} is {given!r}; Plait takes only {harmless.split('|')}")


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Each family, and each kind of adapter, fails on bad settings in its own way."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{problem}: {error}") from error


def adapter_config_of(adapter: Any) -> Any:
    import peft  # only a folder with an adapter needs it

    with refusing(f"peft cannot read the adapter_config.json in {adapter.folder}"):
        return peft.PeftConfig.from_peft_type(**adapter.settings)


def _parse(owner: Any, settings: dict[str, Any], **options: Any) -> Any:
    """Through a file, as transformers mends older configs only when it reads one."""
    name = "generation_config.json" if owner is GenerationConfig else "config.json"
    with tempfile.TemporaryDirectory() as folder, refusing(f"transformers cannot read {name}"):
        Path(folder, name).write_text(json.dumps(settings))
        return owner.from_pretrained(folder, **options)


def generation_of(checkpoint: Checkpoint, given: Any) -> Any:
    if isinstance(given, GenerationConfig):
        return copy.deepcopy(given)
    if given is not None:
        raise TypeError(f"generation_config is {given!r}; expected a GenerationConfig")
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
    for name in (name for name in unknown if changes.get(name) is not None):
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


def class_for_files(config: Any, named: Any, stored: Any, adapter: Any, adapted: Any) -> Any:
    """The stored tensors or an adapter may call for another class than the config's `named`."""
    task = adapter and tasks.task_of_adapter(adapter.settings, named.can_generate())
    task = task or (None if config.architectures else tasks.task_of_head(stored))
    if not task and "vision_config" in config.sub_configs and named.can_generate():
        task = tasks.CAUSAL_LM if tasks.knows_only_text(stored, adapted) else None
    return getattr(transformers, task).get(type(config), named) if task else named
