"""How the folder of a model from `add_streams` is stored.

Its config.json has `KEY` as its model_type, so that transformers' Auto classes refuse it. Under the
same key are the format's number, the original model_type, the number of streams and the variant.
"""

from __future__ import annotations

import re
from typing import Any

from plait._variant import Variant

KEY = "plait_streams"
FORMAT = 2

# A model's own class takes the nested object that has its model_type for the whole config, and
# would build a default model from that. This entry, which format 1 lacks, stops it: transformers
# converts the key to a number, and its error quotes the key.
_REFUSAL = {"id2label": {"this model has streams, so load it with plait.torch.from_pretrained": ""}}
# In format 1, transformers' renaming of `.mlp.`, as for Mixtral, also hit `.mlp_connection`.
_RENAMED_CONNECTION = re.compile(r"(?<=\d)\.\w+\.connection\.(?=(fn|scale|base)$)")


def as_saved(config: dict[str, Any]) -> dict[str, Any]:
    settings = config[KEY] | {"format": FORMAT, "model_type": config["model_type"]}
    return config | {"model_type": KEY, KEY: settings | _REFUSAL}


def as_original(config: dict[str, Any]) -> dict[str, Any]:
    """With the original model_type, and the settings under `KEY` checked. Others are unchanged."""
    if config.get("model_type") != KEY and config.get(KEY) is None:
        return config
    settings = config.get(KEY)
    found = settings.get("format") if isinstance(settings, dict) else None
    if found not in (1, FORMAT) or not {"model_type", "streams", "variant"} <= set(config[KEY]):
        raise ValueError(
            f"config.json has {KEY} {settings!r}; this Plait reads format 1 and format {FORMAT}"
        )
    settings = {name: value for name, value in config[KEY].items() if name not in _REFUSAL}
    try:
        Variant(**settings["variant"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"config.json has a bad {KEY}.variant: {error}") from None
    return config | {"model_type": settings["model_type"], KEY: settings}


def own_name(key: str) -> str:
    return _RENAMED_CONNECTION.sub(".mlp_connection.", key)
