"""`patch(model, whole=True)`: the original's numbers, and the same bits however a token comes."""

import copy
import functools
import pickle

import peft
import plait.torch as pt
import pytest
import torch
import transformers
from models import FAMILIES, decode, smollm2, tiny_llama, tiny_model, tiny_sparse, token_ids
from support import assert_same_bits

LLAMA_LIKE = ["Llama", "Qwen3", "Mistral", "Qwen3Moe", "Gemma2"]
EXACT = ["deepseek_v4", "hy4", "DeepseekV3", "DeepseekV32", "GlmMoeDsa"]
EXACT += ["Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe"]
# 150 tokens pass the window, both kinds of compression step, and index_topk.
LONG_V4 = {"sliding_window": 16, "index_topk": 6}


def build(name, **settings):
    if name in ("DeepseekV3", "DeepseekV32", "GlmMoeDsa"):
        return tiny_sparse(name)
    return tiny_model(name, **settings) if name in FAMILIES else tiny_llama(name, **settings)


def loss_gradients(model):
    logits = model(token_ids()).logits
    weights = [each for each in model.parameters() if each.requires_grad]
    return logits, torch.autograd.grad(logits.square().mean(), weights, materialize_grads=True)


@pytest.mark.parametrize("name", [*FAMILIES, *LLAMA_LIKE])
def test_logits_and_gradients_are_the_originals(name):
    model = build(name)
    expected, keys = loss_gradients(model), list(model.state_dict())
    pt.patch(model, whole=True)
    with pt.count_routes() as routes:
        got = loss_gradients(model)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-5)
    assert routes["linear", "kernel"] > 0
    assert (routes["attention", "kernel"] > 0) == (name != "Gemma2")  # which caps its logits
    assert list(model.state_dict()) == keys
    with pt.count_routes() as routes:
        assert_same_bits(pt.unpatch(model)(token_ids()).logits, expected[0])
    assert not routes


def assert_same_bits_however_it_comes(model, length):
    ids = torch.randint(3, 96, (3, length))
    with torch.no_grad():
        alone = model(ids[:1]).logits
        assert_same_bits(decode(model, ids[:1], length - 24), alone)
        assert_same_bits(decode(model, ids[:1, :9], 1), alone[:, :9])
        torch.set_num_threads(3)
        mask = torch.ones(3, length + 5, dtype=torch.long)
        mask[0, :5], mask[1, -9:] = 0, 0
        padded = torch.nn.functional.pad(ids, (5, 0), value=7)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        # Older versions count compression steps from the start of the batch, padding and all.
        v4 = transformers.models.deepseek_v4.modeling_deepseek_v4
        if model.config.model_type != "deepseek_v4" or hasattr(v4, "create_compression_mask"):
            assert_same_bits(model(padded, mask, position_ids=positions).logits[:1, 5:], alone)
        assert_same_bits(model(padded.roll(-5, 1), mask.roll(-5, 1)).logits[:1, :-5], alone)
    torch.set_num_threads(1)
    with_gradients = model(ids[:1]).logits
    assert with_gradients.requires_grad
    assert_same_bits(with_gradients, alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", EXACT)
def test_a_token_has_the_same_bits_however_it_comes(name, dtype):
    model = build(name, **LONG_V4 if name == "deepseek_v4" else {})
    assert_same_bits_however_it_comes(pt.patch(model.to(dtype), whole=True), 150)
    assert not pt.left_to_torch(model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_smollm2_has_the_same_bits_however_a_token_comes(dtype):
    assert_same_bits_however_it_comes(pt.from_pretrained(smollm2(), dtype=dtype), 40)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules="all-linear", init_lora_weights=False),
        peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False),
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True),
        peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
    ],
    ids=["LoRA", "LoRA on the embedding", "DoRA", "IA3"],
)
def test_an_adapter_that_is_added_after_patching_keeps_the_same_bits(config):
    model = peft.get_peft_model(pt.patch(build("Llama"), whole=True), config).eval()
    assert_same_bits_however_it_comes(model, 40)
    assert all("Dora" in kind for kind in pt.left_to_torch(model).values())


def test_experts_that_transformers_changed_are_left_to_torch(monkeypatch):
    experts = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts
    model, before = build("Qwen3Moe"), experts.forward
    doubled = functools.wraps(before)(lambda *args, **kwargs: 2 * before(*args, **kwargs))
    monkeypatch.setattr(experts, "forward", doubled)
    expected = model(token_ids()).logits
    torch.testing.assert_close(pt.patch(model, whole=True)(token_ids()).logits, expected)
    assert set(pt.left_to_torch(model).values()) == {"Qwen3MoeExperts"}


