"""Against the plain formulas in float64."""

import plait.torch as pt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plait.torch._operators import plain
from support import (
    DTYPES,
    VARIANTS,
    as_variant,
    assert_one_rounding,
    double,
    make_inputs,
    make_params,
)

dtypes = st.sampled_from(DTYPES)
leads = st.lists(st.integers(0, 4), max_size=3)
custom = pt.Variant(iterations=3, eps=1e-2, rms_eps=0.5, post_gain=0.7, post_eps=0.1)
variants = st.sampled_from([*VARIANTS, custom])
streams = st.one_of(st.just(4), st.integers(1, 16))


def assert_weights_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a is None or a.dtype == torch.float32
        torch.testing.assert_close(*double(a, b), rtol=0, atol=5e-5)


def check_post_pre(lead, n, dim, variant, dtype, y_dtype=None, parameter_dtype=torch.float32):
    inputs = make_inputs(lead, n, dim, dtype, variant, y_dtype)
    params = make_params(n, dim, variant, parameter_dtype)
    x, u, *weights = pt.mhc_post_pre(*inputs, *params, variant=variant)
    assert x.dtype == u.dtype == dtype
    assert_one_rounding(x, plain.mhc_post(*double(*inputs)), 4e-6)
    expected_u, *expected = plain.mhc_pre(*double(x, *params), as_variant(variant))
    assert_one_rounding(u, expected_u, 5e-5)
    assert_weights_close(weights, expected)


@given(leads, streams, st.integers(1, 1100), variants, dtypes, dtypes, dtypes)
def test_post_pre(lead, n, dim, variant, dtype, y_dtype, parameter_dtype):
    check_post_pre(lead, n, dim, variant, dtype, y_dtype, parameter_dtype)


@pytest.mark.parametrize("dim", [4096, 7168, 65536 + 3])
def test_wide_streams_keep_their_accuracy_and_their_tail(dim):
    check_post_pre([5], 4, dim, "deepseek_v4", torch.bfloat16)


@given(leads, streams, st.integers(1, 600), variants, dtypes)
def test_head(lead, n, dim, variant, dtype):
    x = torch.randn(*lead, n, dim).to(dtype)
    params = [None] * 3 if as_variant(variant).head == "mean" else make_params(n, dim, head=True)
    expected = plain.mhc_head(*double(x, *params), as_variant(variant))
    assert_one_rounding(pt.mhc_head(x, *params, variant=variant), expected, 5e-5)


@given(st.integers(1, 40), st.integers(0, 3), st.lists(st.integers(0, 33), max_size=3), dtypes)
def test_static(n, batch, rest, dtype):
    x = torch.randn(batch, n, *rest).to(dtype)
    h, matrix = torch.randn(n) / n, torch.randn(n, n) / n
    pre = pt.static_pre(x.flatten(0, 1), h)
    assert_one_rounding(pre, torch.einsum("bn...,n->b...", *double(x, h)), 1e-6)
    post = torch.einsum("b...,n->bn...", pre.float(), h).flatten(0, 1).to(dtype)
    assert torch.equal(pt.static_post(pre, h), post)
    res = torch.einsum("br...,rt->bt...", *double(x, matrix)).flatten(0, 1)
    assert_one_rounding(pt.static_res(x.flatten(0, 1), matrix), res, 1e-6)


@pytest.mark.parametrize("n", [3, 4])
def test_comb_is_indexed_source_then_target(n):
    x = torch.arange(float(n)).unsqueeze(-1)
    shift = torch.eye(n).roll(1, dims=1)  # stream i goes to stream i + 1
    moved = pt.mhc_post(torch.zeros(1), x, torch.zeros(n), shift)
    assert torch.equal(moved, x.roll(1, dims=0))
    assert torch.equal(pt.static_res(x, shift), moved)


def test_the_rms_runs_over_all_streams_together():
    x = torch.tensor([[3.0, 3.0], [0.0, 0.0]])
    fn = torch.zeros(8, 4)
    fn[0, 0] = 1
    pre, _, _ = pt.mhc_weights(x, fn, torch.ones(3), torch.zeros(8))
    assert pre[0].item() == pytest.approx(torch.tensor(2**0.5).sigmoid().item(), abs=1e-5)


