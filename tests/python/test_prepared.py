"""Prepared weights in panels work on every route, and no tensor is ever taken for them."""

import os

import plait
import plait.torch as pt
import pytest
import torch
from support import assert_same_bits
from torch.testing import assert_close

# A matrix of this shape is packed into panels, whichever way round a product reads it.
SHAPE = (320, 320)
PRODUCTS = ["matmul", "linear", "matmul_all_reduce", "matmul_reduce_scatter"]
PRODUCTS += ["linear_all_reduce", "linear_reduce_scatter", "all_gather_matmul"]


@pytest.fixture(params=PRODUCTS)
def product(request):
    function = getattr(pt, request.param)
    with pt.Group.from_name(f"prepared-{os.getpid()}", 0, 1) as group:
        rest = [group] * (request.param not in ("matmul", "linear"))
        yield lambda x, weights, **options: function(x, weights, *rest, **options)


def test_every_route_gives_what_the_matrix_does(product):
    x, matrix, bias = torch.randn(3, 320), torch.randn(SHAPE), torch.randn(320)

    def outcome(weights):
        learning = [each.clone().requires_grad_() for each in (x, bias)]
        result = product(learning[0], weights, bias=learning[1])
        with pt.count_routes() as routes:
            written = product(x, weights, out=torch.empty(3, 320))
        exact = product(x, weights), written, *torch.autograd.grad(result.square().sum(), learning)
        return exact, routes, torch.func.jvp(lambda x: product(x, weights), (x,), (x,))

    prepared = pt.prepare(matrix)
    assert prepared._is_in_panels
    got, expected = outcome(prepared), outcome(matrix)
    assert_same_bits(got[0], expected[0])
    assert got[1] == expected[1]
    assert_close(got[2], expected[2], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_they_compile_whole(product, dynamic):
    x, matrix = torch.randn(3, 320, requires_grad=True), torch.randn(SHAPE)
    torch.compiler.reset()
    compiled = torch.compile(product, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    got, expected = compiled(x, pt.prepare(matrix)), product(x, matrix)
    assert_same_bits(got, expected)
    assert_same_bits(*(torch.autograd.grad(each.square().sum(), x) for each in (got, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_they_export(strict):
    x, matrix = torch.randn(3, 320), torch.randn(SHAPE)
    prepared = pt.prepare(matrix)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return pt.linear(pt.matmul(x, prepared), prepared)

    exported = torch.export.export(Layer(), (x,), strict=strict).module()
    assert_same_bits(exported(x), pt.linear(pt.matmul(x, matrix), matrix))


def test_autocast_and_second_derivatives_see_the_matrix():
    x, matrix = torch.randn(3, 320, requires_grad=True), torch.randn(SHAPE)

    def outcome(weights):
        (first,) = torch.autograd.grad(pt.linear(x, weights).square().sum(), x, create_graph=True)
        with torch.autocast("cpu"):
            return pt.matmul(x.bfloat16(), weights), torch.autograd.grad(first.sum(), x)

    assert_close(outcome(pt.prepare(matrix)), outcome(matrix), atol=1e-2, rtol=1e-4)


def test_a_tensor_with_the_shape_of_panels_is_only_a_tensor():
    a, batch = torch.randn(3, 300), torch.randn(2, 300, 32)
    for result in (
        pt.matmul(a, batch),
        torch.ops.plait.matmul(a, batch, None, 0, 0),
        torch.from_numpy(plait.matmul(a, batch)),
    ):
        assert_close(result, a @ batch, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match=r"weight has shape \[2, 300, 32\]"):
        torch.ops.plait.linear(torch.randn(3, 64), batch, None, None, [0] * 4, 0)
    with pytest.raises(ValueError, match=r"b has shape \[300, 32\]; expected the panels"):
        torch.ops.plait.matmul_on_panels(a, batch[0], None, 0, 0)


def test_an_error_names_the_shape_of_the_matrix(product):
    with pytest.raises(ValueError, match=r"has shape \[320, 320\]"):
        product(torch.ones(3, 7), pt.prepare(torch.ones(SHAPE)))
