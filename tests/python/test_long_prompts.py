"""A whole-patched model takes a long prompt in chunks, which bounds memory and changes no bit."""

import sys

import plait.torch as pt
import pytest
import torch
from commands import run
from models import tiny_llama, tiny_model, tiny_sparse
from plait.torch._models.patch import long_prompts
from support import assert_same_bits

BUILDERS = {
    "deepseek_v4": lambda: tiny_model("deepseek_v4", sliding_window=16, index_topk=6),
    "hy4": lambda: tiny_model("hy4", 2),
    "glm5": lambda: tiny_model("glm5"),
    **{
        name: lambda name=name: tiny_llama(name, num_local_experts=4)
        for name in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
    },
    **{name: lambda name=name: tiny_sparse(name) for name in ("DeepseekV32", "GlmMoeDsa")},
}


@pytest.mark.usefixtures("no_gradients")
@pytest.mark.parametrize("name", BUILDERS)
def test_chunks_change_no_bit_of_the_logits_or_the_cache(name, monkeypatch):
    model, ids = pt.patch(BUILDERS[name](), whole=True), torch.randint(3, 96, (2, 151))
    mask = torch.ones_like(ids)
    mask[1, -9:] = 0

    def logits_and_products():
        with pt.count_routes() as routes:
            prompt = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        cache = "cache" if "cache" in prompt else "past_key_values"
        step = model(ids[:, -1:], attention_mask=mask, **{cache: prompt[cache]})
        return torch.cat([prompt.logits, step.logits], 1)[mask == 1], routes["linear", "kernel"]

    expected, when_whole = logits_and_products()
    monkeypatch.setattr(long_prompts, "_most_tokens", lambda config, keys: 2 * 37)
    got, in_chunks = logits_and_products()
    assert in_chunks > 4 * when_whole
    if name == "glm5":  # whose linear attention is torch's
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)
    else:
        assert_same_bits(got, expected)


@pytest.mark.usefixtures("no_gradients")
def test_a_hook_sees_the_whole_prompt(monkeypatch):
    model, lengths = pt.patch(tiny_llama("Llama"), whole=True), []
    monkeypatch.setattr(long_prompts, "_most_tokens", lambda config, keys: 16)
    model.model.layers[0].mlp.register_forward_hook(lambda *call: lengths.append(call[2].shape[1]))
    model(torch.randint(3, 96, (1, 50)))
    assert lengths == [50]


_PEAK_OF_A_PROMPT = """
import pathlib, re, torch, plait.torch as pt

def megabytes(key):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(key + r":\\s*(\\d+)", status)[1]) >> 10

model = pt.from_pretrained(".")
model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2)
before = megabytes("VmRSS")
pathlib.Path("/proc/self/clear_refs").write_text("5")
model.generate(torch.randint(3, 96, (1, 4096)), max_new_tokens=2)
print(megabytes("VmHWM") - before)
"""


@pytest.mark.slow
def test_the_indexer_does_not_hold_all_its_scores(tmp_path, monkeypatch):
    """The scores of 64 heads, for 4096 queries and 1024 entries, would take 1 GB."""
    layers = ["heavily_compressed_attention", "compressed_sparse_attention"]
    tiny_model("deepseek_v4", 2, index_n_heads=64, layer_types=layers).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    # Otherwise glibc keeps up to 100 MB that has been freed, and a different amount in each run.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    assert int(run(sys.executable, "-c", _PEAK_OF_A_PROMPT).split()[-1]) < 50
