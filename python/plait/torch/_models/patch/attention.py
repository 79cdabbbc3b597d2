"""Plait's attention, as an implementation that transformers' models can be set to.

Its name keeps that of the implementation before it, whose masks it reads, and which takes the calls
that it cannot.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

from torch import Tensor, nn

from plait.torch import _private
from plait.torch._models.patch.same_bits import is_ours
from plait.torch._operators import attention

_PREFIX = "plait_"
_FORMER = ("eager", "sdpa")


def _attend(
    former: str, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> Any:
    is_unusual = (
        options.get("dropout")
        or options.get("output_attentions")
        or any(options.get(name) is not None for name in ("softcap", "position_bias", "head_mask"))
    )
    if is_unusual or not is_ours(q):
        eager = _forward_of(module).__globals__.get("eager_attention_forward")
        theirs = eager if former == "eager" else _interfaces()[0]()[former]
        return theirs(module, q, k, v, attention_mask, **options)
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = former == "sdpa" and attention_mask is None and is_causal and q.shape[2] > 1
    if causal:  # sdpa's first query stands at the first key
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    dtype = _private.autocast_dtype("cpu") or q.dtype
    if not dtype == q.dtype == k.dtype == v.dtype:
        q, k, v = (each.to(dtype) for each in (q, k, v))
    out = attention(
        q,
        k,
        v,
        attention_mask,
        causal=causal,
        sinks=options.get("s_aux"),
        scale=options.get("scaling"),
    )
    return out.transpose(1, 2).contiguous(), None


def _interfaces() -> tuple[Any, Any]:
    transformers = importlib.import_module("transformers")
    return transformers.AttentionInterface, transformers.AttentionMaskInterface


def _forward_of(module: nn.Module) -> Any:
    return inspect.unwrap(getattr(module, "_plait_original", type(module)).forward)


@functools.cache
def register() -> None:
    functions, masks = _interfaces()
    for former in _FORMER:
        functions.register(_PREFIX + former, functools.partial(_attend, former))
        masks.register(_PREFIX + former, masks()[former])


def implementation_of(module: nn.Module) -> str | None:
    """None unless it is a decoder's attention, and looks its implementation up by name."""
    code = getattr(_forward_of(module), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return None
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    return name if getattr(module, "is_causal", False) else None


def is_on(module: nn.Module) -> bool:
    return (implementation_of(module) or "").startswith(_PREFIX)


def turn_on(module: Any) -> None:
    if (former := implementation_of(module)) in _FORMER:
        register()
        module.config._attn_implementation = f"{_PREFIX}{former}"


def turn_off(module: Any) -> None:
    if is_on(module):
        module.config._attn_implementation = module.config._attn_implementation.removeprefix(
            _PREFIX
        )
