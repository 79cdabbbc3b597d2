"""Whatever is done to a model, before or after `patch`, it computes what the original would."""

import copy
import functools

import peft
import plait.torch as pt
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from models import FAMILIES, layers_of, text_model_of, tiny_model, token_ids
from torch import nn
from torch.nn.utils import parametrize

pytestmark = pytest.mark.slow

IDS = token_ids()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def halve(value):
    """Its first tensor."""
    return (value[0] / 2, *value[1:]) if isinstance(value, tuple) else value / 2


class Halve(nn.Module):
    def forward(self, value):
        return halve(value)


class HalveAfter(ModelHook):
    def post_forward(self, module, output):
        return halve(output)


def halve_input(module, args, kwargs):
    return (
        (halve(args), kwargs)
        if args
        else (args, {**kwargs, "hidden_states": kwargs["hidden_states"] / 3})
    )


def replace_forward(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: halve(inner(*args, **kwargs))


def subclass(module):
    class Halved(type(module)):
        def forward(self, *args, **kwargs):
            return halve(super().forward(*args, **kwargs))

    module.__class__ = Halved


TOUCHES = {
    "hook": lambda module: module.register_forward_hook(lambda _, args, output: halve(output)),
    "pre-hook": lambda module: module.register_forward_pre_hook(halve_input, with_kwargs=True),
    "forward": replace_forward,
    "subclass": subclass,
    "accelerate": lambda module: add_hook_to_module(module, HalveAfter()),
}
PLACES = [
    *("layers.1", "hc_head", "hc_head.input_norm", "layers.1.self_attn", "layers.1.mlp"),
    *("layers.1.attn_hc", "layers.1.attn_hc.input_norm", "layers.1.input_layernorm"),
    *("layers.1.ffn_hc", "layers.1.ffn_hc.input_norm", "layers.1.post_attention_layernorm"),
]


@functools.cache
def model_and_logits(family):
    model = tiny_model(family, layers=4 if family == "glm5" else 3)
    return model, model(IDS).logits


def assert_followed(change, family="deepseek_v4"):
    """Both before and after patching."""
    model, unchanged = model_and_logits(family)
    original, early, late = (copy.deepcopy(model) for _ in range(3))
    pt.patch(late)(IDS)
    for each in (original, early, late):
        torch.manual_seed(0)
        change(each)
    expected = original(IDS).logits
    assert not torch.allclose(expected, unchanged, rtol=1e-3, atol=1e-3)
    for patched in (pt.patch(early), late):
        assert_close(patched(IDS).logits, expected)
    return early, late


@pytest.mark.parametrize("touch", TOUCHES)
@pytest.mark.parametrize("place", PLACES)
def test_anything_around_any_module(place, touch):
    def change(model):
        if touch == "pre-hook" and place.endswith("norm"):  # which would undo a mere factor
            hook = lambda _, args: args[0].roll(1, -1)  # noqa: E731
            return model.model.get_submodule(place).register_forward_pre_hook(hook)
        return TOUCHES[touch](model.model.get_submodule(place))

    assert_followed(change)


def first(model):
    return layers_of(model)[1].attn_hc


EDITS = {
    "in place": lambda model: first(model).fn.neg_(),
    "through data": lambda model: first(model).fn.data.neg_(),
    "new data": lambda model: setattr(first(model).fn, "data", -first(model).fn),
    "new parameter": lambda model: setattr(first(model), "fn", nn.Parameter(-first(model).fn)),
    "parametrized": lambda model: parametrize.register_parametrization(first(model), "fn", Halve()),
    "parametrized norm": lambda model: parametrize.register_parametrization(
        layers_of(model)[1].input_layernorm, "weight", Halve()
    ),
    "eps": lambda model: setattr(first(model), "hc_eps", 0.5),
    "norm's eps": lambda model: vars(first(model).input_norm).update(eps=9.0, variance_epsilon=9.0),
    "another norm": lambda model: setattr(
        first(model), "input_norm", nn.Sequential(first(model).input_norm, Halve())
    ),
    "a constant output": lambda model: layers_of(model)[1].mlp.register_forward_hook(
        lambda _, args, y: y.mean((0, 1))
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("edit", EDITS)
def test_edited_weights_and_settings(edit, family):
    assert_followed(EDITS[edit], family)


def test_a_parametrization_can_be_removed_and_outlives_unpatch():
    early, late = assert_followed(EDITS["parametrized"])
    expected = late(IDS).logits
    assert_close(pt.unpatch(late)(IDS).logits, expected)
    for model in (early, late):
        parametrize.remove_parametrizations(first(model), "fn")
        assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["q_a_proj"], "modules_to_save": ["input_layernorm", "ffn_hc"]},
        {"target_modules": [], "target_parameters": ["attn_hc.fn"]},
    ],
)
def test_adapters(targets):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **targets)
    assert_followed(lambda model: peft.inject_adapter_in_model(copy.deepcopy(config), model))


