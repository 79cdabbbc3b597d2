"""Says which of transformers' classes a module is, by who wrote its forward.

A name only nominates a module. Whether Plait runs it is decided by comparing numbers.
"""

import inspect
from typing import Any, NamedTuple

from torch import nn

# The start of each mHC family's class names, and its variant. Qwen4 has a gated residual instead.
_FAMILIES = {
    "DeepseekV4": "deepseek_v4",
    "Glm5NextText": "glm5",
    **dict.fromkeys(("HYV4VLText", "HYV4VL", "HYV4"), "hy4"),
    **dict.fromkeys(("Qwen4Text", "Qwen4MoeText", "Qwen4ExpText"), "qwen4"),
}
# The families, by their model_type, of which `patch(whole=True)` leaves nothing to torch.
EXACT_FAMILIES = frozenset(
    {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"}
    | {"deepseek_v3", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "hy_v4"}
)


class Origin(NamedTuple):
    family: str
    kind: str  # the class's name less the family's prefix, such as "DecoderLayer"


def author_of(module_class: type[nn.Module], *packages: str) -> str:
    """The name of the class that wrote the forward, or "" unless that is in one of `packages`.

    So a user's subclass counts as its base does, until it brings a forward of its own.
    """
    forward = inspect.unwrap(getattr(module_class, "forward", object))
    is_known = getattr(forward, "__module__", "").startswith(packages)
    return str(forward.__qualname__.removesuffix(".forward")) if is_known else ""


def origin_of(module_class: type[nn.Module]) -> Origin | None:
    """None for a class that is not of an mHC family."""
    author = author_of(module_class, "transformers.models.")
    for prefix, family in _FAMILIES.items():
        if author.startswith(prefix):
            return Origin(family, author.removeprefix(prefix))
    return None


def eps_of(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)
