"""Each rank, under torchrun: what NCCL is asked to do between hosts, with Gloo in its place."""

import copy
import itertools

import plait.torch as pt
import pytest
import torch
from plait.torch._operators.between_hosts import KERNELS
from plait.torch._operators.frontend import OPERATORS

torch.distributed.init_process_group("gloo")
group = pt.Group.from_torch(timeout=120)
torch.manual_seed(group.rank)


def compare(name, *arguments):
    results = [
        copy.deepcopy(kernel(*arguments))  # both may write to one `out`
        for kernel in (KERNELS[name], OPERATORS[name].kernel)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


for rows, tile_rows, dtype in itertools.product([0, 2, 11], [0, 5], [torch.float, torch.bfloat16]):
    place = group._number, (tile_rows, 0, 0)
    a, b, bias = torch.randn(rows, 2, 40).to(dtype), torch.randn(40, 9).to(dtype), torch.arange(9.0)
    own = a[group.share(rows)]
    compare("all_reduce", a, *place, None)
    compare("all_reduce", a.mT[:, ::3], *place, torch.empty_like(a).mT[:, ::3])
    compare("reduce_scatter", a[..., 0], *place, None)
    compare("all_gather", a[:1, 0].expand(3, 40) if rows else a.mT, *place, -1, None)
    compare("reduce_scatter", a, *place, None)
    compare("all_gather", a, *place, -1, None)
    compare("all_gather", own, *place, rows, None)
    compare("matmul_all_reduce", a, b, bias, *place, 0, 0, None)
    compare("matmul_reduce_scatter", a, b, None, *place, 1, 0, None)
    compare("all_gather_matmul", own, b, bias, *place, 0, rows, True, None)

x = torch.ones(4)
assert KERNELS["all_reduce"](x, *place, x) is x
assert x.tolist() == [3] * 4
with pytest.raises(ValueError, match=r"the ranks disagree.*rank 1 calls all_reduce.*\[1\]"):
    KERNELS["all_reduce"](torch.ones(group.rank), *place, None)
group.close()
torch.distributed.destroy_process_group()
print("same bits")
