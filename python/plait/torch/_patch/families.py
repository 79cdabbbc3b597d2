"""What `patch` knows about each of transformers' mHC models."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

# A layer's keyword arguments go in. The attention's output comes out, with whatever else the
# layer returns after the streams.
Attend = Callable[[Any, Tensor, dict[str, Any]], tuple[Tensor, tuple[Any, ...]]]

_POSITIONS = {"attention_mask": None, "position_ids": None, "position_embeddings": None}


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _attend_deepseek(layer: Any, u: Tensor, options: dict[str, Any]) -> Any:
    y, _ = layer.self_attn(hidden_states=u, **_without({**_POSITIONS, **options}, "input_ids"))
    return y, ()


def _attend_indexed(layer: Any, u: Tensor, options: dict[str, Any]) -> Any:
    y, _, topk_indices = layer.self_attn(hidden_states=u, **{**_POSITIONS, **options})
    return y, (topk_indices,)


def _attend_glm(layer: Any, u: Tensor, options: dict[str, Any]) -> Any:
    if layer.block_type != "linear_attention":
        return _attend_indexed(layer, u, options)
    unused = ("position_ids", "position_embeddings", "use_cache", "prev_topk_indices")
    options = _without(options, *unused)
    if "past_key_values" in options:  # before transformers named every cache `cache`
        options["cache_params"] = options.pop("past_key_values")
    return layer.self_attn(hidden_states=u, **options), (None,)


@dataclass(frozen=True)
class Family:
    variant: str
    attend: Attend
    routes_by_token_id: bool = False  # the MLP takes input_ids
    norm_keeps_dtype: bool = False  # whatever its weight's


_HY4 = Family("hy4", _attend_indexed)
_BY_PREFIX = {
    "DeepseekV4": Family(
        "deepseek_v4", _attend_deepseek, routes_by_token_id=True, norm_keeps_dtype=True
    ),
    "Glm5NextText": Family("glm5", _attend_glm),
    "HYV4VLText": _HY4,
    "HYV4VL": _HY4,
    "HYV4": _HY4,
}


class Origin(NamedTuple):
    family: Family
    kind: str  # the class's name less the family's prefix, such as "DecoderLayer"


def origin_of(module: nn.Module) -> Origin | None:
    """Goes by who wrote the forward: a subclass that brings its own is not ours to replace."""
    forward = inspect.unwrap(type(module).forward)
    if not getattr(forward, "__module__", "").startswith("transformers.models."):
        return None
    owner = forward.__qualname__.removesuffix(".forward")
    for prefix, family in _BY_PREFIX.items():
        if owner.startswith(prefix):
            kind = owner.removeprefix(prefix)
            # HYV4VLModel is the multimodal wrapper, and has no layers of its own.
            return Origin(family, kind) if kind != "Model" or hasattr(module, "layers") else None
    return None


# Every attribute that the layers' forwards touch, and every keyword that they pass.
_KNOWN_WORDS = frozenset(
    {"attn_hc", "ffn_hc", "input_layernorm", "post_attention_layernorm", "self_attn", "mlp"}
    | {"block_type", "hidden_states", "input_ids", "prev_topk_indices", "use_cache", *_POSITIONS}
    | {"cache", "cache_params", "past_key_values"}
    | {"dtype", "float", "matmul", "to", "transpose", "unsqueeze"}
)


@functools.cache
def unknown_words(forward: Callable[..., Any]) -> list[str]:
    """What a layer's forward does that ours does not, as a later transformers' might."""
    source = textwrap.dedent(inspect.getsource(forward))
    function: Any = ast.parse(source).body[0]
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    words |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    return sorted(words - _KNOWN_WORDS)


def eps_of(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)
