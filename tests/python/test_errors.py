"""Bad input is refused with its name and value, and the output is left alone."""

import re

import numpy as np
import plait
import plait.torch as pt
import pytest
import torch
from support import make_inputs, make_params, to_numpy

NAMES = ("y", "x", "post", "comb", "fn", "scale", "base")
Z = torch.zeros


def good():
    tensors = (*make_inputs([3], 4, 8, torch.float32), *make_params(4, 8))
    return dict(zip(NAMES, tensors, strict=True), out=torch.full((3, 4, 8), 7.0))


BAD = [
    ({"x": Z(8)}, ValueError, "x has shape [8]"),
    ({"x": Z(3, 17, 8)}, ValueError, "x has shape [3, 17, 8]"),
    ({"x": Z(3, 0, 8)}, ValueError, "x has shape [3, 0, 8]"),
    ({"x": Z([1] * 17)}, ValueError, "x has 17 dimensions"),
    ({"x": Z(3, 4, 8).double()}, TypeError, "float64"),
    ({"x": [1.0]}, TypeError, "x is of type list"),
    ({"y": Z(3, 9)}, ValueError, "y has shape [3, 9]; expected [3, 8]"),
    ({"y": None}, TypeError, "y is None"),
    ({"y": Z(3, 8).int()}, TypeError, "y has dtype"),
    ({"post": Z(3, 4, 1)}, ValueError, "post has shape [3, 4, 1]"),
    ({"comb": Z(4, 4)}, ValueError, "comb has shape [4, 4]"),
    ({"fn": Z(32, 24)}, ValueError, "fn has shape [32, 24]; expected [24, 32]"),
    ({"fn": None}, (ValueError, TypeError), "fn is"),
    ({"scale": Z(2)}, ValueError, "scale has shape [2]"),
    ({"base": Z(23)}, ValueError, "base has shape [23]"),
    ({"norm_weight": Z(32)}, ValueError, "norm_weight has shape [32]"),
    ({"norm_weight": Z(8), "norm_eps": -1}, ValueError, "norm_eps is -1"),
    ({"norm_eps": 0.5}, ValueError, "norm_eps is 0.5"),
    ({"norm_eps": "small"}, TypeError, "norm_eps is 'small'"),
    ({"variant": "hy4"}, ValueError, "expected [8, 32]"),
    ({"variant": "v5"}, ValueError, "variant is 'v5'"),
    ({"variant": 4}, TypeError, "variant is 4"),
    ({"variant": pt.Variant(iterations=0)}, ValueError, "iterations is 0"),
    ({"variant": pt.Variant(iterations=10**9)}, ValueError, "iterations is 1000000000"),
    ({"variant": pt.Variant(eps=float("nan"))}, ValueError, "eps is nan"),
    ({"out": torch.full((3, 4, 9), 7.0)}, ValueError, "out has shape [3, 4, 9]"),
    ({"out": torch.full((3, 4, 8), 7.0).half()}, TypeError, "out has dtype fp16; expected fp32"),
    ({"out": torch.full((8,), 7.0).expand(3, 4, 8)}, ValueError, "elements overlap each other"),
]


@pytest.mark.parametrize("route", ["numpy", "torch", "dispatcher"])
@pytest.mark.parametrize(("changes", "error", "words"), BAD, ids=[case[2] for case in BAD])
def test_post_pre(route, changes, error, words):
    assert_refused(route, "mhc_post_pre", good() | changes, error, words)


