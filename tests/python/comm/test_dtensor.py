"""The operators on DTensors, and the parallel layers in distributed checkpoints."""

import itertools

import plait.torch as pt
import pytest
import torch
from launching import torch_ranks
from quantised import make_weight
from support import assert_same_bits, make_params
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

pytestmark = pytest.mark.slow


def spread(tensor, mesh, *axes):
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None).requires_grad_(
        tensor.requires_grad
    )


def check(function, mesh, operands, axes, result_axes):
    """`axes` has, for each operand, its sharded axis for each axis of the mesh."""
    operands = [each.detach().requires_grad_(each.is_floating_point()) for each in operands]
    shards = [spread(each, mesh, *own) for each, own in zip(operands, axes, strict=True)]
    expected, got = (
        each if isinstance(each, tuple) else (each,)
        for each in (function(*operands), function(*shards))
    )
    assert [getattr(each, "dim", None) for each in got[0].placements] == result_axes
    assert_close([each.full_tensor() for each in got], expected, atol=1e-5, rtol=1e-5)
    sum(each.square().sum() for each in expected).backward()
    sum(each.full_tensor().square().sum() for each in got).backward()
    for shard, whole in zip(shards, operands, strict=True):
        if whole.requires_grad:
            assert_close(shard.grad.full_tensor(), whole.grad, atol=2e-3, rtol=1e-4)


def test_operators_keep_their_shards():
    def job(rank):
        mesh, none = init_device_mesh("cpu", (2, 2)), (None, None)
        x, y, post, comb = (
            torch.randn(3, 5, 4, 16),
            torch.randn(3, 5, 16),
            torch.rand(3, 5, 4),
            torch.rand(3, 5, 4, 4),
        )
        params = list(make_params(4, 16))
        check(pt.mhc_pre, mesh, [x, *params], [(0, 1), (0, None), none, none], [0, 1])
        check(pt.mhc_pre, mesh, [x, *params], [(3, 0), none, none, none], [None, 0])
        check(
            pt.mhc_post_pre,
            mesh,
            [y, x, post, comb, *params],
            [(1, 1), none, (1, 0), *[none] * 4],
            [1, 0],
        )
        check(pt.rms_norm, mesh, [y, y[0, 0]], [(1, 2), none], [1, None])
        a, b, bias = torch.randn(5, 7), torch.randn(7, 9), torch.randn(9)
        for product, weight, k in ((pt.matmul, b, 0), (pt.linear, b.T, 1)):
            check(product, mesh, [a, weight, bias], [(0, None), (None, 1 - k), none], [0, 1])
            check(product, mesh, [a, weight, bias], [(1, 0), (k, None), none], [None, 0])
        q, k = torch.randn(2, 8, 3, 8), torch.randn(2, 4, 5, 8)
        check(pt.attention, mesh, [q, k, k], [(0, 1), none, none], [0, 1])
        check(pt.static_pre, mesh, [a[:4], bias[:2]], [(0, 0), none], [None, None])

        group = pt.Group.from_torch()
        with pytest.raises(TypeError, match="pass a DTensor's to_local"):
            pt.all_reduce(spread(a, mesh, 0, 0), group)
        with pytest.raises(ValueError, match="expected a mesh of one axis"):
            pt.Group.from_torch(mesh)
        with pytest.raises(ValueError, match=r"b has shape \[9, 7\]"):
            pt.matmul(spread(a, mesh, 0, 0), b.T)

    torch_ranks(4, job, "plait")


def test_a_quantised_linear_keeps_its_bits_however_it_is_sharded():
    def job(rank):
        mesh, x = init_device_mesh("cpu", (2,)), torch.randn(3, 512).bfloat16()
        for name, axis in itertools.product(("fp8", "fp4"), (0, 1)):
            codes, scales, _ = make_weight(name, (256, 512), None, torch.float32)
            own = codes.chunk(2, axis)[rank]
            sharded = DTensor.from_local(own, mesh, [Shard(axis)])
            got = pt.linear(x, sharded, scales=spread(scales, mesh, axis))
            assert_same_bits(got.full_tensor(), pt.linear(x, codes, scales=scales))
        tokens = spread(x, mesh, 0)
        compiled = torch.compile(pt.rms_norm, backend="aot_eager", fullgraph=True)
        assert_same_bits(compiled(tokens).full_tensor(), pt.rms_norm(x))

    torch_ranks(2, job, "plait")


