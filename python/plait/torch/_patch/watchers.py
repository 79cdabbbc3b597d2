"""Whether anyone is watching a module, and so might see or change what fusing would skip."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules


def has_hooks(module: nn.Module, may_be_recorded: bool = False) -> bool:
    """With `may_be_recorded`, the hooks with which transformers collects outputs do not count."""
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
        or any(
            not may_be_recorded
            or getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
            for hook in module._forward_hooks.values()
        )
    )


def has_global_hooks() -> bool:
    return bool(
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def is_wrapped(module: nn.Module) -> bool:
    """Something stands around its forward: offloading, say, or a compilation of its own."""
    return "forward" in module.__dict__ or module._compiled_call_impl is not None


def is_only_offloaded(module: nn.Module) -> bool:
    """accelerate fetches its weights for the length of each call, and nothing else is done."""
    own = module.__dict__
    wrapper = getattr(own.get("forward"), "func", None)
    return (
        "_hf_hook" in own
        and type(own["_hf_hook"]).__module__ == "accelerate.hooks"
        and type(own["_hf_hook"]).__name__ == "AlignDevicesHook"
        and getattr(wrapper, "__module__", None) == "accelerate.hooks"
        and getattr(own.get("_old_forward"), "__func__", None) is type(module).forward
        and module._compiled_call_impl is None
    )


def is_checkpointing(layer: nn.Module) -> bool:
    enabled = getattr(layer, "gradient_checkpointing", False)
    return bool(enabled) and layer.training and torch.is_grad_enabled()


def runs_only(module: Any, forward: Any, may_be_offloaded: bool = False) -> bool:
    """Whether calling the module comes to no more than `forward`."""
    return (
        isinstance(module, nn.Module)
        and type(module).forward is forward
        and type(module).__call__ is nn.Module.__call__
        and not has_hooks(module)
        and (not is_wrapped(module) or (may_be_offloaded and is_only_offloaded(module)))
    )


def has_kernels(x: Tensor) -> bool:
    return x.dtype in (torch.float32, torch.float16, torch.bfloat16) and (x.is_cpu or x.is_cuda)
