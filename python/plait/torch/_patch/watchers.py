"""Whether anyone is watching a module, and so might see or change what fusing would skip."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.modules import module as all_modules


def has_hooks(module: nn.Module) -> bool:
    """Any hook might replace a tensor, except those with which transformers collects outputs."""
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
        or any(
            getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
            for hook in module._forward_hooks.values()
        )
    )


def is_wrapped(module: nn.Module) -> bool:
    """Something stands around its forward: offloading, say, or a compilation of its own."""
    return "forward" in module.__dict__ or module._compiled_call_impl is not None


def is_offloaded(module: nn.Module) -> bool:
    """accelerate fetches its weights for the length of each call."""
    return hasattr(module, "_hf_hook")


def is_checkpointing(layer: nn.Module) -> bool:
    enabled = getattr(layer, "gradient_checkpointing", False)
    return bool(enabled) and layer.training and torch.is_grad_enabled()


def is_bare(module: nn.Module) -> bool:
    return not has_hooks(module) and not is_wrapped(module)
