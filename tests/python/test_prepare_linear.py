"""`prepare_linear`: a packed weight stands in for the stored one, by every route."""

import copy
import pickle

import numpy as np
import plait
import plait.torch as pt
import pytest
import torch
from quantised import FORMATS, make_weight
from support import assert_same_bits

pytestmark = pytest.mark.host_only


def bytes_of(array):
    return array.view(torch.uint8).numpy() if isinstance(array, torch.Tensor) else array.view("u1")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("block", [None, (1, 10**6), (3, 96)])
def test_experts_have_the_same_bits_packed_and_come_back_whole(name, block):
    weight = make_weight(name, (3, 70, 330), block, torch.float32 if block else torch.uint8)
    packed = pt.prepare_linear(weight.codes, **weight.options)
    x, experts = torch.randn(40, 1, 330).bfloat16(), torch.randint(-1, 3, (40, 2))
    expected = pt.grouped_linear(x, weight.codes, experts, **weight.options)
    for each in (packed, pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
        assert_same_bits(pt.grouped_linear(x, each, experts), expected)
    for got, stored in zip(packed.unpack(), weight[:2], strict=True):
        assert got is stored is None or np.array_equal(bytes_of(got), bytes_of(stored))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(1536, 576), (1000, 2048)])
def test_it_takes_at_most_three_percent_more_than_the_stored_weight(name, shape):
    weight = make_weight(name, shape, scale_dtype=torch.float32 if name == "fp8" else torch.uint8)
    stored = sum(each.nbytes for each in weight[:2] if each is not None)
    assert stored <= pt.prepare_linear(weight.codes, **weight.options).nbytes <= 1.03 * stored


def test_numpy_needs_no_torch_and_it_is_a_snapshot():
    weight, x = np.random.default_rng(0).random((2, 50, 70), np.float32)
    packed, expected = plait.prepare_linear(weight), plait.linear(x, weight)
    weight[:] = 0
    assert isinstance(packed, plait.Prepared)
    assert np.array_equal(plait.linear(x, packed), expected)
    assert b"torch" not in pickle.dumps(packed)


@pytest.mark.parametrize("name", ["fp32", "fp8"])
def test_a_part_is_given_when_packing_or_when_multiplying(name):
    weight, x = make_weight(name, (40, 384)), torch.randn(3, 384)
    expected = pt.linear(x, weight.codes, **weight.options, part=(128, 2048))
    assert not torch.equal(expected, pt.linear(x, weight.codes, **weight.options))
    early = pt.prepare_linear(weight.codes, **weight.options, part=(128, 2048))
    late = pt.prepare_linear(weight.codes, **weight.options)
    assert_same_bits(pt.linear(x, early), expected)
    assert_same_bits(pt.linear(x, late, part=(128, 2048)), expected)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", ["bf16", "fp8", "fp4"])
def test_gradients_compilation_and_float64(name, grouped):
    lead = (2,) * grouped
    weight = make_weight(name, (*lead, 40, 96))
    packed = pt.prepare_linear(weight.codes, **weight.options)
    x, bias = torch.randn(5, 1, 96).requires_grad_(), torch.randn(*lead, 40).requires_grad_()
    experts = [torch.randint(2, (5, 3))] * grouped
    product = pt.grouped_linear if grouped else pt.linear

    def with_gradients(function, x=x):
        result = function(x)
        return result, *torch.autograd.grad(result.square().sum(), (x, bias))

    def stored(x):
        return product(x, weight.codes, *experts, bias, **weight.options)

    def prepared(x):
        return product(x, packed, *experts, bias)

    assert_same_bits(with_gradients(prepared), with_gradients(stored))
    compiled = torch.compile(prepared, fullgraph=True, backend="aot_eager")
    assert_same_bits(with_gradients(compiled), with_gradients(stored))
    torch.testing.assert_close(prepared(x.double()), stored(x.double()), rtol=0, atol=0)
    with torch.no_grad(), pt.count_routes() as routes:
        out = torch.empty_like(stored(x), dtype=torch.bfloat16)
        assert product(x, packed, *experts, bias, out=out) is out
        assert_same_bits(out, stored(x).bfloat16())
    assert {route for _, route in routes} == {"kernel"}


@pytest.mark.parametrize("name", ["bf16", "fp8", "fp4"])
def test_a_fused_sum_takes_it_in_tiles_that_start_anywhere(name):
    weight, x = make_weight(name, (300, 256)), torch.randn(6, 256)
    packed, group = (
        pt.prepare_linear(weight.codes, **weight.options),
        pt.Group.from_name(name, 0, 1),
    )
    got = pt.linear_all_reduce(x, packed, group, plan=pt.Plan(tile_columns=50))
    assert_same_bits(got, pt.linear(x, packed))


def test_what_does_not_fit_is_named():
    weight = make_weight("fp8", (64, 256))
    packed, x = pt.prepare_linear(weight.codes, **weight.options), torch.ones(2, 256)
    for message, call in {
        r"scales has shape \[3, 3\].*weight of shape \[64, 256\]": lambda: pt.prepare_linear(
            weight.codes, scales=torch.ones(3, 3)
        ),
        "scales is missing, but weight has dtype e4m3": lambda: pt.prepare_linear(weight.codes),
        r"weight has shape \[5\]; expected \[N, K\]": lambda: pt.prepare_linear(torch.ones(5)),
        r"weight has shape \[64, 256\]; expected \[N, 128\]": lambda: pt.linear(x[:, :128], packed),
        "scales was given, but weight is prepared": lambda: pt.linear(x, packed, scales=x),
        r"block is \(1, 32\), but weight is prepared": lambda: pt.linear(x, packed, block=(1, 32)),
        r"expected \[E, N, 256\]": lambda: pt.grouped_linear(
            x[None], packed, torch.zeros(1, 2).int()
        ),
        "only for a linear": lambda: pt.matmul(x, packed),
        "b is from prepare_linear": lambda: plait.matmul(x.numpy(), packed),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
