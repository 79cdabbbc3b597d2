"""Marks an optimiser's state for a parallel layer as a share too, when its state dict is taken.

A distributed checkpoint would otherwise keep one rank's moments for all.
"""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from plait.torch._distributed.shard import Shard

_LAYERS: weakref.WeakSet[Any] = weakref.WeakSet()
_OPTIMISERS: weakref.WeakSet[Any] = weakref.WeakSet()


def _mark(optimiser: Any, state: dict[str, Any]) -> None:
    extents = {
        id(getattr(layer, name)): extent
        for layer in _LAYERS
        for name, extent in layer.extents.items()
    }
    parameters = (each for group in optimiser.param_groups for each in group["params"])
    keys = (key for group in state["param_groups"] for key in group["params"])
    for key, parameter in zip(keys, parameters, strict=True):
        if id(parameter) not in extents or key not in state["state"]:
            continue
        own = state["state"][key] = dict(state["state"][key])  # the optimiser keeps the original
        for name, value in own.items():
            if type(value) is Tensor and value.dim() > 0:
                is_alike = value.shape == parameter.shape
                own[name] = Shard.of(value, extents[id(parameter)] if is_alike else None)


def _unmark(optimiser: Any) -> None:
    for own in optimiser.state.values():
        own.update({name: each.plain() for name, each in own.items() if isinstance(each, Shard)})


def _watch(optimiser: Any, *_: Any) -> None:
    if optimiser not in _OPTIMISERS:
        _OPTIMISERS.add(optimiser)
        optimiser.register_state_dict_post_hook(_mark)
        optimiser.register_load_state_dict_post_hook(_unmark)
        _unmark(optimiser)


@functools.cache
def _start_watching() -> None:
    """An optimiser has no state before its first step, and torch has no earlier hook on all."""
    register_optimizer_step_post_hook(_watch)


def follow(layer: Any) -> None:
    """`layer.extents` has the extent of each parameter that is a share, by its name."""
    _LAYERS.add(layer)
    _start_watching()
