"""What only a GPU has: streams, graphs and its own memory. `--device cuda` runs kernels/ there."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import plait
import plait.torch as pt
import pytest
import torch
from commands import PLAIT, ROOT, run
from plait import _core
from support import assert_same_bits, make_inputs, make_params

pytestmark = pytest.mark.skipif(
    not (_core.cuda_info()["gpus"] and torch.cuda.is_available()),
    reason="it needs a GPU, and CUDA builds of Plait and torch",
)

# The second is large enough that the projection's blocks also mix.
BATCHES = [3, 1501]


def arguments_for(tokens, dim=4096, dtype=torch.bfloat16):
    return [t.cuda() for t in (*make_inputs([tokens], 4, dim, dtype), *make_params(4, dim))]


def step(*arguments):
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    results = pt.mhc_post_pre(*leaves)
    return *results, *torch.autograd.grad(results, leaves, results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [1000, 7168, 8192 + 8])
def test_a_token_has_the_same_bits_alone_and_in_a_large_batch(dim, dtype):
    arguments = arguments_for(2500, dim, dtype)
    weight = torch.randn(dim, device="cuda")
    whole = pt.mhc_post_pre(*arguments, norm_weight=weight)
    assert_same_bits(pt.mhc_pre(whole[0], *arguments[4:], norm_weight=weight), whole[1:])
    for index in (slice(0, 1), slice(1203, 1290), slice(2499, None)):
        part = [argument[index] for argument in arguments[:4]]
        got = pt.mhc_post_pre(*part, *arguments[4:], norm_weight=weight, out=part[1])
        assert_same_bits(got, [result[index] for result in whole])


@pytest.mark.parametrize("tokens", BATCHES)
def test_a_call_follows_the_current_stream_and_does_not_wait(tokens):
    arguments = arguments_for(tokens)
    expected = step(*arguments)
    late = torch.zeros_like(arguments[1])
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step(*arguments)  # fills this stream's cache, as torch may wait while it allocates
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        late.copy_(arguments[1])
        got = step(arguments[0], late, *arguments[2:])
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(got, expected)


@pytest.mark.parametrize("tokens", BATCHES)
def test_a_graph_replays_forward_and_backward_on_new_values(tokens):
    arguments = arguments_for(tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(*arguments)
    for _ in range(3):
        arguments[1].normal_()
        graph.replay()
        assert_same_bits(got, step(*arguments))


@pytest.mark.parametrize("shape", [(16, 16, 65536), (1024, 4096, 512)])
def test_a_graph_replays_matmul(shape):
    m, n, k = shape
    a, b = (torch.randn(size, device="cuda").bfloat16() for size in ((m, k), (k, n)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = pt.matmul(a, b)
    a.normal_()
    graph.replay()
    assert_same_bits(got, pt.matmul(a, b))
    torch.testing.assert_close(got.double(), a.double() @ b.double(), rtol=2**-8, atol=0.01)


@pytest.mark.parametrize("k", [4096, 100_000])
def test_a_wide_matmul_of_one_sign_is_within_its_bound(k):
    a, b = (torch.rand(size, device="cuda").half() for size in ((8, k), (k, 1032)))
    bound = (1.25 * min(k, 32768) + k / 32768) * 2**-24
    got = pt.matmul(a, b, out_dtype=torch.float32)
    torch.testing.assert_close(got.double(), a.double() @ b.double(), rtol=bound, atol=0)


def test_large_calls_on_several_streams_at_once():
    arguments = arguments_for(BATCHES[1])
    expected = pt.mhc_post_pre(*arguments)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(4)] * 5:
        with torch.cuda.stream(stream):
            results.append(pt.mhc_post_pre(*arguments))
    torch.cuda.synchronize()
    for got in results:
        assert_same_bits(got, expected)


def test_a_new_thread_has_no_context_and_can_multiply():
    a = torch.randn(64, 256, device="cuda").bfloat16()
    out = torch.empty(64, 64, device="cuda").bfloat16()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pt.matmul, a, a.T, out=out).result()
    assert_same_bits(out, pt.matmul(a, a.T))


def test_compiled_and_prepared():
    *inputs, fn, scale, base = arguments_for(5)
    expected = pt.mhc_post_pre(*inputs, fn, scale, base)
    compiled = torch.compile(pt.mhc_post_pre, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*inputs, pt.prepare(fn.T.contiguous().T), scale, base), expected)


def test_temporary_memory_is_torchs_and_goes_back():
    arguments = arguments_for(BATCHES[1])
    before = torch.cuda.memory_allocated()
    step(*arguments)
    assert torch.cuda.memory_allocated() == before


def test_more_than_2_to_the_31_elements():
    y = torch.randn(1, 2**29 + 8, device="cuda", dtype=torch.bfloat16)
    out = pt.static_post(y, torch.tensor([1.0, 2, 4, 8], device="cuda"))
    assert torch.equal(out[3], 8 * y[0])
    assert torch.equal(pt.static_pre(out, torch.tensor([0, 0, 0, 0.125], device="cuda")), y)


def test_mixed_devices_are_named():
    x, pre = torch.zeros(4, 8, device="cuda"), torch.zeros(4, device="cuda")
    with pytest.raises(ValueError, match="pre is on device cpu, but x is on cuda:0"):
        pt.mhc_mix(x, pre.cpu())
    with pytest.raises(ValueError, match="pre is on device cuda:0, but x is on cpu"):
        pt.mhc_mix(x.cpu(), pre)
    with pytest.raises(ValueError, match=r"x is on a CUDA device.*use plait\.torch"):
        plait.mhc_mix(x, pre)


def test_collectives_with_processes_as_ranks():
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3")
    assert "passed" in run(sys.executable, *launcher, ROOT / "tests/python/comm/gpu_ranks.py")


@pytest.mark.parametrize(
    "command",
    ["sweep 4 128 256 4 bf16", "link -e 64K --count 2", "tune s.csv", "tune s.csv --ranks 2"],
)
def test_commands(command, tmp_path):
    (tmp_path / "s.csv").write_text("M,K,N\n200,2048,1100\n")
    output = run(*PLAIT, *command.split(), "--device", "cuda", "--json", cwd=tmp_path)
    assert json.loads(output)["gpus"]
    assert "WRONG" not in output
