"""Patched models train as transformers' own do."""

import copy

import plait.torch as pt
import pytest
import torch
from models import FAMILIES, layers_of, tiny_model, token_ids
from torch import distributed
from torch.distributed.fsdp import fully_shard

pytestmark = pytest.mark.slow

IDS = token_ids()


def make_pair(family, **sizes):
    model = tiny_model(family, **sizes).train()
    return model, pt.patch(copy.deepcopy(model))


def gradients_of(model, call=None, ids=IDS):
    model.zero_grad()
    (model if call is None else call)(ids, labels=ids, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_gradients_close(got, expected):
    assert got.keys() == expected.keys()
    assert any("_hc." in name for name in got)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_with_and_without_checkpointing(family, reentrant):
    model, patched = make_pair(family)
    if reentrant is not None:
        patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    layers_of(patched)[1].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_gradients_close(gradients_of(patched), gradients_of(model))
    assert len(runs) == (1 if reentrant is None else 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_bits_in_training_as_in_generation(family):
    _, patched = make_pair(family)
    training = patched.eval()(IDS).logits
    with torch.no_grad():
        assert torch.equal(patched(IDS).logits, training)


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast(family):
    model, patched = make_pair(family)
    exact = gradients_of(model)

    def distance(model):
        found = gradients_of(model, torch.autocast("cpu")(model.__call__))
        return torch.stack([(found[name] - exact[name]).norm() for name in exact]).norm()

    assert distance(patched) < 2 * distance(model)


@pytest.mark.parametrize("frozen", ["_hc.fn", "self_attn", "embed_tokens", "layers.0."])
def test_frozen_parameters(frozen):
    pair = make_pair("deepseek_v4")
    for model in pair:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(frozen not in name)
    assert_gradients_close(gradients_of(pair[1]), gradients_of(pair[0]))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled(checkpointing):
    model, patched = make_pair("deepseek_v4", layers=2)
    if checkpointing:
        patched.gradient_checkpointing_enable()
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager")
    assert_gradients_close(gradients_of(patched, compiled), gradients_of(model))


def train_on_two_ranks(rank, store):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model, patched = make_pair("deepseek_v4")
    expected, mine = gradients_of(model), IDS[rank : rank + 1]
    parallel = torch.nn.parallel.DistributedDataParallel(patched, find_unused_parameters=True)
    for _ in range(2):
        assert_gradients_close(gradients_of(patched, parallel, mine), expected)

    for patch_first in (True, False):
        sharded = pt.patch(copy.deepcopy(model)) if patch_first else copy.deepcopy(model)
        for module in (*layers_of(sharded), sharded):
            fully_shard(module, mesh=distributed.init_device_mesh("cpu", (2,)))
        for change in (pt.unpatch, pt.patch) if patch_first else (pt.patch, pt.unpatch):
            for _ in range(2):
                found = gradients_of(sharded, ids=mine)
                found = {name: found[name].full_tensor() for name in expected}
                assert_gradients_close(found, expected)
                change(sharded)
    distributed.destroy_process_group()


def test_data_parallel_and_sharded(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_on_two_ranks, (tmp_path / "store",), nprocs=2)