def test_indexer_ties_go_to_the_lowest_index():
    model = pt.patch(tiny_model("deepseek_v4", **LONG_V4), whole=True)
    indexer = next(each for name, each in model.named_modules() if name.endswith("indexer"))
    chosen = []
    indexer.register_forward_hook(lambda module, inputs, output: chosen.append(output))
    with torch.no_grad():
        indexer.q_b_proj.weight.zero_()
        model(torch.randint(3, 96, (1, 150)))
    assert chosen[0][0, -1].tolist() == list(range(6))


@pytest.mark.parametrize("name", ["deepseek_v4", "Llama", "Mistral"])
def test_the_static_cache_gives_the_same_bits(name):
    model = pt.patch(build(name), whole=True)
    if name == "deepseek_v4" and not model._can_compile_fullgraph:
        pytest.skip("this transformers has no static cache for DeepSeek-V4")
    options = {
        "max_new_tokens": 12,
        "min_new_tokens": 12,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    dynamic = model.generate(token_ids(), **options)
    static = model.generate(token_ids(), **options, cache_implementation="static")
    assert_same_bits(static.logits, dynamic.logits)


def test_what_is_left_to_torch_is_listed():
    assert pt.left_to_torch(tiny_llama("Llama"))["model.layers.0.self_attn"] == "LlamaAttention"
    left = set(pt.left_to_torch(pt.patch(tiny_llama("Gemma2"), whole=True)).values())
    assert "Gemma2RMSNorm" in left  # which adds 1 to its weight
    left = set(pt.left_to_torch(pt.patch(tiny_model("deepseek_v4"), whole=True)).values())
    assert not left


def test_a_module_that_computes_beside_its_children_is_listed():
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(8, 8)

        def forward(self, x):
            return self.inner(x).logsumexp(-1)

    model = pt.patch(torch.nn.Sequential(Gate()), whole=True).train()
    assert pt.left_to_torch(model, torch.ones(2, 8)) == {"0": "Gate"}
    assert model.training


def test_plain_patch_takes_only_the_hyper_connections_again():
    model = pt.patch(pt.patch(tiny_model("deepseek_v4"), whole=True))
    with pt.count_routes() as routes:
        model(token_ids())
    assert all(name.startswith("mhc") for name, _ in routes)
    with pytest.raises(ValueError, match="with whole=True a Llama-like one"):
        pt.patch(tiny_llama("Llama"))


@pytest.mark.parametrize("name", ["deepseek_v4", "Llama"])
def test_copies_and_pickles(name):
    model = pt.patch(build(name), whole=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(other(token_ids()).logits, model(token_ids()).logits)
        assert pt.left_to_torch(other) == pt.left_to_torch(model)


@pytest.mark.parametrize("name", ["deepseek_v4", "Llama"])
def test_autocast_float64_dropout_and_attention_weights(name):
    original = build(name, attention_dropout=0.3)
    original.set_attn_implementation("eager")
    model = pt.patch(copy.deepcopy(original), whole=True)

    def both(function):
        return [function(torch.manual_seed(0) and each) for each in (model, original)]

    torch.testing.assert_close(
        *both(lambda each: each(token_ids(), output_attentions=True).attentions)
    )
    with torch.autocast("cpu"):
        got, expected = both(lambda each: each(token_ids()).logits)
    assert got.dtype == expected.dtype
    assert (got - expected).abs().median() < 0.03  # a rounding can send a token to another expert
    torch.testing.assert_close(
        *both(lambda each: each.train()(token_ids()).logits), rtol=0, atol=2e-5
    )
    if name == "Llama":  # transformers' experts have no float64
        got, expected = both(lambda each: each.eval().double()(token_ids()).logits)
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-6)  # rotary tables stay fp32


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v4", "Llama"])
def test_it_compiles_whole(name):
    model = pt.patch(build(name, layers=3), whole=True)
    expected = loss_gradients(model)
    compiled = torch.compile(model, fullgraph=model._can_compile_fullgraph, backend="aot_eager")
    got = loss_gradients(compiled)
    assert_same_bits(got[0], expected[0])
    torch.testing.assert_close(got[1], expected[1], rtol=1e-3, atol=2e-5)


def test_a_model_that_is_not_transformers_gets_its_linears():
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.SiLU(), torch.nn.RMSNorm(8, eps=0.1), torch.nn.Tanh()
    )
    x = torch.randn(3, 8)
    expected = model(x)
    torch.testing.assert_close(pt.patch(model, whole=True)(x), expected)
    assert pt.left_to_torch(model)["3"] == "Tanh"
