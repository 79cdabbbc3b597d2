"""`attention`: against torch's own and float64, and with bits that follow only the visible keys."""

import plait.torch as pt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_one_rounding, assert_same_bits, double, scattered
from torch.nn import functional

pytestmark = pytest.mark.host_only


def make(batch, heads, groups, queries, keys, width, value_width=None, dtype=torch.float32):
    shapes = (heads, queries, width), (groups, keys, width), (groups, keys, value_width or width)
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def by_torch(q, k, v, bias, sinks):
    """A sink is one more key, of zeros, whose bias is its logit."""
    k, v = (functional.pad(each.double(), (0, 0, 0, 1)) for each in (k, v))
    logits = (
        torch.full(q.shape[1:2], -1e300, dtype=torch.float64) if sinks is None else sinks.double()
    )
    extra = logits.view(-1, 1, 1).expand(*q.shape[:3], 1)
    bias = torch.cat([bias.double().expand(*q.shape[:3], -1), extra], -1)
    return functional.scaled_dot_product_attention(q.double(), k, v, bias, enable_gqa=True)


@given(
    st.data(),
    st.sampled_from([(1, 1), (6, 2), (4, 4), (70, 1)]),
    st.sampled_from([1, 2, 9, 75]),
    st.sampled_from([0, 1, 33, 75, 300]),
    st.sampled_from([(1, 3), (64, 64), (50, 19)]),
    st.sampled_from(DTYPES),
)
def test_against_torchs_own(data, heads, queries, keys, widths, dtype):
    torch.manual_seed(keys + queries)
    q, k, v = make(2, *heads, queries, keys, *widths, dtype)
    causal, window = data.draw(st.booleans()), data.draw(st.sampled_from([None, 1, 20]))
    sinks = data.draw(st.sampled_from([None, torch.randn(heads[0])]))
    shape = data.draw(st.sampled_from([(), (2, 1, queries), (1, heads[0], queries), (2, 1, 1)]))
    shown, added = torch.rand(*shape, keys) < 0.7, torch.randn(*shape, keys).to(dtype)
    mask, bias = data.draw(
        st.sampled_from(
            [
                (None, torch.zeros(keys)),
                (shown, torch.where(shown, 0, -torch.inf)),
                (
                    added.masked_fill(~shown, torch.finfo(dtype).min),
                    added.masked_fill(~shown, -torch.inf),
                ),
            ]
        )
    )
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    bias = torch.where(
        (causal & (distance < 0)) | (distance.abs() >= (window or 1000)), -torch.inf, bias
    )
    options = {"causal": causal, "window": window, "sinks": sinks}
    got, expected = pt.attention(q, k, v, mask, **options), by_torch(q, k, v, bias, sinks)
    assert_one_rounding(got, expected, 5e-6)
    torch.testing.assert_close(pt.attention(*double(q, k, v), mask, **options), expected)
    others = [scattered(data.draw, each) for each in (q, k, v, torch.empty_like(got))]
    assert_same_bits(pt.attention(*others[:3], mask, **options, out=others[3]), got)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [(6, 2), (64, 1)])
def test_a_query_has_the_same_bits_with_only_the_keys_that_it_sees(heads, dtype):
    q, k, v = make(1, *heads, 40, 400, 48, dtype=dtype)
    mask, sinks = torch.rand(40, 400) < 0.6, torch.randn(heads[0])
    whole = pt.attention(q, k, v, mask, causal=True, window=350, sinks=sinks)
    for threads, index in [(1, 0), (3, 17), (8, 39)]:
        torch.set_num_threads(threads)
        seen = [j for j in range(11 + index, 361 + index) if mask[index, j]]
        alone = pt.attention(q[:, :, index : index + 1], k[:, :, seen], v[:, :, seen], sinks=sinks)
        assert_same_bits(alone, whole[:, :, index : index + 1])


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
def test_a_hidden_key_may_hold_anything(garbage):
    q, k, v = make(1, 4, 2, 20, 20, 16)
    clean = pt.attention(q, k, v, causal=True)
    k[:, 0, 12], v[:, 1, 12] = garbage, garbage
    got = pt.attention(q, k, v, causal=True)
    assert_same_bits(got[:, :, :12], clean[:, :, :12])
    assert not got[:, :, 12:].isfinite().any()


def test_a_long_row_of_small_terms_after_a_large_one():
    q, k, v = make(1, 1, 1, 1, 200_000, 8)
    k[0, 0, 0] = 12 * q[0, 0, 0] / q.square().sum() * 8**0.5
    assert_one_rounding(pt.attention(q, k, v), pt.attention(*double(q, k, v)), 3e-5)


def test_gradients_against_torchs_own_with_garbage_in_the_padding():
    leaves = [
        each.requires_grad_()
        for each in (*make(2, 4, 2, 5, 9, 8), torch.randn(5, 9), torch.randn(4))
    ]
    q, k, v, bias, sinks = leaves
    is_padding = torch.arange(9) < 2
    bias = bias.masked_fill(is_padding, -torch.inf)
    spoiled = [each.masked_fill(is_padding[:, None], torch.nan) for each in (k, v)]
    incoming = torch.randn_like(q)
    got = torch.autograd.grad(
        pt.attention(q, *spoiled, bias, sinks=sinks), leaves, incoming, retain_graph=True
    )
    expected = torch.autograd.grad(by_torch(q, k, v, bias, sinks), leaves, incoming.double())
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.zeros(4, 3, 8)}, ValueError, r"q has shape \[4, 3, 8\]; expected"),
        (
            {"k": torch.zeros(1, 3, 5, 8)},
            ValueError,
            r"k has shape \[1, 3, 5, 8\]; expected \[1, a divisor of 4",
        ),
        ({"v": torch.zeros(1, 2, 6, 8)}, ValueError, r"v has shape \[1, 2, 6, 8\]"),
        ({"v": torch.zeros(1, 2, 5, 8).half()}, TypeError, "v has dtype float16; expected float32"),
        (
            {"mask": torch.zeros(3, 4)},
            ValueError,
            r"mask has shape \[3, 4\]; expected \[1, 4, 3, 5\]",
        ),
        ({"mask": torch.zeros(5).long()}, TypeError, "mask has dtype int64"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks has shape \[2\]; expected \[4\]"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"scale": torch.inf}, ValueError, "scale is inf"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        pt.attention(**dict(zip("qkv", make(1, 4, 2, 3, 5, 8), strict=True)) | changes)


@pytest.mark.parametrize("threads", [3, 5, 16])
@pytest.mark.parametrize("masked", [False, True])
def test_one_query_shared_among_the_threads_has_the_same_bits(masked, threads):
    q, k, v = torch.randn(1, 8, 1, 72), torch.randn(1, 2, 9001, 72), torch.randn(1, 2, 9001, 100)
    mask = torch.rand(1, 8, 1, 9001) < 0.7 if masked else None
    if masked:  # a value that only one head may see
        v[0, 0, 5], mask[0, :, 0, 5] = torch.inf, torch.arange(8) == 0
    torch.set_num_threads(1)
    expected = pt.attention(q, k, v, mask, sinks=torch.arange(8.0))
    torch.set_num_threads(threads)
    assert_same_bits(pt.attention(q, k, v, mask, sinks=torch.arange(8.0)), expected)
    assert expected[0, 1:].isfinite().all()