def test_quantised_weights_and_scales_can_be_gathered_or_cut_anew():
    def job(rank):
        mesh, x = init_device_mesh("cpu", (2,)), torch.randn(4, 384).bfloat16()

        def sharded(whole, axis):
            own = whole.chunk(2, axis)[rank].contiguous()
            return DTensor.from_local(
                own, mesh, [Shard(axis)], shape=whole.shape, stride=whole.stride()
            )

        for name, scale_type in itertools.product(
            ("fp8", "fp4"), (torch.float32, torch.float8_e8m0fnu)
        ):
            codes, scales, _ = make_weight(name, (384, 384), None, scale_type)
            expected = pt.linear(x, codes, scales=scales, out_dtype=torch.float32)
            for of_x, of_codes, of_scales in itertools.product((None, 0, 1), (0, 1), (0, 1)):
                got = pt.linear(
                    spread(x, mesh, of_x),
                    sharded(codes, of_codes),
                    scales=sharded(scales, of_scales),
                    out_dtype=torch.float32,
                )
                assert_same_bits(got.full_tensor(), expected)

    torch_ranks(2, job, "plait")


def test_prepared_weights_and_inference_tensors_beside_dtensors():
    def job(rank):
        mesh, x, matrix = init_device_mesh("cpu", (2,)), torch.randn(4, 320), torch.randn(320, 320)
        for product, axis in itertools.product((pt.matmul, pt.linear), (0, 1)):
            got = product(spread(x, mesh, axis), pt.prepare(matrix))
            assert_same_bits(got.full_tensor(), product(x, matrix))
        with torch.inference_mode():
            out = spread(torch.zeros_like(x), mesh, 0)
        with pytest.raises(RuntimeError, match="out is an inference tensor"):
            pt.rms_norm(spread(x, mesh, 0), out=out)

    torch_ranks(2, job, "plait")


def test_a_checkpoint_loads_onto_another_number_of_ranks(tmp_path):
    x = torch.randn(4, 8)

    def build(seed):
        torch.manual_seed(seed)
        layers = nn.Linear(8, 15), nn.Linear(15, 8)
        group = pt.Group.from_torch()
        up, down = (
            pt.ColumnParallelLinear(layers[0], group, heads=5),
            pt.RowParallelLinear(layers[1], group, heads=5),
        )
        assert len(up.weight) % 3 == 0
        model = nn.Sequential(up, nn.Tanh(), down)
        return model, torch.optim.Adam(model.parameters(), 0.1)

    def step(model, optimiser):
        model(x).square().sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        return model(x).detach()

    def save(rank):
        model, optimiser = build(1)
        step(model, optimiser)
        state = dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))
        checkpoint.save(state, checkpoint_id=tmp_path / "now")
        checkpoint.async_save(state, checkpoint_id=tmp_path / "later").result()
        with pytest.raises(RuntimeError, match="would take one rank's share"):
            checkpoint.async_save(state, checkpoint_id=tmp_path, async_stager=BlockingAsyncStager())
        return step(model, optimiser)

    def load(rank):
        results = []
        for name in ("now", "later"):
            model, optimiser = build(2)
            state = dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))
            checkpoint.load(state, checkpoint_id=tmp_path / name)
            set_state_dict(
                model,
                optimiser,
                model_state_dict=state["model"],
                optim_state_dict=state["optimiser"],
            )
            assert {type(each) for own in optimiser.state.values() for each in own.values()} == {
                torch.Tensor
            }
            results.append(step(model, optimiser))
        return results

    ((expected,), _) = torch_ranks(2, save, "plait")
    for size in (1, 3):
        assert_close(torch_ranks(size, load, "plait")[0][0], [expected] * 2, atol=1e-4, rtol=1e-4)
