"""Lets a layer do the next one's first pre, fused with its own last post."""

from __future__ import annotations

import ast
import inspect
import textwrap
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from plait.torch import _private
from plait.torch._models.patch import layers, watchers
from plait.torch._models.patch.connections import Entry
from plait.torch._models.patch.ranks import OwnTokens, Ranks

# With fewer, the gathers cost more than every rank's running mHC on all of them.
_LEAST_OWN_TOKENS = 4


class Relay:
    """Travels with one call of the model, among the layers' keyword arguments.

    So nothing is left on the modules, and threads cannot cross. It is kept from every hook and
    wrapper, so a layer that is called by another loop, which may edit anything, gets no relay.
    """

    def __init__(self, successors: dict[nn.Module, nn.Module], ranks: Ranks | None = None) -> None:
        self.successors = successors
        self.own_tokens: OwnTokens | None = None
        self._ranks = ranks  # that may share out the tokens, until the first layer is entered
        self._receiver: nn.Module | None = None
        self._entry: Entry | None = None

    def enter(self, x: Tensor) -> Tensor:
        """The streams that this rank holds. With many tokens, those are its own share."""
        ranks, self._ranks = self._ranks, None
        if ranks is None or x.shape[0] * x.shape[1] < _LEAST_OWN_TOKENS * ranks.group.size:
            return x
        every = {*self.successors, *self.successors.values()}
        is_unseen = all(layer._plait_is_open() for layer in every) and not any(  # type: ignore[operator]
            watchers.has_user_hooks(module) or watchers.is_wrapped(module)
            for layer in every
            for module in layer.modules()
        )
        if not every or not is_unseen:
            return x
        self.own_tokens = OwnTokens(ranks, x.shape[:2])
        return self.own_tokens.keep(x)

    def give(self, receiver: nn.Module, entry: Entry) -> None:
        self._receiver, self._entry = receiver, entry

    def take(self, receiver: nn.Module, x: Tensor) -> Entry | None:
        entry = self._entry
        if entry is None or self._receiver is not receiver:
            return None
        self._entry = None
        return entry if entry.x is x else None


def _only_calls_layers(forward: Any) -> bool:
    """Whether it is transformers' own, and its loop hands each layer's output straight on."""
    if not getattr(forward, "__globals__", {}).get("__name__", "").startswith("transformers."):
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except OSError:  # installed without its source
        return False
    bodies = [
        node.body
        for node in ast.walk(tree)
        if isinstance(node, ast.For) and "self.layers" in ast.unparse(node.iter)
    ]
    return bool(bodies) and all(
        len(body) == 1 and isinstance(body[0], ast.Assign) and isinstance(body[0].value, ast.Call)
        for body in bodies
    )


_KNOWN_LOOPS: dict[type, tuple[Any, bool]] = {}  # each model class's forward, and what it does


def has_known_loop(model: nn.Module) -> bool:
    """`patch` asks first, as torch.compile can trace only the lookup."""
    forward, is_known = _KNOWN_LOOPS.get(type(model), (None, False))
    if forward is not type(model).forward:
        forward = type(model).forward
        is_known = _only_calls_layers(forward)
        _KNOWN_LOOPS[type(model)] = forward, is_known
    return is_known


def start_relay(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook before the model's forward. It adds a relay only if no other code could see it."""
    is_private = (
        has_known_loop(model)
        and "forward" not in model.__dict__
        and not _private.sees_keywords_after(model, start_relay)
        and not _private.has_global_hooks()
        and type(model.layers) is nn.ModuleList
        and all(layers.is_ours(layer) for layer in model.layers)
    )
    if not is_private:
        return None
    successors = dict(pairwise(model.layers))
    # A layer that stands twice in the list has no one successor.
    if len(successors) != len(model.layers) - 1:
        return None
    ranks = vars(model).get("plait_ranks")
    if ranks is not None and (
        torch.compiler.is_compiling()
        or kwargs.get("output_hidden_states")
        or model.config.output_hidden_states
    ):
        ranks = None
    return args, {**kwargs, "plait_relay": Relay(successors, ranks)}
