import plait.torch as pt
import pytest
import torch
from plait._arguments import FUNCTIONS
from support import assert_same_bits

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize("function", FUNCTIONS)
def test_against_float64_over_the_whole_range(function):
    ends = torch.tensor([torch.inf, torch.nan, 3e38, -3e38, 0, 1e-30])
    x = torch.cat([torch.linspace(-110, 110, 44001), ends])
    expected = pt.activation(x.double(), function).float()
    absolute = 1e-7 if function == "gelu_tanh" else 1e-35
    torch.testing.assert_close(
        pt.activation(x, function), expected, rtol=1e-6, atol=absolute, equal_nan=True
    )


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_element_has_the_same_bits_wherever_it_lies(function):
    x = torch.randn(40, 77) * 3
    whole = pt.activation(x, function)
    for index in ((3, 5), (slice(None), 70), (slice(None), slice(1, 12))):
        assert_same_bits(pt.activation(x[index], function), whole[index])
    assert_same_bits(pt.activation(x, function, out=x), whole)


def test_an_unknown_function_is_named():
    with pytest.raises(ValueError, match="function is 'relu'; expected one of sigmoid, silu"):
        pt.activation(torch.zeros(1), "relu")
