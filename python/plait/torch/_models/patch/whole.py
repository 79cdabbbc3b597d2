"""Chooses what `patch(model, whole=True)` does with each module, and reports what it leaves."""

from __future__ import annotations

import inspect

from torch import nn

from plait.torch._models.hyper_connection import HyperConnection
from plait.torch._models.patch import attention, classes, parts
from plait.torch._models.patch.connections import Connection, Head
from plait.torch._models.patch.families import origin_of
from plait.torch._models.patch.gated_residual import GatedResidual

_ACTIVATIONS = (
    "SiLU",
    "SiLUActivation",
    "Sigmoid",
    "GELUTanh",
    "Softplus",
    "SqrtSoftplusActivation",
)
# Modules with sums, products or ties of their own.
_WITH_ARITHMETIC = ("Router", "Compressor", "Indexer")
_WITHOUT_ARITHMETIC = (
    nn.Embedding,
    nn.Dropout,
    nn.Identity,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
)


def _author_of(module: nn.Module) -> str:
    """The class that wrote the forward, if that is torch's or transformers'."""
    forward = inspect.unwrap(type(module).forward)
    is_known = getattr(forward, "__module__", "").startswith(("torch.nn.", "transformers."))
    return str(forward.__qualname__.removesuffix(".forward")) if is_known else ""


def _replacement_of(module: nn.Module, has_same_bits: bool) -> type[parts.Part] | None:
    author, origin = _author_of(module), origin_of(type(module))
    if author == "Linear":
        return parts.Linear
    if origin is not None and origin.kind == "GroupedLinear":
        return parts.GroupedLinear
    if (
        author.endswith("Experts")
        and hasattr(module, "_apply_gate")
        and hasattr(module, "gate_up_proj")
    ):
        return parts.Experts
    if author.endswith("RMSNorm"):
        return parts.Norm
    has_gate = origin is not None and origin.family.variant == "hy4" and origin.kind == "Attention"
    if not has_same_bits and (
        author in _ACTIVATIONS or author.endswith(_WITH_ARITHMETIC) or has_gate
    ):
        return parts.WithSameBits
    return None


def _is_connection(module: nn.Module) -> bool:
    origin = origin_of(type(module))
    return origin is not None and origin.kind in ("HyperConnection", "HyperHead")


def adopt_parts(module: nn.Module, has_same_bits: bool = False, has_sdpa: bool = False) -> None:
    """`has_same_bits` and `has_sdpa` describe the modules around this one."""
    if _is_connection(module):
        return
    has_sdpa = getattr(module, "_supports_sdpa", has_sdpa)
    # Any other model's own attention may do more than the interface is told of.
    if has_sdpa or origin_of(type(module)) is not None:
        attention.turn_on(module)
    replacement = _replacement_of(module, has_same_bits)
    if replacement is not None and not isinstance(module, classes.Patched):
        classes.adopt(module, replacement)
        if not module._plait_is_checked():  # type: ignore[operator]
            classes.release(module)  # type: ignore[arg-type]
    for child in module.children():
        adopt_parts(
            child,
            has_same_bits or isinstance(module, (parts.WithSameBits, parts.Experts)),
            has_sdpa,
        )


def left_to_torch(model: nn.Module) -> dict[str, str]:
    """The modules whose arithmetic is still torch's: the name of each, and of its class.

    It lists those that have weights or no children. Lookups and dropout do not count.
    """
    left: dict[str, str] = {}

    def visit(name: str, module: nn.Module, has_same_bits: bool) -> None:
        is_ours = isinstance(module, HyperConnection) or (
            isinstance(module, classes.Patched) and module._plait_is_checked()
        )
        if is_ours and isinstance(module, (Connection, Head, GatedResidual)):
            return
        is_attention = attention.implementation_of(module) is not None
        computes = (
            is_attention
            or any(True for _ in module.parameters(recurse=False))
            or not any(True for _ in module.children())
        )
        is_covered = (
            is_ours
            or attention.is_on(module)
            or (has_same_bits and _replacement_of(module, False) is parts.WithSameBits)
        )
        if computes and not is_covered and not isinstance(module, _WITHOUT_ARITHMETIC):
            left[name] = type(module).__name__
        within = has_same_bits or isinstance(module, (parts.WithSameBits, parts.Experts))
        for own, child in module.named_children():
            visit(f"{name}.{own}".lstrip("."), child, within)

    visit("", model, False)
    return left
