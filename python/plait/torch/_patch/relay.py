"""Lets a layer do the next one's first pre, fused with its own last post."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from plait.torch._patch import watchers
from plait.torch._patch.classes import Patched
from plait.torch._patch.connections import Entry


class Relay:
    """Travels with one call of the model, among the layers' keyword arguments.

    So nothing is left on the modules, threads cannot cross, and a layer that is called on its own,
    by a loop that may edit the streams, gets no relay.
    """

    def __init__(self, successors: dict[nn.Module, nn.Module]) -> None:
        self.successors = successors
        self._receiver: nn.Module | None = None
        self._entry: Entry | None = None

    def give(self, receiver: nn.Module, entry: Entry) -> None:
        self._receiver, self._entry = receiver, entry

    def take(self, receiver: nn.Module, x: Tensor) -> Entry | None:
        entry = self._entry
        if entry is None or self._receiver is not receiver:
            return None
        self._entry = None
        return entry if entry.x is x else None


def _is_open(layer: Any) -> bool:
    """Sharding shows as hooks or as another class, and offloading as a wrapped forward."""
    return (
        isinstance(layer, Patched)
        and watchers.is_bare(layer)
        and not watchers.is_checkpointing(layer)
    )


def start_relay(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    layers = list(model.layers)
    is_open = [_is_open(layer) for layer in layers]
    successors = {
        layers[i]: layers[i + 1]
        for i in range(len(layers) - 1)
        if is_open[i] and is_open[i + 1] and watchers.is_bare(layers[i + 1].attn_hc)
    }
    return (args, {**kwargs, "plait_relay": Relay(successors)}) if successors else None
