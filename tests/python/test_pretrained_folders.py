"""A folder means what its files say. The reference is transformers, where it loads one rightly."""

import json
import shutil

import peft
import plait.torch as pt
import pytest
import torch
import transformers
from folders import FORMATS, configure, edit, quantise, read
from models import tiny_llama, token_ids
from support import assert_same_bits
from torch.testing import assert_close
from transformers import AutoModelForCausalLM as Auto

HEAD, EMBEDDING, LAYER = "lm_head.weight", "model.embed_tokens.weight", "model.layers"


@pytest.fixture
def folder(tmp_path):
    tiny_llama("Llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def tensors_of(model):
    return dict(model.named_buffers()) | model.state_dict()


def assert_loads_alike(folder, loader=Auto, **options):
    ours, theirs = pt.from_pretrained(folder, **options), loader.from_pretrained(folder, **options)
    assert isinstance(ours, type(theirs))
    assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0)
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))
    assert getattr(ours, "generation_config", None) == getattr(theirs, "generation_config", None)
    return ours


def rename(change):
    return lambda stored: stored.update({change(key): stored.pop(key) for key in list(stored)})


def add(key, *shape):
    return lambda stored: stored.update({key: torch.ones(shape or 1)})


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored.pop(HEAD),
        lambda stored: stored.pop(EMBEDDING),
        lambda stored: stored.update({HEAD: stored[EMBEDDING].clone()}),
        lambda stored: (stored.pop(HEAD), rename(lambda key: key.removeprefix("model."))(stored)),
    ],
)
def test_tied_weights_under_either_name_or_both(folder, change):
    configure(folder, tie_word_embeddings=True)
    edit(folder, change)
    model = assert_loads_alike(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_head_that_differs_is_untied_for_good(folder):
    configure(folder, tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="lm_head.weight is not tied"):
        model = assert_loads_alike(folder)
    model.tie_weights()
    model.save_pretrained(folder / "again")
    assert_close(read(folder / "again"), read(folder), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda stored: stored.pop(HEAD), {}, "lacks 1 of the model's tensors, such as lm_head"),
        (len, {"num_hidden_layers": 1}, f"hold {LAYER}.1.* no place for it"),
        (len, {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, "no place for it"),
        (add(f"{LAYER}.0.self_attn.q_proj.bias", 64), {}, "q_proj.bias.* no place for it"),
        (add(f"{LAYER}.0.self_attn.q_norm.weight", 16), {}, "q_norm.weight.* no place for it"),
        (add("lm_head.bias", 96), {}, "lm_head.bias.* no place for it"),
        (add("norm.weight", 64), {}, "model.norm.weight is stored twice"),
        (lambda stored: stored.update({HEAD: stored[HEAD].int()}), {}, "stored as I32"),
        (len, {"num_hidden_layers": 4000}, "far more layers or experts than the 21 stored"),
        (len, {"vocab_size": 10**12}, r"the config expects \[1000000000000, 64\]"),
        (len, {"vocab_size": 10**30}, "the config makes no LlamaForCausalLM"),
        (len, {"architectures": ["MyForCausalLM"], "auto_map": {}}, "never runs a checkpoint's"),
        (len, {"architectures": "LlamaModel"}, "architectures"),
        (len, {"transformers_weights": "../model/model.safetensors"}, "inside the folder"),
    ],
)
def test_files_that_disagree_with_the_config_are_refused(folder, change, settings, message):
    edit(folder, change)
    configure(folder, **settings)
    with pytest.raises(ValueError, match=message):
        pt.from_pretrained(folder)


def test_experts_are_counted_and_numbered(tmp_path):
    tiny_llama("Qwen3Moe", 1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"the config expects \[1000000, "):
        pt.from_pretrained(tmp_path, num_experts=10**6)
    edit(tmp_path, rename(lambda key: key.replace("experts.2.", "experts.7.")))
    with pytest.raises(ValueError, match="no piece number 2"):
        pt.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("error:.*leaves out")
