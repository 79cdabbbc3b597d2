"""Finds a checkpoint's weights: one safetensors file, or the shards that an index names."""

import warnings
from pathlib import Path
from typing import Any

from plait._checkpoint.folder import Folder, name_inside, read_json
from plait._checkpoint.safetensors import Array, list_arrays


def _names_to_try(variant: Any, named: Any) -> tuple[str, ...]:
    if named is not None:
        name = name_inside("transformers_weights", named)
        if not name.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"transformers_weights is {name!r}; Plait reads only safetensors")
        return (name,)
    infix = "" if variant is None else "." + name_inside("variant", variant)
    return f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"


def _shard_of_each(index: Path) -> dict[str, str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{index} has a weight_map of {shards!r:.200}; expected names of files")
    return {key: name_inside(f"in {index}, the file of {key}", shards[key]) for key in shards}


def _list_shards(folder: Folder, index: Path) -> dict[str, Array]:
    listed = _shard_of_each(index)
    names = sorted(set(listed.values()))
    files = folder.fetch(*names)
    arrays: dict[str, Array] = {}
    for name in names:
        if name not in files:
            raise folder.lacks(f"no {name}, though {index.name} names that file")
        for key, array in list_arrays(files[name]).items():
            if key in arrays and not array.has_same_bytes(arrays[key]):
                raise ValueError(f"{key} is both in {arrays[key].file} and in {name}, and differs")
            arrays[key] = array
    if absent := [key for key in listed if key not in arrays]:
        # Some writers list a tied head that they never store. A model that needs it is refused.
        problem = f"{index} says that {absent[0]} is in {listed[absent[0]]}, but it is not"
        warnings.warn(problem, stacklevel=1)
    return arrays


def find_arrays(folder: Folder, variant: Any, named: Any) -> dict[str, Array]:
    """`named` is the config's `transformers_weights`: the name of the file or of the index."""
    names = _names_to_try(variant, named)
    found = list(folder.fetch(*names).values())
    if not found:
        raise folder.lacks(f"no {' and no '.join(names)}; Plait reads only safetensors")
    if found[0].suffix == ".json":
        return _list_shards(folder, found[0])
    # Saving shards into a folder leaves an older single file there, and the reverse an older index.
    if len(found) > 1 and any(folder.path.glob("model*-of-*.safetensors")):
        warnings.warn(
            f"{folder} has both {names[0]} and shards; as in transformers, the shards are not read",
            stacklevel=1,
        )
    return list_arrays(found[0])
