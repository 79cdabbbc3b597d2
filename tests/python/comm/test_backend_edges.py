"""The "plait" back end with awkward tensors, ranks that disagree, timeouts and unfinished calls."""

import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from launching import by_hand, forked, torch_ranks
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.join import Join
from torch.testing import assert_close

pytestmark = pytest.mark.slow

SOON = timedelta(seconds=0.05)


def column(values):
    """The same values, as one column of a matrix that is otherwise 77."""
    return torch.stack([values, torch.full_like(values, 77)], -1)[..., 0]


LAYOUTS = {
    "column": column,
    "transposed": lambda values: values.mT.contiguous().mT,
    "negated view": lambda values: torch._neg_view(-values),
}


def every_call(rank, dtype, lay_out, is_async):
    """Returns every tensor that the calls were given, but those that only a root has."""
    size, tensors = dist.get_world_size(), []

    def new(rows=2):
        values = (torch.arange(rows * 3).view(rows, 3) + rank + len(tensors)) % 13
        tensors.append(lay_out(values.to(dtype)))
        return tensors[-1]

    def each():
        return [new() for _ in range(size)]

    def at_root(value):
        return value if rank == 1 else None

    calls = [
        (dist.all_reduce, new()),
        (dist.all_reduce, new(), ReduceOp.MIN),
        (dist.all_reduce_coalesced, [new(), new(1)]),
        (dist.broadcast, new(), 1),
        (dist.all_gather, each(), new()),
        (dist.all_gather_into_tensor, new(2 * size), new()),
        (dist.all_gather_coalesced, [[new(), new(1)] for _ in range(size)], [new(), new(1)]),
        (dist.gather, new(), at_root(each()), 1),
        (dist.scatter, new(), at_root(each()), 1),
        (dist.reduce_scatter, new(), each()),
        (dist.reduce_scatter, new(), each(), ReduceOp.MAX),
        (dist.reduce_scatter_tensor, new(), new(2 * size)),
        (dist.all_to_all_single, new(size), new(size)),
        (dist.all_to_all_single, new(size * rank), new(3), [rank] * size, [0, 1, 2]),
    ]
    works = [call(*arguments, async_op=is_async) for call, *arguments in calls]
    works += [dist.isend(new(), (rank + 1) % size), dist.irecv(new(), (rank - 1) % size)]
    for work in filter(None, works):
        work.wait()
    dist.reduce(total := new(), 1)
    total *= rank == 1  # Gloo leaves partial sums on the others
    return tensors


def test_any_layout_gives_what_gloo_gives_for_dense_tensors():
    def job(rank):
        results = []
        cases = itertools.product(LAYOUTS.values(), (torch.float32, torch.int64), (False, True))
        for lay_out, dtype, is_async in cases:
            lay_out = lay_out if dist.get_backend() == "plait" else torch.clone
            tensors = every_call(rank, dtype, lay_out, is_async)
            assert lay_out is not column or all((x._base[..., 1] == 77).all() for x in tensors)
            results.append([x.clone() for x in tensors])
        return results

    for ours, theirs in torch_ranks(3, job, "plait", "gloo"):
        assert_close(ours, theirs, rtol=0, atol=0)


def check_shared_memory(rank, dtype):
    def numbers(*values):
        return torch.tensor(values).to(dtype)

    x = numbers(1, 2, 3)
    dist.all_reduce_coalesced([x, x[:2]])
    assert x.tolist() == [2, 4, 6]
    x = numbers(1, 2) + 2 * rank
    dist.all_to_all_single(x, x)
    assert x.tolist() == [1 + rank, 3 + rank]
    dist.all_gather_into_tensor(x, x[1:])
    assert x.tolist() == [3, 4]
    dist.reduce_scatter_tensor(x[:1], numbers(5).expand(2))
    dist.broadcast(x[1:].expand(3) if rank == 0 else (copies := numbers(0, 0, 0)), 0)
    assert x.tolist() == [10, 4]
    assert rank == 0 or copies.tolist() == [4] * 3
    for shared in (x[:1].expand(2, 2), numbers(1, 2, 3).unfold(0, 2, 1)):
        with pytest.raises(ValueError, match=r"some of its values share memory|failed on rank 1"):
            dist.all_reduce(shared if rank else shared.contiguous())


