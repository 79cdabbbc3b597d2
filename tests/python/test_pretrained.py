"""`from_pretrained`, against transformers' own widening load of the same files."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import plait.torch as pt
import pytest
import torch
import transformers
from commands import ROOT, plait, run
from folders import configure, edit
from models import decode, smollm2, tiny_llama, tiny_model, token_ids
from plait.cli.bench import checkpoint
from quantised import make_weight
from safetensors.torch import load_file
from support import assert_same_bits, run_python
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

TINY_V4 = {
    "vocab_size": 96,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "head_dim": 64,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 2,
    "index_n_heads": 2,
    "index_head_dim": 32,
    "sliding_window": 8,
    "initializer_range": 0.1,
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    torch.manual_seed(0)
    checkpoint.write(folder, (32, 32), **TINY_V4)
    return folder


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published, tmp_path / "copy")


def logits_of(model):
    with torch.no_grad():
        return model(token_ids()).logits


def widened(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.float()  # older versions leave some weights in bf16


def test_the_published_format_stays_quantised_and_gives_transformers_logits(published):
    model = pt.from_pretrained(published, dtype=torch.float32)
    torch.testing.assert_close(logits_of(model), logits_of(widened(published)), rtol=0, atol=3e-5)
    layer = model.model.layers[0]
    assert layer.self_attn.o_a_proj.weight.dtype == torch.float8_e4m3fn
    assert layer.mlp.experts.gate_up_proj.dtype == torch.int8
    assert pt.left_to_torch(model) == {}
    assert not model.training


@pytest.mark.slow
def test_tune_takes_its_shapes_from_a_model(published, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_TUNING", str(tmp_path / "tuning.txt"))
    command = f"tune --model {published} --torch --tokens 3 --threads 2 --out {tmp_path}"
    report = json.loads(plait(f"{command} --op linear_fp8,grouped_linear_fp4 --json"))
    assert {each["op"] for each in report["results"]} == {"linear_fp8", "grouped_linear_fp4"}
    run_python(f"""
        import plait.torch, torch
        torch.set_num_threads(2)
        plait.torch.from_pretrained({str(published)!r})(torch.arange(3)[None])
        assert plait.tuning_info().uses >= {len(report["results"])}
    """)
    assert "mhc_post_pre" in plait(f"{command} --op static_pre", status=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norms_promote", [False, True])
def test_a_narrow_model_stays_narrow(published, dtype, norms_promote, monkeypatch):
    """In transformers 5.17, DeepSeek-V4 has Llama's norm, whose result has its weight's type."""
    if norms_promote:
        monkeypatch.setattr(DeepseekV4RMSNorm, "forward", LlamaRMSNorm.forward)
    model, seen = pt.from_pretrained(published, dtype=dtype), set()
    for name, module in model.named_modules():
        if name.endswith(("q_a_proj", "q_b_proj", "o_b_proj", "shared_experts", "lm_head")):
            module.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    model(torch.randint(3, 96, (1, 140)))
    assert seen == {dtype}


def test_a_quantised_model_has_the_same_bits_in_decoding(published):
    model, ids = pt.from_pretrained(published), torch.randint(3, 96, (2, 140))
    with torch.no_grad():
        assert_same_bits(decode(model, ids[:1], 120), model(ids).logits[:1])


@pytest.mark.parametrize("original_names", [True, False])
def test_what_it_saves_loads_again_in_shards(published, tmp_path, original_names):
    model = pt.from_pretrained(published, dtype=torch.float32)
    model.save_pretrained(tmp_path, max_shard_size="200KB", save_original_format=original_names)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_bits(logits_of(pt.from_pretrained(tmp_path)), logits_of(model))
    if original_names:
        torch.testing.assert_close(
            logits_of(widened(tmp_path)), logits_of(model), rtol=0, atol=3e-5
        )


@pytest.mark.parametrize("name", ["Llama", "Qwen3Moe", "hy4", "glm5"])
def test_unquantised_models_load_as_transformers_loads_them(name, tmp_path):
    model = (
        tiny_model(name)
        if name.islower()
        else tiny_llama(name, tie_word_embeddings=name == "Llama")
    )
    model.save_pretrained(tmp_path)
    loaded = pt.from_pretrained(tmp_path)
    assert_same_bits(logits_of(loaded), logits_of(pt.patch(model, whole=True)))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("block", [(32, 32), (128, 128), (1, 32), (10**6, 10**6)])
def test_fp8_experts_whose_halves_cut_through_blocks(block, tmp_path):
    tiny_llama("Qwen3Moe", moe_intermediate_size=48).save_pretrained(tmp_path / "wide")
    shutil.copytree(tmp_path / "wide", tmp_path / "fp8")
    names = [
        name
        for name in load_file(tmp_path / "wide/model.safetensors")
        if name.endswith("proj.weight")
    ]
    shapes = load_file(tmp_path / "wide/model.safetensors")
    weights = {name: make_weight("fp8", shapes[name].shape, block, torch.float32) for name in names}
    edit(
        tmp_path / "wide",
        lambda stored: stored.update(
            {name: each.values().float() for name, each in weights.items()}
        ),
    )

    def quantise(stored):
        for name, (codes, scales, _) in weights.items():
            stored[name], stored[f"{name}_scale_inv"] = (
                codes,
                scales.squeeze() if block[0] > 128 else scales,
            )

    edit(tmp_path / "fp8", quantise)
    got = logits_of(pt.from_pretrained(tmp_path / "fp8"))
    torch.testing.assert_close(got, logits_of(widened(tmp_path / "wide")), rtol=0, atol=3e-5)


def test_casts_and_unpatch_leave_quantised_weights_working(published):
    model = pt.from_pretrained(published)
    expected = logits_of(pt.from_pretrained(published, dtype="float32"))
    assert_same_bits(logits_of(model.float()), expected)
    layer = model.model.layers[1].mlp.type(torch.float32)
    assert layer.experts.down_proj.dtype == torch.int8
    torch.testing.assert_close(logits_of(pt.unpatch(model)), expected, rtol=0, atol=3e-5)
    assert_same_bits(logits_of(pt.patch(model, whole=True)), expected)


def test_lora_trains_over_quantised_weights(published, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_b_proj", "o_b_proj", "q_a_proj"])
    ours, theirs = (
        peft.get_peft_model(torch.manual_seed(0) and model, config)
        for model in (pt.from_pretrained(published, dtype=torch.float32), widened(published))
    )
    ours.load_state_dict(
        {name: each for name, each in theirs.state_dict().items() if "lora" in name}, strict=False
    )
    for model in (ours, theirs):
        optimiser = torch.optim.SGD(
            [each for each in model.parameters() if each.requires_grad], 0.5
        )
        for _ in range(3):
            optimiser.zero_grad()
            model(token_ids(), labels=token_ids()).loss.backward()
            optimiser.step()
    torch.testing.assert_close(logits_of(ours), logits_of(theirs), rtol=0, atol=2e-4)
    assert (
        logits_of(ours) - logits_of(pt.from_pretrained(published, dtype=torch.float32))
    ).abs().max() > 0.01
    ours.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(
        pt.from_pretrained(published, dtype=torch.float32), tmp_path
    )
    assert_same_bits(logits_of(again), logits_of(ours))


def test_adapters_over_fp8_are_not_fp8(published):
    model = pt.from_pretrained(published)
    expected = logits_of(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_b_proj"]))
    assert {each.dtype for each in model.parameters() if each.requires_grad} == {torch.float32}
    assert_same_bits(logits_of(model), expected)


def test_codes_are_never_taken_for_values(published):
    model, wide = pt.from_pretrained(published), pt.patch(widened(published), whole=True)
    name = "model.layers.0.self_attn.q_a_proj.weight"
    for target, source in ((model, wide), (wide, model)):
        expected = logits_of(target)
        with pytest.raises(RuntimeError, match=r"q_a_proj\.weight is torch.* cannot be cast"):
            target.load_state_dict({name: source.state_dict()[name]}, strict=False)
        assert_same_bits(logits_of(target), expected)
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match="down_proj holds quantised codes"):
        logits_of(peft.get_peft_model(model, config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_an_editor_saves_them(published, tmp_path, encoding):
    model = pt.from_pretrained(published)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    again = pt.from_pretrained(tmp_path)
    assert_same_bits(logits_of(again), logits_of(model))
    assert (again.generation_config.max_new_tokens, again.name_or_path) == (3, str(tmp_path))
    for damaged in ('{"weight', "[]", "{}"):
        (tmp_path / "model.safetensors.index.json").write_text(damaged)
        with pytest.raises(ValueError, match=r"index\.json (is damaged|holds a list|has a weight)"):
            pt.from_pretrained(tmp_path)


@pytest.mark.slow
def test_it_compiles_with_inductor(published):
    model = pt.from_pretrained(published, dtype=torch.float32)
    layer = model.model.layers[1].mlp
    x = torch.randn(2, 3, 128)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True)(x), layer(x))


EXPERT, LINEAR = "layers.0.ffn.experts.3.w1", "layers.0.attn.wq_a"


def stored_as(name, convert):
    return lambda stored: stored.update({name: convert(stored[name])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda stored: stored.pop(f"{LINEAR}.scale"),
            "wq_a.weight is stored as F8_E4M3, but it has no scales",
        ),
        (
            lambda stored: stored.pop("norm.weight"),
            "lacks 1 of the model's tensors, such as model.norm.weight",
        ),
        (
            lambda stored: [stored.pop(f"{EXPERT}.{each}") for each in ("weight", "scale")],
            "lacks some of model.layers.0.mlp.experts.gate_up_proj",
        ),
        (
            stored_as(f"{LINEAR}.weight", lambda each: each.float().to(torch.float8_e5m2)),
            "wq_a.weight is stored as F8_E5M2",
        ),
        (
            stored_as(f"{LINEAR}.weight", lambda each: each[:40].clone()),
            r"stored with shape \[40, 128\]; the config expects \[64, 128\]",
        ),
        (
            stored_as(f"{LINEAR}.scale", lambda each: each[:, :3].contiguous()),
            r"wq_a.scale is F8_E8M0 \[2, 3\], which does not cut",
        ),
        (
            stored_as(f"{LINEAR}.scale", lambda each: each[:1].clone()),
            r"wq_a.scale.*blocks of 32 rows",
        ),
        (
            stored_as(f"{EXPERT}.scale", lambda each: each[:, :2].contiguous()),
            r"experts.3.w1.scale is F8_E8M0 \[64, 2\]",
        ),
        (
            stored_as("embed.weight", lambda each: each.to(torch.float8_e4m3fn)),
            "embed.weight is stored as F8_E4M3, but it has no scales",
        ),
    ],
)
def test_a_bad_tensor_is_named(folder, change, message):
    edit(folder, change)
    with pytest.raises(ValueError, match=message):
        pt.from_pretrained(folder)


def test_other_formats_and_options_are_refused_by_name(folder):
    pt.from_pretrained(folder, device_map="auto", trust_remote_code=True, low_cpu_mem_usage=True)
    with pytest.raises(ValueError, match="device_map is 'cuda'"):
        pt.from_pretrained(folder, device_map="cuda")
    with pytest.raises(TypeError, match="has no option load_in_4bit"):
        pt.from_pretrained(folder, load_in_4bit=True)
    for path in (None, "", folder / "none", folder / "model.safetensors", folder.parent):
        with pytest.raises(ValueError, match="path is "):
            pt.from_pretrained(path)
    with pytest.raises(TypeError, match="dtype is int8"):
        pt.from_pretrained(folder, dtype="int8")
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged or incomplete"):
        pt.from_pretrained(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="Plait reads only safetensors"):
        pt.from_pretrained(folder)
    configure(folder, quantization_config={"quant_method": "gptq"})
    with pytest.raises(ValueError, match="is quantised by 'gptq'"):
        pt.from_pretrained(folder)


@pytest.mark.slow
def test_loading_and_generating_take_little_more_than_the_files(tmp_path):
    checkpoint.write(tmp_path, hidden_size=2048, num_attention_heads=16, n_routed_experts=24)
    source = f"""
        import re, torch, transformers, plait.torch as pt
        def resident(field):
            status = open("/proc/self/status").read()
            return 1024 * int(re.search(field + r":\\s*(\\d+)", status)[1])
        transformers.DeepseekV4ForCausalLM
        group = pt.Group.from_name({tmp_path.name!r} + "PLACE"[-1], PLACE)
        before = resident("VmRSS")
        model = pt.from_pretrained({str(tmp_path)!r}, group=group)
        model.generate(torch.arange(3, 67)[None], max_new_tokens=4)
        print(resident("VmHWM") - before)
    """
    stored = (tmp_path / "model.safetensors").stat().st_size
    held_by_all = 2048 * 6016 * 2 + 5e6  # the embedding, mHC and the small products
    with ThreadPoolExecutor(3) as pool:
        places = ("0, 1", "0, 2", "1, 2")
        whole, *halves = map(
            int, pool.map(lambda place: run_python(source.replace("PLACE", place)), places)
        )
    assert whole < 1.15 * stored + 100e6
    assert max(halves) < 1.15 * (stored + held_by_all) / 2 + 100e6


@pytest.mark.slow
def test_the_example_answers_from_real_weights():
    output = run(sys.executable, ROOT / "examples" / "generate.py", "--model", smollm2())
    assert all("Paris" in answer for answer in output.split("FP8:"))


@pytest.mark.slow
def test_the_benchmark(published):
    command = f"bench model --model {published} --prompt 9 --seconds 0.001 --json"
    (row,) = json.loads(plait(f"{command} --ranks 2 --beside plait.torch transformers"))["model"]
    assert list(row["seconds"]) == ["Plait", "2 ranks", "plait.torch", "transformers"]
    assert 0 < row["token_bytes"] < (published / "model.safetensors").stat().st_size
    report = json.loads(plait(f"bench split --model {published} --prompt 9 --json"))["split"]
    assert report["same_bits"]
    whole = sum(each.nbytes for each in pt.from_pretrained(published).parameters())
    assert report["weight_bytes"] < whole
