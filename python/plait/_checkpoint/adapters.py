"""A folder that holds a peft adapter, and names the model that the adapter is for."""

from __future__ import annotations

from typing import Any, NamedTuple

from plait._checkpoint.checkpoint import ADAPTER, fetch_settings
from plait._checkpoint.folder import Folder
from plait._checkpoint.safetensors import list_arrays

_WEIGHTS = "adapter_model.safetensors"


class Adapter(NamedTuple):
    folder: Folder
    base: Folder

    def list_names(self) -> list[str]:
        """Downloads the adapter's weights, and checks their file."""
        if not (found := self.folder.fetch(_WEIGHTS)):
            raise self.folder.lacks(f"no {_WEIGHTS}; Plait reads only safetensors")
        return list(list_arrays(found[_WEIGHTS]))


def find_adapter(folder: Folder, hub: dict[str, Any]) -> Adapter | None:
    """As in transformers, a folder that has a model beside the adapter is its own base."""
    names = fetch_settings(folder)
    if (settings := folder.read_json(ADAPTER)) is None:
        return None
    if "config.json" in names and folder.is_local and any(folder.path.glob("model*.safetensors")):
        return Adapter(folder, folder)
    base = settings.get("base_model_name_or_path")
    try:
        return Adapter(folder, Folder(base, **hub | {"revision": settings.get("revision")}))
    except ValueError:
        raise ValueError(
            f"{folder}/{ADAPTER} has a base_model_name_or_path of {base!r}; expected a folder, or "
            "a model's name on the hub"
        ) from None
