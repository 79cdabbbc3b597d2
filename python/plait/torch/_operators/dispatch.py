"""One operator in all its forms, and for each call the quickest route that is right."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from plait import _core
from plait._schema import Parameter, Schema
from plait.torch import _private
from plait.torch._operators import routes
from plait.torch._operators.autograd import Backward, by_definition, keep_inputs
from plait.torch._operators.between_hosts import routed
from plait.torch._operators.definition import Definition, require_out
from plait.torch._operators.library import (
    FRONTEND,
    LIBRARY,
    Results,
    as_tuple,
    counting,
    or_none,
    register,
    require_writable,
)


def _refuse(out: Tensor, group: int, message: str, kind: str) -> Results:
    """Raises when the graph runs. A call refused while it is traced would not be counted."""
    _core.skip_call(group)
    raise {"TypeError": TypeError, "ValueError": ValueError}.get(kind, RuntimeError)(message)


_TAKES = Schema("_refuse(Tensor out, int group, str message, str kind) -> none").parameters
_REFUSE = _private.in_order(LIBRARY, register("_refuse", _TAKES, 0, _refuse, lambda *_: ()))


class Operator:
    """`torch.ops.plait.<name>`, its backward if that is a kernel, and `<name>_out` for `out=`.

    A product has a second one, `on_panels`, whose weights are the panels of a prepared matrix.
    torch's schemas cannot carry a `Prepared`, so it is the operator that says what they are.

    Args:
        kernel: What runs it, if that is not the C function of its name.
    """

    def __init__(self, schema: Schema, kernel: Callable[..., Any] | None = None) -> None:
        self._schema = schema
        name, parameters = schema.name, schema.parameters
        self.on_panels = None
        if (
            "bias" in schema.names
            and schema.names[1] in ("b", "weight")
            and not (kernel or schema.takes_panels)
        ):
            self.on_panels = Operator(Schema(schema.text, on_cuda=False, takes_panels=True))
        self._takes_out = schema.takes_out
        self._on_cuda = schema.on_cuda and routes.HAS_CUDA
        self._definition = Definition(schema)
        self._is_collective = "plan" in schema.names
        self.kernel = self.native = kernel or schema.bind(FRONTEND)
        if self._is_collective and self._on_cuda:
            self.kernel = routed(schema, self.kernel)

        saving = schema.bind(FRONTEND, saving=True) if schema.saves else self.kernel
        describe = self._definition.describe
        self._op = register(
            schema.torch_name, parameters, len(schema.results), counting(name, saving), describe
        )
        self._call = _private.in_order(LIBRARY, self._op) if self._is_collective else self._op
        if f"{name}_backward" in _core.OPERANDS:
            backward = Backward(schema, self._definition)
            self.differentiate_by(backward.keep, backward.run)
        elif not self._is_collective and "b" not in schema.names:  # gradients.py has the others
            self.differentiate_by(keep_inputs, functools.partial(by_definition, self._definition))
        if self._takes_out:
            # torch cannot order an operator that writes to an argument, so it sees two steps.
            self._out_op = register(
                f"{schema.torch_name}_out",
                [*parameters, Parameter("Tensor(a!)", "out")],
                len(schema.returned) - 1,
                self._run_and_copy if self._is_collective else self._run_into,
                None if self._is_collective else self._describe_with_out,
            )
            if self._call is not self._op:
                self._out_op = torch.compiler.disable(self._out_op)

    def differentiate_by(self, keep: Callable[..., None], back: Callable[..., Results]) -> None:
        """As autograd's `setup_context` and `backward`, but `back` may omit the last Nones."""

        def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            if self._is_collective:
                _private.forbid_recomputing(self._op)
            ctx.takes_panels = self._schema.takes_panels
            keep(ctx, inputs, output)

        def backward(ctx: Any, *gradients: Tensor | None) -> Results:
            found = back(ctx, *gradients)
            return found + (None,) * (len(self._schema.names) - len(found))

        torch.library.register_autograd(self._op, backward, setup_context=setup, lib=LIBRARY)

    def __call__(self, *arguments: Any) -> Any:
        """Takes the schema's arguments, and last `out` if it has one."""
        out = arguments[-1] if self._takes_out else None
        # Going round the dispatcher matters for one token.
        if (
            is_dynamo_compiling()
            or _private.is_observed()
            or routes.COUNTERS
            or not FRONTEND.are_ordinary(arguments, out, torch.is_grad_enabled(), self._on_cuda)
        ):
            results = self._dispatch(arguments[: len(self._schema.parameters)], out)
            return results if len(results) > 1 else results[0]
        results = self.kernel(*arguments)
        if out is not None:
            _private.increment_versions((out,))
        return results

    def _dispatch(self, arguments: Sequence[Any], out: Tensor | None) -> Results:
        schema = self._schema
        tensors = self.check(arguments, out)
        if any(type(each).__name__ == "DTensor" for each in tensors):
            return self._run_on_shards(arguments, out)
        main = arguments[schema.names.index("x") if "x" in schema.names else 0]
        if routes.needs_plain(main, tensors, self._on_cuda):
            return self._run_plain(self._for_out(arguments, out), out)
        if out is None:
            results = as_tuple(self._call(*arguments))
        elif not is_dynamo_compiling() and out.is_neg():
            first, *rest = self._dispatch(arguments, out.resolve_neg())
            return out.copy_(first), *rest  # type: ignore[arg-type]
        else:
            others = self._out_op(*arguments, out)
            results = (out,) if others is None else (out, *as_tuple(others))
            if not torch.compiler.is_compiling():
                increment_version(out)
        return tuple(
            or_none(results[index]) if schema.may_be_none[index] else results[index]
            for index in range(len(schema.returned))
        )

    def _run_on_shards(self, arguments: Sequence[Any], out: Tensor | None) -> Results:
        from plait.torch._operators import dtensor  # which takes a second to import

        name = self._schema.name
        if "group" in self._schema.names:
            raise TypeError(f"{name} takes each rank's own tensors; pass a DTensor's to_local()")
        if not any(type(each).__name__ == "DTensor" for each in arguments):
            raise TypeError(f"{name}: out is a DTensor, but no other argument is")
        arguments = self._for_out(arguments, out)
        if not is_dynamo_compiling():
            self._definition.check(arguments)
        first, *rest = dtensor.run(self, self._schema, arguments)
        return first if out is None else out.copy_(require_out(name, out, first)), *rest

    def _run_plain(self, arguments: Sequence[Any], out: Tensor | None) -> Results:
        name, definition, results = self._schema.name, self._definition, None
        if not is_dynamo_compiling():
            definition.check(arguments)
            if not self._schema.takes_panels:
                results = routes.run_on_device(name, arguments)
            routes.count(name, "plain" if results is None else "kernel")
        elif not self._is_collective:  # dynamo cannot call the extension, but an operator can
            self._op(*self._definition.on_meta(arguments))
        if out is not None and self._is_collective:  # before the other ranks take part
            require_out(name, out, definition.run(definition.on_meta(arguments))[0])
        first, *rest = definition.run(arguments) if results is None else as_tuple(results)
        return first if out is None else out.copy_(require_out(name, out, first)), *rest

    def _for_out(self, arguments: Sequence[Any], out: Tensor | None) -> list[Any]:
        """A product's type is out's, unless it is given."""
        is_fp32 = out is not None and out.dtype == torch.float32
        code = int(is_fp32)
        if "scales" in self._schema.names and out is not None and out.dtype in routes.DTYPES:
            code = routes.DTYPES.index(out.dtype)
        return [
            (value or code) if name == "out_dtype" else value
            for name, value in zip(self._schema.names, arguments, strict=True)
        ]

    def _describe_with_out(self, *arguments: Any) -> Results:
        *inputs, out = arguments
        results = self._definition.describe(*self._for_out(inputs, out))
        require_out(self._schema.name, out, results[0])
        return results[: len(self._schema.returned)]

    def _run_into(self, *arguments: Any) -> Any:
        """A compiled graph comes here without passing `check`."""
        routes.count(self._schema.name, "kernel")
        require_writable(self._schema.name, arguments[-1])
        return self.kernel(*arguments)

    def _run_and_copy(self, *arguments: Any) -> Results:
        *inputs, out = arguments
        inputs = self._for_out(inputs, out)
        empty = self._definition.describe(*inputs)
        try:
            require_out(self._schema.name, out, empty[0])
            if not torch.compiler.is_compiling():
                require_writable(self._schema.name, out)
        except (TypeError, ValueError, RuntimeError) as error:
            if out.is_meta:
                raise
            group = inputs[self._schema.names.index("group")]
            _REFUSE(out, group, str(error), type(error).__name__)
            return empty
        first, *rest = as_tuple(self._op(*inputs))
        return out.copy_(first), *rest

    def check(self, arguments: Sequence[Any], out: Tensor | None) -> list[Tensor]:
        """Raises for what torch would report obscurely, or let through. Returns the tensors."""
        operator, tensors = self._schema.name, []
        for (kind, name), value in zip(
            (*self._schema.parameters, ("Tensor?", "out")), (*arguments, out), strict=True
        ):
            if not kind.startswith("Tensor") or (value is None and kind == "Tensor?"):
                continue
            if not isinstance(value, Tensor):
                what = "None" if value is None else f"of type {type(value).__name__}"
                raise TypeError(f"{operator}: {name} is {what}; expected a torch.Tensor")
            tensors.append(value)
            if value.device != tensors[0].device:
                raise ValueError(
                    f"{operator}: {name} is on device {value.device}, "
                    f"but {self._schema.names[0]} is on {tensors[0].device}"
                )
            if out is not None and value.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{operator}: out= cannot be used while gradients are being recorded, "
                    f"and {name} requires one"
                )
        if not is_dynamo_compiling():
            require_writable(operator, out)
        return tensors
