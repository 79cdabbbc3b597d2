"""Chooses what `patch(model, whole=True)` does with each module, and with any added later."""

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from plait.torch._models.patch import attention, classes, deepseek_v4, parts
from plait.torch._models.patch.families import author_of, origin_of

_ACTIVATIONS = ("SiLU", "SiLUActivation", "Sigmoid", "GELUTanh", "Softplus")
# Modules with sums, products, ties or functions of their own, by the end of their names.
_WITH_ARITHMETIC = ("Router", "Compressor", "Indexer", "RotaryEmbedding", "SoftplusActivation")
# Every module of a whole-patched model has this attribute. It says whether `SameBits` is already in
# force around the module's children.
MARK = "plait_has_same_bits"


def _is_adapter(module: nn.Module) -> bool:
    """One of peft's that multiplies by itself. LoRA's linear only calls the linears inside it."""
    is_pefts = bool(author_of(type(module), "peft.tuners.")) and not hasattr(module, "peft_config")
    return is_pefts and author_of(type(module), "peft.tuners.lora.layer") != "Linear"


def _replacement_of(
    module: nn.Module, has_same_bits: bool, is_head: bool
) -> type[parts.Part] | None:
    author, origin = author_of(type(module), "torch.nn.", "transformers."), origin_of(type(module))
    if author == "Linear":
        return deepseek_v4.Logits if is_head else parts.Linear
    if author.endswith("RMSNorm"):
        return parts.Norm
    if author.endswith("Experts") and hasattr(module, "_apply_gate"):
        return parts.Experts
    if origin is not None and origin.kind == "GroupedLinear":
        return parts.GroupedLinear
    if origin is not None and origin.family == "deepseek_v4":  # noqa: SIM102
        if replacement := deepseek_v4.replacement_of(origin.kind):
            return replacement
    if getattr(module, "is_causal", False) is True and hasattr(module, "config"):
        return attention.GatedAttention if origin == ("hy4", "Attention") else attention.Attention
    computes = author in _ACTIVATIONS or author.endswith(_WITH_ARITHMETIC) or _is_adapter(module)
    return parts.WithSameBits if computes and not has_same_bits else None


def adopt_parts(module: nn.Module, has_same_bits: bool = False, is_head: bool = False) -> None:
    """`is_head` says that the module gives DeepSeek-V4's logits, or is inside one that does."""
    origin = origin_of(type(module))
    if origin is not None and origin.kind in ("HyperConnection", "HyperHead"):
        return
    if not isinstance(module, classes.Patched):  # noqa: SIM102
        if replacement := _replacement_of(module, has_same_bits, is_head):
            adopted = classes.adopt(module, replacement)
            if not adopted._plait_is_checked():
                classes.release(adopted)
    within = (parts.WithSameBits, parts.Experts, deepseek_v4.Router)
    vars(module)[MARK] = has_same_bits or isinstance(module, within)
    for name, child in module.named_children():
        _adopt_child(module, name, child, is_head)


def _adopt_child(
    parent: nn.Module, name: str, child: nn.Module | None, is_head: bool = False
) -> None:
    if MARK in vars(parent) and child is not None and not torch.compiler.is_compiling():
        is_head |= name == "lm_head" and origin_of(type(parent)) == ("deepseek_v4", "ForCausalLM")
        adopt_parts(child, vars(parent)[MARK], is_head)


# So an adapter that is added after patching runs on Plait too.
register_module_module_registration_hook(_adopt_child)
