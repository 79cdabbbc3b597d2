"""Whether anyone is watching a module, and so might see or change what fusing would skip."""

from typing import Any

from torch import nn

from plait.torch._private import has_hooks, is_compiled


def has_user_hooks(module: nn.Module) -> bool:
    """Our own do not count, nor do those with which transformers collects outputs."""
    return has_hooks(module, harmless=("plait.", "transformers.utils.output_capturing"))


def is_watched(module: nn.Module) -> bool:
    """Whether a user's code runs around it, or around any module inside it."""
    return any(has_user_hooks(each) or is_wrapped(each) for each in module.modules())


def is_wrapped(module: nn.Module) -> bool:
    """Something stands around its forward: offloading, say, or a compilation of its own."""
    return "forward" in module.__dict__ or is_compiled(module)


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
        and not is_compiled(module)
    )


def runs_only(module: Any, forward: Any, may_be_offloaded: bool = False) -> bool:
    """Whether calling the module comes to no more than `forward`."""
    return (
        isinstance(module, nn.Module)
        and type(module).forward is forward
        and type(module).__call__ is nn.Module.__call__
        and not has_hooks(module)
        and (not is_wrapped(module) or (may_be_offloaded and is_only_offloaded(module)))
    )
