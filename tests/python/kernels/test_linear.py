"""`linear` and `grouped_linear`: every format against float64, and one tree of sums."""

from itertools import groupby

import ml_dtypes
import numpy as np
import plait
import plait.torch as pt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plait.torch._operators import plain_layers as plain
from quantised import E8M0, FORMATS, Weight, make_weight
from support import DTYPES, assert_one_rounding, assert_same_bits, scattered

pytestmark = pytest.mark.host_only

LEVEL = plait._core.cpu_info()["isa"]
SCALE_TYPES = [torch.float32, torch.float8_e8m0fnu, torch.uint8]
BLOCKS = [(128, 128), (32, 32), (1, 32), (1, 10**6), (10**6, 10**6), (3, 96)]


@st.composite
def weights(draw, lead=()):
    name = draw(st.sampled_from(FORMATS))
    n = draw(st.sampled_from([0, 1, 15, 32, 49, 131, 270]))
    k = draw(st.sampled_from([0, 2, 32, 70, 256, 290, 576, 1090, 2200]))
    torch.manual_seed(n + k)
    block, scale_type = draw(st.sampled_from(BLOCKS)), draw(st.sampled_from(SCALE_TYPES))
    return make_weight(name, (*lead, n, k), block, scale_type)


def rearranged(draw, tensor):
    if tensor is None or tensor.element_size() > 1:
        return tensor if tensor is None else scattered(draw, tensor)
    return draw(
        st.sampled_from(
            [tensor, tensor.mT.contiguous().mT, tensor.repeat(1, 2)[:, : tensor.shape[1]]]
        )
    )


@given(st.data(), weights(), st.sampled_from(DTYPES), st.sampled_from([0, 1, 2, 3, 13, 30, 70]))
def test_any_weight_in_any_layout_against_float64(data, weight, dtype, rows):
    values = weight.values()
    x, bias = torch.randn(rows, values.shape[1]).to(dtype), torch.randn(len(values))
    out_dtype = data.draw(st.sampled_from(DTYPES))
    got = pt.linear(x, weight.codes, bias, **weight.options, out_dtype=out_dtype)
    expected = x.double() @ values.T + bias
    assert_one_rounding(got, expected, 5e-6)
    torch.testing.assert_close(
        plain.linear(
            x.double(), weight.codes, bias, weight.scales, (*(weight.block or (0, 0)), 0, 0)
        ),
        expected,
    )
    x, codes, scales = (rearranged(data.draw, each) for each in (x, weight.codes, weight.scales))
    packed = pt.prepare_linear(codes, scales=scales, block=weight.block)
    assert_same_bits(pt.linear(x, packed, bias, out_dtype=out_dtype), got)
    out = scattered(data.draw, torch.empty_like(got))
    assert_same_bits(pt.linear(x, codes, bias, scales=scales, block=weight.block, out=out), got)


