"""`from_pretrained` on each quantisation format, against the same values in float64."""

import copy
import json

import plait.torch as pt
import pytest
import torch
import transformers
from folders import FORMATS, configure, edit, fp8, quantise, read
from models import tiny_llama, tiny_model, token_ids
from quantised import make_weight
from support import assert_same_bits
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def _on_one_thread():
    """Such small products in float64 spend their time waiting for a second thread."""
    torch.set_num_threads(1)


def logits_of(model):
    with torch.no_grad():
        return model(token_ids(), use_cache=False).logits


def check(model_class, wide, narrow, tolerance=1e-4):
    """It has the values of `wide`, and is the same model once it is saved and loaded again."""
    model = pt.from_pretrained(narrow)
    exact = model_class.from_pretrained(wide, dtype=torch.float64, experts_implementation="eager")
    assert_close(logits_of(model).double(), logits_of(exact.double()), rtol=0, atol=tolerance)
    for original_names in (False, True):
        model.save_pretrained(narrow / "saved", save_original_format=original_names)
        again = pt.from_pretrained(narrow / "saved")
        assert_same_bits(logits_of(again), logits_of(model))
        assert [each.dtype for each in again.parameters()] == [
            each.dtype for each in model.parameters()
        ]
    return model


def write(model, tmp_path, form, *pattern):
    model.save_pretrained(tmp_path / "wide")
    quantise(tmp_path / "wide", tmp_path / "narrow", form, *pattern)
    return type(model), tmp_path / "wide", tmp_path / "narrow"


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_stays_quantised(name, tmp_path):
    sizes = {"hidden_size": 192, "moe_intermediate_size": 160, "num_experts": 3}
    model = check(*write(tiny_llama("Qwen3Moe", 1, **sizes), tmp_path, FORMATS[name]))
    layer = model.model.layers[0]
    weights = (layer.self_attn.o_proj.weight, layer.mlp.experts.gate_up_proj)
    assert [each.element_size() for each in weights] == [1, 1]
    saved = json.loads((tmp_path / "narrow/saved/config.json").read_text())["quantization_config"]
    assert (saved["quant_method"], saved["activation_scheme"]) == ("fp8", "dynamic")
    assert "lm_head" in saved["modules_to_not_convert"]


@pytest.mark.parametrize("name", ["compressed channel", "AutoFP8", "compressed MXFP4"])
def test_transformers_reads_what_is_saved_from_another_format(name, tmp_path):
    places = write(tiny_llama("Llama", 1, intermediate_size=96), tmp_path, FORMATS[name])
    (model := pt.from_pretrained(places[2])).save_pretrained(tmp_path / "saved")
    theirs = places[0].from_pretrained(tmp_path / "saved", dtype=torch.float32).float()
    assert_close(logits_of(theirs), logits_of(model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("width", [128, 256])
def test_experts_of_one_block_down_or_across(width, tmp_path):
    model = tiny_llama(
        "Mixtral", 1, hidden_size=width, intermediate_size=384 - width, num_local_experts=2
    )
    form = FORMATS["fp16 blocks, ragged"]._replace(reshape=torch.squeeze)
    check(*write(model, tmp_path, form))


def test_hy4s_stacked_experts_in_mxfp8(tmp_path):
    model, form = tiny_model("hy4", 2, 64, moe_intermediate_size=32), FORMATS["ModelOpt MXFP8"]
    check(*write(model, tmp_path, form, r"(experts\.(gate_up|down)_proj|q_a_proj\.weight)$"))


def test_a_quantised_head_that_is_stored_under_another_name(tmp_path):
    check(*write(tiny_model("deepseek_v4", 1), tmp_path, FORMATS["DeepSeek's"], r"head\.weight$"))


def test_glm5_with_its_settings_in_its_text_config(tmp_path):
    places = write(tiny_model("glm5", 1), tmp_path, FORMATS["bf16 blocks"], r"language.*mlp.*_proj")
    text = json.loads((places[2] / "config.json").read_text())["text_config"]
    text["quantization_config"] = fp8(32, 32)
    configure(places[2], quantization_config=..., text_config=text)
    assert check(*places).config.quantization_config["weight_block_size"] == [32, 32]


def test_qwen4s_table_in_fp8_shards_with_one_scale(tmp_path):
    text = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text |= {"layer_types": ["linear_attention"] * 2, "num_key_value_heads": 1, "eos_token_id": 2}
    text |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "hc_lowrank": 8}
    text |= {"num_experts": 3, "num_experts_per_tok": 2, "ple_layer_ids": [2], "ple_embed_dim": 32}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "split_ngram_parts": 12}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    config = transformers.Qwen4ExpTextConfig(**text, ngram_vocab_size_base=200)
    form = FORMATS["bf16 blocks"]
    places = write(
        transformers.Qwen4ExpForCausalLM(config), tmp_path, form, r"experts\.\d.*weight$"
    )
    shards = {key: each for key, each in read(places[1]).items() if ".shard_" in key}
    codes = {key: (64 * torch.randn_like(shards[key])).to(torch.float8_e4m3fn) for key in shards}
    path = min(codes).removesuffix(".shard_0.weight")
    edit(places[1], lambda stored: stored.update({key: codes[key].float() / 64 for key in codes}))
    scale = torch.tensor([1 / 64], dtype=torch.bfloat16)
    edit(places[2], lambda stored: stored.update(codes, **{f"{path}.weight_scale": scale}))
    table = check(*places).get_submodule(path)
    narrow = copy.deepcopy(table).bfloat16()
    assert narrow.weight.dtype == torch.float8_e4m3fn
    assert_same_bits(narrow(token_ids()), table(token_ids()).bfloat16())
    with pytest.raises(RuntimeError, match="cannot be cast"):
        table.load_state_dict({"weight": table.weight.float()}, strict=False)


@pytest.mark.parametrize(
    ("pattern", "tied"),
    [
        ("embed_tokens", False),
        ("embed_tokens", True),
        (r"mlp\.gate\.", False),
        (r"s\.1\.up", False),
    ],
)
def test_codes_that_no_kernel_takes_are_widened(pattern, tied, tmp_path):
    model = tiny_llama("Qwen3Moe", 1, tie_word_embeddings=tied)
    places = write(model, tmp_path, FORMATS["bf16 blocks"], pattern)
    with pytest.warns(UserWarning, match="1 quantised weights, such as .* are widened"):
        assert not hasattr(check(*places).config, "quantization_config")


def test_gpt_oss_in_mxfp4(tmp_path):
    tiny_llama("GptOss", intermediate_size=64, num_local_experts=3).save_pretrained(tmp_path)

    def pack(stored):
        for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
            codes, scales, _ = make_weight("fp4", stored.pop(name).mT.shape)
            stored[f"{name}_blocks"] = codes.view(torch.uint8).unflatten(-1, (-1, 16))
            stored[f"{name}_scales"] = scales.view(torch.uint8)

    edit(tmp_path, pack)
    configure(tmp_path, quantization_config={"quant_method": "mxfp4"})
    widen = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=widen)
    with pytest.warns(UserWarning, match="4 quantised weights"):
        assert_close(pt.from_pretrained(tmp_path).state_dict(), theirs.float().state_dict())
