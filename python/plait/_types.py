"""The storage types, from the library's table of them."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from plait import _core


class StorageType(NamedTuple):
    code: int  # its plait_dtype
    name: str  # as in "bf16"
    full_name: str  # NumPy's and torch's
    size: int

    def numpy(self) -> np.dtype[Any]:
        if not hasattr(np, self.full_name):
            importlib.import_module("ml_dtypes")  # teaches NumPy the name, and can take seconds
        return np.dtype(self.full_name)


TYPES = {fields[1]: StorageType(*fields) for fields in _core.STORAGE_TYPES}
# Those, and then the types of codes, indices and masks.
ALL_TYPES = [StorageType(*fields) for fields in _core.ALL_TYPES]
