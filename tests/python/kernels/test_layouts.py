"""Any view gives the bits of its contiguous copy."""

import mmap

import numpy as np
import plait
import plait.torch as pt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, make_inputs, make_params, scattered


@given(st.data(), st.sampled_from([3, 4]), st.integers(1, 70), st.sampled_from(DTYPES))
def test_dynamic(data, n, dim, dtype):
    arguments = (*make_inputs([3, 2], n, dim, dtype), *make_params(n, dim))
    weight = torch.randn(dim)
    expected = pt.mhc_post_pre(*arguments, norm_weight=weight)
    views = [scattered(data.draw, tensor) for tensor in arguments]
    weight = scattered(data.draw, weight)
    out = views[1] if data.draw(st.booleans()) else scattered(data.draw, -arguments[1])
    got = pt.mhc_post_pre(*views, norm_weight=weight, out=out)
    assert got[0] is out
    assert_same_bits(got, expected)
    assert_same_bits(pt.mhc_pre(out, *views[4:], norm_weight=weight), expected[1:])
    assert_same_bits(pt.sinkhorn(views[3]), pt.sinkhorn(arguments[3]))


@given(st.data(), st.integers(1, 5), st.lists(st.integers(1, 9), max_size=3))
def test_static(data, n, rest):
    x = torch.randn(2 * n, *rest).bfloat16()
    for operator, rank in ((pt.static_pre, 1), (pt.static_post, 1), (pt.static_res, 2)):
        h = torch.randn([n] * rank).half()
        expected = operator(x, h)
        out = scattered(data.draw, -expected)
        operator(scattered(data.draw, x), scattered(data.draw, h), out=out)
        assert_same_bits(out, expected)


def test_a_strided_batch_of_many_slabs():
    y, x, post, comb = make_inputs([700], 4, 2048)
    params = make_params(4, 2048)
    view = x.mT.contiguous().mT
    expected = pt.mhc_post_pre(y, x, post, comb, *params)
    assert_same_bits(pt.mhc_post_pre(y, view, post, comb, *params, out=view), expected)


def test_expanded_streams_as_a_first_layer_passes_them():
    y, _, post, comb = make_inputs([2, 5], 4, 300)
    x, params = y.unsqueeze(2).expand(-1, -1, 4, -1), make_params(4, 300)
    comb = comb[0, 0].expand(2, 5, 4, 4)
    expected = pt.mhc_post_pre(y, x.contiguous(), post, comb.contiguous(), *params)
    assert_same_bits(pt.mhc_post_pre(y, x, post, comb, *params), expected)
    assert_same_bits(pt.mhc_pre(x, *params), pt.mhc_pre(x.contiguous(), *params))


def test_a_negated_view():
    x = torch.randn(4, 6, dtype=torch.complex64).conj().imag
    assert_same_bits(pt.mhc_mix(x, torch.ones(4)), pt.mhc_mix(x.resolve_neg(), torch.ones(4)))


@pytest.mark.host_only
def test_reversed_misaligned_and_packed_numpy_arrays():
    x, pre = torch.randn(5, 4, 37).numpy(), torch.rand(5, 4).numpy()
    expected = plait.mhc_mix(x, pre)
    np.testing.assert_array_equal(plait.mhc_mix(x[::-1, :, ::-1], pre[::-1]), expected[::-1, ::-1])
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    np.testing.assert_array_equal(plait.mhc_mix(misaligned, pre), expected)
    records = np.zeros(x.shape, dtype=[("value", "f4"), ("flag", "i1")])
    records["value"] = x
    np.testing.assert_array_equal(plait.mhc_mix(records["value"], pre), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_2_to_the_31(axis):
    """The tokens, or the streams, lie gigabytes apart in memory that is never touched."""
    y, x, post, comb = make_inputs([4], 4, 64)
    params = make_params(4, 64)
    strides = [64, 64, 1]
    strides[axis] = 2**30
    size = 3 * 2**30 + 256
    memory = (
        x.new_empty(size) if x.is_cuda else torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=x.dtype)
    )
    far = memory.as_strided(x.shape, strides).copy_(x)
    expected = pt.mhc_post_pre(y, x, post, comb, *params)
    assert_same_bits(pt.mhc_post_pre(y, far, post, comb, *params, out=far), expected)
    h = torch.randn(4)
    assert_same_bits(pt.static_pre(far, h), pt.static_pre(expected[0], h))
