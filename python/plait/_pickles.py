"""Lets the pickles of earlier releases load.

A pickle names each class and function by the module that it was in. This table says where those of
each former module are now.
"""

from __future__ import annotations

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
            "families",
            "gated_residual",
            "layers",
            "parts",
            "relay",
            "streamed_layer",
        )
    },
}


class _FormerModule(ModuleType):
    """It imports nothing until a pickle asks it for a name, so `plait` still needs no torch."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


def register() -> None:
    sys.modules.update({name: _FormerModule(name) for name in _MOVED})
