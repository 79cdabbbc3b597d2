"""Joins an operator to its backward kernel, and that to the plain definition's derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _core
from plait._schema import Schema
from plait.torch._operators import routes
from plait.torch._operators.definition import Definition
from plait.torch._operators.library import (
    FRONTEND,
    LIBRARY,
    Results,
    as_tuple,
    counting,
    or_none,
    register,
)


def keep_inputs(ctx: Any, inputs: Sequence[Any], output: Any = None) -> None:
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.set_materialize_grads(False)  # an unused result costs no array of zeros


def _kept(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
    return [setting if tensor is None else tensor for tensor, setting in pairs]


def _pull_back(
    function: Callable[[list[Any]], Sequence[Tensor | None]],
    arguments: Sequence[Any],
    wanted: Sequence[bool],
    gradients: Sequence[Tensor | None],
) -> Results:
    """The gradients of the `wanted` arguments of a function, from those of its results."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views tell apart two arguments that are one tensor, or that depend on each other.
        values = [
            value.view_as(value) if want else value
            for value, want in zip(arguments, wanted, strict=True)
        ]
        pairs = [
            (result, gradient)
            for result, gradient in zip(function(values), gradients, strict=True)
            if gradient is not None and result is not None and result.requires_grad
        ]
    inputs = [value for value, want in zip(values, wanted, strict=True) if want]
    if not pairs or not inputs:
        return (None,) * len(values)
    results, incoming = zip(*pairs, strict=True)
    found = iter(
        torch.autograd.grad(results, inputs, incoming, create_graph=is_recorded, allow_unused=True)
    )
    return tuple(next(found) if want else None for want in wanted)


def by_definition(definition: Definition, ctx: Any, *gradients: Tensor | None) -> Results:
    """The gradient of an operator that has no backward kernel: its plain definition's."""
    return _pull_back(definition.run, _kept(ctx), ctx.needs_input_grad, gradients)


class Backward:
    """`torch.ops.plait.<name>_backward`, and the autograd formula that calls it.

    It takes the gradients of the operator's results, the operator's arguments, any results that it
    needs again, and which tensor arguments want a gradient. It returns one for each of those.
    """

    def __init__(self, forward: Schema, definition: Definition) -> None:
        self._forward, self._definition = forward, definition
        self._name = name = f"{forward.name}_backward"
        self._tensors = [index for index, each in enumerate(forward.parameters) if each.is_tensor]
        needed = [*_core.OPERANDS[name], "saved"]
        self._keeps = [index for index, result in enumerate(forward.results) if result in needed]
        takes = [
            *(f"Tensor? grad_{result}" for result in forward.returned),
            *(" ".join(parameter) for parameter in forward.parameters),
            *(f"Tensor? {forward.results[index]}" for index in self._keeps),
            "bool[] wanted",
        ]
        gives = [f"grad_{forward.names[index]}" for index in self._tensors]
        schema = Schema(
            f"{name}({', '.join(takes)}) -> {', '.join(gives)}", takes_panels=forward.takes_panels
        )
        kernel = counting(name, schema.bind(FRONTEND))
        self._op = register(
            schema.torch_name, schema.parameters, len(gives), kernel, self._describe
        )
        torch.library.register_autograd(
            self._op, self._run_second, setup_context=keep_inputs, lib=LIBRARY
        )

    def _describe(self, *arguments: Any) -> Results:
        inputs = (arguments[len(self._forward.returned) + index] for index in self._tensors)
        return tuple(
            value.new_empty(value.shape) if wanted else None
            for value, wanted in zip(inputs, arguments[-1], strict=True)
        )

    def _present(self, results: Results) -> list[Tensor | None]:
        pairs = zip(results, self._forward.may_be_none, strict=False)
        return [or_none(result) if may_be_none else result for result, may_be_none in pairs]

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = as_tuple(output)
        keep_inputs(ctx, [*inputs, *(self._present(outputs)[index] for index in self._keeps)])
        ctx.mark_non_differentiable(*outputs[len(self._forward.returned) :])

    def run(self, ctx: Any, *gradients: Tensor | None) -> Results:
        incoming = self._present(gradients[: len(self._forward.returned)])
        outgoing: list[Tensor | None] = [None] * len(self._forward.parameters)
        if all(gradient is None for gradient in incoming):
            return tuple(outgoing)
        wanted = [bool(ctx.needs_input_grad[index]) for index in self._tensors]
        arguments = [*incoming, *_kept(ctx), wanted]
        is_plain = routes.has_tangent(incoming)
        found = self._run_plain(arguments) if is_plain else as_tuple(self._op(*arguments))
        for index, gradient, want in zip(self._tensors, found, wanted, strict=True):
            outgoing[index] = gradient if want else None
        return tuple(outgoing)

    def _run_plain(self, arguments: Sequence[Any]) -> Results:
        """What the backward kernel computes. It has no use for the results that were kept."""
        routes.count(self._name, "plain")
        first, count = len(self._forward.returned), len(self._forward.parameters)
        chosen = {index for index, want in zip(self._tensors, arguments[-1], strict=True) if want}
        wanted = [index in chosen for index in range(count)]
        inputs, incoming = arguments[first : first + count], arguments[:first]
        found = _pull_back(self._definition.run, inputs, wanted, incoming)
        return tuple(found[index] for index in self._tensors)

    def _run_second(self, ctx: Any, *gradients: Tensor | None) -> Results:
        arguments = _kept(ctx)
        wanted = [
            isinstance(value, Tensor) and want
            for value, want in zip(arguments, ctx.needs_input_grad, strict=True)
        ]
        return _pull_back(self._run_plain, arguments, wanted, gradients)
