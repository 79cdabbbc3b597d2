"""Registers a kernel with torch, and chooses for each call the quickest route that is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from plait import _core

FRONTEND = _core.TorchFrontend()
_LIBRARY = torch.library.Library("plait", "DEF")

Results = tuple[Tensor | None, ...]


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


class Operator:
    """`torch.ops.plait.<name>`, and `<name>_out` if its first result can be written to `out`.

    Args:
        name: The frontend's method.
        parameters: Its parameters, in torch's schema language, less `out`.
        results: How many tensors it returns.
        describe: Makes empty results from the arguments. A result that is None here is an empty
            tensor inside torch, whose schemas have no optional results.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        results: int,
        describe: Callable[..., Results],
        *,
        takes_out: bool = False,
    ) -> None:
        self.name = name
        self._kernel = getattr(FRONTEND, name)
        self._parameters = [tuple(parameter.split()) for parameter in parameters.split(", ")]
        self._describe = describe
        self._takes_out = takes_out
        self.op = self._register(name, parameters, results, self._run, self._fake)
        torch.library.register_autograd(self.op, self._refuse_gradients, lib=_LIBRARY)
        if takes_out:
            self.out_op = self._register(
                f"{name}_out",
                f"{parameters}, Tensor(a!) out",
                results - 1,
                lambda *arguments: self._for_torch(self._kernel(*arguments), first=1),
                lambda *arguments: self._fake(*arguments[:-1], first=1),
            )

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
            return self.op(*arguments)
        rest = self.out_op(*arguments, out)
        if not torch.compiler.is_compiling():
            _C._increment_version((out,))
        return out if rest is None else (out, *rest)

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

    @staticmethod
    def _register(
        name: str, parameters: str, results: int, run: Callable[..., Any], fake: Callable[..., Any]
    ) -> Any:
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        _LIBRARY.define(f"{name}({parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        # On every device, so that the library itself says which ones it runs on.
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"plait::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.plait, name).default

    def _run(self, *arguments: Any) -> Any:
        out = (None,) if self._takes_out else ()
        return self._for_torch(self._kernel(*arguments, *out))

    def _fake(self, *arguments: Any, first: int = 0) -> Any:
        return self._for_torch(self._describe(*arguments), first)

    @staticmethod
    def _for_torch(results: Tensor | Results, first: int = 0) -> Any:
        every = results if isinstance(results, tuple) else (results,)
        some = next(result for result in every if result is not None)
        tensors = tuple(
            some.new_empty(0, dtype=torch.float32) if result is None else result
            for result in every[first:]
        )
        return tensors if len(tensors) > 1 else next(iter(tensors), None)

    def _refuse_gradients(self, context: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(f"{self.name}: Plait has no gradient for this operator")
