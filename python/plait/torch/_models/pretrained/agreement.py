"""Ranks that differ in model or input would add up sums that do not belong together."""

import functools
import inspect
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from plait import _checkpoint, _core
from plait._checkpoint.ranks import require_same, require_same_tensors
from plait._group import Group
from plait.torch._distributed.shard import Shard
from plait.torch._models.patch.parts import SCALES

_ADVICE = ". All must call the model alike; to sample, give every rank the same seed"


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        data = value.detach().flatten().clone(memory_format=torch.contiguous_format)
        checksum = zlib.crc32(data.view(torch.uint8).numpy().data)
        return f"{list(value.shape)} with checksum {checksum}"
    if isinstance(value, Cache):  # each rank's has other heads
        layers = [each for each in getattr(value, "layers", ()) if hasattr(each, "get_seq_length")]
        return f"a cache of {int(layers[0].get_seq_length()) if layers else 0} tokens"
    if isinstance(value, dict):
        return {name: _describe(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(each) for each in value]
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def _compare_inputs(group: Group, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        names = inspect.signature(model.forward).parameters if args else ()
        inputs = dict(zip(names, args, strict=False)) | kwargs
        require_same(group, "the model", _describe(inputs), _ADVICE)


def _generate(group: Group, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The last token is never an input, so nothing else would compare it."""
    result = type(model).generate(model, *args, **kwargs)
    tokens = _describe(getattr(result, "sequences", result))
    require_same(group, "generate", {"the result": tokens}, _ADVICE)
    return result


def _mark_shares(names: list[str], model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in (prefix + name + suffix for name in names for suffix in ("", SCALES)):
        if type(state.get(key)) is Tensor:
            state[key] = Shard.of(state[key], None)


def guard(model: Any, group: Group, cut: list[str], tensors: dict[str, _checkpoint.Tensor]) -> None:
    """For a model that has been loaded. It refuses what would give wrong numbers."""
    # Ranks whose kernels gave other bits could choose different experts for a token.
    isa = _core.cpu_info()["isa"]
    facts = model.config.to_dict() | {
        "PLAIT_ISA": isa if isa == "portable" else "a level with the common bits",
        "_name_or_path": None,
        "architectures": type(model).__name__,
        "attn_implementation": model.config._attn_implementation,
        "generation_config": model.generation_config.to_dict() if model.can_generate() else None,
    }
    require_same(group, "from_pretrained", facts)
    require_same_tensors(group, "from_pretrained", tensors)
    model.requires_grad_(False)
    model.register_state_dict_post_hook(functools.partial(_mark_shares, cut))
    # A caller may go straight to the decoder inside, and every other way leads through it.
    bodies = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    for body in bodies[1:] or bodies:
        body.register_forward_pre_hook(functools.partial(_compare_inputs, group), with_kwargs=True)
    if model.can_generate():
        model.generate = functools.partial(_generate, group, model)
