"""An operator's parameters and results, as the extension and torch both need them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from plait import _core


class Parameter(NamedTuple):
    kind: str  # in torch's schema language
    name: str

    @property
    def is_tensor(self) -> bool:
        return self.kind.startswith("Tensor")


class Schema:
    """Reads "name(Tensor x, float? eps) -> u, comb?". Whatever has a "?" may be None.

    The names are those of plait.h. A first result `out` may be passed in, after the parameters. A
    last one `saved` is made only for a backward pass.
    """

    def __init__(self, text: str) -> None:
        self.name, rest = text.split("(", 1)
        takes, gives = rest.split(") -> ")
        self.parameters = [Parameter(*parameter.split()) for parameter in takes.split(", ")]
        self.names = [parameter.name for parameter in self.parameters]
        self.results = gives.replace("?", "").split(", ")
        self.may_be_none = [result.endswith("?") for result in gives.split(", ")]
        self.takes_out = self.results[0] == "out"
        self.saves = self.results[-1] == "saved"
        self.returned = self.results[: len(self.results) - self.saves]

    def bind(
        self, frontend: _core.Frontend, *, saving: bool = False, name: str | None = None
    ) -> Callable[..., Any]:
        """The C function, or that of another `name`, as one that takes arguments by position."""
        parameters = [(each.name, each.kind.endswith("?")) for each in self.parameters]
        parameters += [("out", True)] * self.takes_out
        results = ["out"] if name else self.results if saving else self.returned
        return frontend.bind(name or self.name, parameters, results)
