"""A checkpoint's files, in a folder or on the hub."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# A file is mapped again after this much is read, so that its pages do not stay with the process.
_MAPPED_BYTES = 16 << 20

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


class Stored(NamedTuple):
    file: str
    key: str
    shape: tuple[int, ...]
    format: str  # as safetensors names it
    # For a part of a stored tensor: the shape that the whole is seen in, and the part's index.
    whole: tuple[int, ...] | None = None
    taken: tuple[Any, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        if self.format not in _DTYPES:
            raise ValueError(f"{self.key} is stored as {self.format}, which Plait cannot read")
        return _DTYPES[self.format]

    def part(self, whole: tuple[int, ...], *index: Any) -> Stored:
        """`index` is of the last axes."""
        shape = tuple(torch.empty(whole, device="meta")[(..., *index)].shape)
        return self._replace(shape=shape, whole=whole, taken=index)

    def range_of(self, axis: int) -> range:
        """Of the whole's, for an axis that is counted from the end and not picked from."""
        every = range((self.whole or self.shape)[axis])
        return every[self.taken[axis]] if len(self.taken) >= -axis else every


def _open(file: str) -> Any:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged or incomplete: {error}") from None


def find(path: str, name: str, hub: dict[str, Any]) -> str | None:
    file = cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)
    return file and str(file)


def _read_json(file: str) -> dict[str, Any]:
    try:
        settings = json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged or incomplete: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} holds a {type(settings).__name__}; expected a JSON object")
    return settings


@contextlib.contextmanager
def as_plain_json(file: str, edit: Callable[[Any], Any] = dict) -> Iterator[str]:
    """A folder with a copy in ASCII, as transformers takes no byte-order mark and no UTF-16."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, Path(file).name).write_text(json.dumps(edit(_read_json(file))))
        yield folder


def list_tensors(path: str, hub: dict[str, Any]) -> dict[str, Stored]:
    if single := find(path, _SINGLE, hub):
        files = [single]
    elif index := find(path, _INDEX, hub):
        shards = _read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"{index} has a weight_map of {shards!r}; expected names of files")
        names = sorted(set(map(str, shards.values())))
        files = [str(cached_file(path, name, **hub)) for name in names]
    else:
        raise ValueError(f"{path} has neither {_SINGLE} nor {_INDEX}; Plait reads only safetensors")
    tensors = {}
    for name in files:
        with _open(name) as file:
            for key in file.keys():  # noqa: SIM118
                part = file.get_slice(key)
                tensors[key] = Stored(name, key, tuple(part.get_shape()), part.get_dtype())
    return tensors


def copy_all(copies: Iterable[tuple[Stored, Tensor]]) -> None:
    """The largest go first, while the memory that they take twice is still free."""
    file, name, mapped = None, None, 0
    for stored, target in sorted(copies, key=lambda copy: (-copy[1].nbytes, copy[0].file)):
        if stored.file != name or mapped > _MAPPED_BYTES:
            file, name, mapped = _open(stored.file), stored.file, 0
        source = file.get_tensor(stored.key)  # type: ignore[union-attr]
        mapped += source.nbytes
        if source.element_size() == target.element_size() == 1 and source.dtype == target.dtype:
            source, target = (
                source.view(torch.uint8),
                target.view(torch.uint8),
            )  # which can be indexed
        if stored.whole is not None:
            source = source.view(stored.whole)[(..., *stored.taken)]
        target.copy_(source.view(target.shape))
