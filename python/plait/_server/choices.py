"""One generation, as a choice of a completion or of a chat completion.

`take` returns what is new, as a stream's chunk has it. A response that is not streamed is one such
chunk, taken at the end, so the two cannot differ.
"""

from typing import Any

from plait._runtime.generation import Generation, Token, text_of
from plait._runtime.tokenizer import Detokenizer, Tokenizer
from plait._server.replies import ReplyParser


class Choice:
    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer | None, has_logprobs: bool
    ) -> None:
        self.index, self.generation = index, generation
        self._tokenizer, self._has_logprobs = tokenizer, has_logprobs
        self._taken, self._is_first, self._has_ended = 0, True, False

    def take(self, is_streamed: bool) -> dict[str, Any] | None:
        generation = self.generation
        new = generation.tokens[self._taken :]
        if self._has_ended or not (new or generation.finish_reason):
            return None
        self._taken, self._has_ended = len(generation.tokens), generation.finish_reason is not None
        choice = {"index": self.index, "finish_reason": generation.finish_reason} | self._describe(
            new, is_streamed
        )
        self._is_first = False
        return choice

    def _describe(self, tokens: list[Token], is_streamed: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _bytes_of(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(token) if self._tokenizer else f"token_id:{token}".encode()

    def _name_of(self, token: int) -> str:
        """As in OpenAI's API, a token that is only part of a character is spelled in bytes."""
        try:
            return self._bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes_of(token))


class TextChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        tokenizer: Tokenizer | None,
        has_logprobs: bool,
        echo: Any,
    ) -> None:
        """`echo` is the prompt as it was given, or None."""
        super().__init__(index, generation, tokenizer, has_logprobs)
        self._echo, self._offset = echo, 0

    def _describe(self, tokens: list[Token], is_streamed: bool) -> dict[str, Any]:
        text = text_of(tokens)
        is_echoed = self._is_first and self._echo is not None
        if is_echoed:
            prompt = self._prompt_tokens()
            tokens = prompt + tokens
            text = (self._echo if isinstance(self._echo, str) else text_of(prompt)) + text
        choice = {"text": text, "logprobs": None, "token_ids": [each.token for each in tokens]}
        if not self._has_logprobs:
            return choice
        offsets = []
        for each in tokens:
            offsets.append(self._offset)
            self._offset += len(each.text or "")
        unscored = [None] * is_echoed  # nothing comes before a prompt's first token
        scored = tokens[len(unscored) :]
        return choice | {
            "logprobs": {
                "tokens": [self._name_of(each.token) for each in tokens],
                "token_logprobs": unscored + [each.logprob for each in scored],
                "top_logprobs": unscored + [self._alternatives_of(each) for each in scored],
                "text_offset": offsets,
            }
        }

    def _alternatives_of(self, token: Token) -> dict[str, float]:
        named: dict[str, float] = {}
        for other, logprob in [*token.top_logprobs, (token.token, token.logprob)]:
            named.setdefault(self._name_of(other), logprob)
        return named

    def _prompt_tokens(self) -> list[Token]:
        generation = self.generation
        tokens = [Token(each, None, 0, []) for each in generation.prompt.tolist()]
        tokens[1:] = generation.scored or tokens[1:]
        if self._tokenizer is None:
            return tokens
        detokenizer = Detokenizer(self._tokenizer)
        return [each._replace(text=detokenizer.add(each.token)) for each in tokens]


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        tokenizer: Tokenizer | None,
        has_logprobs: bool,
        parser: ReplyParser,
        most_calls: int | None,
    ) -> None:
        super().__init__(index, generation, tokenizer, has_logprobs)
        self._parser, self._most_calls = parser, most_calls

    def _describe(self, tokens: list[Token], is_streamed: bool) -> dict[str, Any]:
        message = self._parser.feed(text_of(tokens))
        for field, value in (
            self._parser.finish(self._most_calls) if self._has_ended else {}
        ).items():
            message[field] = message[field] + value if field in message else value
        calls = message.get("tool_calls", [])
        for index, call in enumerate(calls if is_streamed else ()):
            call["index"] = index
        if self._is_first:
            message = {"role": "assistant", "content": None if calls else ""} | message
        logprobs = {"content": list(map(self._logprobs_of, tokens))} if self._has_logprobs else None
        choice = {"delta" if is_streamed else "message": message, "logprobs": logprobs}
        return choice | (
            {"finish_reason": "tool_calls"}
            if calls and self.generation.finish_reason == "stop"
            else {}
        )

    def _logprobs_of(self, token: Token) -> dict[str, Any]:
        def entry(number: int, logprob: float) -> dict[str, Any]:
            return {
                "token": self._name_of(number),
                "logprob": logprob,
                "bytes": list(self._bytes_of(number)),
            }

        return entry(token.token, token.logprob) | {
            "top_logprobs": [entry(*each) for each in token.top_logprobs]
        }
