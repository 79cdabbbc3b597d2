"""How a decoder layer calls its attention and its MLP, learned by watching it do so.

That changes from one version of transformers to the next, and hooks on the two depend on it.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from plait.torch._models.patch import probes
from plait.torch._models.patch.classes import Patched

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

    def output_of(self, attended: Any) -> Any:
        """Of the attention's results, the one that joins the streams."""
        return attended[0] if self.returns_tuple else attended

    def results_of(self, x: Tensor, attended: Any) -> Any:
        """What the layer returns, given its new streams and the attention's results."""
        extras = [None if index is None else attended[index] for index in self.extras]
        return (x, *extras) if extras else x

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


class LearnedLayer(Patched):
    """A decoder layer whose forward is ours, and calls its sublayers as the original did."""

    _plait_convention: Convention

    def _plait_run(self, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _plait_learn(
        self,
        x: Tensor,
        attention_name: str,
        members: dict[str, Any],
        collapse: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        """Finds the convention, and requires our layer to give for `x` what the original does.

        Both run on a stand-in, each of whose parts is another small function, so that their order
        shows. `members` has all but the two sublayers. `collapse` is applied to our result.
        """
        forward = self._plait_original.forward
        defaults = {
            name: parameter.default
            for name, parameter in list(inspect.signature(forward).parameters.items())[2:]
            if parameter.kind is not parameter.VAR_KEYWORD
        }
        arguments = {name: object() for name in (*defaults, _OTHER_KEYWORD)}
        given = arguments | dict.fromkeys(set(defaults) & {ENCODER_STATES})
        errors = []
        for count in (1, 2, 0):  # of the results that the attention may return after its output
            attention, mlp = Recorder(probes.function(20), count), Recorder(probes.function(21))
            probe = self._plait_stand_in(**members, **{attention_name: attention}, mlp=mlp)
            try:
                returned = forward(probe, x, **given)
                break
            except (AttributeError, TypeError, ValueError) as error:
                errors.append(error)
        else:
            raise ValueError("; or ".join(dict.fromkeys(map(str, errors))))
        parameters = {id(value): name for name, value in arguments.items()}
        extras = returned[1:] if isinstance(returned, tuple) else ()
        convention = vars(probe)["_plait_convention"] = Convention(
            defaults,
            attention.last_call(parameters),
            mlp.last_call(parameters),
            bool(attention.extras),
            tuple(None if extra is None else 1 + attention.extras.index(extra) for extra in extras),
        )
        first = (lambda results: results[0]) if extras else (lambda result: result)
        probes.require_same(
            lambda x: first(forward(probe, x, **dict.fromkeys(defaults))),
            lambda x: collapse(first(probe._plait_run(x, (), {}))),
            x,
        )
        self._plait_convention = convention
