"""Runs on a device named `npu`, which is emulated here. torch allows a process only one such."""

import plait.torch as pt
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("npu")


class Npu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        made = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), dtype=held.dtype, device="npu:0"
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        assert operator.namespace != "plait"
        kwargs = dict(kwargs or {})
        leaves = str(kwargs.get("device")) == "cpu"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map_only(Npu, lambda each: each.held, (args, kwargs))
        results = operator(*args, **kwargs)
        return results if leaves else tree_map_only(torch.Tensor, Npu, results)


def network(x, weights, w):
    connection = pt.HyperConnection(8, norm=True, device="meta")
    streams = pt.expand_streams(x)
    for _ in range(2):
        arguments = streams, lambda u: pt.matmul(u, w)
        streams = torch.func.functional_call(connection, weights, arguments)
    return pt.collapse_streams(streams)


def outcome(place):
    x, weights, w = tree_map(lambda each: place(each.clone()), (X, WEIGHTS, W))
    leaves = [each.requires_grad_() for each in (x, *weights.values())]
    result = network(x, weights, pt.prepare(w))
    return result, *torch.autograd.grad(result, leaves, place(X))


X, W = torch.randn(3, 8), torch.randn(8, 8) / 3
WEIGHTS = {
    name: torch.randn(each.shape) / 3
    for name, each in pt.HyperConnection(8, norm=True).state_dict().items()
}
with pt.count_routes() as routes:
    got = outcome(Npu)
assert {route for _, route in routes} == {"plain"}
assert {each.device.type for each in got} == {"npu"}
assert_close([each.held for each in got], list(outcome(torch.clone)), rtol=1e-4, atol=1e-4)
print("ran on npu")