def check_other_forms(rank):
    world, x = dist.group.WORLD, torch.tensor([rank + 1])
    world.allreduce(x).wait()
    world.allreduce(x, op=ReduceOp.PRODUCT, timeout=timedelta(seconds=30)).wait()
    world.reduce(x, 0).wait()
    assert x.item() == (18, 9)[rank]
    world.broadcast(tensor=x, root=0).wait()
    outs = [torch.zeros_like(x), torch.zeros_like(x)]
    kept, work = list(outs), world.allgather(input_tensor=x + rank, output_tensors=outs)
    outs.clear()
    assert work.get_future().wait() == kept == [18, 19]

    uneven = torch.zeros(1 + rank)
    dist.reduce_scatter(uneven, [torch.ones(1), torch.ones(2) + rank])
    assert uneven.tolist() == ([2], [3, 3])[rank]
    outs = [torch.zeros(1 + rank), torch.zeros(1 + rank)]
    dist.all_to_all(outs, [torch.ones(1) * rank, torch.ones(2) * rank])
    assert [each.tolist() for each in outs] == [[0] * (1 + rank), [1] * (1 + rank)]
    for dtype in (torch.float8_e4m3fn, torch.int16):
        dist.all_gather_into_tensor(
            both := torch.empty(2, dtype=dtype), torch.tensor(rank).to(dtype)
        )
        assert both.tolist() == [0, 1]
    dist.all_reduce(sparse := torch.eye(2)[rank].to_sparse())
    assert sparse.to_dense().tolist() == [1, 1]
    with torch.inference_mode():
        x = torch.ones(2)
    dist.all_reduce(x, async_op=True).get_future().wait()
    assert x.tolist() == [2, 2]
    x = column(torch.ones(2) * rank)
    assert dist.send(x, 0) is None if rank else (dist.recv(x), x.tolist()) == (1, [1, 1])


def test_tensors_that_share_memory_and_other_forms_of_call():
    def job(rank):
        check_shared_memory(rank, torch.float32)
        check_shared_memory(rank, torch.int64)
        check_other_forms(rank)
        return "done"

    assert torch_ranks(2, job, "plait") == [["done"]] * 2


@pytest.mark.parametrize("size", [2, 3])
def test_an_average_does_not_overflow_and_is_rounded_once(size):
    def job(rank):
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            # These few bits have exact sums in fp32, but not in 16 bits.
            small = torch.randint(128, 256, (size, 64)).to(dtype)
            extremes = torch.tensor(
                [torch.finfo(dtype).max, -0.75 * torch.finfo(dtype).max], dtype=dtype
            )
            x = torch.cat([small[rank], extremes])
            expected = torch.cat([small.double().mean(0).to(dtype), extremes])
            every, coalesced, at_root, share = (x.clone() for _ in range(4))
            dist.all_reduce(every, ReduceOp.AVG)
            dist.all_reduce_coalesced([coalesced, x.clone()], ReduceOp.AVG)
            dist.reduce(at_root, 0, ReduceOp.AVG)
            dist.reduce_scatter_tensor(share, x.repeat(size), ReduceOp.AVG)
            error = 0 if dtype.itemsize == 2 else torch.finfo(dtype).eps
            wanted = [expected] * 3 + [x if rank else expected]
            assert_close([every, coalesced, share, at_root], wanted, rtol=error, atol=0)
        return "done"

    assert torch_ranks(size, job, "plait") == [["done"]] * size


def test_a_refused_call_says_why_and_leaves_the_ranks_in_step():
    def job(rank):
        x, out, world = torch.ones(2), torch.ones(1), dist.group.WORLD
        mean, most, scaled = (
            (ReduceOp.SUM, other)[rank]
            for other in (ReduceOp.AVG, ReduceOp.MAX, dist._make_nccl_premul_sum(2.0))
        )
        many = [torch.ones(1) for _ in range(100)]
        refusals = [
            ("op SUM, but .* op AVG", lambda: dist.all_reduce(x, mean)),
            ("op SUM, root 0, but .* op AVG", lambda: dist.reduce(x, 0, mean)),
            ("op SUM, but .* op AVG", lambda: dist.reduce_scatter_tensor(out, x, mean)),
            ("op SUM, but .* op AVG", lambda: dist.all_reduce_coalesced([x, out], mean)),
            ("op SUM, but .* op MAX", lambda: dist.all_reduce(x, most, async_op=True).wait()),
            ("op SUM, but .* op PREMUL_SUM", lambda: dist.all_reduce(x, scaled)),
            ("float32.* but .*float64", lambda: dist.all_reduce(x.double() if rank else x)),
            (
                "calls all_reduce.* calls barrier",
                lambda: dist.barrier() if rank else dist.all_reduce(x),
            ),
            ("2 tensors, but .* 3 tensors", lambda: dist.all_reduce_coalesced(many[: 2 + rank])),
            (
                "1 values, op SUM, but .* 2 tensors",
                lambda: dist.all_reduce_coalesced(many[: 1 + rank]),
            ),
            (
                "1 values.* but .* 2 values",
                lambda: dist.all_reduce_coalesced([*many, (out, x)[rank]]),
            ),
            ("an average of torch.int64", lambda: dist.all_reduce(x.long(), ReduceOp.AVG)),
            ("output has 0 tensors", lambda: world.allgather([[]], [x.long()]).wait()),
            ("the root is 2; expected 0 to 1", lambda: world.broadcast(x, 2).wait()),
            (
                "rank 0 sends 1 values to rank 1, which expects 2",
                lambda: dist.all_to_all_single(*torch.ones(2, 2 + 2 * rank)),
            ),
            (r"cannot split as \[1, 2]", lambda: dist.all_to_all_single(x, x, [1, 1], [1, 2])),
            (
                (r"shares have \[1, 2] values; expected 1", "failed on rank 0")[rank],
                lambda: dist.gather(out, None if rank else [out, x], 0),
            ),
            (
                ("failed on rank 1", "shorter")[rank],
                lambda: world.allgather_into_tensor_coalesced([x, x], [out] * (2 - rank)).wait(),
            ),
        ]
        for number, (words, call) in enumerate(refusals):
            with pytest.raises(ValueError, match=words):
                call()
            dist.all_reduce(step := torch.tensor([number + 0.0]))
            assert (step.item(), x.tolist()) == (2 * number, [1, 1]), words
        with pytest.raises(RuntimeError, match=r"all_reduce on torch.int16, 2 values, op SUM: "):
            dist.all_reduce(x.short())

        failed = dist.all_reduce(x, mean, async_op=True)
        assert failed.get_future_result().wait() != 0
        assert (failed.is_success(), type(failed.exception())) == (False, ValueError)
        work = dist.all_reduce(x, async_op=True)
        assert work.result() == [x]
        assert (work.is_completed(), work.is_success(), work.exception()) == (True, True, None)
        return x.tolist()

    assert torch_ranks(2, job, "plait") == [[[2, 2]]] * 2


