"""Sampling, stopping, and the checkpoint's own settings."""

import json
import shutil

import numpy as np
import plait
import pytest
import torch
import transformers
from families import VOCABULARY, build, tokens

PROMPT = tokens(12)


@pytest.fixture
def model(folder_of):
    return plait.Model(folder_of("qwen3"))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5},
        {"temperature": 1.0, "top_k": 7},
        {"temperature": 0.7, "top_p": 0.3},
        {"temperature": 1.0, "min_p": 0.3},
        {"temperature": 0.6, "top_k": 30, "top_p": 0.8, "min_p": 0.2},
    ],
    ids=str,
)
def test_tokens_are_drawn_from_transformers_distribution(model, settings):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    logits = torch.from_numpy(model.logits([3])).double()
    for name, value in settings.items():
        logits = warpers[name](value)(None, logits)
    draws = 6000
    expected = draws * logits.softmax(-1)[0].numpy()
    completions = model.generate([[3]] * draws, 1, seed=range(draws), **settings)
    counts = np.bincount([each.tokens[0] for each in completions], minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


def test_each_position_has_a_random_number_of_its_own(model):
    settings = {"logit_bias": {5: 100, 9: 100}, "temperature": 30, "top_k": 2, "seed": 4}
    fives = np.array(model.generate([PROMPT], 1000, **settings)[0].tokens) == 5
    assert 0.42 < fives.mean() < 0.58
    assert 0.42 < (fives[1:] == fives[:-1]).mean() < 0.58


def test_without_a_seed_each_request_differs(model):
    first, second = model.generate([PROMPT] * 2, 20, temperature=1, ignore_eos=True)
    assert first.tokens != second.tokens


@pytest.mark.parametrize(
    "greedy",
    [
        {"temperature": 0},
        {"top_k": 1},
        {"top_p": 0},
        {"top_p": 1e-12},
        {"min_p": 1},
        {"temperature": 1e-300},
    ],
    ids=str,
)
def test_the_ways_to_be_greedy(model, greedy):
    (completion,) = model.generate(PROMPT, 20, **greedy)
    logits = model.logits(PROMPT + completion.tokens)
    assert completion.tokens == logits[len(PROMPT) - 1 : -1].argmax(1).tolist()


def test_the_repetition_penalty_is_transformers(model):
    expected = build("qwen3").generate(
        torch.tensor([PROMPT]), max_new_tokens=60, repetition_penalty=1.3
    )
    assert (
        PROMPT + model.generate(PROMPT, 60, repetition_penalty=1.3)[0].tokens
        == expected[0].tolist()
    )


def test_penalties_and_biases_are_openais(model):
    settings = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": {7: 3.0, 8: -100}}
    (completion,) = model.generate(PROMPT, 60, ignore_eos=True, **settings)
    logits, counts = (
        model.logits(PROMPT + completion.tokens)[len(PROMPT) - 1 :],
        np.zeros(VOCABULARY),
    )
    logits[:, [7, 8]] += np.float32([3, -100])
    for row, token in zip(logits, completion.tokens, strict=False):
        assert token == (row - 0.4 * (counts > 0) - 0.3 * counts).argmax()
        counts[token] += 1


def test_top_logprobs_and_prompt_logprobs(model):
    (completion,) = model.generate(PROMPT, 5, top_logprobs=3, prompt_logprobs=True, temperature=2)
    assert completion.prompt_logprobs == model.score(PROMPT)[0].tolist()
    logprobs = torch.from_numpy(model.logits(PROMPT + completion.tokens)).log_softmax(-1)
    for row, listed in zip(logprobs[len(PROMPT) - 1 :], completion.top_logprobs, strict=False):
        assert [token for token, _ in listed] == row.topk(3).indices.tolist()
        assert [value for _, value in listed] == pytest.approx(
            row.topk(3).values.tolist(), abs=1e-5
        )


def test_finish_reasons(model):
    ends = {"logit_bias": {2: 100}}
    (ended,) = model.generate(PROMPT, 5, **ends)
    assert (ended.tokens, ended.finish_reason, ended.text) == ([2], "stop", None)
    assert model.generate(PROMPT, 5, ignore_eos=True, **ends)[0].tokens == [2] * 5
    assert model.generate(PROMPT, 5, logit_bias={7: 100}, stop=[7])[0].tokens == [7]
    (nothing,) = model.generate(PROMPT, 0)
    assert (nothing.tokens, nothing.finish_reason) == ([], "length")
    (full,) = model.generate(tokens(model.context - 3), 10**12, ignore_eos=True)
    assert (len(full.tokens), full.finish_reason) == (3, "length")
    assert [item.finish_reason for item in model.stream(PROMPT, 3, ignore_eos=True)] == [
        None,
        None,
        "length",
    ]
    assert model.generate([]) == []
    assert model.score([[4]])[0].shape == (0,)


def test_the_checkpoints_settings_are_the_defaults(model, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen3"), tmp_path / "model")
    stated = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}

    def load(**settings):
        (folder / "generation_config.json").write_text(
            json.dumps(stated | {"max_new_tokens": 9} | settings)
        )
        return plait.Model(folder)

    sampled = model.generate(PROMPT, 9, seed=3, **stated)
    assert load(do_sample=True).generate(PROMPT, seed=3) == sampled
    greedy = model.generate(PROMPT, 9, repetition_penalty=1.2)
    assert (
        load().generate(PROMPT)
        == load(do_sample=True).generate(PROMPT, temperature=0)
        == greedy
        != sampled
    )
    assert load(eos_token_id=[2, greedy[0].tokens[0]]).generate(PROMPT)[0].finish_reason == "stop"
    with pytest.raises(ValueError, match="num_beams = 4, which the runtime lacks"):
        load(num_beams=4).generate(PROMPT)
    assert plait.Model(folder, generation_config={}).generate(PROMPT, 9) == model.generate(
        PROMPT, 9
    )
