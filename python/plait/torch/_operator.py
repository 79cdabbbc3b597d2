"""One operator in all its forms, and for each call the quickest route that is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from plait.torch._autograd import Backward, Gradient
from plait.torch._library import (
    FRONTEND,
    LIBRARY,
    Parameter,
    Results,
    parse,
    register,
    require_shape,
)


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """Whether anything in torch wants to see this call. Going round it matters for one token."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or not FRONTEND.are_plain(arguments, _C.is_grad_enabled())
    )


def _forbid_recomputing(op: Any) -> None:
    """Of the call that was just traced. In a checkpoint, older torches try that, and fail."""
    mode = get_proxy_mode()
    nodes = [] if mode is None else reversed(mode.tracer.graph.nodes)
    call = next((node for node in nodes if op in (node.target, *node.args[1:2])), None)
    for node in [] if call is None else [call, *call.users]:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


class Operator:
    """`torch.ops.plait.<name>`, its backward, and `<name>_out` if it can write to `out`.

    Args:
        name: The frontend's method.
        schema: Its parameters, in torch's schema language, less `out`.
        results: How many tensors it returns.
        describe: Makes empty results from the arguments, and last what it saves, if it does.
        saves: Inside torch it has one more result, for the backward pass.
        keeps_first: The backward pass needs its first result too.
        kernel: What runs it, if that is not the frontend's method.
        gradient: Its autograd formula, if it has no backward kernel.
        is_ordered: The compiler may neither move it past another such, nor drop it.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        results: int,
        describe: Callable[..., Results],
        *,
        takes_out: bool = False,
        saves: bool = False,
        keeps_first: bool = False,
        kernel: Callable[..., Any] | None = None,
        gradient: Gradient | None = None,
        is_ordered: bool = False,
    ) -> None:
        self.name = name
        self._kernel: Any = kernel or getattr(FRONTEND, name)
        self._parameters = parse(schema)
        self._takes_out = takes_out
        self._saves = saves

        full = getattr(FRONTEND, f"{name}_saving") if saves else self._kernel
        run = (lambda *arguments: full(*arguments, None)) if takes_out else full
        self._op = register(name, self._parameters, results + saves, run, describe)
        keeps = [0] * keeps_first + [results] * saves
        formula = gradient or Backward(name, self._parameters, results, keeps)

        def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            if is_ordered:
                _forbid_recomputing(self._op)
            formula.keep(ctx, inputs, output)

        torch.library.register_autograd(self._op, formula.run, setup_context=keep, lib=LIBRARY)
        if is_ordered:
            LIBRARY._register_effectful_op(f"plait::{name}", EffectType.ORDERED)
        if takes_out:
            self._describe, self._results = describe, results
            self._out_op = register(
                f"{name}_out",
                [*self._parameters, Parameter("Tensor(a!)", "out")],
                results - 1,
                self._run_and_copy if is_ordered else self._kernel,
                None if is_ordered else self._describe_with_out,
            )

    def _for_out(self, arguments: Sequence[Any], out: Tensor) -> list[Any]:
        """A product's type is out's, unless it is given."""
        return [
            (value or int(out.dtype == torch.float32)) if name == "out_dtype" else value
            for (_, name), value in zip(self._parameters, arguments, strict=True)
        ]

    def _describe_with_out(self, *arguments: Any) -> Results:
        *inputs, out = arguments
        results = self._describe(*self._for_out(inputs, out))[: self._results]
        assert results[0] is not None
        require_shape("out", out, results[0].shape)
        if out.dtype != results[0].dtype:
            raise TypeError(f"out has dtype {out.dtype}; expected {results[0].dtype}")
        return results

    def _run_and_copy(self, *arguments: Any) -> Results:
        """torch cannot order an operator that writes to an argument, so it sees these two steps."""
        *inputs, out = arguments
        self._describe_with_out(*arguments)
        results = self._op(*self._for_out(inputs, out))
        first, *rest = (results,) if isinstance(results, Tensor) else results
        return out.copy_(first), *rest

    def __call__(self, *arguments: Any) -> Any:
        """Takes the kernel's arguments, `out` last if it has one."""
        out = arguments[-1] if self._takes_out else None
        if is_dynamo_compiling() or _needs_dispatcher(arguments):
            return self._dispatch(arguments[: len(self._parameters)], out)
        results = self._kernel(*arguments)
        if out is not None:
            _C._increment_version((out,))
        return results

    def _dispatch(self, arguments: Sequence[Any], out: Tensor | None) -> Any:
        self._check(arguments, out)
        if out is None:
            results = self._op(*arguments)
            if not self._saves:
                return results
            return results[:-1] if len(results) > 2 else results[0]
        if not is_dynamo_compiling() and out.is_neg():
            plain = out.resolve_neg()
            results = self._dispatch(arguments, plain)
            return out.copy_(plain) if results is plain else (out.copy_(plain), *results[1:])
        rest = self._out_op(*arguments, out)
        if not torch.compiler.is_compiling():
            _C._increment_version((out,))
        return out if rest is None else (out, *((rest,) if isinstance(rest, Tensor) else rest))

    def _check(self, arguments: Sequence[Any], out: Tensor | None) -> None:
        """Raises for what torch would report obscurely, or let through."""
        devices: list[torch.device] = []
        for (kind, name), value in zip(
            (*self._parameters, ("Tensor?", "out")), (*arguments, out), strict=True
        ):
            if not kind.startswith("Tensor") or (value is None and kind == "Tensor?"):
                continue
            if not isinstance(value, Tensor):
                what = "None" if value is None else f"of type {type(value).__name__}"
                raise TypeError(f"{self.name}: {name} is {what}; expected a torch.Tensor")
            devices.append(value.device)
            if value.device != devices[0]:
                raise ValueError(
                    f"{self.name}: {name} is on device {value.device}, "
                    f"but {self._parameters[0][1]} is on {devices[0]}"
                )
            if out is not None and value.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{self.name}: out= cannot be used while gradients are being recorded, "
                    f"and {name} requires one"
                )
            if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
                raise NotImplementedError(
                    f"{self.name}: {name} has a tangent, and Plait has no forward-mode derivatives"
                )
