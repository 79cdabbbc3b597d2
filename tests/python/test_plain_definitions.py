"""The plain definitions: that they equal the kernels, and that they run exactly where they must."""

import pickle
from pathlib import Path

import plait.torch as pt
import pytest
import torch
from models import tiny_model, token_ids
from operator_cases import NAMES, cases
from support import DTYPES, VARIANTS, as_tuple, assert_same_bits, double, make_params, run_python
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def case_of(name, variant="deepseek_v4"):
    """A function that takes and returns only tensors, and its arguments."""
    ours, _, arguments = cases([2], 3, 4, torch.float32, variant)[name]

    def function(*tensors):
        given = iter(tensors)
        results = ours(*(None if each is None else next(given) for each in arguments))
        return tuple(result for result in as_tuple(results) if result is not None)

    return function, tuple(each for each in arguments if each is not None)


def loss_of(function):
    return lambda *tensors: sum((3 * result).sin().sum() for result in function(*tensors))


def routes_of(counter):
    return {route for _, route in counter}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_gives_what_its_kernel_does(dtype, variant):
    error = 8 * torch.finfo(dtype).eps + 1e-5
    for ours, plain, arguments in cases([3, 2], 4, 40, dtype, variant, dtype).values():
        with pt.count_routes() as routes:
            got = ours(*arguments)
        assert routes_of(routes) == {"kernel"}
        assert_close(plain(*arguments), got, rtol=error, atol=error)


