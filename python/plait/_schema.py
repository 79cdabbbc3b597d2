"""An operator's parameters and results, as the extension and torch both need them."""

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

    Args:
        on_cuda: Whether the CUDA back end has the operator.
        takes_panels: Whether its weights are the panels of a prepared matrix.
    """

    def __init__(self, text: str, *, on_cuda: bool = True, takes_panels: bool = False) -> None:
        self.text, self.on_cuda, self.takes_panels = text, on_cuda, takes_panels
        self.name, rest = text.split("(", 1)
        self.torch_name = self.name + "_on_panels" * takes_panels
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
        return frontend.bind(name or self.name, parameters, results, self.takes_panels)
