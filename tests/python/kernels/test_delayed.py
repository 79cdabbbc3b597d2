"""DeepSeek-V4.1's delayed pre, against the separate calls."""

import plait.torch as pt
import pytest
import torch
from plait import _core
from support import assert_same_bits, make_inputs, make_params


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(
    ("tokens", "n", "dim"), [(1, 4, 2100), (3, 4, 1024), (150, 4, 4096), (21, 3, 77)]
)
@pytest.mark.parametrize("variant", ["deepseek_v4", "hy4"])
def test_it_has_the_bits_of_the_separate_calls(variant, tokens, n, dim, has_norm):
    y, x, post, comb = make_inputs([tokens], n, dim, variant=variant)
    pre, params = torch.rand(tokens, n), make_params(n, dim, variant)
    weight = torch.rand(dim) if has_norm else None
    streams = pt.mhc_post(y, x, post, comb)
    u = pt.mhc_mix(streams, pre)
    u = pt.rms_norm(u, weight, eps=pt.Variant.named(variant).rms_eps) if has_norm else u
    expected = (streams, u, *pt.mhc_weights(streams, *params, variant=variant))

    def check(out=None):
        got = pt.mhc_delayed_post_pre(
            y, x, pre, post, comb, *params, variant=variant, norm_weight=weight, out=out
        )
        for own, other in zip(got, expected, strict=True):
            assert own is other is None or assert_same_bits(own, other) is None

    check()
    _core.simulate(64, 1, check)
    check(out=x)
