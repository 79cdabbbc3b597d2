"""Takes a chat reply apart as it comes: into reasoning, content and tool calls."""

import contextlib
import json
import re
import secrets
from typing import Any

from plait._runtime.deepseek_chat import DSML
from plait._runtime.generation import StopStrings

_THINK, _END_THINK = "<think>", "</think>"
_QWEN_CALL, _MISTRAL_CALLS, _DEEPSEEK_CALLS = "<tool_call>", "[TOOL_CALLS]", f"<{DSML}tool_calls>"
_LLAMA_CALL = '{"name":'  # counts only at the very start

_INVOKE = re.compile(rf'<{DSML}invoke name="([^"]*)">(.*?)</{DSML}invoke>', re.DOTALL)
_PARAMETER = re.compile(
    rf'<{DSML}parameter name="([^"]*)" string="(true|false)">(.*?)</{DSML}parameter>', re.DOTALL
)


class ReplyParser:
    """`feed` and `finish` return parts of a message, as a stream's deltas have them."""

    def __init__(self, prompt: str, has_tools: bool) -> None:
        self._has_tools = has_tools
        self._field = "reasoning_content" if prompt.rstrip().endswith(_THINK) else None
        self._ends = StopStrings([_END_THINK])
        self._undecided = ""  # the start, while it might still be a marker
        self._has_thought = False
        self._spaces = ""  # are held back, as those before a marker belong to the marker
        self._has_text = False
        self._calls: str | None = None

    def feed(self, text: str) -> dict[str, Any]:
        if self._calls is not None:
            self._calls += text
            return {}
        if self._field is None:
            return self._decide(self._undecided + text)
        delta = self._emit(self._ends.feed(text))
        if self._ends.found is None:
            return delta
        if self._field == "content":
            self._calls = self._ends.found + self._ends.rest
            return delta
        self._field, self._has_thought, self._spaces, self._has_text = None, True, "", False
        return delta | self._decide(self._ends.rest)

    def finish(self, most_calls: int | None = None) -> dict[str, Any]:
        if self._calls is not None:
            # Markup that is cut short, or is no call after all, stays text.
            with contextlib.suppress(
                ValueError, KeyError, TypeError, AttributeError, RecursionError
            ):
                if calls := [_describe(*call) for call in _read_calls(self._calls)[:most_calls]]:
                    return {"tool_calls": calls}
        rest = self._spaces + (self._calls or self._undecided or self._ends.flush())
        return {self._field or "content": rest} if rest else {}

    def _decide(self, text: str) -> dict[str, Any]:
        start = text.lstrip()
        markers = [_THINK] * (not self._has_thought) + [_LLAMA_CALL] * self._has_tools
        self._undecided = ""
        if start.startswith(_THINK) and not self._has_thought:
            self._field, self._ends = "reasoning_content", StopStrings([_END_THINK])
            return self.feed(start.removeprefix(_THINK))
        if start.startswith(_LLAMA_CALL) and self._has_tools:
            self._calls = start
            return {}
        if not start or any(marker.startswith(start) for marker in markers):
            self._undecided = text
            return {}
        self._field = "content"
        self._ends = StopStrings([_QWEN_CALL, _MISTRAL_CALLS, _DEEPSEEK_CALLS] * self._has_tools)
        return self.feed(start if self._has_thought else text)

    def _emit(self, text: str) -> dict[str, Any]:
        is_thought = self._field == "reasoning_content"
        if is_thought or self._has_tools:
            whole = self._spaces + (text.lstrip() if is_thought and not self._has_text else text)
            text = whole.rstrip()
            self._spaces = whole[len(text) :]
        self._has_text |= bool(text)
        return {str(self._field): text} if text else {}


def _read_calls(text: str) -> list[tuple[Any, Any]]:
    """Each one's name and arguments."""
    if text.startswith(_DEEPSEEK_CALLS):
        return [
            (
                name,
                {
                    key: value if is_text == "true" else json.loads(value)
                    for key, is_text, value in _PARAMETER.findall(body)
                },
            )
            for name, body in _INVOKE.findall(text)
        ]
    if text.startswith(_MISTRAL_CALLS) and "[ARGS]" in text:
        parts = (each.partition("[ARGS]") for each in text.split(_MISTRAL_CALLS)[1:])
        return [(name.strip(), json.loads(arguments)) for name, _, arguments in parts]
    if text.startswith(_MISTRAL_CALLS):
        calls = json.loads(text.removeprefix(_MISTRAL_CALLS))
    elif text.startswith(_QWEN_CALL):
        calls = [
            json.loads(each.rstrip().removesuffix("</tool_call>"))
            for each in text.split(_QWEN_CALL)[1:]
        ]
    else:
        calls = [json.loads(text)]
        calls[0]["arguments"] = calls[0]["parameters"]
    return [(call["name"], call.get("arguments", {})) for call in calls]


def _describe(name: Any, arguments: Any) -> dict[str, Any]:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("it is no call")
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    # Mistral's templates insist on nine letters or digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
