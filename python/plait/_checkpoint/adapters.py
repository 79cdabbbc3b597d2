"""A folder that holds a peft adapter, and names the model that the adapter is for."""

from typing import Any, NamedTuple

from plait._checkpoint.checkpoint import ADAPTER, fetch_settings
from plait._checkpoint.folder import Folder
from plait._checkpoint.safetensors import list_arrays
from plait._checkpoint.tensor import Tensor

_WEIGHTS = "adapter_model.safetensors"
# These adapters act through peft's own forward pass, and do nothing inside the model's layers.
_NEEDS_PEFT_MODEL = ("num_virtual_tokens", "adapter_len", "alora_invocation_tokens")


class Adapter(NamedTuple):
    folder: Folder
    base: Folder
    settings: dict[str, Any]

    def list_tensors(self) -> dict[str, Tensor]:
        """Downloads the adapter's weights, and names them by their places in the base model."""
        if not (found := self.folder.fetch(_WEIGHTS)):
            raise self.folder.lacks(f"no {_WEIGHTS}; Plait reads only safetensors")
        tensors = {}
        for key, array in list_arrays(found[_WEIGHTS]).items():
            # DoRA's magnitudes are a module's weight too, but peft saves them without that ending.
            ending = ".weight" if key.endswith(".lora_magnitude_vector") else ""
            name = key.removeprefix("base_model.model.") + ending
            tensors[name] = Tensor(name, array)
        return tensors


def find_adapter(folder: Folder, hub: dict[str, Any]) -> Adapter | None:
    """As in transformers, a folder that has a model beside the adapter is its own base."""
    names = fetch_settings(folder)
    if (settings := folder.read_json(ADAPTER)) is None:
        return None
    for name in _NEEDS_PEFT_MODEL:
        if settings.get(name):
            raise ValueError(
                f"{folder}/{ADAPTER} sets {name}, which only a PeftModel honours; load the base "
                "model, and give it to peft.PeftModel.from_pretrained"
            )
    if not isinstance(kind := settings.get("peft_type"), str):
        raise ValueError(
            f"{folder}/{ADAPTER} has a peft_type of {kind!r}; expected LORA or the like"
        )
    if "config.json" in names and folder.is_local and any(folder.path.glob("model*.safetensors")):
        return Adapter(folder, folder, settings)
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    try:
        return Adapter(folder, Folder(base, **hub | {"revision": revision}), settings)
    except ValueError:
        raise ValueError(
            f"{folder}/{ADAPTER} has a base_model_name_or_path of {base!r}; expected a folder, or "
            "a model's name on the hub"
        ) from None
