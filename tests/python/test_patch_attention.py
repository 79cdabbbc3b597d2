"""A whole-patched model attends as the original does, whatever its family and its arguments."""

import copy

import plait.torch as pt
import pytest
import torch
import transformers
from models import SPARSE, tiny_llama, tiny_sparse, token_ids
from support import assert_same_bits

pytestmark = pytest.mark.usefixtures("no_gradients")


def with_patched_copy(model, implementation):
    model.set_attn_implementation(implementation)
    return model, pt.patch(copy.deepcopy(model), whole=True)


def left_padded(length):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, :5] = 0
    return {"input_ids": torch.randint(3, 96, (2, length)), "attention_mask": mask}


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_attention_stays_sparse_past_its_top_k(name, implementation):
    original = tiny_sparse(name)
    if implementation == "sdpa" and not original._supports_sdpa:
        pytest.skip("transformers has no sdpa for this family")
    original, model = with_patched_copy(original, implementation)
    ids = torch.randint(3, 96, (1, 64))
    with pt.count_routes() as routes:
        torch.testing.assert_close(model(ids).logits, original(ids).logits, rtol=0, atol=1e-4)
    assert routes["linear", "kernel"] > 0
    assert model.config._attn_implementation == implementation


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "name", ["Llama", "Mistral", "Qwen2", "Gemma2", "Gemma3Text", "GptOss", "Olmo2", "Cohere2"]
)
def test_windows_and_left_padding_give_the_originals_logits_and_loss(name, implementation):
    experts = {"num_local_experts": 4} if name == "GptOss" else {}
    original = tiny_llama(name, sliding_window=16, **experts)
    if implementation == "sdpa" and not original._supports_sdpa:
        pytest.skip("transformers has no sdpa for this family")
    original, model = with_patched_copy(original, implementation)
    batch = left_padded(50)
    got, expected = (each(**batch, labels=batch["input_ids"]) for each in (model, original))
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(got.loss, expected.loss)


def test_left_padding_without_positions_changes_no_bit():
    model, batch = pt.patch(tiny_llama("Llama"), whole=True), left_padded(30)
    alone = model(batch["input_ids"][:1, 5:]).logits
    assert_same_bits(model(**batch, use_cache=False).logits[:1, 5:], alone)


def test_a_config_may_ask_for_attention_weights(tmp_path):
    original, model = with_patched_copy(tiny_llama("Llama"), "eager")
    original.config.output_attentions = model.config.output_attentions = True
    assert len(model(token_ids()).attentions) == 2
    torch.testing.assert_close(model(token_ids()).attentions, original(token_ids()).attentions)
    model.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).output_attentions


def test_a_hook_on_eager_attention_sees_its_weights():
    seen = []
    for model in with_patched_copy(tiny_llama("Llama"), "eager"):
        attention = model.model.layers[1].self_attn
        attention.register_forward_hook(lambda module, inputs, output: seen.append(output[1]))
        model(token_ids())
    torch.testing.assert_close(*seen)


def test_an_unknown_argument_leaves_attention_to_transformers():
    model = pt.patch(tiny_llama("Llama"), whole=True)
    with pt.count_routes() as routes, pytest.warns(UserWarning, match="the argument novelty"):
        model(token_ids(), novelty=2.0)
    assert routes["attention", "kernel"] == 0


def test_an_unpatched_model_beside_a_patched_one_stays_on_torch():
    original, _ = with_patched_copy(tiny_llama("Llama"), "sdpa")
    with pt.count_routes() as routes:
        original(token_ids())
    assert not routes


def test_continuous_batching_gives_the_originals_tokens():
    def tokens_of(model):
        results = model.generate_batch(
            [[5, 6, 7], list(range(9, 30))],
            transformers.GenerationConfig(max_new_tokens=5, eos_token_id=-1, pad_token_id=0),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                num_blocks=16, max_batch_tokens=64
            ),
            progress_bar=False,
        )
        return [each.generated_tokens for each in results.values()]

    expected, got = map(tokens_of, with_patched_copy(tiny_llama("Llama"), "sdpa"))
    assert got == expected
    assert list(map(len, got)) == [5, 5]
