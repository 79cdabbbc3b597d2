"""Gradients against float64 autograd of the plain formulas."""

import plait.torch as pt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operator_cases import CUSTOM, NAMES, OTHER_FIELDS, cases, fused
from support import (
    DTYPES,
    VARIANTS,
    as_tuple,
    assert_same_bits,
    double,
)


def gradients(function, arguments, incoming, wanted=None):
    """`incoming` has a gradient for each result, or None where the result goes unused."""
    wanted = wanted or [True] * len(arguments)
    leaves = [
        a if a is None else a.detach().requires_grad_(w)
        for a, w in zip(arguments, wanted, strict=True)
    ]
    pairs = zip(as_tuple(function(*leaves)), incoming, strict=True)
    used = [(result, g.to(result.dtype)) for result, g in pairs if g is not None]
    torch.autograd.backward(*zip(*used, strict=True))
    return [None if leaf is None else leaf.grad for leaf in leaves]


def random_like(results):
    return [None if result is None else torch.randn_like(result) for result in as_tuple(results)]


def assert_gradients_match(ours, plain, arguments, incoming=None):
    incoming = incoming or random_like(ours(*arguments))
    got = gradients(ours, arguments, incoming)
    expected = gradients(plain, double(*arguments), incoming)
    is_fp32 = all(a is None or a.dtype == torch.float32 for a in arguments)
    for argument, a, b in zip(arguments, got, expected, strict=True):
        if argument is not None:
            b = torch.zeros_like(a) if b is None else b
            assert (a.dtype, a.shape) == (argument.dtype, argument.shape)
            # The gradient of `scale` is a few sums, which may cancel where their errors do not.
            of_16_bits = 1e-2 if b.numel() > 3 else 5e-2
            assert (a - b).norm() <= (1e-4 if is_fp32 else of_16_bits) * b.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "variant", [*VARIANTS, CUSTOM, OTHER_FIELDS], ids=[*VARIANTS, "custom", "other"]
)
@pytest.mark.parametrize("name", NAMES)
def test_every_operator_variant_and_type(name, variant, dtype):
    assert_gradients_match(*cases([2, 11], 4, 549, dtype, variant)[name])


@pytest.mark.parametrize("other_dtype", DTYPES[1:])
@pytest.mark.parametrize("name", NAMES)
def test_mixed_types(name, other_dtype):
    assert_gradients_match(*cases([9], 4, 70, torch.float32, "deepseek_v4", other_dtype)[name])


@given(
    st.sampled_from(NAMES),
    st.lists(st.integers(0, 15), max_size=2),
    st.integers(2, 16),
    st.integers(3, 600),
    st.sampled_from(VARIANTS),
)
def test_any_shape(name, lead, n, dim, variant):
    assert_gradients_match(*cases(lead, n, dim, torch.float32, variant)[name])


def test_one_stream():
    assert_gradients_match(*cases([7], 1, 40, torch.float32, "deepseek_v4")["post_pre"])


@pytest.mark.slow
def test_real_width():
    assert_gradients_match(*cases([250], 4, 4096, torch.bfloat16, "deepseek_v4")["post_pre"])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_several_slabs(name):
    torch.set_num_threads(2)  # a slab then has 288 tokens
    assert_gradients_match(*cases([700], 4, 530, torch.float32, "deepseek_v4")[name])


def starved(n):
    """All but three rows have only the first column, so those three's entries in it vanish."""
    logits = torch.randn(3, n, n)
    logits[:, 3:, 1:] = -1e4
    return logits


@pytest.mark.parametrize(("n", "iterations"), [(4, 21), (16, 200), (6, 1000)])
def test_sinkhorn_with_no_eps_on_entries_that_underflow(n, iterations):
    variant = pt.Variant(eps=0, iterations=iterations)
    wide = (torch.rand(200, n, n) * 2 - 1) * 1e4
    (gradient,) = gradients(
        lambda x: pt.sinkhorn(x, variant=variant), [wide], [torch.randn_like(wide)]
    )
    assert gradient.isfinite().all()

    def by_logarithms(logits):
        for _ in range(iterations):
            logits = logits.log_softmax(-1).log_softmax(-2)
        return logits.exp()

    assert_gradients_match(lambda x: pt.sinkhorn(x, variant=variant), by_logarithms, [starved(n)])


@pytest.mark.parametrize("used", range(4))
def test_unused_results(used):
    ours, plain, arguments = cases([5], 4, 40, torch.float32, "deepseek_v4")["post_pre"]
    incoming = [g if i == used else None for i, g in enumerate(random_like(ours(*arguments)))]
    assert_gradients_match(ours, plain, arguments, incoming)


@pytest.mark.parametrize("name", NAMES)
def test_frozen_inputs_and_odd_layouts_change_no_other_gradient(name):
    ours, _, arguments = cases([3, 70], 4, 40, torch.bfloat16, "deepseek_v4")[name]
    incoming = [g[..., :1].expand_as(g) for g in random_like(ours(*arguments))]
    # A static weight's gradient is summed in pieces that follow the layout.
    dense = incoming if "static" in name else [g.contiguous() for g in incoming]
    whole = gradients(ours, arguments, dense)
    for index in range(len(arguments)):
        wanted = [i == index for i in range(len(arguments))]
        alone = gradients(ours, arguments, incoming, wanted)
        assert_same_bits(alone, [g if w else None for g, w in zip(whole, wanted, strict=True)])


@pytest.mark.parametrize("name", NAMES)
def test_the_same_bits_on_any_threads_and_with_or_without_gradients(name):
    ours, _, arguments = cases([450], 4, 700, torch.bfloat16, "deepseek_v4")[name]
    results = ours(*arguments)
    assert_same_bits(ours(*(a.detach().requires_grad_() for a in arguments)), results)
    incoming = random_like(results)
    first = gradients(ours, arguments, incoming)
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        assert_same_bits(gradients(ours, arguments, incoming), first)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("spread", [1, 100, 1e4])
def test_zero_tokens_and_wide_logits_stay_finite(variant, spread):
    y, x, *rest, scale, base, weight = cases([40], 4, 33, torch.bfloat16, variant)["post_pre"][2]
    y[::3] = 0
    x[::3] = 0
    arguments = (y, x, *rest, scale * spread, base * spread, weight)
    found = gradients(fused(variant), arguments, random_like(fused(variant)(*arguments)))
    assert all(gradient is None or gradient.isfinite().all() for gradient in found)


@pytest.mark.parametrize("name", NAMES)
def test_autograd_keeps_nothing_large_but_inputs_and_outputs(name):
    ours, _, arguments = cases([6], 4, 256, torch.bfloat16, "deepseek_v4")[name]
    leaves, kept = [a.detach().requires_grad_() for a in arguments], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        results = as_tuple(ours(*leaves))
    own = {tensor.data_ptr() for tensor in (*leaves, *results)}
    assert kept
    assert sum(t.numel() for t in kept if t.data_ptr() not in own) <= 6 * 25
