"""Turns messages into a prompt, by the checkpoint's chat template.

Whatever a message holds stays text. Before the template runs, each character that could start a
control token is masked, so only the template's own control tokens can be found in its result.
"""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from plait._checkpoint import Folder
from plait._extras import import_extra
from plait._runtime import deepseek_chat
from plait._runtime.tokenizer import Tokenizer

Message = dict[str, Any]
FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PRIVATE_CHARACTERS = range(0xF0000, 0x10FFFE)
_MOST_DEPTH = 64
_THOUGHT = re.compile(r"(?:\s*<think>\n?)?(.*?)\n?</think>\s*", re.DOTALL)


class ChatPrompt(NamedTuple):
    text: str
    masked: str  # the same, but for the masks


class ChatTemplate:
    def __init__(self, folder: Folder, model_type: str, tokenizer: Tokenizer) -> None:
        settings = (folder.read_json(FILES[1]) or {}) | (folder.read_json(FILES[0]) or {})
        self.special_tokens: dict[str, str] = {
            name: token
            for name, value in settings.items()
            if name.endswith("_token")
            and isinstance(token := value.get("content") if isinstance(value, dict) else value, str)
        }
        file = folder.fetch(FILES[2]).get(FILES[2])
        source = file.read_text("utf-8-sig") if file else settings.get("chat_template")
        named = source if isinstance(source, list) else [{"name": "default", "template": source}]
        self._sources = {
            each.get("name"): each.get("template") for each in named if isinstance(each, dict)
        }
        self._is_deepseek_v4 = model_type == "deepseek_v4" and not source
        self.exists = self._is_deepseek_v4 or bool(source)
        self._folder, self._controls = str(folder), tokenizer.controls
        # Masking every such letter would hide the roles from the template.
        starts = {name[0] for name in self._controls if not name[0].isalnum()}
        words = [f"(?={re.escape(name)})." for name in self._controls if name[0].isalnum()]
        self._risky = re.compile("|".join([*map(re.escape, starts), *words]) or "(?!)")

    def render(self, messages: Any, tools: Any = None, variables: Any = None) -> ChatPrompt:
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError(f"messages is {messages!r:.200}; expected a list of at least one")
        if not isinstance(tools or [], list) or not all(
            isinstance(each, dict) for each in tools or []
        ):
            raise TypeError(f"tools is {tools!r:.200}; expected a list of JSON schemas")
        if not isinstance(variables or {}, Mapping):
            raise TypeError(f"chat_template_kwargs is {variables!r:.200}; expected a dict")
        given = {
            **(variables or {}),
            "messages": [self._checked(index, each) for index, each in enumerate(messages)],
            "tools": tools or None,
        }
        masks = self._choose_masks(given)
        masked = self._run(
            _map_strings(given, lambda text: self._risky.sub(lambda found: masks[found[0]], text))
        )
        return ChatPrompt(
            masked.translate({ord(mask): char for char, mask in masks.items()}), masked
        )

    def _choose_masks(self, given: dict[str, Any]) -> dict[str, str]:
        used: set[str] = set()
        _map_strings(given, used.update)
        starts = {name[0] for name in self._controls}
        masks = dict(
            zip(
                starts,
                (chr(code) for code in _PRIVATE_CHARACTERS if chr(code) not in used),
                strict=False,
            )
        )
        if len(masks) < len(starts):
            raise ValueError("the messages hold nearly all of Unicode's private characters")
        return masks

    def _checked(self, index: int, message: Any) -> Message:
        name = f"messages[{index}]"
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise ValueError(
                f"{name} is {message!r:.200}; expected a role among {', '.join(_ROLES)}"
            )
        role = "system" if message["role"] == "developer" else message["role"]
        checked = {key: value for key, value in message.items() if value is not None}
        if "content" not in checked and role != "assistant":
            raise ValueError(f"{name} has no content")
        content = _text_of(f"{name}.content", checked.get("content", ""))
        # Templates look for this in an earlier reply, and would not see it through the masks.
        if (
            role == "assistant"
            and "</think>" in self._controls
            and (found := _THOUGHT.match(content))
        ):
            checked["reasoning_content"], content = found[1], content[found.end() :]
        if "tool_calls" in checked:
            checked["tool_calls"] = _checked_calls(f"{name}.tool_calls", checked["tool_calls"])
        return checked | {"role": role, "content": content}

    def _run(self, variables: dict[str, Any]) -> str:
        if self._is_deepseek_v4:
            return deepseek_chat.render(variables)
        source = (variables["tools"] and self._sources.get("tool_use")) or self._sources.get(
            "default"
        )
        if not isinstance(source, str):
            raise ValueError(f"{self._folder} has no chat template; give it a plain prompt instead")
        if variables["tools"] and "tools" not in source:
            raise ValueError(
                "tools were given, but this model's chat template has no place for them"
            )
        try:
            return str(
                _compile(source).render(
                    {"add_generation_prompt": True} | self.special_tokens | variables
                )
            )
        except ImportError:
            raise
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template fails on these messages: {error}") from None


def _text_of(name: str, content: Any) -> str:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if not (
            isinstance(part, dict)
            and part.get("type") == "text"
            and isinstance(part.get("text"), str)
        ):
            raise ValueError(f"{name} is {content!r:.200}; expected text")
    return "\n".join(part["text"] for part in parts)


def _checked_calls(name: str, calls: Any) -> list[dict[str, Any]]:
    """OpenAI's API has a call's arguments as JSON, and templates take them as a dict."""
    try:
        functions = [
            (call, call["function"]["name"] + "", call["function"].get("arguments") or {})
            for call in calls
        ]
        return [
            call
            | {
                "function": {
                    "name": called,
                    "arguments": dict(json.loads(given) if isinstance(given, str) else given),
                }
            }
            for call, called, given in functions
        ]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise ValueError(
            f"{name} is {calls!r:.200}; expected functions, each with a name and a JSON object "
            "of arguments"
        ) from None


def _map_strings(value: Any, function: Callable[[str], Any], depth: int = 0) -> Any:
    if depth > _MOST_DEPTH:
        raise ValueError(f"the messages or tools are nested more than {_MOST_DEPTH} deep")
    if isinstance(value, Mapping):
        return dict(_map_strings(item, function, depth) for item in value.items())
    if isinstance(value, list | tuple):
        return [_map_strings(item, function, depth + 1) for item in value]
    return function(value) if isinstance(value, str) else value


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    """In a sandbox, with what transformers gives its templates."""
    sandbox = import_extra("jinja2.sandbox", "serve", "chat")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # These tags only mark what the assistant wrote, for training.
    source = re.sub(r"({%[-+]?\s*)generation(?=\s*[-+]?%})", r"\1if true", source)
    return environment.from_string(re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source))
