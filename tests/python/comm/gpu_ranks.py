"""Each rank, under torchrun, on a GPU: the fused collectives against the CPU's, and in a graph."""

import plait.torch as pt
import torch

torch.distributed.init_process_group("gloo")
group = pt.Group.from_torch(timeout=120)
torch.cuda.set_device(group.rank % torch.cuda.device_count())
torch.manual_seed(group.rank)


def calls(a, b):
    part = pt.matmul_reduce_scatter(a, b, group)
    return pt.matmul_all_reduce(a, b, group), part, pt.all_gather_matmul(a, b, group)


# Small whole numbers, whose sums are exact. The second needs several tiles.
for m, k, n in [(5, 64, 24), (2500, 64, 4000)]:
    a, b = (torch.randint(-2, 3, shape).half() for shape in ((m, k), (k, n)))
    on_gpu, graph = (a.cuda(), b.cuda()), torch.cuda.CUDAGraph()
    torch.testing.assert_close(calls(*on_gpu), calls(a, b), rtol=0, atol=0, check_device=False)
    with torch.cuda.graph(graph):
        got = calls(*on_gpu)
    for _ in range(2):
        on_gpu[0].copy_(a.neg_())
        graph.replay()
        torch.testing.assert_close(got, calls(a, b), rtol=0, atol=0, check_device=False)
group.check()
print("passed")
