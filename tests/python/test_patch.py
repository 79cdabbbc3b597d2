"""Patched models against transformers' own mHC, which is the authority for their variants."""

import copy
import io

import accelerate
import plait.torch as pt
import pytest
import torch
from models import FAMILIES, LAYERS, layers_of, tiny_model, token_ids
from support import count_calls

IDS = token_ids()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=FAMILIES)
def pair(request):
    """A model and its patched copy."""
    model = tiny_model(request.param)
    return model, pt.patch(copy.deepcopy(model))


@pytest.fixture
def deepseek():
    model = tiny_model("deepseek_v4")
    return model, pt.patch(copy.deepcopy(model))


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def assert_agree(model, patched):
    assert_close(patched(IDS).logits, model(IDS).logits)


def calls_in(model):
    return count_calls(lambda: model(IDS))


# Each layer fuses its attention's post with its MLP's pre.
FUSED = {"mhc_pre": LAYERS, "mhc_post_pre": LAYERS, "mhc_post": LAYERS, "mhc_head": 1}


def test_outputs_and_hidden_states(pair):
    expected, got = (model(IDS, output_hidden_states=True) for model in pair)
    assert_close(got.logits, expected.logits)
    assert_close(got.hidden_states, expected.hidden_states)
    assert calls_in(pair[1]) == FUSED


@pytest.mark.slow
def test_generate(pair):
    mask = torch.ones_like(IDS)
    mask[0, :2] = 0
    with torch.inference_mode():
        expected, got = (
            model.generate(IDS, attention_mask=mask, max_new_tokens=6, do_sample=False)
            for model in pair
        )
    assert torch.equal(got, expected)


@pytest.mark.parametrize("how", ["cast", "autocast"])
@pytest.mark.slow
def test_bf16_is_about_as_close_to_fp32_as_transformers_own(pair, how):
    def first_layer(model):  # later ones can flip a router's choice
        return model(IDS, output_hidden_states=True).hidden_states[1]

    exact = first_layer(pair[0])
    with torch.autocast("cpu", enabled=how == "autocast"):
        theirs, ours = (first_layer(model.bfloat16() if how == "cast" else model) for model in pair)
    assert ours.dtype == theirs.dtype
    assert (ours - exact).abs().median() < 1.25 * (theirs - exact).abs().median()


@pytest.mark.slow
def test_saving_copying_and_unpatching(pair, tmp_path):
    model, patched = pair
    torch.testing.assert_close(patched.state_dict(), model.state_dict(), rtol=0, atol=0)
    patched.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    file = io.BytesIO()
    torch.save(patched, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(patched), pt.patch(patched)):
        assert calls_in(twin) == FUSED
        assert torch.equal(twin(IDS).logits, patched(IDS).logits)
        pt.unpatch(twin)
        assert not calls_in(twin)
        assert torch.equal(twin(IDS).logits, model(IDS).logits)
        pt.patch(patched)


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, inputs, output: output * 0.5,
        lambda module, inputs, output: output.data.mul_(0.5) is None or None,
    ],
    ids=["replaces", "edits in place"],
)
def test_a_hook_between_layers_is_honoured(deepseek, hook):
    for model in deepseek:
        layers_of(model)[0].register_forward_hook(hook)
    with torch.inference_mode():
        assert_agree(*deepseek)
    assert calls_in(deepseek[1])["mhc_post_pre"] == LAYERS


def test_hooks_inside_a_layer_see_what_they_saw_before(pair):
    seen = ([], [])
    for model, log in zip(pair, seen, strict=True):
        layer = layers_of(model)[1]
        for module in (layer.attn_hc, layer.ffn_hc, layers_of(model)[2].input_layernorm):
            module.register_forward_hook(lambda _, *values, log=log: log.append(values))
    assert_agree(*pair)
    assert_close(seen[1], seen[0])


def test_a_layer_called_by_hand_keeps_its_input_and_its_output(deepseek):
    model, patched = deepseek
    calls = []
    handle = layers_of(model)[1].register_forward_pre_hook(
        lambda _, args, kwargs: calls.append((args[0], kwargs)), with_kwargs=True
    )
    model(IDS, use_cache=False)
    handle.remove()
    (x, kwargs), before = calls[0], calls[0][0].clone()
    first = layers_of(patched)[1](x, **kwargs)
    first.mul_(2)
    kept = first.clone()
    assert_close(layers_of(patched)[1](first, **kwargs), layers_of(model)[1](first, **kwargs))
    assert torch.equal(x, before)
    assert torch.equal(first, kept)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.slow
def test_offloading_still_fuses_within_each_layer(deepseek, patch_first):
    model, patched = deepseek
    if not patch_first:
        pt.unpatch(patched)
    accelerate.cpu_offload(layers_of(patched)[1], execution_device=torch.device("cpu"))
    assert layers_of(patched)[1].ffn_hc.fn.is_meta
    if not patch_first:
        pt.patch(patched)
    assert_agree(model, patched)
    assert calls_in(patched) == FUSED
    assert torch.equal(pt.unpatch(patched)(IDS).logits, model(IDS).logits)


@pytest.mark.slow
def test_a_compiled_model_stays_fused(deepseek):
    model, patched = deepseek
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(patched, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(compiled(IDS, use_cache=False).logits, model(IDS).logits)
    assert sum(graph.code.count("plait.mhc_post_pre.") for graph in graphs) == LAYERS


def test_weights_never_go_stale_on_loading_or_casting(deepseek):
    model, patched = deepseek
    other = tiny_model("deepseek_v4")
    patched.load_state_dict(other.state_dict())
    assert_agree(other, patched)
    assert_agree(other.bfloat16().float(), patched.bfloat16().float())
    assert not torch.allclose(patched(IDS).logits, model(IDS).logits, atol=1e-2)


def test_weights_never_go_stale_after_an_optimizer_step(deepseek):
    for model in deepseek:
        with torch.enable_grad():
            model(IDS).logits.square().mean().backward()
        fn = layers_of(model)[1].attn_hc.fn
        torch.optim.SGD([fn], lr=float(fn.norm() / fn.grad.norm()), fused=True).step()
    assert_agree(*deepseek)


def test_a_model_with_nothing_to_patch_is_an_error():
    with pytest.raises(ValueError, match="model is a Linear, which has nothing to patch"):
        pt.patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model is of type str"):
        pt.patch("deepseek")
