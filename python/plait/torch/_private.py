"""Everything that we use of torch's private names.

Each function has a safe answer for a torch that lacks one: the slower route, with the same result.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.nn.modules import module as all_modules

_C: Any = torch._C


def is_observed() -> bool:
    """Whether anything in torch wants to see a call, which must then go through the dispatcher."""
    try:
        return bool(
            _C._len_torch_dispatch_stack()
            or _C._is_torch_function_mode_enabled()
            or _C._are_functorch_transforms_active()
            or _C._is_tracing()
            or profiler._is_profiler_enabled
            or forward_ad._current_level >= 0
        )
    except AttributeError:
        return True


# The public function adds a third to the time of a small call's checks.
increment_versions = getattr(_C, "_increment_version", torch.autograd.graph.increment_version)


def is_func_differentiating() -> bool | None:
    """Whether this is inside one of torch.func's derivatives. None if there is no telling."""
    try:
        transforms = _C._functorch.get_interpreter_stack() or ()
        return any(transform.key().name in ("Grad", "Jvp") for transform in transforms)
    except AttributeError:
        return None


def autocast_dtype(device: str) -> torch.dtype | None:
    """None where autocast is off. torch 2.10 can trace this only as a constant."""
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


# What torch.compiler.assume_constant_result does, without the seconds that loading dynamo takes.
for _function in (is_func_differentiating, autocast_dtype):
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]


def in_order(library: torch.library.Library, op: Any) -> Callable[..., Any]:
    """`op`, such that the compiler neither drops it nor moves it past another such."""
    try:
        effect = importlib.import_module("torch._library.effects").EffectType.ORDERED
        library._register_effectful_op(op.name(), effect)
    except (AttributeError, ImportError):
        op = torch.compiler.disable(op)
    ordered: Callable[..., Any] = op
    return ordered


def forbid_recomputing(op: Any) -> None:
    """Of the call that was just traced. In a checkpoint, older torches try that, and fail."""
    with contextlib.suppress(AttributeError):
        nodes = reversed(torch.fx.experimental.proxy_tensor.get_proxy_mode().tracer.graph.nodes)  # type: ignore[union-attr]
        call = next((node for node in nodes if op in (node.target, *node.args[1:2])), None)
        for node in [] if call is None else [call, *call.users]:
            node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def example_of(size: int | torch.SymInt) -> int | None:
    """A size, or the one that a symbol stands for in this trace, if that is known."""
    return size if isinstance(size, int) else getattr(getattr(size, "node", None), "hint", None)


def was_written(tensor: Tensor) -> bool:
    """Whether anything has changed it in place."""
    return not tensor.is_inference() and getattr(tensor, "_version", 0) > 0


def watch_operators(see: Callable[[str, Any, Any], None]) -> Any:
    """A context in which each operator's call is followed by see(name, arguments, result)."""
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    def dispatch(_mode: Any, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        see(function.name(), args, result)
        return result

    return type("Watcher", (base,), {"__torch_dispatch__": dispatch})()


def call_unwrapped(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls `function` as if tensors of a subclass were ordinary ones."""
    if not hasattr(_C, "DisableTorchFunctionSubclass"):
        return Tensor.__torch_function__(function, (), args, kwargs)
    with _C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def has_hooks(module: nn.Module, harmless: tuple[str, ...] = ()) -> bool:
    """A hook does not count if the name of its Python module starts with one of `harmless`."""
    try:
        hooks = [
            *module._forward_pre_hooks.values(),
            *module._forward_hooks.values(),
            *module._backward_pre_hooks.values(),
            *module._backward_hooks.values(),
        ]
        has_global_hooks = bool(
            all_modules._global_forward_hooks
            or all_modules._global_forward_pre_hooks
            or all_modules._global_backward_hooks
            or all_modules._global_backward_pre_hooks
        )
    except AttributeError:
        return True
    if not (hooks and harmless):
        return has_global_hooks or bool(hooks)
    functions = [getattr(hook, "func", hook) for hook in hooks]  # of a partial
    homes = [getattr(function, "__module__", None) or "" for function in functions]
    return has_global_hooks or not all(home.startswith(harmless) for home in homes)


def require(condition: Tensor, message: str) -> None:
    """Raises unless `condition` is true. Compiled code checks it each time that it runs."""
    if torch.compiler.is_compiling() and hasattr(torch, "_assert_async"):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def is_compiled(module: nn.Module) -> bool:
    """By its own `compile` method."""
    return getattr(module, "_compiled_call_impl", True) is not None


def put_on_gloo(group: Any, backend: Any) -> None:
    """Gives a new process group its back end for the CPU. There is no other way to do that."""
    group._set_default_backend(group.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)


def name_group(group: Any, name: str, description: str) -> None:
    group._set_group_name(name)
    group._set_group_desc(description)
