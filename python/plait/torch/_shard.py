"""Keeps a rank's share of a weight from being saved as if it were the whole weight."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor

_COPIES = {"clone", "contiguous", "cpu", "cuda", "detach", "empty_like", "pin_memory", "to"}


def _refuse(saver: str) -> NoReturn:
    raise RuntimeError(
        f"{saver} would take one rank's share of a parallel layer's weight for the whole; "
        "save each rank's state dict to a file of its own, with torch.save"
    )


def _is_in_save_pretrained() -> bool:
    """It asks a module nothing by which the module could refuse."""
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name == "save_pretrained" and package == "transformers":
            return True
        frame = frame.f_back
    return False


class Shard(Tensor):
    """An ordinary tensor, also in a file, that refuses savers which keep one copy."""

    def plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _is_in_save_pretrained():
            _refuse("save_pretrained")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        is_copy = getattr(function, "__name__", "") in _COPIES and args and isinstance(args[0], cls)
        return result.as_subclass(cls) if is_copy and type(result) is Tensor else result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.plain().__reduce_ex__(protocol)

    # How torch.distributed.checkpoint lets a tensor say what to write, and what to read.
    def _refuse_checkpoint(self, *args: Any) -> NoReturn:
        _refuse("torch.distributed.checkpoint")

    __create_write_items__ = __create_chunk_list__ = __get_tensor_shard__ = _refuse_checkpoint
