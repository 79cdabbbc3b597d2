"""Matmul against float64, NumPy and torch, and its same-bits promise."""

import pickle

import numpy as np
import plait
import plait.torch as pt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, double, scattered, to_numpy

dtypes = st.sampled_from(DTYPES)


def transposed(matrix):
    return matrix.T.contiguous().T


def assert_fp32_sums(got, a, b, bias=None):
    """Rounding errors of either sign, each relative to the sum of the terms' sizes."""
    expected, sizes = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    if bias is not None:
        expected, sizes = expected + bias, sizes + bias.abs()
    info = torch.finfo(got.dtype)
    allowed = 2**-24 * 4 * b.shape[0] ** 0.5 * sizes + info.eps / 2 * (expected.abs() + info.tiny)
    assert got.shape == expected.shape
    assert ((got - expected).abs() <= allowed).all()


@given(
    st.lists(st.integers(0, 13), max_size=2),
    st.integers(0, 300),
    st.one_of(st.integers(0, 40), st.integers(200, 1700)),
    dtypes,
    st.data(),
)
def test_any_shape_type_and_layout(lead, n, k, dtype, data):
    a, b = torch.randn(*lead, k).to(dtype), torch.randn(k, n).to(dtype)
    bias_dtype, out_dtype = (data.draw(st.sampled_from([dtype, torch.float32])) for _ in range(2))
    bias = torch.randn(n).to(bias_dtype)
    expected = pt.matmul(a, b, bias, out_dtype=out_dtype)
    assert expected.dtype == out_dtype
    assert_fp32_sums(expected, a, b, bias)
    views = [scattered(data.draw, tensor) for tensor in (a, b, bias)]
    out = scattered(data.draw, -expected)
    assert pt.matmul(*views, out=out, split_k=data.draw(st.integers(1, 9))) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "k"), [(24, 16384), (16, 2048), (1100, 520), (40, 1031)])
@pytest.mark.slow
def test_a_row_alone_equals_that_row_among_1024(n, k, dtype):
    a, b = torch.randn(1024, k).to(dtype), torch.randn(k, n).to(dtype)
    whole = pt.matmul(a, b, out_dtype=torch.float32)
    assert_fp32_sums(whole, a, b)
    assert_same_bits(pt.matmul(transposed(a), transposed(b), out_dtype=torch.float32), whole)
    for threads, split_k in ((1, None), (2, None), (7, None), (2, 1), (3, 5), (2, 10**30)):
        torch.set_num_threads(threads)
        for weights in (b, transposed(b), pt.prepare(transposed(b))):
            for rows in (0, 1023, slice(5, 8), slice(100, 116), slice(900, 1007)):
                got = pt.matmul(a[rows], weights, out_dtype=torch.float32, split_k=split_k)
                assert_same_bits(got, whole[rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_million_terms_of_one_sign(dtype):
    a, b = torch.rand(3, 2**20).to(dtype), torch.rand(2**20, 8).to(dtype)
    got = pt.matmul(a, b, out_dtype=torch.float32)
    torch.testing.assert_close(got.double(), a.double() @ b.double(), rtol=1e-5, atol=0)
    assert_same_bits(pt.matmul(a[1], transposed(b), out_dtype=torch.float32, split_k=1), got[1])


@pytest.mark.host_only
@pytest.mark.parametrize("k", [512, 10**4, 10**6])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_stated_bound_holds_where_every_rounding_errs_the_same_way(k, dtype):
    a = torch.tensor([0.7, 0.1, 1 / 3]).to(dtype)[:, None].expand(3, k)
    got = pt.matmul(a, torch.ones(k, 1, dtype=dtype), out_dtype=torch.float32)
    bound = (512 + k / 256) * 2**-24
    torch.testing.assert_close(got.double(), a[:, :1].double() * k, rtol=bound, atol=0)


@pytest.mark.host_only
def test_operands_that_pass_through_several_slabs_keep_their_bits():
    torch.set_num_threads(1)
    a, b = torch.randn(3, 201, 2048)[:, :-1], torch.randn(2048, 600, 2)[..., 0]
    bias = torch.randn(600)
    assert_same_bits(pt.matmul(a, b, bias), pt.matmul(a.contiguous(), b.contiguous(), bias))


def test_a_split_whose_sums_do_not_fit_at_once():
    a, b = torch.randn(700, 1700), torch.randn(1700, 1300)
    assert_same_bits(pt.matmul(a, b, split_k=3), pt.matmul(a, b, split_k=1))


@pytest.mark.parametrize("split_k", [None, 1, 2, 7, 64])
def test_the_bias_is_added_once_and_partial_sums_are_not_rounded(split_k):
    a, b = torch.ones(2, 8192).bfloat16(), torch.zeros(8192, 3).bfloat16()
    b[0], b[1], b[-1] = 4096, 1, -4096
    assert pt.matmul(a, b, torch.full((3,), 0.5), split_k=split_k).tolist() == [[1.5] * 3] * 2


def test_no_terms_leave_the_bias():
    a, b, bias = torch.ones(2, 0), torch.ones(0, 3), torch.tensor([1.0, 2, 3])
    assert pt.matmul(a, b, out=torch.full((2, 3), 9.0)).tolist() == [[0] * 3] * 2
    assert pt.matmul(a, b, bias).tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 9])
