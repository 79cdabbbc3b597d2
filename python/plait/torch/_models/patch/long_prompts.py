"""Feeds a long prompt to the model in chunks, through its cache, so that memory stays bounded.

A mask, and an indexer's scores, have an entry for each pair of tokens. Where a token has the same
bits in prefill and in decoding, it has them in any chunk too.
"""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait.torch._models.patch import watchers
from plait.torch._models.patch.families import EXACT_FAMILIES

# Those that are tested to continue rightly from their cache with many tokens at a time.
FAMILIES = EXACT_FAMILIES | {"glm5_next_text", "qwen4_text", "qwen4_moe_text"}
_CACHES = ("cache", "past_key_values")  # transformers has had both names
_BY_TOKEN = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1}  # with the tokens' axis
_UNDERSTOOD = (*_BY_TOKEN, *_CACHES, "attention_mask", "use_cache", "return_dict")
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_LEAST_CHUNK = 16


def tokens_of(call: dict[str, Any]) -> Tensor:
    given = [call.get(name) for name in ("input_ids", "inputs_embeds")]
    return next((each for each in given if isinstance(each, Tensor)), torch.empty(0))


def keeps_cache(config: Any, call: dict[str, Any]) -> bool:
    use_cache = config.use_cache if call.get("use_cache") is None else call["use_cache"]
    return bool(use_cache) or any(call.get(name) is not None for name in _CACHES)


def _most_tokens(config: Any, keys: int) -> int:
    """So many tokens' activations take 32 MB, plus a small share of the weights' size.

    It reads only the config, so that all the ranks of a split model cut a prompt alike.
    """
    width, heads = config.hidden_size, getattr(config, "index_n_heads", 0)
    # DeepSeek-V4's indexer takes a few queries at a time. The others hold every head's scores.
    for_each_key = 8 if config.model_type == "deepseek_v4" else 8 + 12 * heads
    for_each_token = 100 * width + 20 * heads * getattr(config, "index_head_dim", 0)
    budget = (32 << 20) + 8 * width * width * config.num_hidden_layers
    return int(budget // (for_each_token + for_each_key * keys))


def chunk_size(model: Any, call: dict[str, Any]) -> int | None:
    """How many positions to take at a time. None for a call that should or must stay whole."""
    tokens, config = tokens_of(call), model.config
    if tokens.dim() < 2 or tokens.shape[1] <= _LEAST_CHUNK or torch.is_grad_enabled():
        return None
    mask, positions = call.get("attention_mask"), call.get("position_ids")
    cache = next((call[name] for name in _CACHES if call.get(name) is not None), None)
    if (
        cache is not None
        and type(cache) is not importlib.import_module("transformers").DynamicCache
    ):
        return None
    batch, length = tokens.shape[:2]
    keys = length + (0 if cache is None else cache.get_seq_length())
    size = max(_most_tokens(config, keys) // max(batch, 1), _LEAST_CHUNK)
    can_be_cut = (
        size < length
        and tokens.is_cpu
        and not model.training
        and all(name in _UNDERSTOOD or each is None or each is False for name, each in call.items())
        and not any(call.get(name, getattr(config, name, False)) for name in _OUTPUTS)
        and call.get("return_dict", config.return_dict) is not False
        and (mask is None or getattr(mask, "shape", None) == (batch, keys))
        and (positions is None or positions.shape[-1] == length)
        # Without a mask or a cache, transformers takes a jump in the positions for a new document.
        and (positions is None or mask is not None or bool((positions.diff() == 1).all()))
        and not watchers.is_watched(model)  # a hook would see each chunk, and not the whole
    )
    return size if can_be_cut else None


def run_in_chunks(
    run: Callable[[dict[str, Any]], Any], config: Any, call: dict[str, Any], size: int
) -> Any:
    batch, length = tokens_of(call).shape[:2]
    count, mask = -(-length // size), call.get("attention_mask")
    carried: dict[str, Any] = {}
    for begin, end in itertools.pairwise(length * index // count for index in range(count + 1)):
        chunk = {
            name: call[name].narrow(axis, begin, end - begin)
            for name, axis in _BY_TOKEN.items()
            if call.get(name) is not None
        }
        if mask is not None:
            chunk["attention_mask"] = mask[:, : mask.shape[1] - length + end]
        result = run(call | chunk | carried | {"use_cache": True})
        if begin == 0:
            hidden = result.last_hidden_state.new_empty(batch, length, config.hidden_size)
        hidden[:, begin:end] = result.last_hidden_state
        name = next(name for name in _CACHES if name in result)
        call = {key: value for key, value in call.items() if key not in _CACHES or key == name}
        carried = {name: result[name]}
    return type(result)(last_hidden_state=hidden, **carried if keeps_cache(config, call) else {})
