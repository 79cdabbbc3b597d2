"""Gives a module a new forward by moving it into a subclass of its own class.

A subclass keeps what transformers and others rely on: isinstance, the class's name, its hooks,
and the checkpointing that transformers wraps around every layer class's forward.
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from typing import Any, ClassVar, SupportsIndex, cast

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from plait.torch._models.patch import probes


class Patched(nn.Module):
    """The part of a patched module's class that is ours. Its attributes all start `_plait`."""

    _plait_original: ClassVar[type[nn.Module]]
    _plait_replacement: ClassVar[type[Patched]]
    _plait_checked: Any = None  # the original forward, once ours is known to equal it

    def _plait_compare(self) -> None:
        """Raises unless our forward gives the numbers that the original does."""

    def _plait_differs(self, error: Exception) -> None:
        warnings.warn(
            f"this transformers' {self._plait_original.__name__} is left to torch, as it does not "
            f"compute what Plait expects: {error}",
            stacklevel=1,
        )

    def _plait_check(self) -> None:
        try:
            with probes.probing():
                self._plait_compare()
        except Exception as error:  # whatever a forward that we do not know may raise
            self._plait_differs(error)
        else:
            self._plait_checked = self._plait_original.forward

    def _plait_stand_in(self, **members: Any) -> Any:
        own_class = _subclass(cast(Any, self._plait_original), cast(Any, self._plait_replacement))
        return probes.stand_in(self, own_class, **members)

    def _plait_is_checked(self) -> bool:
        return self._plait_original.forward is self._plait_checked

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # The class is made at run time, so pickle cannot find it by name.
        return blank, (self._plait_original, self._plait_replacement), _theirs(self.__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Checked again, as the pickle may come from other versions of transformers and Plait.
        super().__setstate__(_theirs(state))
        self._plait_check()


def _theirs(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not name.startswith("_plait")}


@functools.cache
def _subclass(original: Any, replacement: Any) -> type[Patched]:
    # transformers looks for a model's source, and for the outputs that it has, by this name.
    home = original.__module__ if hasattr(original, "config_class") else __name__
    members = {"_plait_original": original, "_plait_replacement": replacement, "__module__": home}
    return type(original.__name__, (replacement, original), members)


def blank(original: Any, replacement: Any) -> Patched:
    """Pickles name this function."""
    return object.__new__(_subclass(original, replacement))


def _rebased(top: Any, old: Any, new: Any) -> Any:
    """`top`, with `new` wherever it derives from `old`."""
    if top is old:
        return new
    bases = tuple(
        _rebased(base, old, new) if issubclass(base, old) else base for base in top.__bases__
    )
    members = dict(vars(top))
    if inspect.unwrap(top.forward) is inspect.unwrap(old.forward):
        members.pop("forward", None)  # transformers' wrapper, which the new class gets anew
    return type(top.__name__, bases, members)


def _set_class(module: nn.Module, new: type[nn.Module]) -> None:
    old_forward = type(module).forward
    module.__class__ = new
    for name in ("forward", "_old_forward"):  # accelerate keeps the bound method
        if getattr(vars(module).get(name), "__func__", None) is old_forward:
            vars(module)[name] = types.MethodType(new.forward, module)


def adopt(module: nn.Module, replacement: Any) -> Patched:
    current: Any = type(module)
    # torch expects a parametrization's class to be the topmost.
    original = current.__bases__[0] if is_parametrized(module) else current
    _set_class(module, _rebased(current, original, _subclass(original, replacement)))
    adopted = cast(Patched, module)
    adopted._plait_check()
    return adopted


def release(module: Patched) -> None:
    """FSDP or a parametrization may have put a class on top of ours, and that one stays."""
    original: Any = module._plait_original
    ours = _subclass(original, cast(Any, module._plait_replacement))
    _set_class(module, _rebased(type(module), ours, original))
    for name in [name for name in vars(module) if name.startswith("_plait")]:
        del vars(module)[name]