@pytest.mark.parametrize("place", ["", "attn_hc", "attn_hc.input_norm", "input_layernorm"])
def test_a_forward_replaced_on_its_class_after_patching(place, monkeypatch):
    model, unchanged = model_and_logits("deepseek_v4")
    patched, changed = (
        pt.patch(copy.deepcopy(model)),
        type(layers_of(model)[0].get_submodule(place)),
    )
    inner = changed.forward
    monkeypatch.setattr(changed, "forward", lambda *a, **k: halve(inner(*a, **k)))
    assert not torch.allclose(model(IDS).logits, unchanged, rtol=1e-3, atol=1e-3)
    assert_close(patched(IDS).logits, model(IDS).logits)


def with_a_factor(forward):
    return lambda self, *args, **kwargs: halve(forward(self, *args, **kwargs))


def reordered(forward):
    def changed(self, *args, **kwargs):
        self.attn_hc, self.ffn_hc = self.ffn_hc, self.attn_hc
        try:
            return forward(self, *args, **kwargs)
        finally:
            self.attn_hc, self.ffn_hc = self.ffn_hc, self.attn_hc

    return changed


def with_a_clamp(forward):
    return lambda self, x, **kwargs: forward(self, x.clamp(-5e4, 5e4), **kwargs)


def with_a_new_argument(forward):
    def changed(self, *args, **kwargs):
        return forward(self, *args, **{**kwargs, "new_option": 1})

    return changed


@pytest.mark.parametrize(
    ("place", "change"),
    [
        *(
            ("layers.0", each)
            for each in (with_a_factor, reordered, with_a_clamp, with_a_new_argument)
        ),
        *(
            (place, with_a_factor)
            for place in ("layers.0.attn_hc", "hc_head", "hc_head.input_norm")
        ),
    ],
)
def test_a_change_in_transformers_is_noticed_by_its_numbers(place, change, monkeypatch):
    model = model_and_logits("deepseek_v4")[0]
    changed = type(model.model.get_submodule(place))
    forward = functools.update_wrapper(change(changed.forward), changed.forward)
    monkeypatch.setattr(changed, "forward", forward)
    with pytest.warns(UserWarning, match="is left to torch"):
        patched = pt.patch(copy.deepcopy(model))
    assert_close(patched(IDS).logits, model(IDS).logits)


def test_a_changed_norm_is_not_folded(monkeypatch):
    model = model_and_logits("deepseek_v4")[0]
    changed = type(layers_of(model)[0].input_layernorm)
    monkeypatch.setattr(
        changed, "forward", functools.wraps(changed.forward)(with_a_factor(changed.forward))
    )
    assert_close(pt.patch(copy.deepcopy(model))(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("in_fp32", [("layernorm", "_hc"), ("mlp",), ("self_attn",)])
def test_the_streams_have_the_originals_type_under_autocast(in_fp32, family):
    model = copy.deepcopy(model_and_logits(family)[0]).bfloat16()
    for name, module in model.named_modules():
        if name.endswith(in_fp32):
            module.float()
            if "_hc" not in in_fp32:
                module.register_forward_hook(
                    lambda _, args, y: (y[0].float(), *y[1:]) if isinstance(y, tuple) else y.float()
                )
    with torch.autocast("cpu"):
        try:
            expected = model(IDS, output_hidden_states=True).hidden_states
        except RuntimeError as error:
            pytest.skip(f"this version of transformers cannot run the original so: {error}")
        got = pt.patch(copy.deepcopy(model))(IDS, output_hidden_states=True).hidden_states
    assert [x.dtype for x in got] == [x.dtype for x in expected]


def test_a_type_without_kernels_is_left_to_torch():
    model = copy.deepcopy(model_and_logits("deepseek_v4")[0])
    head, x = text_model_of(pt.patch(model)).hc_head, torch.randn(1, 2, 4, 48).double()
    assert torch.equal(head(x), text_model_of(pt.unpatch(model)).hc_head(x))
