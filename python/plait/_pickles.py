"""Lets the pickles of earlier releases load.

A pickle names each class and function by the module that it was in. This table says where those of
each former module are now. A patched model is also brought up to date as it loads.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    **dict.fromkeys(("plait._mhc", "plait._matmul", "plait._collectives"), "plait"),
    **dict.fromkeys(
        ("plait.torch._mhc", "plait.torch._matmul", "plait.torch._collectives"), "plait.torch"
    ),
    "plait.torch._add_streams": "plait.torch._models.add_streams",
    "plait.torch._modules": "plait.torch._models.hyper_connection",
    "plait.torch._parallel": "plait.torch._distributed.parallel",
    "plait.torch._shard": "plait.torch._distributed.shard",
    "plait.torch._patch": "plait.torch._models.patch",
    **{
        f"plait.torch._patch.{name}": f"plait.torch._models.patch.{name}"
        for name in (
            "classes",
            "connections",
            "gated_residual",
            "layers",
            "parts",
            "streamed_layer",
        )
    },
    # All that these held was for `patch`'s own use, and is dropped.
    **dict.fromkeys(("plait.torch._patch.families", "plait.torch._patch.relay"), None),
}


class Dropped:
    """Stands in for a record, a function or a hook of which nothing is needed any more."""

    def __init__(self, *_args: Any) -> None:
        pass


def _restore_model(model: Any, state: dict[str, Any]) -> None:
    """Earlier releases put a hook before a model, and renamed its attention implementation."""
    importlib.import_module("torch").nn.Module.__setstate__(model, state)
    hook, was_whole = vars(model).pop("_plait_hook", None), False
    if hook is not None:
        hook.remove()
    for module in model.modules():
        settings = getattr(vars(module).get("config"), "__dict__", {})
        if (name := str(settings.get("_attn_implementation_internal"))).startswith("plait_"):
            settings["_attn_implementation_internal"] = name.removeprefix("plait_")
            was_whole = True
    if hook is not None or was_whole:
        importlib.import_module("plait.torch").patch(model, whole=was_whole)


class _FormerModule(ModuleType):
    """It imports nothing until a pickle asks it for a name, so `plait` still needs no torch."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (home := _MOVED[self.__name__]) is None:
            return Dropped
        if name == "blank" and "transformers" in sys.modules:
            # A model is restored after its modules, so this is in place by the time it is needed.
            sys.modules["transformers"].PreTrainedModel.__setstate__ = _restore_model
        return getattr(importlib.import_module(home), name)


def register() -> None:
    sys.modules.update({name: _FormerModule(name) for name in _MOVED})
