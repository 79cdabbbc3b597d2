"""Inputs and comparisons that the tests share."""

import sys
import textwrap
from collections import Counter

import ml_dtypes
import torch
from commands import run
from hypothesis import strategies as st
from plait import Variant
from torch.utils._python_dispatch import TorchDispatchMode

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
VARIANTS = ["deepseek_v4", "glm5", "hy4", "paper", "megatron", "xing4"]


def as_variant(variant):
    return Variant.named(variant) if isinstance(variant, str) else variant


def make_params(n, dim, variant="deepseek_v4", dtype=torch.float32, head=False):
    """fn, scale and base, which give logits of order one."""
    parts = 1 if head else 2 if as_variant(variant).comb == "identity" else 3
    rows = n * (n + 2 if parts == 3 else parts)
    fn = torch.randn(rows, n * dim) / (n * dim) ** 0.5
    return fn.to(dtype), (torch.rand(parts) + 0.5).to(dtype), torch.randn(rows).to(dtype)


def make_inputs(lead, n, dim, dtype=torch.bfloat16, variant="deepseek_v4", y_dtype=None):
    """y, x, post and comb."""
    comb = None if as_variant(variant).comb == "identity" else torch.rand(*lead, n, n) * 2 / n
    y = torch.randn(*lead, dim).to(y_dtype or dtype)
    return y, torch.randn(*lead, n, dim).to(dtype), torch.rand(*lead, n) * 2, comb


def scattered(draw, tensor):
    """The same values, with the axes in any order, stepped over, padded and offset."""
    order = draw(st.permutations(range(tensor.dim())))
    strides, stride = [0] * tensor.dim(), 1
    for axis in order if draw(st.booleans()) else reversed(range(tensor.dim())):
        strides[axis] = stride * draw(st.sampled_from([1, 1, 1, 2]))
        stride = strides[axis] * max(tensor.shape[axis], 1) + draw(st.sampled_from([0, 0, 3]))
    memory = torch.full((stride + 8,), float("nan"), dtype=tensor.dtype)
    return memory.as_strided(tensor.shape, strides, draw(st.integers(0, 7))).copy_(tensor)


def double(*tensors):
    return [None if tensor is None else tensor.double() for tensor in tensors]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def to_numpy(tensor):
    if tensor is None or tensor.dtype != torch.bfloat16:
        return None if tensor is None else tensor.numpy()
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def assert_same_bits(got, expected):
    for a, b in zip(as_tuple(got), as_tuple(expected), strict=True):
        if a is None or b is None:
            assert a is b
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        bits = torch.int32 if a.dtype == torch.float32 else torch.int16
        assert torch.equal(a.detach().view(bits), b.detach().view(bits))


def assert_one_rounding(got, expected, carried):
    rounding = torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(got.double(), expected, rtol=rounding, atol=carried)


def count_calls(function):
    """How often `function` calls each of Plait's operators."""
    calls = Counter()

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "plait":
                calls[operator.__name__.split(".")[0].removesuffix("_out")] += 1
            return operator(*args, **(kwargs or {}))

    with Count():
        function()
    return calls


def run_python(source, **environment):
    """Runs `source` in a fresh interpreter, which must succeed, and returns what it printed."""
    return run(sys.executable, "-c", textwrap.dedent(source), **environment)
