"""Bad input gets a clear error, and leaves the model usable."""

import pickle
import re
import shutil
import signal
import sys

import folders
import numpy as np
import plait
import pytest
import torch
from commands import run
from families import tokens
from plait.cli.bench import checkpoint


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda case: shutil.copytree(folder_of(case), tmp_path / "model")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda m: m.logits([]), ValueError, "the prompt is empty"),
        (lambda m: m.generate([[1], []]), ValueError, "the prompt is empty"),
        (lambda m: m.stream(""), ValueError, "the prompt is empty"),
        (lambda m: m.logits([1, 211]), ValueError, "token 211 at index 1; expected 0 to 210"),
        (lambda m: m.score([[-1]]), ValueError, "token -1 at index 0"),
        (lambda m: m.logits([2**32 + 1]), ValueError, "token 4294967297"),
        (lambda m: m.logits([1.5]), TypeError, "expected text, or a list of token ids"),
        (lambda m: m.logits([[1, 2]]), TypeError, "expected text, or a list of token ids"),
        (lambda m: m.logits(None), TypeError, "the prompt is None"),
        (lambda m: m.generate(None), TypeError, "prompts is None"),
        (
            lambda m: m.logits([1] * 2049),
            ValueError,
            "2049 tokens, but the model's context is 2048",
        ),
        (lambda m: m.generate([[1] * 2048]), ValueError, "2048, with what it generates"),
        (lambda m: m.generate("Hello"), ValueError, "has no tokenizer.json; use token ids"),
        (lambda m: m.generate([1], stop="a"), ValueError, "stop has text, but"),
        (lambda m: m.chat([{"role": "user", "content": "a"}]), ValueError, "no tokenizer.json"),
        (lambda m: m.generate([1], -1), ValueError, "max_tokens is -1"),
        (lambda m: m.generate([1], temperature=-1), ValueError, "temperature is -1"),
        (lambda m: m.generate([1], temperature=float("nan")), ValueError, "temperature is nan"),
        (lambda m: m.generate([1], temperature="1"), TypeError, "temperature is '1'"),
        (lambda m: m.generate([1], top_p=1.5), ValueError, "top_p is 1.5"),
        (lambda m: m.generate([1], min_p=-0.1), ValueError, "min_p is -0.1"),
        (lambda m: m.generate([1], top_k=-2), ValueError, "top_k is -2"),
        (lambda m: m.generate([1], repetition_penalty=0), ValueError, "repetition_penalty is 0"),
        (lambda m: m.generate([1], logit_bias={500: 1}), ValueError, "logit_bias is 500"),
        (lambda m: m.generate([1], top_logprobs=65), ValueError, "top_logprobs is 65"),
        (lambda m: m.generate([[1], [2]], seed=[1]), ValueError, "seed has 1 items"),
        (lambda m: m.generate([1], num_beams=2), TypeError, "num_beams is no setting"),
        (pickle.dumps, TypeError, "cannot be pickled"),
    ],
)
def test_a_bad_call(call, kind, message, folder_of):
    model = plait.Model(folder_of("llama"))
    with pytest.raises(kind, match=re.escape(message)):
        call(model)
    assert len(model.generate([1], 2, ignore_eos=True)[0].tokens) == 2
    assert model.info()["running"] == 0


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"dtype": "int8"}, TypeError, "dtype is int8"),
        ({"quantize": "q4"}, ValueError, "quantize is 'q4'"),
        ({"cache_bytes": 100}, ValueError, "cache_bytes is 100, but this model needs"),
        ({"cache_bytes": 2**60}, MemoryError, "the weights leave only"),
        ({"step_tokens": 0}, ValueError, "step_tokens is 0"),
        ({"ranks": 0}, ValueError, "ranks is 0"),
        ({"group": 2}, TypeError, "group is 2"),
        ({"device": "cuda"}, TypeError, "no argument device"),
    ],
)
def test_a_bad_option(options, kind, message, folder_of):
    with pytest.raises(kind, match=re.escape(message)):
        plait.Model(folder_of("llama"), **options)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"model_type": "gemma"}, "model_type is gemma, but .*plait.torch"),
        ("llama", {"model_type": ...}, "has no model_type"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is gelu, but .*plait.torch"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "rope_scaling.type is longrope, but"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": "x"}}, "rope_scaling.factor is x"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5, but"),
        ("llama", {"is_causal": False}, "is_causal is false, but"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads is 4; expected a divisor"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0; expected"),
        ("llama", {"hidden_size": [72]}, "hidden_size is a list"),
        (
            "llama",
            {"intermediate_size": 10**7},
            r"\[300, 72\], but the config calls for \[10000000",
        ),
        ("llama", {"num_hidden_layers": 3}, "lacks layers.2"),
        ("llama", {"num_hidden_layers": 1}, "has model.layers.1.* no place"),
        ("llama", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ("llama, biases", {"mlp_bias": False}, "has model.layers.0.mlp.down_proj.bias"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "layer_types.0 is linear_attention"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("deepseek_v4", {"scoring_func": "relu"}, "scoring_func is relu, but"),
        ("deepseek_v4", {"n_shared_experts": 2}, "n_shared_experts is 2, but"),
        ("deepseek_v4", {"n_routed_experts": 6}, "calls for"),
    ],
)
def test_a_config_that_the_runtime_lacks_or_that_is_wrong(case, changes, message, copy_of):
    folder = copy_of(case)
    folders.configure(folder, **changes)
    with pytest.raises(ValueError, match=message):
        plait.Model(folder)