def test_tensors_that_change_nothing_are_passed_over(folder):
    spare = (f"{LAYER}.2.eh_proj.weight", f"{LAYER}.2.mlp.up_proj.weight", "mtp.fc.weight")
    for key in (*spare, f"{LAYER}.0.self_attn.rotary_emb.inv_freq", f"{LAYER}.0.self_attn.k_scale"):
        edit(folder, add(key))
    assert_loads_alike(folder)
    edit(folder, add("v_head.summary.weight"))
    with pytest.warns(UserWarning, match="leaves out the stored v_head"):
        assert_loads_alike(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"torch_dtype": "auto", "quantization_config": None, "device_map": {"": "cpu"}},
        {"torch_dtype": torch.float16, "device_map": torch.device("cpu")},
        {"dtype": "bfloat16", "torch_dtype": "float16", "use_safetensors": True},
        {"dtype": "auto", "torch_dtype": torch.float16, "ignore_mismatched_sizes": True},
        {"device_map": "cpu", "offload_folder": None, "offload_buffers": True, "tp_size": None},
        {"num_hidden_layers": 1, "pad_token_id": 5},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3)},
    ],
    ids=str,
)
def test_options(folder, options):
    assert_loads_alike(folder, **options)


def test_a_config_as_an_object_a_folder_or_a_file(folder, tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=1)
    config.save_pretrained(tmp_path)
    before = config.to_dict()
    for given in (config, tmp_path, tmp_path / "config.json"):
        model = pt.from_pretrained(folder, config=given, rms_norm_eps=0.5, dtype="float16")
        assert (len(model.model.layers), model.config.rms_norm_eps) == (1, 0.5)
    assert config.to_dict() == before
    with pytest.raises(TypeError, match="config is 7"):
        pt.from_pretrained(folder, config=7)
    with pytest.raises(TypeError, match="unexpected keyword argument 'do_sample'"):
        pt.from_pretrained(folder, do_sample=True)
    (folder / "config.json").unlink()
    assert_loads_alike(folder, config=transformers.LlamaConfig(**before | {"num_hidden_layers": 2}))


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_the_dtype_of_the_files_serves_where_the_config_has_none(folder, stored):
    edit(
        folder,
        lambda own: own.update({key: own[key].to(stored) for key in own if "norm" not in key}),
    )
    configure(folder, dtype=...)
    assert assert_loads_alike(folder).dtype == stored
    for spelling in ("bfloat16", "torch.bfloat16"):
        configure(folder, torch_dtype=spelling)
        assert pt.from_pretrained(folder).dtype == torch.bfloat16
    configure(folder, dtype="float16", torch_dtype="float32")
    assert assert_loads_alike(folder).dtype == torch.float16


def test_weights_in_other_files(folder):
    tiny_llama("Llama").save_pretrained(folder, variant="ema", max_shard_size="100KB")
    assert_loads_alike(folder, variant="ema")
    assert_loads_alike(folder.parent, subfolder="model")
    configure(folder, transformers_weights="other.safetensors")
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    assert_loads_alike(folder)


def test_generation_settings_in_an_older_config(folder):
    (folder / "generation_config.json").unlink()
    configure(folder, do_sample=True, temperature=0.3, max_length=9)
    assert assert_loads_alike(folder).generation_config.temperature == 0.3


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification", "Model"])
def test_the_class_is_the_one_that_the_config_names(head, tmp_path):
    model_class = getattr(transformers, f"Llama{head}")
    model = model_class(tiny_llama("Llama", tie_word_embeddings=True).config).eval()
    model.save_pretrained(tmp_path)
    assert_close(assert_loads_alike(tmp_path, model_class)(token_ids())[0], model(token_ids())[0])
    if head != "Model":  # the stored head also says which class it is
        configure(tmp_path, architectures=...)
        assert_loads_alike(tmp_path, model_class)


@pytest.mark.filterwarnings("ignore:.*says that lm_head.weight is in")
def test_an_index_may_list_a_tensor_that_is_absent_only_if_none_is_needed(tmp_path):
    tiny_llama("Llama", tie_word_embeddings=True).save_pretrained(tmp_path, max_shard_size="100KB")
    index = json.loads((file := tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"][HEAD] = index["weight_map"][EMBEDDING]
    file.write_text(json.dumps(index))
    assert_loads_alike(tmp_path)
    with pytest.raises(ValueError, match="lacks 1 of the model's tensors, such as lm_head"):
        pt.from_pretrained(tmp_path, tie_word_embeddings=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"architectures": ...},
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": ["MistralForCausalLM"]},
        {"auto_map": {"AutoModelForCausalLM": "modeling.LlamaForCausalLM"}},
    ],
    ids=str,
)
def test_a_class_that_is_named_loosely(folder, settings):
    configure(folder, **settings)
    assert_loads_alike(folder)


