"""Gives a module a new forward by moving it into a subclass of its own class.

A subclass keeps what transformers and others rely on: isinstance, the class's name, its hooks,
and the checkpointing that transformers wraps around every layer class's forward.
"""

from __future__ import annotations

import functools
import types
from typing import Any, ClassVar, SupportsIndex, cast

from torch import nn

from plait.torch._patch.families import Family


class Patched(nn.Module):
    """The part of a patched module's class that is ours. Its attributes all start `_plait`."""

    _plait_original: ClassVar[type[nn.Module]]
    _plait_replacement: ClassVar[type[Patched]]

    def configure(self, family: Family, frozen: bool) -> None:
        """Reads the module's settings, once it has been moved into its new class."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # The class is made at run time, so pickle cannot find it by name.
        return blank, (self._plait_original, self._plait_replacement), self.__getstate__()


@functools.cache
def _subclass(original: Any, replacement: Any) -> type[Patched]:
    namespace = {"_plait_original": original, "_plait_replacement": replacement}
    return type(original.__name__, (replacement, original), {**namespace, "__module__": __name__})


def blank(original: Any, replacement: Any) -> Patched:
    return object.__new__(_subclass(original, replacement))


def _set_class(module: nn.Module, new: type[nn.Module]) -> None:
    old_forward = type(module).forward
    module.__class__ = new
    for name in ("forward", "_old_forward"):  # accelerate keeps the bound method
        if getattr(vars(module).get(name), "__func__", None) is old_forward:
            vars(module)[name] = types.MethodType(new.forward, module)


def adopt(module: nn.Module, replacement: Any) -> Patched:
    _set_class(module, _subclass(cast(Any, type(module)), replacement))
    assert isinstance(module, Patched)
    return module


def release(module: Patched) -> None:
    original = module._plait_original
    current = type(module)
    if "_plait_original" not in vars(current):
        # FSDP has since put a class of its own on top. Give it the same one, on the original.
        bases = tuple(original if issubclass(base, Patched) else base for base in current.__bases__)
        members = {name: value for name, value in vars(current).items() if name != "forward"}
        original = type(current.__name__, bases, members)
    _set_class(module, original)
    for name in [name for name in vars(module) if name.startswith("_plait")]:
        del vars(module)[name]
