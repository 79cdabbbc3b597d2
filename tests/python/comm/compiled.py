"""Each rank, under torchrun: the collectives under torch.compile, and in torch's checkpoints."""

import io
import sys

import plait.torch as pt
import pytest
import torch
import transformers
from torch import nn
from torch.distributed import checkpoint as distributed_checkpoint
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

torch.distributed.init_process_group("gloo")
group = pt.Group.from_torch(timeout=120)
torch.manual_seed(0)


def check_that_unused_results_are_still_exchanged():
    def call(x):
        wide, tall = x.new_empty(1, 2), x.new_empty(4, 2)
        results = [
            pt.all_reduce(x, group),
            pt.all_reduce(x, group, out=x * 2),
            pt.reduce_scatter(x, group, out=wide),
            pt.all_gather(x, group, out=tall),
            pt.matmul_all_reduce(x.half(), x.half(), group, out=x * 3),
            pt.matmul_reduce_scatter(x, x, group, out=wide.clone()),
            *pt.all_gather_matmul(x, x, group, out=tall.clone(), return_gathered=True),
        ]
        return results if group.rank == 0 else [x + 1]

    x = torch.ones(2, 2)
    assert_close(torch.compile(call, fullgraph=True)(x), call(x))
    assert pt.all_reduce(x * 100, group).tolist() == [[200, 200]] * 2


def check_a_failure_on_one_rank():
    x = torch.ones(2, 2)
    # A call, its good and bad arguments, and whether the bad one can be traced.
    cases = [
        (lambda a: pt.all_reduce(a, group), x, x.long(), True),
        (lambda b: pt.matmul_all_reduce(x, b, group), x, torch.ones(3, 2), True),
        (lambda b: pt.all_gather_matmul(x, b, group), x, x.half(), True),
        (lambda bias: pt.matmul_reduce_scatter(x, x, group, bias=bias), x[0], torch.ones(3), True),
        (lambda b: pt.matmul_all_reduce(x, b, group, out=x * 2), x, torch.ones(3, 2), True),
        (lambda out: pt.all_reduce(x, group, out=out), x * 2, torch.ones(3, 2), True),
        (lambda out: pt.all_gather(x, group, out=out), x.repeat(2, 1), x.repeat(2, 1).half(), True),
        (pt.RowParallelLinear(nn.Linear(2, 2), group), torch.ones(1), None, False),
    ]
    for function, good, bad, fullgraph in cases:
        torch.compiler.reset()
        call = torch.compile(function, backend="aot_eager", fullgraph=fullgraph)
        with pytest.raises((TypeError, ValueError), match=["failed on rank 1", None][group.rank]):
            call([good, bad][group.rank])
        assert pt.all_reduce(x * 10, group).tolist() == [[20, 20]] * 2


def mlp(sequence_parallel=False):
    options = {"group": group, "sequence_parallel": sequence_parallel}
    up = pt.ColumnParallelLinear(nn.Linear(8, 15), **options)
    return nn.Sequential(
        up, nn.Tanh(), pt.RowParallelLinear(nn.Linear(15, 8), **options), nn.Tanh()
    )


def check_training_in_a_checkpoint(sequence_parallel):
    model, x = mlp(sequence_parallel), torch.randn(4, 8, requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_close(
        *(torch.autograd.grad(f(x).sum(), [x, *model.parameters()]) for f in (compiled, model))
    )


def check_saving(folder):
    model, file, x = mlp(), io.BytesIO(), torch.ones(1, 8)
    torch.save(model.state_dict(), file)
    for state in (torch.load(io.BytesIO(file.getvalue())), model.state_dict()):
        for assign in (False, True):
            twin = mlp()
            twin.load_state_dict(state, assign=assign)
            assert type(twin[0].weight) is nn.Parameter
            assert torch.equal(twin(x), model(x))

    own = {"checkpoint_id": f"{folder}/{group.rank}", "no_dist": True}
    distributed_checkpoint.save(model.state_dict(), **own)
    twin = mlp()
    distributed_checkpoint.load(twin.state_dict(), **own)
    assert torch.equal(twin(x), model(x))

    refusal = "would take one rank's share of a parallel layer's weight for the whole"
    whole = transformers.GPT2Model(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=4)
    )
    whole.extra = model
    with pytest.raises(RuntimeError, match=refusal):
        whole.save_pretrained(folder)


check_that_unused_results_are_still_exchanged()
check_a_failure_on_one_rank()
check_training_in_a_checkpoint(False)
check_training_in_a_checkpoint(True)
check_saving(sys.argv[1])
group.close()
torch.distributed.destroy_process_group()
print("compiled side passed")