def test_they_agree_with_the_kernels_at_the_edges():
    x, params = torch.randn(3, 4, 8), make_params(4, 8)
    x[0], x[1] = 0, 1e30
    options = {"variant": pt.Variant(eps=0, rms_eps=0), "norm_weight": torch.ones(8)}
    logits = torch.tensor([[0.0, -500], [0, -300]])
    for function, given in (
        (lambda x: pt.mhc_pre(x, *params, **options), x),
        (lambda logits: pt.sinkhorn(logits, variant="paper"), logits.T),
    ):
        plain = torch.func.vjp(function, given)[0]
        assert_close(plain, function(given), equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_float64_passes_gradcheck(name):
    function, arguments = case_of(name, pt.Variant(iterations=2))
    leaves = [each.requires_grad_() for each in double(*arguments)]
    with pt.count_routes() as routes:
        assert {result.dtype for result in function(*leaves)} == {torch.float64}
    assert routes_of(routes) == {"plain"}
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("variant", ["deepseek_v4", "glm5", "hy4"])
@pytest.mark.parametrize("name", NAMES)
def test_higher_derivatives_follow_a_kernels_first(name, variant):
    function, arguments = case_of(name, variant)

    def derivatives(arguments):
        leaves, found = [each.clone().requires_grad_() for each in arguments], []
        value = loss_of(function)(*leaves)
        for _ in range(3):
            found.append(
                torch.autograd.grad(value, leaves, create_graph=True, materialize_grads=True)
            )
            value = sum(each.sin().sum() for each in found[-1])
        return found

    got, expected = derivatives(arguments), derivatives(double(*arguments))
    for ours, exact in zip(got, expected, strict=True):
        ours, exact = (torch.cat([each.flatten() for each in order]) for order in (ours, exact))
        assert (ours - exact).norm() <= 2e-3 * exact.norm()
    leaves = [each.clone().requires_grad_() for each in arguments]
    assert_same_bits(got[0], torch.autograd.grad(loss_of(function)(*leaves), leaves))


def test_a_second_derivative_through_one_tensor_twice_and_a_checkpoint():
    def second(x):
        x.requires_grad_()
        u = checkpoint(lambda x: pt.mhc_mix(x, x[:, 0].tanh()), x, use_reentrant=False)
        (first,) = torch.autograd.grad(
            pt.static_res(x, x).sin().sum() + u.sin().sum(), x, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), x)[0].float()

    x = torch.randn(3, 3)
    assert_close(second(x.clone()), second(x.double()), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_torch_func_and_forward_mode(name):
    function, arguments = case_of(name)
    loss, tangents = loss_of(function), tuple(map(torch.randn_like, arguments))
    leaves = [each.clone().requires_grad_() for each in arguments]
    gradients = torch.autograd.grad(loss(*leaves), leaves)
    slope = sum(
        (gradient * tangent).sum() for gradient, tangent in zip(gradients, tangents, strict=True)
    )
    with pt.count_routes() as routes:
        got = [
            torch.func.grad(loss, tuple(range(len(arguments))))(*arguments),
            torch.func.jvp(loss, arguments, tangents)[1],
        ]
        with forward_ad.dual_level():
            got.append(
                forward_ad.unpack_dual(
                    loss(*map(forward_ad.make_dual, arguments, tangents))
                ).tangent
            )
    assert routes_of(routes) == {"plain"}
    assert_close(got, [gradients, slope, slope], rtol=1e-4, atol=1e-4)


def test_a_tangent_on_an_incoming_gradient_is_carried():
    x, params = torch.randn(4, 8, requires_grad=True), make_params(4, 8)
    u, tangent = pt.mhc_pre(x, *params)[0], torch.randn(8)
    (expected,) = torch.autograd.grad(u, x, tangent, retain_graph=True)
    with forward_ad.dual_level():
        (got,) = torch.autograd.grad(u, x, forward_ad.make_dual(torch.ones(8), tangent))
        assert_close(forward_ad.unpack_dual(got).tangent, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_stays_on_the_kernels():
    x, params = torch.randn(3, 4, 8), make_params(4, 8)
    with pt.count_routes() as routes:
        got = torch.vmap(lambda x: pt.mhc_pre(x, *params))(x)
    assert set(routes) == {("mhc_pre", "kernel")}
    assert_same_bits(got, pt.mhc_pre(x, *params))


def test_a_stray_float64_weight_is_an_error_and_not_a_slow_call():
    x, (fn, scale, base) = torch.randn(4, 8), make_params(4, 8)
    with pytest.raises(TypeError, match=r"scale has dtype torch\.float64"):
        pt.mhc_pre(x, fn, scale.double(), base)
    with pytest.raises(TypeError, match=r"b has dtype torch\.float32"):
        pt.matmul(x.double(), x.T)


def test_float64_has_out_out_dtype_and_prepared_weights():
    a, b = torch.randn(2, 5, 5, dtype=torch.float64)
    prepared, out = pickle.loads(pickle.dumps(pt.prepare(b))), torch.empty_like(a)
    assert pt.matmul(a, prepared, out=out, out_dtype=torch.float64) is out
    assert torch.equal(out, a @ b)
    assert torch.equal(pt.matmul(a, b, out_dtype=torch.float32), out.float())
    with pytest.raises(ValueError, match=r"out has shape \[1, 5, 5\]; expected \[5, 5\]"):
        pt.matmul(a, b, out=out[None])


def test_routes_are_counted_by_operator():
    x, params = torch.randn(4, 8, requires_grad=True), make_params(4, 8)
    with pt.count_routes() as routes:
        pt.mhc_pre(x, *params)[0].sum().backward()
        pt.mhc_pre(x.detach(), *params)
        pt.mhc_pre(x.double(), *params)
    pt.mhc_pre(x, *params)
    assert routes == {
        ("mhc_pre", "kernel"): 2,
        ("mhc_pre_backward", "kernel"): 1,
        ("mhc_pre", "plain"): 1,
    }


@pytest.mark.slow
def test_they_compile_whole_and_are_still_checked():
    connection = pt.HyperConnection(8, norm=True, variant=pt.Variant(iterations=2))

    def run(x):
        return connection(connection(x, torch.tanh), torch.sin).tensor().sum()

    x = torch.randn(3, 4, 8)
    for function, given in ((run, x.double()), (torch.func.grad(run), x)):
        torch.compiler.reset()
        assert_close(
            torch.compile(function, fullgraph=True, backend="aot_eager")(given), function(given)
        )
    with pytest.raises(Exception, match=r"pre has shape \[3, 1\]"):
        torch.compile(pt.mhc_mix, backend="aot_eager")(x.double(), torch.ones(3, 1))


def test_a_patched_model_has_per_sample_gradients():
    model = tiny_model("deepseek_v4", layers=2)
    layer_input, connection = torch.randn(5, 1, 2, 4, 48), model.model.layers[0].attn_hc
    weights = dict(connection.named_parameters())

    def loss(weights, x):
        return sum(each.sin().sum() for each in torch.func.functional_call(connection, weights, x))

    per_sample = torch.vmap(torch.func.grad(loss), (None, 0))
    expected, logits = per_sample(weights, layer_input), model(token_ids()).logits
    pt.patch(model)
    with pt.count_routes() as routes:
        assert_close(per_sample(weights, layer_input), expected, rtol=1e-4, atol=1e-4)
    assert routes == {("mhc_pre", "plain"): 1}
    assert_close(model(token_ids()).logits, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.host_only
@pytest.mark.slow
def test_another_device():
    assert "ran on npu" in run_python((Path(__file__).parent / "other_device.py").read_text())
