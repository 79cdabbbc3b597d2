"""One request as it goes: from the library's events to tokens, text and a finish reason."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait._runtime.sampling import Sampling
from plait._runtime.tokenizer import Detokenizer, Tokenizer

# In the order of plait_event_kind.
PROMPT_TOKEN, NEW_TOKEN, STOPPED, AT_LENGTH, NOT_FINITE = range(5)
Alternatives = list[tuple[int, float]]
# A request's number, the kind, a token, its log-probability, the alternatives, the cached tokens.
Event = tuple[int, int, int, float, Alternatives, int]


class Token(NamedTuple):
    """An item of `Model.stream`.

    Attributes:
        token: Its id.
        text: What it adds to the text. Text waits for a later token while it is half of a
            character, or might be the start of a stop string. It is None without a tokenizer.
        logprob: The model's own log-probability, before the temperature and the penalties.
        top_logprobs: The likeliest tokens in its place, if they were asked for, each with its own.
        finish_reason: None, except for the last token.
    """

    token: int
    text: str | None
    logprob: float
    top_logprobs: Alternatives
    finish_reason: str | None = None


def text_of(tokens: list[Token]) -> str:
    return "".join(each.text or "" for each in tokens)


@dataclass
class Completion:
    """What the model generated for one prompt.

    Attributes:
        tokens: With any end-of-text token.
        text: Without special tokens, and cut before any stop string. None without a tokenizer.
        logprobs: For each token, the model's own log-probability, just as `Model.score` gives it.
        finish_reason: "stop" after a stop token or string, and "length" at `max_tokens` or at the
            end of the context.
        top_logprobs: For each token, the likeliest ones in its place, if they were asked for.
        prompt_logprobs: For each token of the prompt but the first, if they were asked for.
        prompt_tokens: How many tokens the prompt has.
        cached_tokens: How many of those came from the prefix cache.
    """

    tokens: list[int]
    text: str | None
    logprobs: list[float]
    finish_reason: str
    top_logprobs: list[Alternatives] = field(repr=False)
    prompt_logprobs: list[float] = field(repr=False)
    prompt_tokens: int
    cached_tokens: int = field(compare=False)


class StopStrings:
    """Passes text on until one of them appears, and holds back what might be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None
        self.rest = ""  # what came after it

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if places := [(place, stop) for stop in self._stops if (place := text.find(stop)) >= 0]:
            place, self.found = min(places)
            self.rest = text[place + len(self.found) :]
            return text[:place]
        safe = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    place = text.find(stop[0], max(len(text) - len(stop), 0))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place


class Generation:
    def __init__(
        self,
        prompt: NDArray[np.int32],
        sampling: Sampling,
        tokenizer: Tokenizer | None,
        logits: NDArray[np.float32] | None = None,
    ) -> None:
        self.prompt, self.sampling, self.logits = prompt, sampling, logits
        self.tokens: list[Token] = []
        self.scored: list[Token] = []  # of the prompt
        self.finish_reason: str | None = None
        self.cached_tokens = 0
        self._detokenizer = Detokenizer(tokenizer, prompt[-4:].tolist()) if tokenizer else None
        self._stops = StopStrings(sampling.stop)

    def hear(self, event: Event) -> None:
        _, kind, token, logprob, alternatives, self.cached_tokens = event
        if kind == PROMPT_TOKEN:
            self.scored.append(Token(token, None, logprob, alternatives))
        elif kind == NEW_TOKEN:
            self.tokens.append(Token(token, self._text_of(token), logprob, alternatives))
            if self._stops.found is not None:
                self._finish("stop")
        elif kind == NOT_FINITE:
            raise FloatingPointError(
                "the model's logits are not finite. Its weights may be damaged, or its activations "
                "too large for fp16, which bf16 or fp32 would cure"
            )
        else:
            self._finish("stop" if kind == STOPPED else "length")

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            [each.token for each in self.tokens],
            text_of(self.tokens) if self._detokenizer else None,
            [each.logprob for each in self.tokens],
            self.finish_reason,
            [each.top_logprobs for each in self.tokens] if self.sampling.top_logprobs else [],
            [each.logprob for each in self.scored],
            len(self.prompt),
            self.cached_tokens,
        )

    def _text_of(self, token: int) -> str | None:
        if self._detokenizer is None:
            return None
        is_stop = token in self.sampling.stop_token_ids
        return "" if is_stop else self._stops.feed(self._detokenizer.add(token))

    def _finish(self, reason: str) -> None:
        self.finish_reason = reason
        if not self.tokens:
            return
        text = self.tokens[-1].text
        if self._detokenizer is not None and self._stops.found is None:
            text = f"{text}{self._stops.feed(self._detokenizer.flush())}{self._stops.flush()}"
        self.tokens[-1] = self.tokens[-1]._replace(text=text, finish_reason=reason)
