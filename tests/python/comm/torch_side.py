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


for options in itertools.product([False, True], [7], [False, True]):
    check_mlp(*options)
check_mlp(True, 1, False)  # a rank with no rows
check_plain_and_gathered()
group.close()
torch.distributed.destroy_process_group()
print("torch side passed")
