"""Between text and tokens, through the `tokenizers` package and the checkpoint's tokenizer.json."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plait._extras import import_extra

# No token is this long, so more text than this for each token of the context cannot fit in it.
MOST_CHARACTERS_IN_TOKEN = 128
# Special tokens are left out of the text, except those by which a reply is taken apart.
_MARKERS = re.compile(r"</?think>|\[/?THINK]|</?tool_call>|\[TOOL_CALLS]|\[ARGS]|.DSML.")
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = {
    chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte
    for byte in range(256)
}


class Tokenizer:
    """Its control tokens are those that were added for markup, such as `<|im_start|>`."""

    def __init__(self, file: Path) -> None:
        self._package = import_extra("tokenizers", "serve", "text")
        if not self._package.__version__.startswith("0."):
            raise ImportError(
                f"text needs tokenizers before 1.0, but {self._package.__version__} is installed: "
                "pip install 'plait[serve]'"
            )
        try:
            self._backend = self._package.Tokenizer.from_file(str(file))
        except Exception as error:  # the package raises no narrower type
            raise ValueError(f"{file} is damaged or incomplete: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._hidden = {
            number
            for number, each in added.items()
            if each.special and not _MARKERS.fullmatch(each.content)
        }
        self.controls: dict[str, int] = {
            each.content: number
            for number, each in added.items()
            if each.special or re.match(r"[^\w\s▁]", each.content)
        }
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, text: str) -> list[int]:
        """For a raw prompt. It gets any start token that the tokenizer adds."""
        return self._encode(self._backend, text, add_special_tokens=True)

    def encode_marked_up(self, text: str, masked: str) -> list[int]:
        """Only the control tokens that `masked` has too, at the same places, are such tokens."""
        real = [found.span() for found in self._control.finditer(masked)]
        if real == [found.span() for found in self._control.finditer(text)]:
            return self._encode(self._backend, text, add_special_tokens=False)
        backend, secret, originals = self._renamed
        cuts = [0, *(start for start, _ in real), len(text)]
        renamed = secret.join(text[start:end] for start, end in itertools.pairwise(cuts))
        tokens = self._encode(backend, renamed, add_special_tokens=False)
        return [originals.get(token, token) for token in tokens]

    def decode(self, tokens: Sequence[int], keeps_special: bool = False) -> str:
        shown = [token for token in tokens if keeps_special or token not in self._hidden]
        return str(self._backend.decode(shown, skip_special_tokens=False))

    def is_hidden(self, token: int) -> bool:
        return token in self._hidden

    def bytes_of(self, token: int) -> bytes:
        """A token may be only part of a character, which decoding would lose."""
        text, spelling = (
            self.decode([token], keeps_special=True),
            self._backend.id_to_token(token) or "",
        )
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes([int(spelling[3:5], 16)])
        if "\ufffd" in text and set(spelling) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in spelling)
        return (spelling.replace("▁", " ") if spelling.startswith("▁") else text).encode()

    @functools.cached_property
    def _renamed(self) -> tuple[Any, str, dict[int, int]]:
        """A tokenizer whose control tokens start with a secret, which nobody can type."""
        secret, saved = f"<{secrets.token_hex(16)}", json.loads(self._backend.to_str())
        originals = {}
        for token in saved["added_tokens"]:
            if token["content"] in self.controls:
                token["content"] = secret + token["content"]
            originals[token["content"]] = token["id"]
        backend = self._package.Tokenizer.from_str(json.dumps(saved))
        return (
            backend,
            secret,
            {backend.token_to_id(name): number for name, number in originals.items()},
        )

    @staticmethod
    def _encode(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode: {error}") from None
        # Unlike `encode`, this lets other threads run.
        return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class Detokenizer:
    """Gives each token's text in turn. A character that spans tokens comes with the last."""

    _MOST_WAITING = 64

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop a space at the very start, so the tokens before are decoded too.
        self._before = [token for token in before[-4:] if not tokenizer.is_hidden(token)]
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        if self._tokenizer.is_hidden(token):
            return ""
        self._waiting.append(token)
        text = self._waiting_text()
        if text.endswith("\ufffd") and len(self._waiting) < self._MOST_WAITING:
            return ""
        self._before, self._waiting = self._waiting, []
        return text

    def flush(self) -> str:
        text = self._waiting_text() if self._waiting else ""
        self._waiting = []
        return text

    def _waiting_text(self) -> str:
        decode = self._tokenizer.decode
        known, whole = decode(self._before), decode(self._before + self._waiting)
        return whole[len(known) :] if whole.startswith(known) else decode(self._waiting)
