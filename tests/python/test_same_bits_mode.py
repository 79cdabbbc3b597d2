"""`SameBits` gives torch's functions their usual values, with bits that follow no batch or CPU."""

import sys

import plait.torch as pt
import pytest
import torch
from commands import run
from models import tiny_model
from plait.torch._models.patch.same_bits import SameBits
from support import assert_same_bits
from torch.nn import functional

# Each takes x[batch, 6, 300] and w[300, 40].
SUMS = {
    "matmul": lambda x, w: x @ w,
    "matmul by a vector": lambda x, w: torch.matmul(x, w[:, 0]),
    "bmm": lambda x, w: torch.bmm(x, w.expand(len(x), -1, -1)),
    "mm": lambda x, w: x[:, 0].mm(w),
    "linear": lambda x, w: functional.linear(x, w.T, w[0]),
    "einsum": lambda x, w: torch.einsum("bsk,kn->bns", x, w),
    "einsum of batches": lambda x, w: torch.einsum("bsk,btk->bst", x, x.flip(1)),
    "sum": lambda x, w: x.sum(-1),
    "sum over a tuple": lambda x, w: torch.sum(x, dim=(1, 2), keepdim=True),
    "mean": lambda x, w: x.mean(1),
    "mean over a tuple": lambda x, w: x.mean((-1, -2)),
    "softmax": lambda x, w: x.softmax(-1),
    "layer_norm": lambda x, w: functional.layer_norm(x, [300], w[:, 0], w[:, 1]),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_ours_and_right_and_the_same_in_any_batch(name):
    x, w = torch.randn(5, 6, 300), torch.randn(300, 40)
    with SameBits(), pt.count_routes() as routes:
        together, alone = SUMS[name](x, w), SUMS[name](x[3:4], w)
    assert routes
    assert_same_bits(alone, together[3:4])
    expected = SUMS[name](x.double(), w.double())
    torch.testing.assert_close(together.double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["sqrt", "rsqrt", "cos", "sin", "log", "tanh"])
def test_a_function_is_rounded_once_from_float64(name):
    x = 100 * torch.rand(10_000)
    with SameBits():
        got = getattr(torch, name)(x)
    assert_same_bits(got, getattr(x.double(), name)().float())


_LOGITS = """
import sys, torch, plait.torch as pt
ids = torch.arange(300).view(2, 150) % 93 + 3
with torch.no_grad():
    models = [pt.from_pretrained(".", dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    torch.save([model(ids).logits for model in models], sys.argv[1])
"""


@pytest.mark.slow
def test_a_model_has_the_same_bits_on_torchs_oldest_instructions(tmp_path, monkeypatch):
    tiny_model("deepseek_v4", sliding_window=16, index_topk=6).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-c", _LOGITS, "best.pt")
    oldest = {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}
    run(sys.executable, "-c", _LOGITS, "oldest.pt", **oldest)
    assert_same_bits(torch.load("oldest.pt"), torch.load("best.pt"))
