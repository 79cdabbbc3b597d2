"""Qwen4's gated residual under `patch`, against transformers' own."""

import copy
import pickle

import peft
import plait.torch as pt
import pytest
import torch
import transformers
from models import token_ids
from support import assert_same_bits
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(
    not hasattr(transformers, "Qwen4TextConfig"), reason="this transformers has no Qwen4"
)

SMALL = {
    "vocab_size": 256,
    "hidden_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "hc_lowrank": 12,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "initializer_range": 0.1,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}


def tiny_qwen4(form=""):
    torch.manual_seed(0)
    config_class = getattr(transformers, f"Qwen4{form}TextConfig")
    config = config_class(
        **{name: value for name, value in SMALL.items() if hasattr(config_class, name)}
    )
    model = getattr(transformers, f"Qwen4{form}ForCausalLM")(config).eval()
    for name, parameter in model.named_parameters():
        if "hc_norm" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def outcome(model):
    result = model(token_ids(), labels=token_ids())
    result.loss.backward()
    return result.logits, {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }


@pytest.mark.filterwarnings("error:.*left to torch")
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("form", ["", "Moe", "Exp"])
def test_logits_gradients_and_generation(form, whole):
    theirs = tiny_qwen4(form)
    ours = pt.patch(copy.deepcopy(theirs), whole=whole)
    with pt.count_routes() as routes:
        got = outcome(ours)
    assert [routes[name, "kernel"] for name in ("stream_norm", "gated_mix", "mhc_post")] == [
        9,
        9,
        8,
    ]
    assert_close(got, outcome(theirs), rtol=1e-3, atol=1e-4)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(
        ours.generate(token_ids(), **options), theirs.generate(token_ids(), **options)
    )


def test_adapters_hooks_and_checkpointing_are_not_skipped():
    config = peft.LoraConfig(r=2, target_modules=["input_mix_weight_up"], init_lora_weights=False)
    theirs = peft.get_peft_model(tiny_qwen4(), config).train()
    theirs.get_base_model().model.layers[1].mlp_hyper_connection.hc_norm.register_forward_hook(
        lambda _, __, z: 2 * z
    )
    ours = pt.patch(copy.deepcopy(theirs))
    ours.gradient_checkpointing_enable()
    assert_close(outcome(ours), outcome(theirs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_and_autocast(dtype):
    theirs = tiny_qwen4().to(dtype)
    ours = pt.patch(copy.deepcopy(theirs))
    with torch.no_grad(), torch.autocast("cpu"):
        got, expected = (model.model(token_ids())[0] for model in (ours, theirs))
    assert got.dtype == expected.dtype
    assert (got - expected).float().norm() < 0.1 * expected.float().norm()


def test_pickling_and_unpatching():
    model = tiny_qwen4()
    theirs, ours = model(token_ids()).logits, pt.patch(model)(token_ids()).logits
    assert_same_bits(pickle.loads(pickle.dumps(model))(token_ids()).logits, ours)
    assert_same_bits(pt.unpatch(model)(token_ids()).logits, theirs)
