"""A request's bits depend on nothing but the request."""

import dataclasses
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plait
import pytest
from commands import run
from families import DISTINCT, tokens

SAMPLED = {"max_tokens": 40, "temperature": 0.8, "top_p": 0.95, "ignore_eos": True}
PROMPTS = [tokens(count, seed=count) for count in (1, 2, 31, 127, 128, 129, 300)]
SEEDS = list(range(len(PROMPTS)))

each_case = pytest.mark.parametrize("case", DISTINCT)


def plain(folder, dtype="bf16", **options):
    return plait.Model(folder, dtype, prefix_cache=False, **options)


def one_by_one(folder, prompts=PROMPTS, dtype="bf16", **settings):
    model, settings = plain(folder, dtype), SAMPLED | settings | {"speculate": False}
    return [model.generate([each], seed=seed, **settings)[0] for seed, each in enumerate(prompts)]


@each_case
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_any_batch_chunks_and_threads(case, dtype, folder_of):
    expected = one_by_one(folder_of(case), dtype=dtype)
    for threads, step_tokens in [(1, 2048), (2, 1), (3, 7), (7, 130)]:
        plait.set_num_threads(threads)
        model = plait.Model(folder_of(case), dtype, step_tokens=step_tokens)
        assert model.generate(PROMPTS, seed=SEEDS, **SAMPLED) == expected


@each_case
def test_score_and_logits_give_what_generate_did(case, folder_of):
    model = plait.Model(folder_of(case), "bf16")
    completions = model.generate(PROMPTS, seed=1, **SAMPLED)
    wholes = [prompt + each.tokens for prompt, each in zip(PROMPTS, completions, strict=True)]
    for whole, completion, scores in zip(wholes, completions, model.score(wholes), strict=True):
        assert scores.dtype == np.float32
        assert scores[-40:].tolist() == completion.logprobs
        logits = model.logits(whole).astype(float)
        expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        np.testing.assert_allclose(
            scores, expected[np.arange(len(whole) - 1), whole[1:]], atol=2e-6
        )
        assert np.array_equal(model.logits(whole[:20]), logits[:20])


@pytest.mark.slow
def test_every_level_that_has_the_common_bits(folder_of):
    program = (
        "import plait, sys, zlib\n"
        "for folder in sys.argv[1:]:\n"
        "    for dtype in ('bf16', 'fp32'):\n"
        "        print(zlib.crc32(plait.Model(folder, dtype).logits(range(200))))"
    )
    levels = [each for each in plait._core.cpu_info()["levels"] if each != "portable"]
    if len(levels) < 2:
        pytest.skip("this CPU has only one such level; `plait check` holds the recorded hashes")
    folders = [folder_of(case) for case in DISTINCT]
    assert (
        len({run(sys.executable, "-c", program, *folders, PLAIT_ISA=each) for each in levels}) == 1
    )


@each_case
def test_the_prefix_cache_reuses_all_but_the_last_page(case, folder_of):
    shared = tokens(500)
    prompts = [
        [*shared, 1],
        [*shared[:390], *tokens(60, 1)],
        shared[:257],
        shared[:256],
        [*shared, 1],
    ]
    model = plait.Model(folder_of(case), "bf16")
    got = [model.generate([each], seed=seed, **SAMPLED)[0] for seed, each in enumerate(prompts)]
    assert got == one_by_one(folder_of(case), prompts)
    page = model.info()["page_tokens"]
    assert page <= 128
    assert [each.cached_tokens for each in got] == [
        count // page * page for count in (0, 390, 256, 255, 500)
    ]
    # What was generated is remembered too.
    longer = prompts[0] + got[0].tokens
    assert model.generate([longer], 1)[0].cached_tokens == 540 // page * page


def test_equal_prompts_of_one_batch_are_read_once(folder_of):
    model = plait.Model(folder_of("llama"))
    completions = model.generate([tokens(200)] * 4, seed=[0, 1, 2, 3], **SAMPLED)
    assert sorted(each.cached_tokens for each in completions) == [0, 192, 192, 192]


