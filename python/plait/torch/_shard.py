"""Keeps a rank's share of a weight from being saved as if it were the whole weight."""

from __future__ import annotations

import inspect
from typing import Any, SupportsIndex, cast

from torch import Tensor

from plait.torch._private import call_unwrapped

_COPIES = {"clone", "contiguous", "cpu", "cuda", "detach", "empty_like", "pin_memory", "to"}


def _saver_of_one_copy() -> str | None:
    """The caller that is one, if any. Neither asks a module anything by which it could refuse."""
    frame, found = inspect.currentframe(), None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("transformers.") and frame.f_code.co_name == "save_pretrained":
            return "save_pretrained"
        if module.startswith("torch.distributed.checkpoint.state_dict_"):  # its saver and loader
            if frame.f_locals.get("no_dist"):  # each rank has a checkpoint of its own
                return None
            found = "torch.distributed.checkpoint"
        frame = frame.f_back
    return found


class Shard(Tensor):
    """An ordinary tensor, also in a file, that refuses savers which keep one copy."""

    def plain(self) -> Tensor:
        return cast(Tensor, call_unwrapped(Tensor.detach, (self,), {}))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if saver := _saver_of_one_copy():
            raise RuntimeError(
                f"{saver} would take one rank's share of a parallel layer's weight for the whole; "
                "save each rank's state dict to a file of its own, with torch.save"
            )
        result = call_unwrapped(function, args, kwargs or {})
        is_copy = getattr(function, "__name__", "") in _COPIES and args and isinstance(args[0], cls)
        return result.as_subclass(cls) if is_copy and type(result) is Tensor else result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.plain().__reduce_ex__(protocol)
