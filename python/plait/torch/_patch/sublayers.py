"""How a decoder layer calls its attention and its MLP, learned by watching it do so.

That changes from one version of transformers to the next, and hooks on the two depend on it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

_OTHER_KEYWORD = "any_other_keyword"


class Call(NamedTuple):
    input_keyword: str | None  # None if the input goes by position
    keywords: tuple[tuple[str, str], ...]  # each with the layer's parameter that it passes on
    passes_others: bool  # the layer's **kwargs

    def make(self, sublayer: Any, u: Tensor, named: dict[str, Any], others: dict[str, Any]) -> Any:
        options = {keyword: named[parameter] for keyword, parameter in self.keywords}
        if self.passes_others:
            options = {**options, **others}
        if self.input_keyword is None:
            return sublayer(u, **options)
        return sublayer(**{self.input_keyword: u, **options})


class Convention(NamedTuple):
    defaults: dict[str, Any]  # of the layer's parameters, after the streams
    attention: Call
    mlp: Call
    returns_tuple: bool  # the attention does
    extras: tuple[int | None, ...]  # which of its results the layer returns after the streams


class Recorder:
    """Stands in for a sublayer, and returns `transform(u)` and then `extras`, if there are any."""

    def __init__(self, transform: Callable[[Tensor], Tensor], extras: int = 0) -> None:
        self._transform = transform
        self.extras = [object() for _ in range(extras)]
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._args, self._kwargs = args, kwargs
        (u,) = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        return (self._transform(u), *self.extras) if self.extras else self._transform(u)

    def last_call(self, parameters: dict[int, str]) -> Call:
        """`parameters` names the layer's arguments, by their ids."""
        if len(self._args) > 1:
            raise ValueError("it passes a sublayer several arguments by position")
        input_keyword, keywords = None, {}
        for keyword, value in self._kwargs.items():
            if isinstance(value, Tensor):
                input_keyword = keyword
            elif id(value) not in parameters:
                raise ValueError(f"it passes a sublayer {keyword}={value!r}")
            else:
                keywords[keyword] = parameters[id(value)]
        passes_others = keywords.pop(_OTHER_KEYWORD, None) is not None
        return Call(input_keyword, tuple(keywords.items()), passes_others)


def learn(forward: Callable[..., Any], layer: Any, x: Tensor) -> Convention:
    """Runs `forward` on a layer whose `self_attn` and `mlp` are Recorders."""
    defaults = {
        name: parameter.default
        for name, parameter in list(inspect.signature(forward).parameters.items())[2:]
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    arguments = {name: object() for name in (*defaults, _OTHER_KEYWORD)}
    returned = forward(layer, x, **arguments)
    parameters = {id(value): name for name, value in arguments.items()}
    attention = layer.self_attn
    extras = returned[1:] if isinstance(returned, tuple) else ()
    return Convention(
        defaults,
        attention.last_call(parameters),
        layer.mlp.last_call(parameters),
        bool(attention.extras),
        tuple(None if extra is None else 1 + attention.extras.index(extra) for extra in extras),
    )
