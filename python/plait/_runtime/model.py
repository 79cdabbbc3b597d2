"""`plait.Model`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from plait import _core
from plait._arguments import index_of, real_number, whole_number
from plait._checkpoint import HUB_OPTIONS, Checkpoint, dtype_named
from plait._checkpoint import ranks as checks
from plait._group import Group, counted, place_of
from plait._runtime import loading, spmd, topology
from plait._runtime.engine import Backend, Batch, Engine
from plait._runtime.generation import Completion, Generation, Token
from plait._runtime.prompts import Prompts
from plait._runtime.sampling import Defaults, Sampling

Prompt = str | Sequence[int]
MOST_RANKS = 64


class Model:
    """A language model that runs in Plait's own C++, with no torch.

    A request's results have the same bits alone and in any batch. Several threads may call it at
    once, and their requests share its steps.

    Args:
        path: A folder, or a model's name on the Hugging Face hub.
        dtype: Of the activations and the cache: "bf16", "fp16" or "fp32". By default, the
            checkpoint's. The weights stay as they are stored.
        quantize: "fp8" or "mxfp4" narrows the weights of a 16-bit checkpoint as they load.
        ranks: How many processes of this machine to split it over. By default there is one for each
            NUMA node, and on most machines that is the caller's own.
        group: Ranks that a launcher has started, to split it over. They all make the same calls.
            Rank 0's arguments count, and all get the results.
        cache_bytes: The cache's budget, on each rank. Requests wait for room in it.
        step_tokens: The most tokens in one step. Longer prompts are cut into chunks.
        prefix_cache: Whether to remember the starts of prompts, for later ones that share them.
        generation_config: In place of the checkpoint's generation_config.json.
        timeout: With `ranks`, the seconds after which one that does not answer counts as hung.
        hub: `revision`, `token`, `cache_dir`, `force_download` or `local_files_only`.

    Attributes:
        config: What config.json holds.
        dtype: "bf16", "fp16" or "fp32".
        vocabulary: The number of tokens.
        context: The most tokens that a request can have, with those that it generates.
        ranks: How many it is split over.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: Any = None,
        quantize: str | None = None,
        ranks: int | None = None,
        group: Group | None = None,
        *,
        cache_bytes: int | None = None,
        step_tokens: int | None = None,
        prefix_cache: bool = True,
        generation_config: dict[str, Any] | None = None,
        timeout: float = 20.0,
        **hub: Any,
    ) -> None:
        self._engine: Engine | None = None
        self._process = os.getpid()
        self._calls = spmd.Alone()

        @counted
        def load(group: Group | None) -> None:
            if unknown := hub.keys() - set(HUB_OPTIONS):
                raise TypeError(f"Model has no argument {min(unknown)}")
            if not isinstance(generation_config, dict | None):
                raise TypeError(f"generation_config is {generation_config!r:.200}; expected a dict")
            options = _checked_options(dtype, quantize, cache_bytes, step_tokens, prefix_cache)
            places = _places(ranks, group, timeout)
            self._load(loading.open_checkpoint(path, hub), options, places, group, timeout)
            stated = self._checkpoint.generation or self.config
            self._defaults = Defaults(
                stated if generation_config is None else generation_config,
                self.vocabulary,
                self._prompts.end_tokens(),
            )
            if group is not None:
                self._join(group, options)

        load(group)

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """Returns [tokens, vocabulary]: at each token, the logits of the next one."""

        def work() -> NDArray[np.float32]:
            tokens = self._prompts.encode(prompt)
            logits = np.empty((len(tokens), self.vocabulary), np.float32)
            self._run([Generation(tokens, Sampling(), None, logits)])
            return logits

        return self._calls.call("logits", work)

    def score(self, prompts: Prompt | Sequence[Prompt]) -> list[NDArray[np.float32]]:
        """For each prompt, the log-probability of every token but the first."""

        def work() -> list[NDArray[np.float32]]:
            sampling = Sampling(prompt_logprobs=True)
            scored = self._run(
                [Generation(each, sampling, None) for each in self._prompts.encode_each(prompts)]
            )
            return [np.array(each.prompt_logprobs, np.float32) for each in scored]

        return self._calls.call("score", work)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], max_tokens: int | None = None, **settings: Any
    ) -> list[Completion]:
        """Continues each prompt. A setting that is left out is the checkpoint's, if it has one.

        Args:
            prompts: Each is text, or a list of token ids.
            max_tokens: The most to generate. By default, 1024.
            temperature: 0 takes the likeliest token. That is the default, unless the checkpoint
                samples or one of the next three is given.
            top_k: Samples among only this many of the likeliest tokens.
            top_p: Samples among the fewest tokens whose probabilities add up to this.
            min_p: Leaves out the tokens that are less likely than this share of the likeliest.
            seed: One for all the prompts, or a list with one for each. By default it is random.
            stop: Strings or token ids, any of which ends the text.
            ignore_eos: Goes on past the model's own end-of-text tokens.
            repetition_penalty: As in transformers.
            presence_penalty: As in OpenAI's API, and so are `frequency_penalty` and `logit_bias`.
            top_logprobs: How many of the likeliest tokens to list for each position, up to 64.
            prompt_logprobs: Whether to score the prompt too.
            speculate: Whether to guess tokens from the context. It is on, and changes no token.
        """

        def work() -> list[Completion]:
            encoded = self._prompts.encode_each(prompts)
            seeds = settings.pop("seed", None)
            seeds = (
                seeds
                if isinstance(seeds, list | tuple | range | np.ndarray)
                else [seeds] * len(encoded)
            )
            if len(seeds) != len(encoded):
                raise ValueError(
                    f"seed has {len(seeds)} items, but there are {len(encoded)} prompts"
                )
            return self._run(
                [
                    self._generation(tokens, max_tokens=max_tokens, seed=seed, **settings)
                    for tokens, seed in zip(encoded, seeds, strict=True)
                ]
            )

        return self._calls.call("generate", work)

    def stream(
        self, prompt: Prompt, max_tokens: int | None = None, **settings: Any
    ) -> Iterator[Token]:
        """Yields each token as it comes. The settings are those of `generate`."""
        return self._calls.iterate(
            "stream",
            lambda: self._stream(
                self._generation(self._prompts.encode(prompt), max_tokens=max_tokens, **settings)
            ),
        )

    def chat(
        self,
        messages: Sequence[dict[str, Any]],
        max_tokens: int | None = None,
        *,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **settings: Any,
    ) -> Completion:
        """The reply to a conversation, with the settings of `generate`.

        Each message has a "role" and a "content". Control tokens that are typed in one stay text.
        """

        def work() -> Completion:
            tokens = self.chat_prompt(
                messages, tools=tools, chat_template_kwargs=chat_template_kwargs
            )
            return self._run(
                [self._generation(self._prompts.encode(tokens), max_tokens=max_tokens, **settings)]
            )[0]

        return self._calls.call("chat", work)

    def chat_prompt(
        self,
        messages: Sequence[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that `chat` would continue, for `stream` or `generate`."""
        prompt = self._prompts.template.render(messages, tools, chat_template_kwargs)
        return list(self._prompts.encode_chat(prompt).tolist())

    def info(self) -> dict[str, Any]:
        """Its sizes, the state of its cache and its queue, as in `plait_model_info`."""
        return self._open_engine().backend.describe()

    def close(self) -> None:
        """Frees its memory, and ends any processes that it started. Losing it does so too."""
        engine, self._engine, self._calls = self._engine, None, spmd.Alone()
        if engine is not None and hasattr(engine.backend, "close"):
            engine.backend.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be pickled or copied; load it again from its path")

    def __repr__(self) -> str:
        return f"Model({str(self._checkpoint.folder)!r}, dtype={self.dtype!r}, ranks={self.ranks})"

    def _load(
        self,
        checkpoint: Checkpoint,
        options: loading.Options,
        places: list[list[topology.Core]],
        group: Group | None,
        timeout: float,
    ) -> None:
        self._checkpoint, self._options, self.config = checkpoint, options, checkpoint.config
        self._tensors = loading.list_tensors(checkpoint)
        backend: Backend
        with loading.progress_bar(group is None or group.rank == 0) as progress:
            if len(places) > 1:
                from plait._runtime.workers import Workers  # most machines never need it

                backend = Workers(checkpoint, self._tensors, options, places, timeout, progress)
            else:
                backend = loading.load(
                    checkpoint, self._tensors, options, progress, group._number if group else 0
                )
        self._engine, facts = Engine(backend), backend.describe()
        self.dtype: str = facts["dtype"]
        self.vocabulary: int = facts["vocabulary"]
        self.context: int = facts["context"]
        self.ranks = group.size if group else len(places)
        self._prompts = Prompts(checkpoint, self.vocabulary, self.context)

    def _join(self, group: Group, options: loading.Options) -> None:
        backend = self._open_engine().backend
        assert isinstance(backend, _core.Model)
        facts: dict[str, Any] = {
            "dtype": self.dtype,
            "quantize": options.quantize,
            "config": self.config,
        }
        facts["common bits"] = _core.cpu_info()["isa"] != "portable"
        checks.require_same(group, "Model", facts)
        checks.require_same_tensors(group, "Model", self._tensors)
        self._group = group  # which would close if it were lost
        self._calls = spmd.Together(backend, group.rank)

    @contextlib.contextmanager
    def _led_by_rank_0(self) -> Iterator[bool]:
        """For the commands, whose requests come to one rank only."""
        calls, self._calls = self._calls, spmd.Alone()
        with calls.led_by_rank_0() as leads:
            yield leads

    def _list_problems(self, tokens: int) -> list[tuple[str, tuple[int, ...], int]]:
        """For the tuner: the operator, sizes and layout of each call for so many tokens."""

        def work() -> list[Any]:
            engine, problems = self._open_engine(), list[Any]()
            assert isinstance(engine.backend, _core.Model)
            prompt = self._prompts.encode(np.arange(tokens) % self.vocabulary)
            with Batch(engine) as batch:
                batch.start(Generation(prompt, Sampling(), None))
                while not batch.inbox:
                    engine.backend.step(problems)
            return problems

        return self._calls.call("_list_problems", work)

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise ValueError("the model is closed")
        if self.ranks > 1 and os.getpid() != self._process:
            raise RuntimeError("the model is split over ranks, so a forked process cannot use it")
        return self._engine

    def _generation(self, tokens: NDArray[np.int32], **settings: Any) -> Generation:
        sampling = self._defaults.sampling(**settings)
        if sampling.stop:
            self._prompts.require_tokenizer("stop has text")
        return Generation(tokens, sampling, self._prompts.tokenizer)

    def _run(self, generations: list[Generation]) -> list[Completion]:
        with Batch(self._open_engine()) as batch:
            for generation in generations:
                batch.start(generation)
            while batch.is_open:
                batch.advance()
        return [generation.completion() for generation in generations]

    def _stream(self, generation: Generation) -> Iterator[Token]:
        def tokens() -> Iterator[Any]:
            with Batch(self._open_engine()) as batch:
                batch.start(generation)
                yield None
                given = 0
                while batch.is_open:
                    batch.advance()
                    yield from generation.tokens[given : (given := len(generation.tokens))]

        started = tokens()
        next(started)  # so that a bad request fails here, and losing the iterator cancels it
        return started


def _checked_options(
    dtype: Any, quantize: Any, cache_bytes: Any, step_tokens: Any, prefix_cache: Any
) -> loading.Options:
    if quantize is not None:
        index_of("quantize", quantize, loading.QUANTISATIONS)
    return loading.Options(
        dtype_named(getattr(dtype, "__name__", dtype)),
        quantize,
        0 if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 2**62, 1),
        0
        if step_tokens is None
        else whole_number("step_tokens", step_tokens, _core.MAX_STEP_TOKENS, 1),
        bool(prefix_cache),
    )


def _places(ranks: Any, group: Any, timeout: Any) -> list[list[topology.Core]]:
    """The cores of each rank that the model starts itself."""
    if not real_number("timeout", timeout) > 0:
        raise ValueError(f"timeout is {timeout}; expected more than 0 seconds")
    if group is not None:
        place_of(group, None)
        if ranks is not None:
            raise ValueError(f"ranks is {ranks!r}, but there is a group; give one or the other")
        return []
    nodes = topology.find_nodes()
    count = (
        topology.usual_ranks(nodes)
        if ranks is None
        else whole_number("ranks", ranks, MOST_RANKS, 1)
    )
    return topology.place_ranks(nodes, count)
