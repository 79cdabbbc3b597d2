"""Joins an operator to its backward kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from plait.torch._library import FRONTEND, LIBRARY, Parameter, Results, register


class Gradient(Protocol):
    """An autograd formula: what to keep of a forward call, and how to go back through it."""

    @property
    def keep(self) -> Callable[..., None]: ...
    @property
    def run(self) -> Callable[..., Results]: ...


class Backward:
    """`torch.ops.plait.<name>_backward`, and the autograd formula that calls it.

    It takes the gradients of the operator's `results`, the operator's arguments, the outputs at the
    indices in `keeps`, and which tensor arguments want a gradient. It returns one for each of them.
    """

    def __init__(
        self, name: str, parameters: Sequence[Parameter], results: int, keeps: Sequence[int]
    ) -> None:
        self._name = name
        self._results = results
        self._keeps = keeps
        self._tensors = [i for i, parameter in enumerate(parameters) if parameter.is_tensor]
        schema = [
            *(Parameter("Tensor?", f"grad{index}") for index in range(results)),
            *parameters,
            *(Parameter("Tensor", f"output{index}") for index in keeps),
            Parameter("bool[]", "wanted"),
        ]
        kernel = getattr(FRONTEND, f"{name}_backward")
        self.op = register(f"{name}_backward", schema, len(self._tensors), kernel, self._describe)
        torch.library.register_autograd(self.op, self._refuse_second_derivative, lib=LIBRARY)

    def _describe(self, *arguments: Any) -> Results:
        inputs = (arguments[self._results + index] for index in self._tensors)
        return tuple(
            value.new_empty(value.shape) if wanted else None
            for value, wanted in zip(inputs, arguments[-1], strict=True)
        )

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = (output,) if isinstance(output, Tensor) else output
        ctx.save_for_backward(
            *(inputs[index] for index in self._tensors), *(outputs[index] for index in self._keeps)
        )
        ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.mark_non_differentiable(*outputs[self._results :])
        ctx.set_materialize_grads(False)  # an unused result costs no array of zeros

    def run(self, ctx: Any, *gradients: Tensor | None) -> Results:
        incoming = gradients[: self._results]
        outgoing: list[Tensor | None] = [None] * len(ctx.settings)
        if all(gradient is None for gradient in incoming):
            return tuple(outgoing)
        saved, arguments = ctx.saved_tensors, list(ctx.settings)
        for index, tensor in zip(self._tensors, saved, strict=False):
            arguments[index] = tensor
        wanted = [bool(ctx.needs_input_grad[index]) for index in self._tensors]
        found = self.op(*incoming, *arguments, *saved[len(self._tensors) :], wanted)
        for index, gradient in zip(
            self._tensors, (found,) if isinstance(found, Tensor) else found, strict=True
        ):
            outgoing[index] = gradient if ctx.needs_input_grad[index] else None
        return tuple(outgoing)

    def _refuse_second_derivative(self, ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(f"{self._name}: Plait has no second derivatives")
