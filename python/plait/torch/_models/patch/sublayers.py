"""How a decoder layer calls its attention and its MLP, learned by watching it do so.

That changes from one version of transformers to the next, and hooks on the two depend on it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

_OTHER_KEYWORD = "any_other_keyword"
ENCODER_STATES = "encoder_hidden_states"


class Call(NamedTuple):
    input_keyword: str | None  # None if the input goes by position
    keywords: tuple[tuple[str, str], ...]  # each with the layer's parameter that it passes on
    passes_others: bool  # the layer's **kwargs
    positions: tuple[str, ...] = ()  # the layer's parameters that follow the input by position

    def make(self, sublayer: Any, u: Tensor, named: dict[str, Any], others: dict[str, Any]) -> Any:
        options = {keyword: named[parameter] for keyword, parameter in self.keywords}
        if self.passes_others:
            options = {**options, **others}
        if self.input_keyword is None:
            return sublayer(u, *(named[parameter] for parameter in self.positions), **options)
        return sublayer(**{self.input_keyword: u, **options})


class Convention(NamedTuple):
    defaults: dict[str, Any]  # of the layer's parameters, after the streams
    attention: Call
    mlp: Call
    returns_tuple: bool  # the attention does
    extras: tuple[int | None, ...]  # which of its results the layer returns after the streams

    def bind(self, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A call's values of the layer's parameters, and its other keywords."""
        named = {name: kwargs.get(name, value) for name, value in self.defaults.items()}
        named.update(zip(list(named)[: len(args)], args, strict=True))
        return named, {name: value for name, value in kwargs.items() if name not in named}

    def is_renamed(self, kwargs: dict[str, Any]) -> bool:
        """transformers renames this keyword, where it is no longer a parameter."""
        return "past_key_values" in kwargs and "cache" in self.defaults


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
        if any(id(value) not in parameters for value in self._args[1:]):
            raise ValueError("it passes a sublayer arguments of its own by position")
        positions = tuple(parameters[id(value)] for value in self._args[1:])
        input_keyword, keywords = None, {}
        for keyword, value in self._kwargs.items():
            if isinstance(value, Tensor):
                input_keyword = keyword
            elif id(value) not in parameters:
                raise ValueError(f"it passes a sublayer {keyword}={value!r}")
            else:
                keywords[keyword] = parameters[id(value)]
        passes_others = keywords.pop(_OTHER_KEYWORD, None) is not None
        return Call(input_keyword, tuple(keywords.items()), passes_others, positions)


def learn(
    forward: Callable[..., Any], layer: Any, x: Tensor, attention_name: str = "self_attn"
) -> Convention:
    """Runs `forward` on a layer whose attention and `mlp` are Recorders. It has no encoder."""
    defaults = {
        name: parameter.default
        for name, parameter in list(inspect.signature(forward).parameters.items())[2:]
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    arguments = {name: object() for name in (*defaults, _OTHER_KEYWORD)}
    returned = forward(layer, x, **(arguments | dict.fromkeys(set(defaults) & {ENCODER_STATES})))
    parameters = {id(value): name for name, value in arguments.items()}
    attention = getattr(layer, attention_name)
    extras = returned[1:] if isinstance(returned, tuple) else ()
    return Convention(
        defaults,
        attention.last_call(parameters),
        layer.mlp.last_call(parameters),
        bool(attention.extras),
        tuple(None if extra is None else 1 + attention.extras.index(extra) for extra in extras),
    )


def learn_any(attempt: Callable[[int], Convention]) -> Convention:
    """Tries each number of results that the attention may return after its output."""
    errors = []
    for extras in (1, 2, 0):
        try:
            return attempt(extras)
        except (AttributeError, TypeError, ValueError) as error:
            errors.append(error)
    raise next((each for each in errors if "unpack" not in str(each)), errors[0])