def sum_as_documented(x, weight, name):
    """The manual's tree. A float64 sum that is rounded to fp32 stands in for a multiply-add."""
    runs, zeros = x.shape[1] // 32, torch.zeros(len(x), len(weight.codes))
    ones = weight.scales is not None and torch.ones(weight.scales.shape)
    codes = (weight if weight.scales is None else weight._replace(scales=ones)).values()

    def in_order(columns):
        chain = zeros
        for k in columns:
            chain = (chain + x[:, k, None].double() * codes[:, k]).float()
        return chain

    def add_scaled(total, products, run):
        scale = 1 if weight.scales is None else weight.scales[:, 32 * run // weight.block[1]]
        return (total + products.double() * scale).float()

    slices = []
    for index in range(8):
        total = zeros
        for _, quad in groupby(range(index * runs // 8, (index + 1) * runs // 8), lambda r: r // 4):
            quad = list(quad)
            if name in ("fp32", "fp16"):
                total = total + in_order(range(32 * quad[0], 32 * quad[-1] + 32))
                continue
            sums = [
                sum(in_order(range(32 * run + c, 32 * run + 32, 2)) for c in (0, 1)) for run in quad
            ]
            if weight.scales is not None and weight.block[1] % 128 == 0:
                sums = [sum(sums)]
            for run, products in zip(quad, sums, strict=False):
                total = add_scaled(total, products, run)
        slices.append(total)
    while len(slices) > 1:
        slices = [a + b for a, b in zip(slices[::2], slices[1::2], strict=True)]
    return slices[0]


@pytest.mark.skipif(LEVEL == "portable", reason="it has no multiply-add")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("k", [96, 1184])
@pytest.mark.parametrize(("name", "columns"), [*((name, 32) for name in FORMATS), ("fp8", 128)])
def test_every_level_has_the_documented_bits(name, columns, k, dtype):
    weight = make_weight(name, (40, k), (1, columns), torch.float32)
    x = torch.randn(35, k).bfloat16().to(dtype)
    expected = sum_as_documented(x, weight, name)
    for rows in (1, 5, 35):
        got = pt.linear(x[:rows], weight.codes, **weight.options, out_dtype=torch.float32)
        assert_same_bits(got, expected[:rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 3, 20, 150])
def test_matmul_has_the_bits_of_linear(rows, dtype):
    x, weight = torch.randn(rows, 1100).to(dtype), torch.randn(72, 1100).to(dtype)
    expected = pt.linear(x, weight, out_dtype=torch.float32)
    for b in (weight.T, weight.T.contiguous()):
        assert_same_bits(pt.matmul(x, b, out_dtype=torch.float32), expected)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_power_of_two_gives_the_same_bits_in_either_type_of_scale(rows):
    weight, x = make_weight("fp4", (70, 2200), (1, 32), torch.uint8), torch.randn(rows, 2200)
    weight.scales[40, 3] = 20
    got, expected = (
        pt.linear(x.bfloat16(), weight.codes, scales=scales, out_dtype=torch.float32)
        for scales in (weight.scales, E8M0[weight.scales.long()].float())
    )
    assert_same_bits(got, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(name, dtype):
    weight = make_weight(name, (200, 1312))
    x = torch.randn(600, 1312).to(dtype)
    whole = pt.linear(x, weight.codes, **weight.options, out_dtype=torch.float32)
    for threads, rows in [
        (1, 1),
        (3, 2),
        (2, 3),
        (7, 4),
        (2, 6),
        (1, 7),
        (1, 10),
        (1, 13),
        (2, 16),
        (2, 31),
        (2, 45),
        (16, 100),
    ]:
        torch.set_num_threads(threads)
        codes = pt.prepare(weight.codes) if weight.scales is None else weight.codes
        for each in (codes, weight.codes):
            got = pt.linear(x[-rows:], each, **weight.options, out_dtype=torch.float32)
            assert_same_bits(got, whole[-rows:])


@pytest.mark.parametrize("rows", [1, 32])
def test_prepared_panels_give_the_same_bits(rows):
    weight, x = torch.randn(300, 640).bfloat16(), torch.randn(rows, 640).bfloat16()
    assert pt.prepare(weight)._tensor.dim() == 3
    assert_same_bits(pt.linear(x, pt.prepare(weight)), pt.linear(x, weight))


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["fp8", "fp4"])
def test_every_code_by_every_scale(name, dtype, rows):
    """Each row of weights has one code, at a place that moves, and each run has another scale."""
    count = 256 if name == "fp8" else 16
    code, scale = (
        each.flatten()
        for each in torch.meshgrid(torch.arange(count), torch.arange(256), indexing="ij")
    )
    place = (code + scale) % 32
    codes = torch.zeros(len(code), 32, dtype=torch.uint8)
    codes[torch.arange(len(code)), place] = code.to(torch.uint8)
    stored = (
        codes.view(torch.float8_e4m3fn) if name == "fp8" else codes[:, ::2] | codes[:, 1::2] << 4
    )
    weight = Weight(stored, scale.to(torch.uint8)[:, None], (1, 32))
    x = torch.arange(1, 33).to(dtype).expand(rows, 32)
    got = pt.linear(x, stored, **weight.options, out_dtype=torch.float32)
    unscaled = weight._replace(scales=torch.ones(len(code), 1)).values()
    expected = ((x.double() @ unscaled.T) * E8M0[scale]).float()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("exponent", [-140, -120, -95, 0, 97, 116])
@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_a_few_rows_of_any_size_have_a_batchs_bits_for_every_finite_code(rows, exponent):
    """AVX2 sums a 256th of each product, which must not show where sums underflow or overflow."""
    codes = (torch.arange(41 * 254).view(41, 254) * 7 + torch.arange(41)[:, None]) % 254
    weight = (codes + codes // 127).to(torch.uint8).view(torch.float8_e4m3fn)
    x = ((1 + torch.rand(8, 254).double()) * 2.0**exponent).float()
    few, batch = (pt.linear(each, weight, scales=torch.ones(1, 1)) for each in (x[:rows], x))
    torch.testing.assert_close(few, batch[:rows], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("tiny", ["x", "weight"])
def test_products_that_are_subnormal_are_kept(tiny, rows):
    sizes = (2.0**-100, 2.0**-30) if tiny == "x" else (2.0**-30, 2.0**-100)
    x, weight = (
        torch.full((count, 64), size).bfloat16()
        for count, size in zip((rows, 40), sizes, strict=True)
    )
    assert (pt.linear(x, weight, out_dtype=torch.float32) == 2.0**-124).all()


@pytest.mark.parametrize("name", FORMATS)
def test_a_value_that_is_not_finite_stays_in_its_row(name):
    weight, x = make_weight(name, (19, 70)), torch.randn(4, 70).bfloat16()
    clean = pt.linear(x, weight.codes, **weight.options)
    x[1, 69] = torch.nan
    got = pt.linear(x, weight.codes, **weight.options)
    assert got[1].isnan().all()
    assert_same_bits(got[[0, 2, 3]], clean[[0, 2, 3]])


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((), (300, 576)),
        ((1,), (300, 576)),
        ((300,), (1, 576)),
        ((3, 5), (128, 128)),
        ((300, 18), (1, 32)),
        ((5, 6), (64, 96)),
    ],
)
def test_the_block_follows_from_the_shapes(shape, block):
    weight, x = make_weight("fp8", (300, 576), block, torch.float32), torch.randn(2, 576)
    scales = weight.scales.view(shape)
    assert_same_bits(
        pt.linear(x, weight.codes, scales=scales), pt.linear(x, weight.codes, **weight.options)
    )
    expected = x.double() @ weight.values().T
    torch.testing.assert_close(pt.linear(x.double(), weight.codes, scales=scales), expected)


@given(st.data(), weights(lead=(5,)), st.sampled_from([0, 1, 9, 40]), st.booleans())
def test_each_row_is_its_experts_linear(data, weight, tokens, is_shared):
    n, k = weight.values().shape[1:]
    x = torch.randn(tokens, 1 if is_shared else 3, k).to(data.draw(st.sampled_from(DTYPES)))
    bias = torch.randn(5, n)
    experts = torch.randint(-1, 4, (tokens, 3)).to(
        data.draw(st.sampled_from([torch.int32, torch.int64]))
    )
    got = pt.grouped_linear(x, weight.codes, experts, bias, **weight.options)
    assert not got[experts == -1].any()
    for expert in range(5):
        own, rows = weight.of(expert), x.expand(tokens, 3, k)[experts == expert]
        assert_same_bits(
            got[experts == expert], pt.linear(rows, own.codes, bias[expert], **own.options)
        )
    assert_one_rounding(
        got, pt.grouped_linear(x.double(), weight.codes, experts, bias, **weight.options), 5e-6
    )


def test_more_rows_than_are_packed_at_once():
    weight, x = make_weight("fp4", (3, 8, 8192)), torch.randn(700, 1, 8192)
    experts = torch.randint(0, 3, (700, 2))
    expected = torch.einsum("tk,enk->ten", x[:, 0].double(), weight.values())
    got = pt.grouped_linear(x, weight.codes, experts, **weight.options)
    assert_one_rounding(got, expected.gather(1, experts[..., None].expand(-1, -1, 8)), 5e-6)


@given(
    st.data(),
    weights(lead=(3,)),
    st.sampled_from(DTYPES),
    st.sampled_from(["plain", "own", "shared"]),
)
def test_gradients_against_float64(data, weight, dtype, form):
    n, k = weight.values().shape[1:]
    x, bias = torch.randn(7, 1 if form == "shared" else 2, k).to(dtype), torch.randn(3, n)
    experts = torch.randint(-1, 2, (7, 2))
    out_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    incoming = torch.randn(7, 2, n).to(out_dtype)
    if form == "plain":
        weight, bias = weight.of(0), bias[0]

    def gradients(x, codes, bias, **options):
        leaves = [
            each.detach().requires_grad_()
            for each in (x, bias, codes)[: 2 + (weight.scales is None)]
        ]
        x, bias, codes = (*leaves, codes)[:3]
        out = (
            pt.linear(x, codes, bias, **options)
            if form == "plain"
            else pt.grouped_linear(x, codes, experts, bias, **options)
        )
        return torch.autograd.grad(out, leaves, incoming.to(out.dtype))

    got = gradients(x, weight.codes, bias, **weight.options, out_dtype=out_dtype)
    for ours, expected in zip(
        got, gradients(x.double(), weight.values(), bias.double()), strict=True
    ):
        assert_one_rounding(ours, expected, 3e-5)


def test_scales_and_codes_that_ask_for_a_gradient_are_constants():
    weight, x = (
        make_weight("fp8", (8, 64), scale_dtype=torch.float32),
        torch.randn(2, 64, requires_grad=True),
    )
    codes, scales = torch.nn.Parameter(weight.codes), torch.nn.Parameter(weight.scales)
    pt.linear(x, codes, scales=scales).sum().backward()
    assert (codes.grad, scales.grad) == (None, None)
    torch.testing.assert_close(x.grad[0], weight.values().sum(0).float())


def test_numpy_takes_ml_dtypes():
    weight, x = make_weight("fp8", (2, 40, 200)), torch.randn(3, 1, 200)
    codes = weight.codes.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
    scales = weight.scales.view(torch.uint8).numpy().view(ml_dtypes.float8_e8m0fnu)
    experts = np.array([[0, 1]] * 3)
    got = plait.grouped_linear(x.numpy(), codes, experts, scales=scales)
    expected = pt.grouped_linear(x, weight.codes, torch.from_numpy(experts), **weight.options)
    assert_same_bits(torch.from_numpy(got), expected)
    assert_same_bits(
        torch.from_numpy(plait.linear(x.numpy(), codes[1], scales=scales[1])), expected[:, 1:]
    )


FP8, FP4 = torch.zeros(64, 256).to(torch.float8_e4m3fn), torch.zeros(64, 128, dtype=torch.int8)


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (FP8, {}, ValueError, "scales is missing, but weight has dtype e4m3"),
        (
            FP8.float(),
            {"scales": torch.ones(1)},
            ValueError,
            "scales was given, but weight has dtype fp32",
        ),
        (
            FP8.float(),
            {"block": (1, 32)},
            ValueError,
            r"block is \(1, 32\), but there are no scales",
        ),
        (
            FP8,
            {"scales": torch.ones(1).half()},
            TypeError,
            "scales has dtype float16; expected float32, float8_e8m0fnu or uint8",
        ),
        (
            FP8,
            {"scales": torch.ones(1, 1, 1)},
            ValueError,
            r"scales has shape \[1, 1, 1\]; expected",
        ),
        (
            FP8,
            {"scales": torch.ones(5, 2)},
            ValueError,
            r"scales has shape \[5, 2\], which does not cut",
        ),
        (
            FP8,
            {"scales": torch.ones(2, 2), "block": (128, 128)},
            ValueError,
            r"weight of shape \[64, 256\] has 1 blocks of 128 rows",
        ),
        (
            FP4,
            {"scales": torch.ones(64, 16)},
            ValueError,
            "blocks of 16 columns; expected a multiple of 32",
        ),
        (
            FP4[:, :64],
            {"scales": torch.ones(1)},
            ValueError,
            r"weight has shape \[64, 64\]; expected \[N, 256 / 2\]",
        ),
        (FP4.int(), {}, TypeError, "weight has dtype int32"),
        (FP8.float().to(torch.float8_e5m2), {}, TypeError, "weight has dtype torch.float8_e5m2"),
        (FP8, {"scales": torch.ones(1), "block": 128}, TypeError, "block is 128"),
        (FP8.float(), {"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
    ],
)
def test_bad_weights_are_named(weight, options, error, message):
    with pytest.raises(error, match=message):
        pt.linear(torch.zeros(2, 256), weight, **options)


@pytest.mark.parametrize(
    ("experts", "error", "message"),
    [
        ([[0, 3]], ValueError, "experts holds 3; expected 0 to 2, or -1"),
        ([[0, -(2**32)]], ValueError, "experts holds -4294967296"),
        ([[0, 1, 2]], ValueError, r"experts has shape \[1, 3\], but x has shape \[1, 2, 8\]"),
        ([[0.0, 1]], TypeError, "experts has dtype float32; expected int32 or int64"),
    ],
)
def test_bad_experts_are_named(experts, error, message):
    with pytest.raises(error, match=message):
        pt.grouped_linear(torch.zeros(1, 2, 8), torch.zeros(3, 4, 8), torch.tensor(experts))
