"""How the folder of a model from `add_streams` is stored.

Its config.json has `KEY` as its model_type, so that transformers' Auto classes refuse it. Under the
same key are the format's number, the original model_type, the number of streams and the variant.
"""

import re
from typing import Any

from plait._variant import Variant

KEY = "plait_streams"
FORMAT = 2

# Format 2 adds two entries that make a model's own class refuse the folder too, with an error that
# quotes them. A class takes the nested object that has its model_type for the whole config, and
# then fails to read `id2label`'s key as a number. Any other class fails to find the weights' file.
_ADVICE = "this model has streams, so load it with plait.torch.from_pretrained"
_NESTED_REFUSAL, _REFUSAL = {"id2label": {_ADVICE: ""}}, {"transformers_weights": _ADVICE}
# In format 1, transformers' renaming of `.mlp.`, as for Mixtral, also hit `.mlp_connection`.
_RENAMED_CONNECTION = re.compile(r"(?<=\d)\.\w+\.connection\.(?=(fn|scale|base)$)")


def as_saved(config: dict[str, Any]) -> dict[str, Any]:
    settings = config[KEY] | {"format": FORMAT, "model_type": config["model_type"]}
    return config | _REFUSAL | {"model_type": KEY, KEY: settings | _NESTED_REFUSAL}


def as_original(config: dict[str, Any]) -> dict[str, Any]:
    """With the original model_type, and the settings under `KEY` checked."""
    if config.get("model_type") != KEY and config.get(KEY) is None:
        return {name: value for name, value in config.items() if name != KEY}
    settings = config.get(KEY)
    found = settings.get("format") if isinstance(settings, dict) else None
    if found not in (1, FORMAT) or not {"model_type", "streams", "variant"} <= set(config[KEY]):
        raise ValueError(
            f"config.json has {KEY} {settings!r}; this Plait reads format 1 and format {FORMAT}"
        )
    settings = {name: value for name, value in config[KEY].items() if name not in _NESTED_REFUSAL}
    try:
        Variant(**settings["variant"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"config.json has a bad {KEY}.variant: {error}") from None
    rest = {name: value for name, value in config.items() if (name, value) not in _REFUSAL.items()}
    return rest | {"model_type": settings["model_type"], KEY: settings}


def own_name(key: str) -> str:
    return _RENAMED_CONNECTION.sub(".mlp_connection.", key)
