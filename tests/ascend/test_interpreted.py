"""The Ascend kernels in Triton's interpreter, on CPU tensors."""

import os

import numpy as np
import plait.torch as pt
import pytest
import torch
import triton.language as tl
from plait.torch import ascend
from plait.torch._operators import routes
from plait.torch.ascend import _cases, _launchers
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

assert os.environ.get("TRITON_INTERPRET") == "1", "run these by `make test-ascend`"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # thousands, from NumPy


@pytest.fixture(autouse=True)
def _with_a_dot_that_knows_bf16(monkeypatch):
    """The interpreter's own multiplies the bits of bf16 as whole numbers."""
    dot = InterpreterBuilder.create_dot

    def widen(handle):
        if handle.dtype != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *others: dot(self, widen(a), widen(b), *others),
    )


def test_every_case_against_float64():
    results = _cases.check(_launchers(), "cpu")
    assert len(results) > 150
    assert [result for result in results if not result[2] <= 1] == []


@pytest.mark.parametrize("blocks", [1, 7])
def test_the_blocks_change_no_bit(blocks):
    for name, _, arguments in list(_cases.cases(torch.float32))[::5]:
        got, expected = (
            _cases.run_case(_launchers(count), name, arguments, "cpu") for count in (blocks, 48)
        )
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_device_takes_them_only_while_enabled_and_without_gradients(monkeypatch):
    """The CPU stands in for the NPU."""
    monkeypatch.setattr(routes, "needs_plain", lambda *_: True)
    x, h, out = torch.randn(8, 5), torch.randn(4, 4), torch.empty(8, 5)
    with pt.count_routes() as counts:
        expected = pt.static_res(x, h)
        ascend.enable(blocks=3)
        monkeypatch.setitem(routes.DEVICE_KERNELS, "cpu", routes.DEVICE_KERNELS["npu"])
        ascend.disable()
        assert "npu" not in routes.DEVICE_KERNELS
        torch.testing.assert_close(pt.static_res(x, h, out=out), expected)
        assert (
            pt.mhc_weights(x.view(2, 4, 5), torch.randn(8, 20), h[0, :2], x[:, 0], variant="hy4")[2]
            is None
        )
        assert pt.static_res(x, h.requires_grad_()).requires_grad
        pt.matmul(x, torch.randn(2, 5, 3))
        with pytest.raises(ValueError, match="multiple of h's 4 streams"):
            pt.static_res(x[:7], h.detach())
    assert counts == {
        ("static_res", "plain"): 2,
        ("static_res", "kernel"): 1,
        ("mhc_weights", "kernel"): 1,
        ("matmul", "plain"): 1,
    }
    with pytest.raises(ValueError, match="blocks is 0"):
        ascend.enable(0)
