"""Joins an operator's schema to its plain definition, which also gives its results' shapes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _core
from plait._prepared import unpack
from plait._schema import Schema
from plait._variant import variant_of
from plait.torch import _private
from plait.torch._operators import plain, plain_collectives, plain_layers
from plait.torch._operators.library import Results, as_tuple
from plait.torch._operators.routes import ALL_DTYPES, DTYPES

_SHAPES = _core.ShapeFrontend()


def require_out(operator: str, out: Tensor, result: Any) -> Any:
    if out.shape != result.shape:
        raise ValueError(
            f"{operator}: out has shape {list(out.shape)}; expected {list(result.shape)}"
        )
    if out.dtype != result.dtype:
        raise TypeError(f"{operator}: out has dtype {out.dtype}; expected {result.dtype}")
    return result


class Definition:
    """Its methods take the schema's arguments."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        is_local, name = "group" not in schema.names, schema.name.lstrip("_")
        local = plain if hasattr(plain, name) else plain_layers
        self._function = getattr(local if is_local else plain_collectives, name)
        # A collective's own checks would count as a call on its group.
        self._checks = None
        if is_local or "bias" in schema.names:
            product = "linear" if "scales" in schema.names else "matmul"
            self._checks = Schema(schema.text).bind(_SHAPES, name=None if is_local else product)

    def _unpacked(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if not self._schema.takes_panels:
            return arguments
        return arguments[0], unpack(arguments[1]), *arguments[2:]

    def run(self, arguments: Sequence[Any]) -> Results:
        return self._run_unpacked(self._unpacked(arguments))

    def _run_unpacked(self, arguments: Sequence[Any]) -> Results:
        named = dict(zip(self._schema.names, arguments, strict=True))
        for name in ("plan", "slices", "split_k"):  # which only say how a kernel cuts up its work
            named.pop(name, None)
        if "variant" in named:
            named["variant"] = variant_of(named["variant"])
        if "out_dtype" in named:
            named["out_dtype"] = DTYPES[named["out_dtype"]]
        device = arguments[0].device.type
        is_cast = _private.autocast_dtype(device) is not None
        with torch.autocast(device, enabled=False) if is_cast else contextlib.nullcontext():
            return as_tuple(self._function(**named))

    def check(self, arguments: Sequence[Any]) -> None:
        """By the library's own checks, for which float64 passes as float32."""
        described, is_known = list(arguments), True
        for index, (name, value) in enumerate(zip(self._schema.names, arguments, strict=True)):
            if not isinstance(value, Tensor):
                continue
            dtype = torch.float32 if value.dtype == torch.float64 else value.dtype
            if dtype not in ALL_DTYPES:
                raise TypeError(f"{name} has dtype {dtype}; expected one of {DTYPES[1:]}")
            shape = [_private.example_of(size) for size in value.shape]
            is_known = is_known and None not in shape
            if is_known and index == 1 and self._schema.takes_panels:
                shape = [shape[1], shape[0] * shape[2]]  # type: ignore[operator]
            described[index] = ALL_DTYPES.index(dtype), shape
        if self._checks is not None and is_known:
            self._checks(*described)

    def on_meta(self, arguments: Sequence[Any]) -> list[Any]:
        return [
            torch.empty(value.shape, dtype=value.dtype, device="meta")
            if isinstance(value, Tensor)
            else value
            for value in arguments
        ]

    def describe(self, *arguments: Any) -> Results:
        """Empty results, as the kernel would make them."""
        like, inputs = arguments[0], self._unpacked(self.on_meta(arguments))
        first, depth = inputs[0], like.shape[-1:]
        # A collective that is refused while traced would not be counted, so its kernel refuses it.
        if like.is_meta or "plan" not in self._schema.names:
            self.check(arguments)
        elif "b" in self._schema.names:
            inputs = (first, first.new_empty((*depth, *inputs[1].shape[-1:])), None, *inputs[3:])
        elif "weight" in self._schema.names:
            weight = first.new_empty((*inputs[1].shape[:1], *depth))
            inputs = (first, weight, None, None, *inputs[4:])
        results = tuple(
            None if result is None else like.new_empty(result.shape, dtype=result.dtype)
            for result in self._run_unpacked(inputs)
        )
        if not self._schema.saves:
            return results
        x, fn = (arguments[self._schema.names.index(name)] for name in ("x", "fn"))
        if fn is None:
            return *results, None
        return *results, x.new_empty((*x.shape[:-2], fn.shape[0] + 1), dtype=torch.float32)
