"""A rank's share of a weight in a state dict, which no saver may take for the whole weight."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple, NoReturn, SupportsIndex, cast

import torch
from torch import Tensor

from plait.torch._private import call_unwrapped

_COPIES = {"clone", "contiguous", "cpu", "cuda", "detach", "empty_like", "pin_memory", "to"}
_CHECKPOINT = "torch.distributed.checkpoint"


class Extent(NamedTuple):
    """Where a share lies in the whole."""

    offsets: tuple[int, ...]
    whole: tuple[int, ...]


def _saver_of_one_copy() -> str | None:
    """The caller that is one, if any. Neither asks a module anything by which it could refuse."""
    frame, found = inspect.currentframe(), None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("transformers.") and frame.f_code.co_name == "save_pretrained":
            return "save_pretrained"
        if module.startswith(f"{_CHECKPOINT}.") and module != f"{_CHECKPOINT}.state_dict":
            if frame.f_locals.get("no_dist"):  # each rank has a checkpoint of its own
                return None
            found = _CHECKPOINT
        frame = frame.f_back
    return found


def _refuse(saver: str) -> NoReturn:
    raise RuntimeError(
        f"{saver} would take one rank's share of a parallel layer's weight for the whole; "
        "save each rank's state dict to a file of its own, with torch.save"
    )


class Shard(Tensor):
    """An ordinary tensor, also in a file. To torch.distributed.checkpoint it is part of a whole."""

    extent: Extent | None = None  # None if it is no one block of the whole

    @staticmethod
    def of(tensor: Tensor, extent: Extent | None) -> Shard:
        shard = tensor.as_subclass(Shard)
        shard.extent = extent
        return shard

    def plain(self) -> Tensor:
        return cast(Tensor, call_unwrapped(Tensor.detach, (self,), {}))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, saver = getattr(function, "__name__", ""), _saver_of_one_copy()
        is_own = bool(args) and isinstance(args[0], cls)
        would_forget = args[0].extent is None if is_own else name == "copy_"
        if saver == "save_pretrained" or (saver and would_forget):
            _refuse(saver)
        result = call_unwrapped(function, args, kwargs or {})
        # An asynchronous save makes its copy from an empty tensor.
        is_copy = is_own and (name in _COPIES or (saver and name == "new_empty"))
        return cls.of(result, args[0].extent) if is_copy and type(result) is Tensor else result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if saver := _saver_of_one_copy():
            _refuse(saver)
        return self.plain().__reduce_ex__(protocol)

    def _placed(self) -> Extent:
        own = Extent((0,) * self.dim(), tuple(self.shape))
        return self.extent if self.extent is not None and _saver_of_one_copy() else own

    def size(self, *axis: Any) -> Any:
        """The checkpoint's planner compares this with the size of the whole."""
        caller = cast(Any, inspect.currentframe()).f_back.f_globals.get("__name__")
        is_planner = caller == f"{_CHECKPOINT}.default_planner" and not axis
        return torch.Size(self._placed().whole) if is_planner else super().size(*axis)

    # By these three, torch.distributed.checkpoint saves and loads a part of a tensor.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(self._placed().offsets), self.shape)]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        (chunk,) = self.__create_chunk_list__()
        properties = metadata.TensorProperties.create_from_tensor(self.plain())
        data = planner.TensorWriteData(chunk, properties, torch.Size(self._placed().whole))
        index = metadata.MetadataIndex(name, chunk.offsets)
        return [planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self.plain()