def assert_refused(route, name, arguments, error, words):
    function = getattr(plait if route == "numpy" else pt, name)
    if route == "numpy":
        arguments = {k: to_numpy(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
    if route == "dispatcher":
        function = through_dispatcher(function)
    with pytest.raises(error, match=re.escape(words)):
        function(**arguments)
    assert (arguments["out"] == 7).all()


def through_dispatcher(function):
    def call(**arguments):
        with torch.device("cpu"):  # any mode will do
            return function(**arguments)

    return call


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pt.static_pre(Z(6, 2), Z(4)), "multiple of h's 4 streams"),
        (lambda: pt.static_pre(Z(6, 2), Z(0)), "h has shape [0]"),
        (lambda: pt.static_post(Z(()), Z(2)), "y has shape []"),
        (lambda: pt.static_res(Z(6, 2), Z(2, 3)), "h has shape [2, 3]"),
        (lambda: pt.static_post(Z(1).expand(2**40, 1), Z(1).expand(2**40)), "overflows"),
        (lambda: pt.mhc_mix(Z(1).expand(2**30, 4, 2**30), Z(4)), "overflows"),
        (lambda: pt.mhc_mix(Z(2, 4, 8), Z(4)), "pre has shape [4]"),
        (lambda: pt.mhc_mix(Z(4, 8), Z(4, device="meta")), "meta"),
        (lambda: pt.mhc_mix(Z(4, 8, device="meta"), Z(4)), "pre is on device cpu"),
        (lambda: pt.mhc_mix(Z(4, 8), Z(4).to_sparse()), "pre has layout torch.sparse_coo"),
        (lambda: pt.mhc_pre(Z(4, 0), Z(24, 0), Z(3), Z(24)), "x has shape [4, 0]"),
        (lambda: pt.mhc_head(Z(4, 8), *make_params(4, 8)), "this is a head"),
        (lambda: pt.mhc_head(Z(4, 8), None, None, None), "fn is missing"),
        (lambda: pt.mhc_head(Z(4, 8), Z(4, 32), Z(1), Z(4), variant="glm5"), "takes none"),
        (lambda: pt.sinkhorn(Z(3, 4)), "logits has shape [3, 4]"),
        (lambda: pt.sinkhorn(Z(4, 4), variant="hy4"), "no Sinkhorn step"),
        (lambda: pt.prepare(Z(3)), "w has shape [3]"),
        (lambda: plait.mhc_mix(Z(4, 8, requires_grad=True), Z(4)), "x requires a gradient"),
        (lambda: plait.Variant(comb="doubly"), "comb is 'doubly'"),
        (lambda: plait.set_num_threads(-2), "is -2"),
    ],
)
def test_value_errors(call, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        call()


@pytest.mark.parametrize("route", ["numpy", "torch", "dispatcher"])
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"a": Z(())}, ValueError, "a has shape []"),
        ({"b": Z(4, 5)}, ValueError, "b has shape [4, 5]; expected [3, N], as a has shape [2, 3]"),
        ({"b": Z(1, 4, 5)}, ValueError, "b has shape [1, 4, 5]"),
        ({"b": Z(3, 5).half()}, TypeError, "b has dtype fp16; expected a's, which is fp32"),
        ({"b": None}, TypeError, "b is None"),
        ({"b": Z(1).expand(3, 2**31)}, ValueError, "the limit of M, N and K"),
        ({"bias": Z(2)}, ValueError, "bias has shape [2]; expected [5]"),
        ({"bias": Z(5).half()}, TypeError, "bias has dtype fp16"),
        ({"out": torch.full((5, 2), 7.0)}, ValueError, "out has shape [5, 2]; expected [2, 5]"),
        ({"out": torch.full((2, 5), 7.0).half()}, TypeError, "out has dtype fp16"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is 'int8'"),
        ({"split_k": 0}, ValueError, "split_k is 0"),
        ({"split_k": 1.5}, TypeError, "split_k is 1.5"),
    ],
)
def test_matmul(route, changes, error, words):
    arguments = {"a": Z(2, 3), "b": Z(3, 5), "out": torch.full((2, 5), 7.0)} | changes
    assert_refused(route, "matmul", arguments, error, words)


def test_matmul_refuses_an_out_that_is_an_input_or_of_another_type():
    square = Z(3, 3).half()
    with pytest.raises(ValueError, match=r"out .* overlaps a"):
        pt.matmul(square, square.clone(), out=square)
    with pytest.raises(TypeError, match="out has dtype fp16, but out_dtype is fp32"):
        pt.matmul(square, square, out_dtype=torch.float32, out=square.clone())


def test_overlap_is_refused_unless_out_is_exactly_x():
    y, _, post, comb = make_inputs([3], 4, 8, torch.float32)
    memory = torch.randn(4, 4, 8)
    before = memory.clone()
    with pytest.raises(ValueError, match=r"out .* overlaps x .* exactly the same"):
        pt.mhc_post(y, memory[:3], post, comb, out=memory[1:])
    with pytest.raises(ValueError, match=r"out .* overlaps y"):
        pt.mhc_post(memory[:3, 0], memory[:3], post, comb, out=memory[:3])
    with pytest.raises(ValueError, match=r"out .* overlaps x"):
        pt.static_pre(memory, torch.ones(4), out=memory[:1])
    assert torch.equal(memory, before)


def test_views_that_interleave_do_not_overlap():
    y, x, post, comb = make_inputs([3], 4, 8)
    halves = torch.cat([x, x], dim=-1)
    pt.mhc_post(y, halves[..., :8], post, comb, out=halves[..., 8:])
    assert torch.equal(halves[..., 8:], pt.mhc_post(y, x, post, comb))


def test_numpy_arrays_that_cannot_be_used():
    x, h = np.ones((4, 2), np.float32), np.eye(4, dtype=np.float32)
    with pytest.raises(TypeError, match="x has dtype >f4"):
        plait.static_res(x.astype(">f4"), h)
    with pytest.raises(TypeError, match=r"x has dtype \|V2"):
        plait.static_res(x.view("V2"), h)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="out cannot be written: it is read-only"):
        plait.static_res(x, h, out=x)


@pytest.mark.parametrize("place", [{"dtype": torch.float64}, {"device": "meta"}], ids=str)
@pytest.mark.parametrize(
    ("changes", "error", "words"), BAD[:-3], ids=[case[2] for case in BAD[:-3]]
)
def test_a_call_without_a_kernel_is_refused_in_the_same_words(place, changes, error, words):
    if words == "float64":
        changes, words = {"post": Z(3, 4).long()}, "post has dtype int64"
    arguments = {
        name: value.to(**place if value.is_floating_point() else {"device": place.get("device")})
        if torch.is_tensor(value)
        else value
        for name, value in (good() | changes).items()
    }
    with pytest.raises(error, match=re.escape(words)):
        pt.mhc_post_pre(**arguments)
