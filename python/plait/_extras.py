"""Packages that only some features need."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{feature} needs the package {error.name}: pip install 'plait[{extra}]'"
        ) from None
