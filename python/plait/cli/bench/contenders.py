"""The ways to run a whole model that the benchmarks compare.

Each is a function that reads a prompt and then decodes. It yields once for the prompt, and once for
each later token.
"""

import importlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import plait

Contender = Callable[[list[int]], Iterator[object]]

DECODED_TOKENS = 16
# A random model repeats itself, so speculation would say nothing about real use.
GREEDY = {"temperature": 0, "ignore_eos": True, "speculate": False}


def time_steps(steps: Iterator[object]) -> tuple[float, list[float]]:
    """The prompt's seconds, and each later token's."""
    times = [time.perf_counter(), *(time.perf_counter() for _ in steps)]
    prompt, *tokens = (end - start for start, end in itertools.pairwise(times))
    return prompt, tokens


def runtime(model: plait.Model, sequences: int = 1) -> Contender:
    """With several sequences, a step gives each a token."""

    def run(prompt: list[int]) -> Iterator[object]:
        prompts = (prompt[index:] + prompt[:index] for index in range(sequences))
        yield from zip(
            *(model.stream(each, 1 + DECODED_TOKENS, **GREEDY) for each in prompts), strict=True
        )

    return run


def llama_cpp(file: str, longest_prompt: int, flash_attention: bool) -> Contender:
    try:
        package = importlib.import_module("llama_cpp")
    except ModuleNotFoundError:
        raise ValueError("--gguf needs the package llama-cpp-python") from None
    threads = plait.get_num_threads()
    model = package.Llama(
        file,
        n_ctx=longest_prompt + 2 * DECODED_TOKENS,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash_attention,
        verbose=False,
    )

    def run(prompt: list[int]) -> Iterator[object]:
        model.reset()
        yield model.eval(prompt)
        for token in itertools.islice(itertools.cycle(prompt), DECODED_TOKENS):
            yield model.eval([token])

    return run


def of_transformers(model: Any) -> Contender:
    """For a model of transformers' or of `plait.torch.from_pretrained`. It yields the logits."""
    torch = importlib.import_module("torch")

    def run(prompt: list[int]) -> Iterator[object]:
        result = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
        yield result.logits
        cache = "cache" if "cache" in result else "past_key_values"  # it was renamed
        for token in itertools.islice(itertools.cycle(prompt), DECODED_TOKENS):
            result = model(torch.tensor([[token]]), use_cache=True, **{cache: result[cache]})
            yield result.logits

    return cast(Contender, torch.no_grad()(run))
