"""The operators as citizens of torch."""

import contextlib
import copy
import os
import pickle

import plait
import plait.torch as pt
import pytest
import torch
from plait._frontend import SCHEMAS
from plait._variant import fields_of
from support import as_tuple, assert_same_bits, make_inputs, make_params


def schema_arguments(name, variant):
    y, x, post, comb = inputs = make_inputs([2, 3], 4, 24, torch.float32, variant)
    params = (*make_params(4, 24, variant), list(fields_of(variant)))
    head = [None] * 3 if variant == "glm5" else make_params(4, 24, head=True)
    norm = (torch.randn(24), 1e-3)
    return {
        "static_pre": (x, torch.randn(2)),
        "static_post": (y, torch.randn(3)),
        "static_res": (x, torch.randn(2, 2)),
        "mhc_weights": (x, *params),
        "mhc_mix": (x, post),
        "mhc_pre": (x, *params, *norm),
        "mhc_post": inputs,
        "mhc_post_pre": (*inputs, *params, *norm),
        "mhc_head": (x, *head, params[-1], *norm),
        "matmul": (x, torch.randn(5, 24).T, torch.randn(5), 1, 2),
        "rms_norm": (x, *norm),
        "sinkhorn": (comb, params[-1]),
    }[name]


WITH_OUT = ["static_pre", "static_post", "static_res", "mhc_post", "mhc_post_pre", "matmul"]
WITH_OUT += ["rms_norm"]
NAMES = [*WITH_OUT, "mhc_weights", "mhc_mix", "mhc_pre", "mhc_head", "sinkhorn"]
CASES = [(name, "deepseek_v4") for name in NAMES] + [("mhc_post_pre", "hy4"), ("mhc_head", "glm5")]


@pytest.mark.parametrize(("name", "variant"), CASES)
@pytest.mark.slow
def test_opcheck(name, variant):
    operator, arguments = getattr(torch.ops.plait, name).default, schema_arguments(name, variant)
    torch.library.opcheck(operator, arguments)
    if name in WITH_OUT:
        out = torch.empty_like(as_tuple(operator(*arguments))[0])
        torch.library.opcheck(getattr(torch.ops.plait, f"{name}_out").default, (*arguments, out))
    learning = [a.clone().requires_grad_() if torch.is_tensor(a) else a for a in arguments]
    torch.library.opcheck(operator, learning)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_every_operator_compiles_whole_with_the_same_bits(dynamic):
    params, hy4, head = make_params(4, 24), make_params(4, 24, "hy4"), make_params(4, 24, head=True)
    prepared, weight, h = pt.prepare(params[0]), torch.randn(24), torch.randn(2, 2)
    square = pt.prepare(torch.randn(24, 24))

    def chain(y, x, post, comb):
        variant = pt.Variant(iterations=3, post_gain=1.5)
        x, u, post, comb = pt.mhc_post_pre(
            y, x, post, comb, prepared, *params[1:], variant=variant, norm_weight=weight
        )
        pt.mhc_post(u, x, post, pt.sinkhorn(comb, variant="paper"), out=x)
        u, post, none = pt.mhc_pre(x, *hy4, variant="hy4", norm_weight=weight, norm_eps=0.1)
        _, u, post, comb = pt.mhc_post_pre(u, x, post, none, *params, out=x)
        u = pt.mhc_mix(x, pt.mhc_weights(x, *params)[0])
        u = pt.static_pre(pt.static_res(pt.static_post(u, h[0]), h), h[1])
        u = pt.matmul(u.float(), square, weight, out_dtype=torch.float32, split_k=2)
        return u, pt.mhc_head(x, *head), post, comb

    torch.compiler.reset()
    compiled = torch.compile(chain, fullgraph=True, dynamic=dynamic)
    for tokens in (3, 5):
        inputs = make_inputs([tokens], 4, 24)
        assert_same_bits(compiled(*inputs), chain(*inputs))


def test_options_hold_on_every_route():
    x, params = torch.randn(3, 4, 24), make_params(4, 24)
    options = {"variant": pt.Variant(post_gain=0.5), "norm_weight": torch.randn(24), "norm_eps": 1}
    direct = pt.mhc_pre(x, *params, **options)
    assert direct[1].max() < 0.5
    with torch.inference_mode():
        assert_same_bits(pt.mhc_pre(x, *params, **options), direct)
    with torch.autocast("cpu"):
        assert_same_bits(pt.mhc_pre(x, *params, **options), direct)
    with torch.profiler.profile() as profile:
        assert_same_bits(pt.mhc_pre(x, *params, **options), direct)
    assert "plait::mhc_pre" in {event.name for event in profile.events()}
    assert_same_bits(pt.mhc_pre(x.requires_grad_(), *params, **options), direct)


