"""`add_streams`, as it is used: trained, adapted, saved and loaded."""

import copy
import json
import pickle

import peft
import plait.torch as pt
import pytest
import torch
import transformers
from models import download, tiny_llama, token_ids
from support import assert_same_bits, run_python
from torch.testing import assert_close


def tiny(name="Llama", **settings):
    if name != "GPT2":
        return tiny_llama(name, **settings)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=2, n_embd=32, n_head=2, vocab_size=256, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def connections(model):
    return {name: each for name, each in model.named_parameters() if "_connection" in name}


def trained(name="Llama", dtype=torch.float32, **options):
    """With connections that matter."""
    model = pt.add_streams(tiny(name).to(dtype), **options)
    with torch.no_grad():
        for parameter in connections(model).values():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def logits_of(model):
    return model(token_ids()).logits


def gradients_of(model):
    model.zero_grad()
    model(token_ids(), labels=token_ids()).loss.backward()
    return {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("name", ["Llama", "Qwen2", "Qwen3", "Mistral", "Mixtral", "GPT2"])
@pytest.mark.parametrize("variant", ["deepseek_v4", "hy4", "xing4"])
def test_logits_and_generation_start_as_they_were(name, variant):
    model = tiny(name)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    logits, tokens = logits_of(model), model.generate(token_ids(), **options)
    assert pt.add_streams(model, 3, variant=variant) is model
    assert_close(logits_of(model), logits, rtol=1e-4, atol=1e-4)
    assert torch.equal(model.generate(token_ids(), **options), tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_pretrained_weights(name, dtype, tolerance):
    folder = download(name)
    text = transformers.AutoTokenizer.from_pretrained(folder)(
        "A river has many streams.", return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        before = model(**text).logits.float()
        after = pt.add_streams(model)(**text).logits.float()
    assert (after - before).norm() < tolerance * before.norm()


def test_connections_are_fused_across_layers_unless_a_hook_could_edit_the_streams():
    model = trained()
    with pt.count_routes() as routes:
        fused = logits_of(model)
    assert [routes[name, "kernel"] for name in ("mhc_pre", "mhc_post_pre", "mhc_post")] == [2, 2, 2]
    hook = model.model.layers[0].register_forward_hook(lambda *_: None)
    assert_same_bits(logits_of(model), fused)
    hook.remove()
    model.model.layers[0].register_forward_hook(lambda _, __, streams: 2 * streams)
    doubled = logits_of(model)
    with torch.no_grad():
        twin = copy.deepcopy(model)
        twin.model.layers[0]._forward_hooks.clear()
        twin.model.layers[1].register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        assert_same_bits(logits_of(twin), doubled)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(is_reentrant):
    model = trained().train()
    expected = gradients_of(model)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_close(gradients_of(model), expected, rtol=1e-4, atol=1e-6)


def test_connections_stay_in_fp32_and_learn_in_a_bf16_model(tmp_path):
    model = pt.add_streams(tiny()).to(torch.bfloat16)
    before = copy.deepcopy(connections(model))
    assert {each.dtype for each in before.values()} == {torch.float32}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, learning_rate=1e-4, use_cpu=True, report_to=[], save_steps=3
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids()]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert all(
        not torch.equal(each, before[name])
        for name, each in connections(model).items()
        if "layers.1.attn" in name
    )
    loaded = pt.from_pretrained(tmp_path / "checkpoint-3")
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_lora_trains_the_connections_that_it_is_told_of_and_merges(tmp_path):
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj"],
        modules_to_save=["attn_connection", "mlp_connection"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(trained(), config)
    found = {name for name, each in gradients_of(model).items() if each is not None and each.any()}
    assert any("mlp_connection" in name for name in found)
    assert any("lora_A" in name for name in found)
    logits = logits_of(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_close(logits_of(pt.from_pretrained(tmp_path)), logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("Llama", torch.float32), ("GPT2", torch.bfloat16)])
def test_a_saved_model_loads_exactly_in_a_new_process(name, dtype, tmp_path):
    model = pt.patch(trained(name, dtype, streams=3, variant="xing4"), whole=True)
    model.save_pretrained(tmp_path)
    torch.save((token_ids(), logits_of(model)), tmp_path / "expected.pt")
    run_python(f"""
        import plait.torch as pt, torch
        ids, logits = torch.load({str(tmp_path / "expected.pt")!r})
        assert torch.equal(pt.from_pretrained({str(tmp_path)!r})(ids).logits, logits)
    """)


@pytest.mark.parametrize("name", ["Mixtral", "Qwen3Moe", "GPT2"])
def test_a_saved_model_loads_for_plait_and_for_no_class_of_transformers(name, tmp_path):
    tiny(name).save_pretrained(tmp_path / "base")
    model = pt.add_streams(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder)
        loaded = pt.from_pretrained(folder)
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        model = loaded
        for model_class in (type(model), transformers.MistralForCausalLM):
            with pytest.raises(ValueError, match=r"load it with plait\.torch\.from_pretrained"):
                model_class.from_pretrained(folder, dtype=torch.float32)
    # Tokenizers read a folder's config in this way.
    assert (
        transformers.PreTrainedConfig.from_pretrained(folder).vocab_size == model.config.vocab_size
    )


def test_transformers_and_other_formats_refuse_the_folder(tmp_path):
    trained().save_pretrained(tmp_path / "first")
    pt.from_pretrained(tmp_path / "first").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="plait_streams"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["plait_streams"]["format"] = 3
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="reads format 1"):
        pt.from_pretrained(tmp_path)


def test_whole_patching_copies_and_pickles_keep_the_streams():
    model = trained()
    expected = logits_of(model)
    assert_same_bits(logits_of(copy.deepcopy(model)), expected)
    assert_same_bits(logits_of(pickle.loads(pickle.dumps(model))), expected)
    assert_close(logits_of(pt.patch(model, whole=True)), expected, rtol=1e-4, atol=1e-4)
    assert not any("connection" in name for name in pt.left_to_torch(model))
    assert_same_bits(logits_of(pt.unpatch(model)), expected)


@pytest.mark.slow
def test_torch_compile():
    model = trained()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(logits_of(compiled), logits_of(model))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Granite", {"residual_multiplier": 0.9}), ("Gemma2", {}), ("Cohere", {}), ("Olmo2", {})],
)
def test_a_model_whose_layers_differ_is_refused_and_left_as_it_was(name, settings):
    model = tiny(name, **settings)
    names, logits = list(model.state_dict()), logits_of(model)
    with pytest.raises(ValueError, match=f"{name}ForCausalLM, which cannot be given streams"):
        pt.add_streams(model)
    assert list(model.state_dict()) == names
    assert_same_bits(logits_of(model), logits)


def test_a_model_that_edits_what_passes_between_its_layers_is_refused():
    model = tiny()
    model.model.layers[1].register_forward_pre_hook(lambda _, args: args[0] + 1)
    with pytest.raises(ValueError, match="more than hand each layer's result"):
        pt.add_streams(model)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="streams is 17"):
        pt.add_streams(tiny(), 17)
    with pytest.raises(ValueError, match="has streams already"):
        pt.add_streams(trained())
    with pytest.raises(TypeError, match="model is of type Linear"):
        pt.add_streams(torch.nn.Linear(2, 2))