def test_uneven_inputs_under_join():
    def job(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2), find_unused_parameters=True)
        optimiser = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        with Join([model]):
            for _ in range(2 + rank):
                model(torch.ones(1, 2) + rank).square().sum().backward()
                optimiser.step()
        return model.module.weight.detach()

    for ours, theirs in torch_ranks(2, job, "plait", "gloo"):
        assert_close(ours, theirs)


def test_timeouts():
    """Rank 1 makes no call on these groups until rank 0 has given up."""

    def job(rank):
        x, (of_group, of_barrier, of_call, aborted, late) = (
            torch.ones(1),
            (dist.new_group() for _ in range(5)),
        )
        late.barrier(timeout=timedelta(seconds=30)).wait()
        if rank == 0:
            of_group.set_timeout(SOON)
            for call in (
                lambda: dist.all_reduce(x, group=of_group),
                lambda: of_barrier.barrier(timeout=SOON).wait(),
                lambda: of_call.broadcast(x, 0, SOON).wait(),
            ):
                with pytest.raises(
                    RuntimeError, match=r"timed out after 0.05 s of waiting for rank 1"
                ):
                    call()
            stuck = dist.all_reduce(x, group=aborted, async_op=True)
        work = dist.all_reduce(x, group=late, async_op=True) if rank == 0 else None
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"timed out after 0:00:00.05"):
                work.wait(SOON)
            aborted.abort()
            with pytest.raises(RuntimeError, match=r"after 1e-09 s|closed"):
                stuck.wait()
        dist.barrier()
        (work or dist.all_reduce(x, group=late, async_op=True)).wait()
        return x.item()

    assert torch_ranks(2, job, "plait") == [[2]] * 2


def test_a_wait_is_not_held_up_by_a_later_call():
    def job(rank):
        x, y, signal = torch.ones(3, 1)
        if rank == 0:
            first, second = (dist.all_reduce(each, async_op=True) for each in (x, y))
            with pytest.raises(RuntimeError, match="timed out"):
                first.wait(SOON)  # which leaves both calls to the queue's thread
            dist.send(signal, 1)
            first.wait()
            dist.send(signal, 1)
            second.wait()
        else:
            for each in (x, y):
                dist.recv(signal, 0)
                dist.all_reduce(each)
        return x.item(), y.item()

    assert torch_ranks(2, job, "plait", timeout=10) == [[(2, 2)]] * 2


def test_a_call_that_nobody_waits_for_outlives_a_forked_rank_and_its_group(tmp_path):
    def start(rank):
        import plait.torch  # noqa: F401

        dist.init_process_group("plait", f"file://{tmp_path}/store", timedelta(seconds=30), 2, rank)
        x, pair = torch.tensor([rank + 1]), dist.new_group()
        dist.all_reduce(x, group=pair, async_op=rank == 0)
        dist.destroy_process_group(pair)
        dist.broadcast(x := x * (1 - rank), 0, async_op=rank == 0)
        return x.item()

    assert forked([lambda: start(0), lambda: start(1)]) == [3, 3]


def test_calls_that_nobody_waits_for_finish_at_exit_unless_the_program_fails():
    source = """if True:
        import atexit, os, torch, torch.distributed as dist
        atexit.register(lambda: rank == 0 and dist.broadcast(x + 1, 0, async_op=True))
        import plait.torch
        dist.init_process_group("plait")
        rank, x = dist.get_rank(), torch.tensor([5 * (os.environ["RANK"] == "0")])
        idle = dist.new_group([1, 2])
        if rank == 0:
            dist.broadcast(x, 0, async_op=True)
        for _ in range(2 * (rank > 0)):
            dist.broadcast(x, 0)
            print("got", x.item())
        if rank == 1:
            dist.barrier(idle, async_op=True)
            raise KeyError
        if rank == 2:
            dist.recv(x, 1)  # which ends when rank 1 has gone
    """
    printed = by_hand(["-c", source], [[]] * 3)
    assert all("got 5\ngot 6\n" in each for each in printed[1:]), printed