def test_nan_and_infinity_as_in_numpy(rows, dtype):
    a, b = torch.randn(rows, 531).to(dtype), torch.randn(531, 21).to(dtype)
    a[0, 530], b[530, 3], b[7, 20], b[300, 5] = float("inf"), 0, float("nan"), float("-inf")
    with np.errstate(invalid="ignore"):
        expected = np.einsum("mk,kn->mn", a.cpu().double().numpy(), b.cpu().double().numpy())
    for weights in (b, transposed(b)):
        got = pt.matmul(a, weights, out_dtype=torch.float32)
        np.testing.assert_allclose(got.cpu(), expected, atol=1e-3)


def test_expanded_operands():
    a, b = torch.randn(1, 72).expand(9, 72), torch.randn(1, 40).expand(72, 40)
    assert_same_bits(pt.matmul(a, b), pt.matmul(a.contiguous(), b.contiguous()))


@pytest.mark.host_only
@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_arrays_reversed_and_prepared(dtype):
    tensors = torch.randn(2, 5, 300).to(dtype), torch.randn(300, 33).to(dtype), torch.randn(33)
    a, b, bias = map(to_numpy, tensors)
    expected = to_numpy(pt.matmul(*tensors))
    np.testing.assert_array_equal(plait.matmul(a, plait.prepare(b), bias), expected)
    np.testing.assert_array_equal(plait.matmul(a[0, ::-1], b, bias), expected[0, ::-1])
    np.testing.assert_array_equal(plait.matmul(a, b[:, ::-1], bias[::-1]), expected[..., ::-1])
    assert plait.matmul(a, b, out_dtype="float32").dtype == np.float32


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
@pytest.mark.parametrize("lead", [(), (0,), (3, 100)])
def test_gradients(lead, out_dtype, dtype):
    arguments = torch.randn(*lead, 70).to(dtype), torch.randn(33, 70).to(dtype).T, torch.randn(33)
    leaves = [argument.requires_grad_() for argument in arguments]
    wide = [leaf.detach().requires_grad_() for leaf in double(*leaves)]
    result = pt.matmul(*leaves, out_dtype=out_dtype)
    incoming = torch.randn_like(result)
    expected = torch.autograd.grad(wide[0] @ wide[1] + wide[2], wide, incoming.double())
    for leaf, a, b in zip(
        leaves, torch.autograd.grad(result, leaves, incoming), expected, strict=True
    ):
        assert a.dtype == leaf.dtype
        assert (a - b).norm() <= max(torch.finfo(a.dtype).eps, 1e-6) * b.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("depth", "columns"), [(289, 32), (1030, 96), (512, 320)])
