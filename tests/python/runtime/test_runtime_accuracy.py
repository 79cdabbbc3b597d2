"""The runtime beside transformers, and beside float64."""

import copy
import json

import folders
import numpy as np
import plait
import pytest
import torch
import transformers
from families import ALL, CASES, build, logits_of, tokens
from models import smollm2

PROMPT = tokens(150)


def assert_close(got, expected, tolerance=1e-4):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", ALL)
def test_fp32_logits_are_transformers(case, folder_of):
    assert_close(plait.Model(folder_of(case)).logits(PROMPT), logits_of(build(case), PROMPT))


@pytest.mark.parametrize("case", ["deepseek_v4", "qwen3_moe", "mixtral"])
def test_tensors_under_transformers_own_names(case, tmp_path):
    model = build(case)
    model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="200KB")
    assert_close(plait.Model(tmp_path).logits(PROMPT), logits_of(model, PROMPT))


@pytest.mark.parametrize("case", ["llama, biases", "qwen2"])
def test_far_into_a_sequence(case, tmp_path):
    model, prompt = build(case), tokens(2048)
    model.save_pretrained(tmp_path)
    assert_close(plait.Model(tmp_path).logits(prompt), logits_of(model, prompt))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_no_further_from_float64_than_transformers(case, dtype, tmp_path):
    """By the median token, as any rounding can flip some token's choice of experts or keys."""
    model = build(case).to(dtype)
    model.save_pretrained(tmp_path)
    exact = logits_of(copy.deepcopy(model).double(), PROMPT)
    # Loaded, it keeps some parts in fp32, with which fp16 fails, and in 5.17 DeepSeek-V4 too.
    is_old = transformers.__version__.startswith("5.17.") and "deepseek_v4" in case
    if dtype == torch.bfloat16 and not is_old:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(tmp_path, experts_implementation="eager")
    theirs = logits_of(model, PROMPT)
    ours = plait.Model(tmp_path)
    assert ours.dtype == {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]

    def error_of(logits):
        return np.median(np.linalg.norm(logits - exact, axis=1))

    assert error_of(ours.logits(PROMPT)) <= error_of(theirs)


def test_a_config_of_deepseeks_own_form(tmp_path):
    """With the real rates, 128 among them, and a layer that predicts further tokens."""
    model = build("deepseek_v4", compress_rates=None, layer_types=None, compress_ratios=[0, 4, 128])
    model.save_pretrained(tmp_path)
    folders.configure(
        tmp_path,
        **dict.fromkeys(
            [
                "layer_types",
                "mlp_layer_types",
                "compress_rates",
                "rope_parameters",
                "partial_rotary_factor",
            ],
            ...,
        ),
        compress_ratios=[0, 4, 128, 0],
        num_hash_layers=1,
        qk_rope_head_dim=8,
        rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
    )
    folders.edit(tmp_path, lambda stored: stored.update({"mtp.0.norm.weight": torch.ones(3)}))
    prompt = tokens(400)
    assert_close(plait.Model(tmp_path).logits(prompt), logits_of(model, prompt))


@pytest.mark.parametrize("name", folders.FORMATS)
def test_every_format_of_the_reader(name, tmp_path):
    wide, narrow = tmp_path / "wide", tmp_path / "narrow"
    sizes = {
        "hidden_size": 192,
        "head_dim": 32,
        "intermediate_size": 320,
        "moe_intermediate_size": 352,
    }
    build("qwen3_moe", **sizes).save_pretrained(wide)
    folders.quantise(wide, narrow, folders.FORMATS[name])
    model = plait.Model(narrow)
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(wide), PROMPT)
    assert_close(model.logits(PROMPT), expected, 1e-4 * np.abs(expected).max())
    assert model.info()["weight_bytes"] < plait.Model(wide).info()["weight_bytes"] / 3


def nearest(values, grid):
    """Ties go to the even code."""
    distances = (values.abs()[..., None] - grid).abs()
    odd = torch.arange(len(grid)) % 2
    return values.sign() * grid[(distances + 1e-12 * odd).argmin(-1)]


@pytest.mark.parametrize("quantize", ["fp8", "mxfp4"])
def test_quantize_rounds_each_run_with_the_better_of_two_scales(quantize, tmp_path):
    model = build("llama", hidden_size=96, head_dim=32, intermediate_size=64)
    model.save_pretrained(tmp_path)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    if quantize == "fp8":
        grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            runs = weight.double().reshape(-1, 32)
            fine = 2 ** (runs.abs().amax(1, True).log2().floor() - grid[-1].log2().floor())
            first, second = (nearest(runs / scale, grid) * scale for scale in (fine, 2 * fine))
            errors = [(each - runs).square().sum(1, True) for each in (first, second)]
            weight.copy_(torch.where(errors[0] <= errors[1], first, second).reshape(weight.shape))
    assert_close(plait.Model(tmp_path, quantize=quantize).logits(PROMPT), logits_of(model, PROMPT))


@pytest.mark.slow
def test_a_real_model():
    folder = smollm2()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "user", "content": "Name the capital of France, in 日本語 too."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :].tolist()
    model = plait.Model(folder, "fp32")
    assert model.chat_prompt(messages) == prompt
    reply = model.chat(messages, max_tokens=20)
    assert (reply.tokens, reply.text) == (
        expected,
        tokenizer.decode(expected, skip_special_tokens=True),
    )
    assert_close(model.logits(prompt), logits_of(theirs, prompt), 3e-4)  # its logits reach 40


def test_settings_that_older_configs_leave_out(tmp_path):
    model = build(
        "mistral", sliding_window=4096, rope_parameters=None, head_dim=12, rms_norm_eps=1e-6
    )
    model.save_pretrained(tmp_path)
    kept = [
        "model_type",
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    ]
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps({key: config[key] for key in kept}))
    assert_close(plait.Model(tmp_path).logits(PROMPT), logits_of(model, PROMPT))