@each_case
def test_requests_wait_for_room_and_give_way(case, folder_of):
    """The budget holds little more than the longest request, so the youngest are computed twice."""
    folder, settings = folder_of(case), SAMPLED | {"max_tokens": 150}
    budget = 4096
    while True:
        try:
            if (
                model := plait.Model(folder, "bf16", cache_bytes=budget, step_tokens=32)
            ).context >= 450:
                break
        except ValueError:
            pass
        budget += budget // 8
    streams = [model.stream(each, seed=seed, **settings) for seed, each in enumerate(PROMPTS)]
    got, most_waiting = [], 0
    for stream in streams:
        got.append([])
        for item in stream:
            got[-1].append((item.token, item.logprob))
            assert model.info()["used_cache_bytes"] <= budget
            most_waiting = max(most_waiting, model.info()["waiting"])
    assert most_waiting > 0
    assert got == [
        list(zip(each.tokens, each.logprobs, strict=True))
        for each in one_by_one(folder, max_tokens=150)
    ]


@each_case
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_speculation_changes_nothing(case, temperature, folder_of):
    """The bias makes a random model repeat itself, though not so well that every draft is right."""
    settings = {
        "max_tokens": 300,
        "temperature": temperature,
        "logit_bias": {5: 6, 9: 6},
        "frequency_penalty": 0.004,
    }
    prompts = [tokens(20), [5, 9, 5, 5] * 30]
    model = plait.Model(folder_of(case), "bf16")
    got = model.generate(prompts, seed=[0, 1], **SAMPLED | settings)
    assert got == one_by_one(folder_of(case), prompts, **settings)
    assert 0 < model.info()["accepted"] < model.info()["drafted"]


def test_speculation_saves_steps_and_gives_up_where_it_loses(folder_of):
    model = plait.Model(folder_of("llama"))
    model.generate([[5]], 200, logit_bias={5: 100})
    assert model.info()["steps"] < 40
    model = plait.Model(folder_of("llama"))
    model.generate([[5]], 1500, logit_bias={5: 100, 9: 100}, temperature=20, top_k=2, seed=0)
    assert model.info()["drafted"] < 45


@pytest.mark.parametrize("case", ["deepseek_v4", "llama"])
def test_threads_that_come_and_go_share_steps(case, folder_of):
    expected = one_by_one(folder_of(case))
    model = plait.Model(folder_of(case), "bf16")

    def visit(number):
        chance = random.Random(number)
        for seed in chance.choices(SEEDS, k=6):
            if chance.random() < 0.5:
                assert model.generate([PROMPTS[seed]], seed=seed, **SAMPLED) == [expected[seed]]
            else:
                count = chance.randrange(40)
                items = zip(
                    range(count), model.stream(PROMPTS[seed], seed=seed, **SAMPLED), strict=False
                )
                assert [item.logprob for _, item in items] == expected[seed].logprobs[:count]

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(visit, range(12)))
    model.score([[1]])
    assert (model.info()["running"], model.info()["waiting"]) == (0, 0)
    assert dataclasses.asdict(expected[0])["finish_reason"] == "length"


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt(folder_of):
    model = plait.Model(folder_of("llama"), step_tokens=64)
    stream = model.stream([1], 500, ignore_eos=True, speculate=False)
    next(stream)
    long = model.stream(tokens(2000), 1)
    before = model.info()["steps"]
    for _ in range(10):
        next(stream)
    model.generate([[1, 2, 3]], 1)
    assert model.info()["steps"] == before + 11
    assert model.info()["running"] == 2
    assert next(long).finish_reason


def test_a_stream_that_is_dropped_frees_its_pages(folder_of):
    model = plain(folder_of("llama"))
    stream = model.stream(tokens(300), 500, ignore_eos=True)
    next(stream)
    assert model.info()["used_cache_bytes"] > 0
    del stream
    model.score([[1, 2]])
    assert model.info()["used_cache_bytes"] == 0
