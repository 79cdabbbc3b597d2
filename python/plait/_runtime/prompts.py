"""From what a caller gives, whether text, token ids or messages, to a prompt's tokens."""

import functools
import importlib.util
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait._checkpoint import Checkpoint
from plait._runtime import chat
from plait._runtime.tokenizer import MOST_CHARACTERS_IN_TOKEN, Tokenizer

_FILE = "tokenizer.json"


class Prompts:
    """Its `tokenizer` is None if the folder has none, or the package for it is not installed."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int, context: int) -> None:
        self._checkpoint, self._vocabulary, self._context = checkpoint, vocabulary, context
        self._file = checkpoint.folder.fetch(_FILE, *chat.FILES).get(_FILE)
        is_installed = importlib.util.find_spec("tokenizers") is not None
        self.tokenizer = Tokenizer(self._file) if self._file and is_installed else None

    def require_tokenizer(self, why: str) -> Tokenizer:
        if self._file is None:
            raise ValueError(f"{why}, but {self._checkpoint.folder} has no {_FILE}; use token ids")
        return self.tokenizer or Tokenizer(self._file)  # which names the package that is missing

    @functools.cached_property
    def template(self) -> chat.ChatTemplate:
        tokenizer = self.require_tokenizer("messages are text")
        return chat.ChatTemplate(
            self._checkpoint.folder, self._checkpoint.config["model_type"], tokenizer
        )

    def end_tokens(self) -> list[int]:
        """The checkpoint's, and its tokenizer's, which is often the one that ends a chat's turn."""
        stated = (self._checkpoint.generation or {}).get("eos_token_id")
        stated = self._checkpoint.config.get("eos_token_id") if stated is None else stated
        tokens = list(stated) if isinstance(stated, list) else [stated]
        if self.tokenizer is not None:
            tokens.append(
                self.tokenizer.controls.get(self.template.special_tokens.get("eos_token", ""))
            )
        return [each for each in tokens if isinstance(each, int) and 0 <= each < self._vocabulary]

    def encode(self, prompt: Any) -> NDArray[np.int32]:
        if isinstance(prompt, str):
            self._require_fit(prompt)
            prompt = prompt and self.require_tokenizer("the prompt is text").encode(prompt)
        try:
            tokens = np.asarray(prompt if len(prompt) else np.zeros(0, int))
        except (TypeError, ValueError):
            tokens = np.asarray(None)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise TypeError(f"the prompt is {prompt!r:.200}; expected text, or a list of token ids")
        if len(bad := np.flatnonzero((tokens < 0) | (tokens >= self._vocabulary))):
            raise ValueError(
                f"the prompt has token {tokens[bad[0]]} at index {bad[0]}; "
                f"expected 0 to {self._vocabulary - 1}"
            )
        if len(tokens) > self._context:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, but the model's context is {self._context}"
            )
        return np.ascontiguousarray(tokens, np.int32)

    def encode_each(self, prompts: Any) -> list[NDArray[np.int32]]:
        """One prompt counts as a list of one."""
        if not hasattr(prompts, "__len__") or isinstance(prompts, bytes | dict | set):
            raise TypeError(f"prompts is {prompts!r:.200}; expected a list of prompts")
        is_one = isinstance(prompts, str) or (
            len(prompts) > 0 and np.isscalar(prompts[0]) and not isinstance(prompts[0], str)
        )
        return [self.encode(each) for each in ([prompts] if is_one else prompts)]

    def encode_chat(self, prompt: chat.ChatPrompt) -> NDArray[np.int32]:
        self._require_fit(prompt.text)
        return self.encode(self.require_tokenizer("messages are text").encode_marked_up(*prompt))

    def _require_fit(self, text: str) -> None:
        if len(text) > self._context * MOST_CHARACTERS_IN_TOKEN:
            raise ValueError(
                f"the prompt has {len(text)} characters, "
                f"but the model's context is {self._context} tokens"
            )