def test_a_table_that_names_no_expert(copy_of):
    folder = copy_of("deepseek_v4")
    folders.edit(
        folder, lambda stored: [each.fill_(7) for name, each in stored.items() if "tid2eid" in name]
    )
    with pytest.raises(ValueError, match="tid2eid holds 7; expected 0 to 6"):
        plait.Model(folder)


def test_an_adapter_is_not_left_out(copy_of):
    folder = copy_of("llama")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="has an adapter"):
        plait.Model(folder)


def test_weights_that_are_quantised_already(tmp_path):
    checkpoint.write(tmp_path, **checkpoint.NARROW)
    with pytest.raises(ValueError, match=r"quantize is fp8, but .* is quantised already"):
        plait.Model(tmp_path, quantize="fp8")


@pytest.mark.parametrize("case", ["deepseek_v4", "qwen3_moe"])
def test_logits_that_are_not_finite_fail_only_their_request(case, copy_of):
    folder = copy_of(case)
    folders.edit(
        folder,
        lambda stored: [
            each[7].fill_(torch.nan) for name, each in stored.items() if "embed" in name
        ],
    )
    model, settings = plait.Model(folder), {"logit_bias": {7: -100}, "ignore_eos": True}
    beside = model.stream([1, 2, 3], 5, **settings)
    with pytest.raises(FloatingPointError, match="not finite"):
        model.generate([7] * 50, 5, temperature=1)
    assert [item.logprob for item in beside] == model.generate([1, 2, 3], 5, **settings)[0].logprobs


def test_a_model_that_does_not_fit_is_refused_before_it_is_read(tmp_path):
    """Its file is a terabyte of holes."""
    sizes = {"num_hidden_layers": 40, "n_routed_experts": 64, "moe_intermediate_size": 65536}
    file, arrays = checkpoint.start_files(tmp_path, checkpoint.config_with(**sizes))
    with file:
        file.truncate(file.tell() + sum(array.nbytes for array in arrays))
    with pytest.raises(MemoryError, match=r"the model needs \d{7} MB of memory, but only \d+ MB"):
        plait.Model(tmp_path)


def test_a_closed_model(folder_of):
    with plait.Model(folder_of("llama")) as model:
        model.logits([1])
    with pytest.raises(ValueError, match="the model is closed"):
        model.logits([1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_stops_a_call_and_leaves_the_model_usable(ranks, folder_of):
    model = plait.Model(folder_of("deepseek_v4"), ranks=ranks)
    expected = model.logits(tokens(300))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in (0.01, 0.05, 0.2):
            signal.setitimer(signal.ITIMER_REAL, delay)
            with pytest.raises(KeyboardInterrupt):
                model.generate([tokens(1000, seed) for seed in range(200)], 1000, ignore_eos=True)
            assert np.array_equal(model.logits(tokens(300)), expected)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.slow
def test_ctrl_c_inside_a_long_step(tmp_path):
    checkpoint.write(tmp_path, **checkpoint.NARROW | {"num_hidden_layers": 43})
    model, prompt = plait.Model(tmp_path, step_tokens=2048), tokens(2048)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            model.score(prompt)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert model.info()["steps"] == 0
    assert np.array_equal(model.score(prompt[:200]), plait.Model(tmp_path).score(prompt[:200]))


@pytest.mark.slow
def test_memory_for_a_long_prompt_and_no_torch(tmp_path):
    """32,768 tokens, with the published indexer and rates."""
    real_indexer = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
    checkpoint.write(tmp_path, **checkpoint.NARROW | real_indexer)
    program = (
        "import plait, re, sys\n"
        "peak = lambda: int(re.findall(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[0])\n"
        "model = plait.Model(sys.argv[1])\n"
        "(scores,) = model.score([token * token % 1009 for token in range(32768)])\n"
        "assert len(scores) == 32767 and (scores < 0).all() and 'torch' not in sys.modules\n"
        "print(1024 * peak(), model.info()['used_cache_bytes'])"
    )
    peak, cache = map(int, run(sys.executable, "-c", program, tmp_path).split())
    assert cache < 60e6
    assert peak < 1.05 * (tmp_path / "model.safetensors").stat().st_size + cache + 200e6
