"""Each rank, under torchrun: gradients, torch.compile and the modules, against one process."""

import itertools

import plait.torch as pt
import torch
from torch import nn
from torch.testing import assert_close

torch.distributed.init_process_group("gloo")
group = pt.Group.from_torch(timeout=120)
torch.manual_seed(0)


def check_mlp(sequence_parallel, rows, compiled):
    up, down = nn.Linear(10, 21), nn.Linear(21, 10)
    x, incoming = torch.randn(rows, 3, 10, requires_grad=True), torch.randn(rows, 3, 10)
    expected = down(up(x).relu_())
    expected.backward(incoming)

    column = pt.ColumnParallelLinear(up, group, sequence_parallel=sequence_parallel)
    row = pt.RowParallelLinear(down, group, sequence_parallel=sequence_parallel)
    own = group.share(rows) if sequence_parallel else slice(None)

    def mlp(x):
        return row(column(x, rows if sequence_parallel else None).relu_())

    part = x.detach()[own].requires_grad_()
    got = (torch.compile(mlp, fullgraph=True, backend="aot_eager") if compiled else mlp)(part)
    got.backward(incoming[own])
    hidden = group.share(21)
    assert_close((got, part.grad), (expected[own], x.grad[own]))
    assert_close(
        (column.weight.grad, column.bias.grad), (up.weight.grad[hidden], up.bias.grad[hidden])
    )
    assert_close((row.weight.grad, row.bias.grad), (down.weight.grad[:, hidden], down.bias.grad))
    with torch.autocast("cpu"):
        assert mlp(part).dtype == torch.bfloat16


def check_plain_and_gathered():
    """The loss is the sum of the ranks' own."""
    every_x = torch.randn(group.size, 5, 4, requires_grad=True)
    every_b, weights = torch.randn(group.size, 4, 3), torch.randn(group.size, 5, 4)
    total = every_x.sum(0)
    (
        (total @ every_b).sum() + (total * weights).sum() + (total * weights).square().sum()
    ).backward()

    x = every_x.detach()[group.rank].requires_grad_()
    part = pt.reduce_scatter(x, group)
    product, gathered = pt.all_gather_matmul(
        part, every_b[group.rank], group, total_rows=5, return_gathered=True
    )
    again = pt.all_gather(part, group, total_rows=5) * weights[group.rank]
    pt.all_reduce(
        product.sum() + (gathered * weights[group.rank]).sum() + again.square().sum(), group
    ).backward()
    assert_close(x.grad, every_x.grad[group.rank], rtol=1e-4, atol=1e-4)


def check_derivatives(sequence_parallel, dtype):
    """A gradient penalty, and a tangent. In float64 they come from the plain definitions alone."""
    up, down = nn.Linear(6, 9, dtype=dtype), nn.Linear(9, 6, dtype=dtype)
    column = pt.ColumnParallelLinear(up, group, sequence_parallel=sequence_parallel)
    row = pt.RowParallelLinear(down, group, sequence_parallel=sequence_parallel)
    x, tangent = torch.randn(2, 5, 6, dtype=dtype)
    own, hidden = group.share(5) if sequence_parallel else slice(None), group.share(9)

    def whole(x):
        return down(up(x).tanh()).sin()

    def split(x):
        return row(column(x, 5 if sequence_parallel else None).tanh()).sin()

    def penalty(function, x, first, second, of_rows, of_shards):
        leaves = [x.clone().requires_grad_(), first.weight, second.weight, second.bias]
        loss = of_rows(function(leaves[0]).sum()).square()
        of_x, *of_weights, of_bias = (
            each.square().sum() for each in torch.autograd.grad(loss, leaves, create_graph=True)
        )
        return torch.autograd.grad(of_rows(of_x) + of_shards(sum(of_weights)) + of_bias, leaves)

    def total(value):
        return pt.all_reduce(value, group)

    grad_x, grad_up, grad_down, grad_bias = penalty(whole, x, up, down, torch.clone, torch.clone)
    got = penalty(split, x[own], column, row, total if sequence_parallel else torch.clone, total)
    expected = grad_x[own], grad_up[hidden], grad_down[:, hidden], grad_bias
    error = 1e-9 if dtype == torch.float64 else 2e-3
    assert_close(got, expected, rtol=error, atol=error)
    pushed = torch.func.jvp(whole, (x,), (tangent,))[1]
    assert_close(torch.func.jvp(split, (x[own],), (tangent[own],))[1], pushed[own])


def check_float64():
    every = torch.randn(group.size, 5, 3, dtype=torch.float64)
    x, total = every[group.rank], every.sum(0)
    assert torch.equal(pt.all_reduce(x, group, out=x.clone()), total)
    assert torch.equal(pt.all_gather(pt.reduce_scatter(x, group), group, total_rows=5), total)
    assert pt.all_gather(x[:0], group).shape == (0, 3)
    assert torch.equal(pt.all_reduce(x[0, 0], group), total[0, 0])


for options in itertools.product([False, True], [torch.float32, torch.float64]):
    check_derivatives(*options)
check_float64()
for options in itertools.product([False, True], [7], [False, True]):
    check_mlp(*options)
check_mlp(True, 1, False)  # a rank with no rows
check_plain_and_gathered()
group.close()
torch.distributed.destroy_process_group()
print("torch side passed")