def test_weights_in_panels_give_the_same_bits(dtype, depth, columns):
    b, bias = torch.randn(columns, depth).to(dtype).T, torch.randn(columns)
    prepared = pt.prepare(b)
    assert prepared._tensor.shape == ((columns // 32, depth, 32) if b.is_cpu else b.shape)
    for rows, split_k in [(1, None), (1, 3), (2, 2), (7, None), (48, 1), (49, 1), (130, None)]:
        a = torch.randn(rows, depth).to(dtype)
        assert_same_bits(pt.matmul(a, prepared, bias, split_k=split_k), pt.matmul(a, b, bias))


@pytest.mark.host_only
def test_panels_pass_through_gradients_numpy_and_pickles():
    a, b = torch.randn(3, 300, requires_grad=True), torch.randn(300, 64)
    prepared, expected = pt.prepare(b), pt.matmul(a, b)
    gradients = [torch.autograd.grad(pt.matmul(a, w).square().sum(), a) for w in (prepared, b)]
    assert_same_bits(*gradients)
    for weights in (prepared, plait.prepare(b.numpy())):
        for same in (weights, pickle.loads(pickle.dumps(weights))):
            assert_same_bits(torch.from_numpy(plait.matmul(a.detach(), same)), expected)
            assert_same_bits(pt.matmul(a, same), expected)
    torch.testing.assert_close(torch.func.jacfwd(lambda a: pt.matmul(a, prepared))(a[0]), b.T)
    assert pt.matmul(a, prepared._tensor).shape == (2, len(a), 32)  # a batch, like any other


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((3, 5, 40), (3, 40, 7)),
        ((3, 5, 40), (3, 40, 32)),  # the shape of prepared panels
        ((2, 3, 5, 40), (3, 40, 32)),
        ((2, 6, 5, 40), (2, 1, 40, 9)),
        ((5, 40), (2, 3, 40, 9)),
        ((40,), (300, 40, 32)),
        ((0, 5, 40), (1, 40, 9)),
    ],
)
def test_a_batch_of_b_broadcasts_and_has_each_items_bits(a_shape, b_shape):
    leaves = [torch.randn(shape, requires_grad=True) for shape in (a_shape, b_shape, b_shape[-1:])]
    a, b, bias = leaves
    got, expected = pt.matmul(a, b, bias), a.double() @ b.double() + bias
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=2e-5)
    incoming = torch.randn_like(got)
    ours, theirs = (
        torch.autograd.grad(each, leaves, incoming.to(each.dtype)) for each in (got, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-4)
    with torch.no_grad():
        assert_same_bits(pt.matmul(a, b, bias, out=torch.empty_like(got)), got)
        if got.numel():
            rows, matrix = a[(-1,) * max(a.dim() - 2, 0)], b[(-1,) * (b.dim() - 2)]
            last = pt.matmul(rows, matrix, bias)
            assert_same_bits(last, got[(-1,) * (got.dim() - last.dim())])


def test_batches_that_do_not_broadcast_are_named():
    with pytest.raises(ValueError, match=r"a has shape \[2, 1, 4\] and b has shape \[3, 4, 5\]"):
        pt.matmul(torch.zeros(2, 1, 4), torch.zeros(3, 4, 5))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("exponents", [(-100, -30), (-30, -100), (-130, 100), (100, -130)])
def test_subnormal_operands_and_products_are_kept(exponents, rows):
    a, b = torch.zeros(rows, 700), torch.zeros(700, 40)
    a[:, 601], b[601] = (2.0**exponent for exponent in exponents)
    got = pt.matmul(a.bfloat16(), b.bfloat16(), out_dtype=torch.float32)
    assert (got == 2.0 ** sum(exponents)).all()
