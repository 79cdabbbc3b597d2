"""The linears on a weight from `prepare_linear`, which torch sees as a tensor of bytes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from plait._prepared import PackedWeight
from plait._schema import Schema
from plait.torch import _private
from plait.torch._operators import routes
from plait.torch._operators.definition import require_out
from plait.torch._operators.dispatch import Operator
from plait.torch._operators.library import FRONTEND, LIBRARY, Results, counting, register
from plait.torch._operators.prepare import tensor_of

_SETTINGS = "Tensor? bias, Tensor? scales, int[] layout, int out_dtype, int columns"


def _define(name: str, operands: str) -> Any:
    """`torch.ops.plait.packed_<name>`. It is told its result's width, which the bytes hide."""
    forward = Schema(f"{name}({operands}, {_SETTINGS}) -> product", takes_panels=True)
    backward = Schema(
        f"{name}_backward(Tensor grad_out, {operands}, {_SETTINGS}, bool[] wanted) "
        "-> grad_x, grad_bias",
        takes_panels=True,
    )
    bias = forward.names.index("bias")

    def describe(x: Tensor, _weight: Tensor, *others: Any) -> Results:
        rows = others[0].shape if "experts" in forward.names else x.shape[:-1]
        return (x.new_empty((*rows, others[-1]), dtype=routes.DTYPES[others[-2]] or x.dtype),)

    def describe_back(_gradient: Tensor, *inputs: Any) -> Results:
        pairs = zip((inputs[0], inputs[bias]), inputs[-1], strict=True)
        return tuple(each.new_empty(each.shape) if wanted else None for each, wanted in pairs)

    run = counting(name, forward.bind(FRONTEND, name=name))
    run_back = counting(backward.name, backward.bind(FRONTEND))
    op = register(f"packed_{name}", forward.parameters, 1, run, describe)
    back_op = register(f"packed_{backward.name}", backward.parameters, 2, run_back, describe_back)

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[: bias + 1])
        ctx.settings = inputs[bias + 1 :]

    def go_back(ctx: Any, gradient: Tensor) -> Results:
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[bias]]
        found = back_op(gradient, *ctx.saved_tensors, *ctx.settings, wanted)
        given = {at: each for at, each, want in zip((0, bias), found, wanted, strict=True) if want}
        return tuple(given.get(at) for at in range(len(forward.names)))

    torch.library.register_autograd(op, go_back, setup_context=keep, lib=LIBRARY)
    return op


_OPS = {
    "linear": _define("linear", "Tensor x, Tensor weight"),
    "grouped_linear": _define("grouped_linear", "Tensor x, Tensor weights, Tensor experts"),
}


def _as_tensor(array: Any) -> Tensor | None:
    if array is None:
        return None
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def call(name: str, operator: Operator, x: Any, packed: PackedWeight, *others: Any) -> Any:
    """Takes what `operator` does."""
    *inputs, out = others
    if not (is_dynamo_compiling() or _private.is_observed() or routes.COUNTERS):  # noqa: SIM102
        if FRONTEND.are_ordinary((x, *others), out, torch.is_grad_enabled(), False):
            result = operator.kernel(x, packed._snapshot, *others)
            if out is not None:
                _private.increment_versions((out,))
            return result
    tensors = operator.check((x, tensor_of(packed), *inputs), out)
    is_plain = routes.needs_plain(x, tensors, False)
    if name in _OPS and not is_plain and all(type(each).__name__ != "DTensor" for each in tensors):
        code = inputs[-1] or (0 if out is None else routes.DTYPES.index(out.dtype))
        result = _OPS[name](x, tensor_of(packed), *inputs[:-1], code, packed.shape[-2])
        return result if out is None else out.copy_(require_out(name, out, result))
    # The other routes need the weight's own values.
    weight, scales = map(_as_tensor, packed.unpack())
    at = 1 + (name == "grouped_linear")
    if inputs[at] is not None or any(inputs[at + 1][:2]):
        raise ValueError(f"{name}: scales or block was given, but the weight is prepared")
    part = inputs[at + 1][2:] if any(inputs[at + 1][2:]) else packed._layout[2:]
    inputs[at : at + 2] = scales, (*packed._layout[:2], *part)
    return operator(x, weight, *inputs, out)
