"""plait/_operators.py, loaded once more in this package, where its `_arrays` are tensors."""

from typing import TYPE_CHECKING

import plait._operators

if TYPE_CHECKING:
    from plait._operators import *  # noqa: F403

    __all__ = plait._operators.__all__
else:
    exec(plait._operators.__spec__.loader.get_code("plait._operators"))
