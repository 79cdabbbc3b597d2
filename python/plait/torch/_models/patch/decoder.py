"""The module that holds a model's layers. It sees a whole call before any layer does."""

from typing import Any

import torch
from torch import Tensor, nn

from plait.torch._models.patch import long_prompts, packing
from plait.torch._models.patch.classes import Patched
from plait.torch._models.patch.families import EXACT_FAMILIES, author_of, origin_of

_POSITIONAL = ("input_ids", "attention_mask", "position_ids")


class Decoder(Patched):
    """Its forward stays transformers' own, and so does the signature that `generate` reads."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}
        packing.require_one_document(self.config, call, long_prompts.tokens_of(call).is_cpu)
        result = self._plait_improve(call) if len(args) <= len(_POSITIONAL) else None
        return super().__call__(*args, **kwargs) if result is None else result

    def _plait_improve(self, call: dict[str, Any]) -> Any:
        """The call's result, or None if there is no better way to get it than the usual one."""


class WholeDecoder(Decoder):
    def _plait_improve(self, call: dict[str, Any]) -> Any:
        def run(call: dict[str, Any]) -> Any:
            return super(Decoder, self).__call__(**call)

        if _follows_the_length(self.config):
            return None
        if (positions := _positions_after_padding(self.config, call)) is not None:
            call = {**call, "position_ids": positions}
        if not torch.compiler.is_compiling() and (size := long_prompts.chunk_size(self, call)):
            return long_prompts.run_in_chunks(run, self.config, call, size)
        return None if positions is None else run(call)


def replacement_of(module: Any, whole: bool) -> type[Decoder] | None:
    has_layers = isinstance(dict(module.named_children()).get("layers"), nn.ModuleList)
    is_model = hasattr(type(module), "config_class") and has_layers
    if not (is_model and author_of(type(module), "transformers.models.")):
        return None
    if whole and module.config.model_type in long_prompts.FAMILIES:
        return WholeDecoder
    is_ours = whole or origin_of(type(module)) is not None
    return Decoder if is_ours and packing.leaking_layers(module.config) else None


def _follows_the_length(config: Any) -> bool:
    """Whether its rotary frequencies depend on the last position of a call."""
    rotary = getattr(config, "rope_parameters", None) or {}
    every = [rotary, *(each for each in rotary.values() if isinstance(each, dict))]
    return any(each.get("rope_type") in ("dynamic", "longrope") for each in every)


def _positions_after_padding(config: Any, call: dict[str, Any]) -> Tensor | None:
    """Left padding without `position_ids` shifts every position, which changes the last bits.

    With a cache the positions stay as they are, since a later call must continue them. So do
    DeepSeek-V4's, whose compression steps depend on them.
    """
    mask = call.get("attention_mask")
    if (
        not (isinstance(mask, Tensor) and mask.is_cpu)
        or mask.shape != long_prompts.tokens_of(call).shape[:2]
        or call.get("position_ids") is not None
        or long_prompts.keeps_cache(config, call)
        or config.model_type not in EXACT_FAMILIES - {"deepseek_v4"}
    ):
        return None
    return ((mask.cumsum(1) > 0).cumsum(1) - 1).clamp(min=0)
