"""Where a patched DeepSeek-V4 follows DeepSeek, and not transformers."""

import plait.torch as pt
import pytest
import torch
import transformers
from models import tiny_llama, tiny_model, token_ids
from support import assert_same_bits
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("no_gradients")

LAYER_TYPES = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
PACKED = torch.cat([torch.arange(20), torch.arange(30)])[None]


def every_kind_of_layer():
    return tiny_model("deepseek_v4", 3, layer_types=LAYER_TYPES, sliding_window=16, index_topk=6)


def test_a_bf16_router_chooses_the_experts_of_exact_scores():
    source = transformers.models.deepseek_v4.modeling_deepseek_v4
    router = source.DeepseekV4TopKRouter(transformers.DeepseekV4Config(hidden_size=512))
    router.weight = torch.nn.Parameter((torch.randn(256, 512) / 15).bfloat16())
    router.e_score_correction_bias = torch.randn(256) / 20
    x = torch.randn(500, 512).bfloat16()
    scores = functional.softplus(x.double() @ router.weight.double().T).sqrt()
    expected = (scores + router.e_score_correction_bias).topk(6).indices.sort().values
    pt.patch(torch.nn.Sequential(router), whole=True)
    assert torch.equal(router(x)[2].sort().values, expected)


def test_compressors_and_logits_of_a_bf16_model_are_computed_in_fp32():
    model, seen = pt.patch(every_kind_of_layer().bfloat16(), whole=True), {}
    for name, module in model.named_modules():
        if name.endswith(("compressor.kv_proj", "compressor.gate_proj", "lm_head")):
            module.register_forward_hook(lambda *call: seen.update({call[0]: call[1:]}))
    assert model(torch.randint(3, 96, (1, 140))).logits.dtype == torch.float32
    assert len(seen) == 5
    for module, ((x,), y) in seen.items():
        expected = x.double() @ module.weight.double().T
        torch.testing.assert_close(y.double(), expected, rtol=0, atol=1e-5)


def test_a_bf16_model_has_the_same_bits_with_the_static_cache():
    model = pt.patch(every_kind_of_layer().bfloat16(), whole=True)
    if not model._can_compile_fullgraph:
        pytest.skip("this transformers has no static cache for DeepSeek-V4")
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    dynamic = model.generate(token_ids(), **options)
    static = model.generate(token_ids(), **options, cache_implementation="static")
    assert_same_bits(static.logits, dynamic.logits)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": PACKED},
        {"position_ids": PACKED, "attention_mask": torch.ones_like(PACKED)},
        {"attention_mask": torch.tensor([[1] * 20 + [2] * 30])},
        {"cu_seq_lens_q": torch.tensor([0, 20, 50])},
    ],
    ids="+".join,
)
def test_packed_documents_are_refused(packing, whole):
    model = pt.patch(every_kind_of_layer(), whole=whole)
    with pytest.raises(ValueError, match="give each document a row of its own"):
        model(torch.randint(3, 96, (1, 50)), use_cache=False, **packing)


def test_a_llama_keeps_packed_documents_apart():
    model, ids = pt.patch(tiny_llama("Llama"), whole=True), torch.randint(3, 96, (1, 50))
    packed = model(ids, position_ids=PACKED, use_cache=False).logits
    assert_same_bits(packed[:, 20:], model(ids[:, 20:]).logits)
