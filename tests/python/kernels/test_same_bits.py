"""A token's bits depend on the token alone."""

import plait
import plait.torch as pt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, VARIANTS, assert_same_bits, make_inputs, make_params, to_numpy


def rows(tensors, index):
    return [None if tensor is None else tensor[index] for tensor in tensors]


def test_alone_or_among_2048_on_any_threads_fused_or_not():
    inputs, params = make_inputs([2048], 4, 4096), make_params(4, 4096)
    options = {"norm_weight": torch.randn(4096)}
    whole = pt.mhc_post_pre(*inputs, *params, **options)
    x = pt.mhc_post(*inputs)
    assert_same_bits((x, *pt.mhc_pre(x, *params, **options)), whole)
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        for index in (0, 1029, 2047, slice(5, 8), slice(100, 116), slice(1000, 1133)):
            part = pt.mhc_post_pre(*rows(inputs, index), *params, **options)
            assert_same_bits(part, rows(whole, index))


@given(
    st.integers(1, 130),
    st.sampled_from([1, 2, 4, 5, 16]),
    st.integers(1, 1200),
    st.sampled_from(VARIANTS),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
)
def test_every_route_agrees(tokens, n, dim, variant, dtype, parameter_dtype):
    inputs = make_inputs([tokens], n, dim, dtype, variant)
    fn, *rest = make_params(n, dim, variant, parameter_dtype)
    whole = pt.mhc_post_pre(*inputs, fn, *rest, variant=variant)
    alone = pt.mhc_post_pre(*rows(inputs, -1), pt.prepare(fn), *rest, variant=variant)
    assert_same_bits(alone, rows(whole, -1))
    pre, *weights = pt.mhc_weights(whole[0], fn, *rest, variant=variant)
    assert_same_bits((pt.mhc_mix(whole[0], pre), *weights), whole[1:])
    if fn.is_cuda:
        return
    arrays = plait.mhc_post_pre(*map(to_numpy, (*inputs, fn, *rest)), variant=variant)
    for array, tensor in zip(arrays, whole, strict=True):
        assert array is tensor is None or array.tobytes() == to_numpy(tensor).tobytes()


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_bad_token_leaves_its_neighbours_alone(poison):
    inputs, params = make_inputs([40], 4, 100), make_params(4, 100)
    clean = pt.mhc_post_pre(*inputs, *params)
    inputs[1][17, 2, 99] = poison
    results = pt.mhc_post_pre(*inputs, *params)
    others = torch.arange(40) != 17
    assert_same_bits(rows(results, others), rows(clean, others))
    assert results[3][17].isnan().all()


@pytest.mark.host_only
def test_a_thread_that_flushes_subnormals_changes_nothing():
    x, h = torch.full((8, 1 << 16), 1e-39), torch.ones(4)
    expected = pt.static_pre(x, h)
    assert expected.all()
    torch.set_flush_denormal(True)
    try:
        got = pt.static_pre(x, h)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(got, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "skew"), [(4096, 0), (4096, 3), (4112, 16), (4099, 1)])
def test_a_batch_that_is_written_past_the_cache(dtype, dim, skew):
    """Streaming stores need aligned addresses, whatever the rows' own."""
    inputs = make_inputs([400], 4, dim, dtype)
    memory = torch.zeros(inputs[1].numel() + 64, dtype=dtype)
    out = memory[skew : skew - 64].view_as(inputs[1])
    pt.mhc_post(*inputs, out=out)
    parts = [pt.mhc_post(*rows(inputs, slice(first, first + 100))) for first in range(0, 400, 100)]
    assert_same_bits(out, torch.cat(parts))
    assert not memory[:skew].any()
    assert not memory[skew - 64 :].any()
