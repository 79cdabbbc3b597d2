"""rms_norm, against torch's own and against the norm inside a pre."""

import plait
import plait.torch as pt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_one_rounding, assert_same_bits, scattered, to_numpy

pytestmark = pytest.mark.host_only


def with_gradients(function, x, weight, incoming):
    leaves = [each.detach().requires_grad_() for each in (x, weight) if each is not None]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, incoming.to(result.dtype))


@given(st.data(), st.integers(0, 110), st.integers(1, 1200), st.sampled_from(DTYPES), st.booleans())
def test_any_shape_layout_and_threads(data, tokens, dim, dtype, has_weight):
    x, incoming = torch.randn(2, tokens, dim).to(dtype)
    weight = torch.randn(dim).to(data.draw(st.sampled_from(DTYPES))) if has_weight else None

    def ours(x, weight=None):
        return pt.rms_norm(x, weight, eps=0.25)

    def exact(x, weight=None):
        return torch.rms_norm(x, [dim], weight, 0.25)

    got = with_gradients(ours, x, weight, incoming)
    expected = with_gradients(exact, x.double(), weight.double() if has_weight else None, incoming)
    for a, b in zip(got, expected, strict=True):
        assert_one_rounding(a, b, 1e-4)
    torch.set_num_threads(data.draw(st.sampled_from([1, 3, 9])))
    odd_x, odd_incoming = (scattered(data.draw, each) for each in (x, incoming))
    assert_same_bits(with_gradients(ours, odd_x, weight, odd_incoming), got)
    assert_same_bits(ours(x[-1:], weight), got[0][-1:])
    array = plait.rms_norm(to_numpy(x), to_numpy(weight), eps=0.25)
    assert array.tobytes() == to_numpy(got[0].detach()).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_has_the_bits_of_the_fused_norm_in_place_too(dtype):
    x, weight = torch.randn(9, 4, 700).to(dtype), torch.randn(700)
    u = pt.mhc_head(x, None, None, None, variant="glm5")
    fused = pt.mhc_head(x, None, None, None, variant="glm5", norm_weight=weight, norm_eps=1e-6)
    assert pt.rms_norm(u, weight, out=u) is u
    assert_same_bits(u, fused)


def test_zeros_stay_zeros_and_an_overflow_is_nan():
    x = torch.tensor([[0.0, 0.0], [1e30, 1.0], [3.0, 3.0]])
    expected = torch.tensor([[0, 0], [torch.nan] * 2, [1, 1]])
    torch.testing.assert_close(pt.rms_norm(x, eps=0), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(())}, r"x has shape \[\]"),
        ({"weight": torch.ones(5)}, r"weight has shape \[5\]; expected \[4\]"),
        ({"eps": -1}, "eps is -1"),
        ({"eps": None}, "eps is None"),
        ({"out": torch.ones(2, 4).half()}, "out has dtype"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pt.rms_norm(**{"x": torch.ones(2, 4), **arguments})