def test_meta_tensors_give_shapes():
    arguments = [t.to("meta") for t in (*make_inputs([5], 4, 24), *make_params(4, 24))]
    shapes = [tuple(result.shape) for result in pt.mhc_post_pre(*arguments)]
    assert shapes == [(5, 4, 24), (5, 24), (5, 4), (5, 4, 4)]


def test_results_are_ordinary_tensors():
    u = pt.mhc_mix(torch.ones(4, 8), torch.ones(4))
    assert u.resize_(100)[:8].tolist() == [4] * 8


def test_out_is_refused_while_gradients_are_recorded():
    y, x, post, comb = make_inputs([3], 4, 24)
    with pytest.raises(ValueError, match=r"out= cannot be used .* y requires"):
        pt.mhc_post(y.requires_grad_(), x, post, comb, out=x)
    with torch.no_grad():
        assert pt.mhc_post(y, x, post, comb, out=x) is x


def test_autograd_notices_a_write_to_out():
    x, factor = torch.randn(4, 8), torch.randn(8, requires_grad=True)
    product = (x * factor).sum()
    pt.static_res(x, torch.randn(4, 4), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def calls_with_out(group):
    """Every operator that takes `out`, with arguments for a result of shape [2, 2]."""
    m, v = torch.ones(2, 2), torch.ones(2)
    post, params = (v, m, v, m), make_params(2, 2)
    return {
        "static_pre": (m, v[:1]),
        "static_post": (m, v[:1]),
        "static_res": (m, m),
        "mhc_post": post,
        "mhc_post_pre": (*post, *params),
        "mhc_delayed_post_pre": (v, m, v, v, m, *params),
        "stream_norm": (m, m),
        "rms_norm": (m,),
        "activation": (m, "exp"),
        "matmul": (m, m),
        "linear": (m, m),
        "grouped_linear": (m, m[None], torch.zeros(2, dtype=torch.int64)),
        "attention": (m[None, None],) * 3,
        **dict.fromkeys(("all_reduce", "reduce_scatter", "all_gather"), (m, group)),
        **dict.fromkeys(("matmul_all_reduce", "matmul_reduce_scatter"), (m, m, group)),
        **dict.fromkeys(("linear_all_reduce", "linear_reduce_scatter"), (m, m, group)),
        "all_gather_matmul": (m, m, group),
    }


@pytest.mark.parametrize("route", ["direct", "dispatcher", "plain", "numpy"])
def test_an_inference_tensor_is_written_only_in_inference_mode(route):
    package = plait if route == "numpy" else pt
    dtype = torch.float64 if route == "plain" else torch.float32
    watching = pt.count_routes() if route == "dispatcher" else contextlib.nullcontext()
    with pt.Group.from_name(f"inference-{os.getpid()}", 0, 1) as group, watching:
        calls = calls_with_out(group)
        assert set(calls) == {schema.name for schema in SCHEMAS if schema.takes_out}
        for name, given in calls.items():
            arguments = [
                each.to(dtype) if getattr(each, "dtype", None) == torch.float32 else each
                for each in given
            ]
            with torch.inference_mode():
                out = torch.zeros((1, 1, 2, 2) if name == "attention" else (2, 2), dtype=dtype)
            with pytest.raises(RuntimeError, match="out is an inference tensor"):
                getattr(package, name)(*arguments, out=out)
            assert not out.any()
            with torch.inference_mode():
                getattr(package, name)(*arguments, out=out)
            assert out.all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul", "all_reduce"])
def test_a_traced_graph_does_not_write_an_inference_tensor(name):
    with torch.inference_mode():
        out = torch.zeros(2, 2)
    with pt.Group.from_name(f"traced-{os.getpid()}", 0, 1) as group:
        arguments, function = calls_with_out(group)[name], getattr(pt, name)
        torch.compiler.reset()
        compiled = torch.compile(lambda: function(*arguments, out=out), backend="eager")
        with pytest.raises(RuntimeError, match="out is an inference tensor"):
            compiled()
    assert not out.any()


@pytest.mark.parametrize("package", [plait, pt])
def test_operators_are_documented_and_pickled_by_name(package):
    for schema in SCHEMAS:
        function = getattr(package, schema.name)
        assert (function.__name__, bool(function.__doc__)) == (schema.name, True)
        assert pickle.loads(pickle.dumps(function)) is function
        assert copy.deepcopy(function) == function
        as_in_0_2 = f"c{package.__name__}._operators\n{schema.name}\n."
        assert pickle.loads(as_in_0_2.encode()) is function