def test_an_encoder_and_a_decoder(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=16, d_ff=16, d_kv=8, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_loads_alike(tmp_path, transformers.AutoModelForSeq2SeqLM)


def test_a_model_of_text_and_images_keeps_whatever_is_stored(tmp_path):
    text = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_loads_alike(tmp_path, transformers.AutoModelForImageTextToText)
    text_only = pt.from_pretrained(tmp_path, architectures=["Qwen3_5ForCausalLM"])
    edit(tmp_path, lambda stored: [stored.pop(key) for key in list(stored) if "visual" in key])
    assert_close(tensors_of(assert_loads_alike(tmp_path)), tensors_of(text_only), rtol=0, atol=0)


def test_experts_that_are_stored_transposed(tmp_path):
    text = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    text |= {"moe_intermediate_size": 8, "num_experts": 3, "num_key_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    model.save_pretrained(tmp_path, save_original_format=False)
    keys = [key for key in read(tmp_path) if ".experts." in key]
    edit(tmp_path, lambda stored: stored.update({key: stored[key].mT.contiguous() for key in keys}))
    assert_close(pt.from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("base", ["wide", "quantised", "with streams", "beside it"])
def test_an_adapters_folder(base, folder, tmp_path):
    if base == "quantised":
        quantise(folder, folder := tmp_path / "narrow", FORMATS["compressed channel"])
    if base == "with streams":
        pt.add_streams(pt.from_pretrained(folder)).save_pretrained(folder)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = pt.patch(peft.get_peft_model(pt.from_pretrained(folder), config), whole=True)
    model.save_pretrained(adapter := tmp_path / "adapter")
    if base == "beside it":
        shutil.copytree(folder, adapter, dirs_exist_ok=True)
        shutil.rmtree(folder)
    assert_same_bits(pt.from_pretrained(adapter)(token_ids()).logits, model(token_ids()).logits)


@pytest.mark.filterwarnings("ignore:.*leaves out the stored lm_head")
@pytest.mark.parametrize(
    ("stored", "head", "settings"),
    [
        ("ForCausalLM", "ForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("ForCausalLM", "ForTokenClassification", {"task_type": "TOKEN_CLS"}),
        ("ForCausalLM", "Model", {"task_type": "FEATURE_EXTRACTION"}),
        ("Model", "ForCausalLM", {"task_type": "CAUSAL_LM"}),
        ("ForCausalLM", "ForCausalLM", {"use_dora": True}),
        ("ForCausalLM", "ForCausalLM", {"modules_to_save": ["norm"]}),
    ],
    ids=str,
)
def test_an_adapter_gives_the_model_that_was_trained(stored, head, settings, tmp_path):
    config = tiny_llama("Llama", tie_word_embeddings=True).config
    getattr(transformers, f"Llama{stored}")(config).save_pretrained(tmp_path / "base")
    base = getattr(transformers, f"Llama{head}").from_pretrained(tmp_path / "base", num_labels=3)
    trained = peft.get_peft_model(base, peft.LoraConfig(r=2, **settings)).eval()
    for parameter in trained.parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    trained.save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(file.read_text(), "utf-8-sig")  # as Notepad would save it
    model = pt.from_pretrained(tmp_path)
    assert isinstance(model, type(base))
    assert_close(model(token_ids())[0], trained(token_ids())[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"r": 4}, r"and its base disagree on .*lora_[AB]"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens, which only a PeftModel"),
        ({"num_virtual_tokens": 5}, "sets num_virtual_tokens"),
        ({"peft_type": "lora"}, r"peft cannot read the adapter_config\.json in .*: 'lora'"),
        ({"lora_dropout": "n/a"}, "the adapter in .* cannot be loaded"),
        ({"peft_type": None}, "peft_type of None"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path of None"),
    ],
)
def test_an_adapters_settings_that_cannot_be_honoured(folder, tmp_path, settings, message):
    peft.get_peft_model(pt.from_pretrained(folder), peft.LoraConfig(r=2)).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises(ValueError, match=message):
        pt.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore:.*leaves out the stored score")
def test_an_adapter_that_does_not_fit(folder, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(pt.from_pretrained(folder), config).save_pretrained(tmp_path)
    edit(tmp_path, add("base_model.model.score.weight", 1, 64), "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"and its base disagree on .*score"):
        pt.from_pretrained(tmp_path)