def test_sums_are_not_held_in_bf16():
    x = torch.tensor([[256.0], [1.0], [1.0], [-256.0]]).bfloat16()
    assert pt.mhc_mix(x, torch.ones(4)).item() == 2
    assert pt.mhc_post(x[1], x, torch.ones(4), torch.ones(4, 4)).tolist() == [[3]] * 4


def test_fn_is_not_rounded_to_bf16():
    fn = torch.tensor([[1 + 2**-12, -1.0]]).repeat(3, 1)
    pre, _, _ = pt.mhc_weights(
        torch.ones(1, 2).bfloat16(), fn, torch.full((3,), 4096.0), torch.zeros(3)
    )
    assert pre.item() == pytest.approx(torch.tensor(1.0).sigmoid().item(), abs=1e-5)


def test_the_papers_variant_follows_the_papers_steps():
    logits = torch.randn(9, 4, 4)
    matrix = logits.double().exp()  # [target, source]
    for _ in range(2):
        matrix = matrix / matrix.sum(-2, keepdim=True)
        matrix = matrix / matrix.sum(-1, keepdim=True)
    got = pt.sinkhorn(logits, variant=pt.Variant.named("paper", iterations=2))
    assert_weights_close([got], [matrix.mT])


@pytest.mark.parametrize("variant", ["deepseek_v4", "paper"])
@pytest.mark.parametrize("spread", [100, 1e4, 1e30])
def test_wide_logits_leave_no_empty_column(variant, spread):
    logits = torch.randn(50, 4, 4) * spread
    logits[0] = spread
    logits[0, 0, :] = logits[0, :, 0] = -spread
    comb = pt.sinkhorn(logits, variant=variant)
    torch.testing.assert_close(comb.sum(-2), torch.ones(50, 4), rtol=0, atol=1e-4)
    fn, scale, base = make_params(4, 32)
    results = pt.mhc_pre(torch.randn(9, 4, 32), fn, scale * spread, base, variant=variant)
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_all_zero_token_gets_the_weights_of_the_base(variant):
    x, params = torch.zeros(2, 4, 40), make_params(4, 40, variant)
    u, *weights = pt.mhc_pre(x, *params, variant=variant, norm_weight=torch.ones(40))
    assert not u.any()
    assert_weights_close(weights, plain.mhc_pre(*double(x, *params), as_variant(variant))[1:])


@pytest.mark.parametrize("norm_eps", [None, 0.5])
def test_the_norm_reads_u_as_rounded(norm_eps):
    x, params, weight = torch.randn(3, 4, 777).bfloat16(), make_params(4, 777), torch.randn(777)
    u = pt.mhc_pre(x, *params, variant=custom)[0]
    got = pt.mhc_pre(x, *params, variant=custom, norm_weight=weight, norm_eps=norm_eps)[0]
    assert_one_rounding(
        got,
        torch.rms_norm(u.double(), u.shape[-1:], weight.double(), norm_eps or custom.rms_eps),
        4e-6,
    )


def test_the_widest_logits():
    logits = torch.tensor([[[2e38, 2e38], [-2e38, -2e38]], [[3e38, -3e38], [2e38, -2e38]]])
    comb = pt.sinkhorn(logits, variant=pt.Variant(eps=0, iterations=1))
    torch.testing.assert_close(comb, torch.tensor([[[0.5, 0.5], [0.5, 0.5]], [[0.5, 0], [0.5, 1]]]))
    assert pt.sinkhorn(logits, variant="paper").isfinite().all()


def test_streams_within_the_stated_range_are_right_and_those_beyond_it_are_nan():
    x, params, weight = torch.randn(4, 4096), make_params(4, 4096), torch.ones(4096)
    options = {"variant": pt.Variant(rms_eps=0), "norm_weight": weight}
    expected = pt.mhc_pre(x, *params, **options)
    for size in (2.0**-50, 2.0**50):
        torch.testing.assert_close(pt.mhc_pre(x * size, *params, **options), expected)
    assert all(result.isnan().all() for result in pt.mhc_pre(x * 1e18, *params, **options))


def test_an_all_zero_token_needs_no_epsilon():
    x, params = torch.zeros(4, 64, requires_grad=True), make_params(4, 64)
    results = pt.mhc_pre(x, *params, variant=pt.Variant(rms_eps=0), norm_weight=torch.ones(64))
    torch.testing.assert_close(results, pt.mhc_pre(x, *params, norm_weight=torch.ones(64)))
    assert torch.autograd.grad(sum(map(torch.sum, results)), x)[0].isfinite().all()
