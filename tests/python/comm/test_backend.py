"""`init_process_group("plait")`, against the same job on Gloo."""

import os
import time

import plait.torch as pt
import pytest
import torch
import torch.distributed as dist
import transformers
from launching import torch_ranks
from models import tiny_llama, token_ids
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.testing import assert_close

pytestmark = pytest.mark.slow


def compare_with_gloo(size, job):
    for ours, theirs in torch_ranks(size, job, "plait", "gloo"):
        assert_close(ours, theirs)


def values(rank, *shape, dtype=torch.float32):
    """Whole numbers, whose sums are exact."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-9, 9, shape, generator=generator).to(dtype)


def every_collective(rank, dtype, is_async):
    size, results = dist.get_world_size(), []

    def new(*shape):
        results.append(values(rank + 10 * len(results), *shape, dtype=dtype))
        return results[-1]

    def each(*shape):
        return [new(*shape) for _ in range(size)]

    def at_root(make):
        return make(3) if rank == 1 else None

    whole = new(size, 5)
    calls = [
        (dist.all_reduce, new(3, 5)),
        (dist.all_reduce, new(40_000)),
        (dist.all_reduce, new()),
        (dist.all_reduce, new(0)),
        (dist.all_reduce, new(5), dist.ReduceOp.MAX),
        (dist.broadcast, new(4), 1),
        (dist.all_gather, each(2, 3), new(2, 3)),
        (dist.all_gather_into_tensor, new(2 * size, 3), new(2, 3)),
        (dist.all_gather_into_tensor, whole.view(-1), whole[rank]),
        (dist.reduce_scatter, new(4), each(4)),
        (dist.reduce_scatter_tensor, new(2, 3), new(2 * size, 3)),
        (dist.all_to_all_single, new(size, 2), new(size, 2)),
        (dist.barrier,),
    ]
    works = [call(*arguments, async_op=is_async) for call, *arguments in calls]
    for work in reversed(works) if is_async else ():
        work.wait()
    dist.gather(values(rank, 3, dtype=dtype), at_root(each), 1)
    dist.scatter(new(3), at_root(each), 1)
    total = values(rank, 3, dtype=dtype)
    dist.reduce(total, 1)
    return [*results, total * (rank == 1)]


def test_every_collective():
    def job(rank):
        results = [
            every_collective(rank, dtype, is_async)
            for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64)
            for is_async in (False, True)
        ]
        objects, x = [None] * 3, values(rank, 6, 2)
        dist.all_gather_object(objects, rank)
        (dist.send, dist.recv, lambda *_: 0)[rank](x, 1 - rank)
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(x, group=pair)
        world = dist.group.WORLD
        waited = [
            functional.all_reduce(x, "sum", world),
            functional.all_gather_tensor(x, 1, world),
            functional.reduce_scatter_tensor(x, "sum", 0, world),
            *functional.all_reduce_coalesced([x, x[0]], "sum", world),
        ]
        future = dist.all_reduce(x.clone(), async_op=True).get_future()
        return results, objects, x, [each + 0 for each in waited], future.wait()

    compare_with_gloo(3, job)


def test_sums_are_plaits_own():
    def job(rank):
        x = torch.randn(8, 300, generator=torch.Generator().manual_seed(rank)).bfloat16()
        expected = pt.all_reduce(x, pt.Group.from_torch(init_device_mesh("cpu", (4,))))
        total, mean = x.T.clone(), x.clone()
        dist.all_reduce(total)
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        assert torch.equal(total, expected.T)
        assert torch.equal(mean, expected / 4)
        return dist.get_backend()

    assert torch_ranks(4, job, "plait") == [["plait"]] * 4


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older torches split only groups of GPUs")
def test_a_group_that_is_split():
    def job(rank):
        x = torch.tensor([rank + 1.0])
        dist.all_reduce(x, group=dist.split_group(split_ranks=[[0, 2], [1]]))
        return x.item()

    assert torch_ranks(3, job, "plait") == [[4], [2], [4]]


def test_work_goes_on_though_nobody_waits_for_it():
    def job(rank):
        x, signal = torch.ones(2), torch.zeros(1)
        work = dist.all_reduce(x, async_op=True)
        if rank == 0:
            dist.recv(signal, 1)
        else:
            work.wait()
            dist.send(signal, 0)
        work.wait()
        polled = dist.all_reduce(x, async_op=True)
        while not polled.is_completed():
            time.sleep(1e-3)
        return x

    compare_with_gloo(2, job)


def train(model, rank):
    optimiser = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for step in range(3):
        optimiser.zero_grad()
        model(values(rank + step, 4, 8) / 9).square().mean().backward()
        optimiser.step()
    return model(torch.ones(2, 8)).detach() + 0


def mlp():
    return nn.Sequential(nn.Linear(8, 14), nn.Tanh(), nn.Linear(14, 5))


def test_training_in_parallel():
    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        replicated = nn.parallel.DistributedDataParallel(mlp(), find_unused_parameters=True)
        sharded = fully_shard(mlp(), mesh=init_device_mesh("cpu", (4,)))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        both = fully_shard(
            parallel.parallelize_module(mlp(), mesh["tensor"], plan), mesh=mesh["data"]
        )
        return train(replicated, rank), train(sharded, rank), train(both, rank // 2)

    compare_with_gloo(4, job)


def test_a_hook_that_waits_inside_its_callbacks():
    def job(rank):
        model = nn.parallel.DistributedDataParallel(mlp())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(model, rank)

    compare_with_gloo(2, job)


def test_transformers_own_plan(tmp_path):
    whole = tiny_llama("Llama")
    whole.save_pretrained(tmp_path)

    def job(rank):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, tp_plan="auto")
        weight = model.model.layers[0].mlp.down_proj.weight
        assert getattr(weight, "to_local", weight.detach)().shape == (64, 44)
        with torch.no_grad():
            logits = model(token_ids()).logits
            assert_close(logits, whole(token_ids()).logits)
        return logits

    compare_with_gloo(2, job)


def test_ranks_that_disagree_can_go_on():
    def job(rank):
        x = torch.ones(2 + rank)
        calls = [
            lambda: dist.all_reduce(x),
            lambda: dist.all_reduce(x.long()),
            lambda: dist.all_reduce(torch.ones(2).to((torch.float32, torch.int32)[rank])),
            lambda: dist.broadcast(torch.ones(2), rank),
            lambda: dist.all_reduce(x, async_op=True).wait(),
            lambda: dist.reduce_scatter_tensor(torch.ones(1), x),
        ]
        for call in calls:
            with pytest.raises(ValueError, match=r"the ranks disagree|input has shape \[3]"):
                call()
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            dist.all_reduce(x, async_op=True).get_future().wait()
        dist.all_reduce(x[:2])
        return x[:2].tolist()

    assert torch_ranks(2, job, "plait") == [[[2, 2]]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(("fate", "words"), [("dies", "rank 1 has died"), ("is slow", "timed out")])
def test_a_rank_that_never_calls(fate, words, dtype):
    def job(rank):
        dist.barrier()
        if rank == 1:
            time.sleep(3 * (fate == "is slow"))
            os._exit(0)
        with pytest.raises(RuntimeError, match=words):
            dist.all_reduce(torch.ones(2, dtype=dtype))
        return "told"

    assert torch_ranks(2, job, "plait", timeout=2) == [["told"], None]
