"""DeepSeek-V4's chat format, for which its checkpoints have no template."""

import json
from typing import Any

DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"
_START, _END, _USER, _ASSISTANT = (
    f"<\N{FULLWIDTH VERTICAL LINE}{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
)

# It shows the model the markup in which it was trained to call tools.
_TOOLS = """## Tools

To call tools, end your reply with a block of this form:

{example}

Write a string as it is, with string="true". Write any other value as JSON, with string="false".
Finish any thinking before you call a tool or answer. Use only the names in these schemas.

### Available Tool Schemas

{schemas}
"""


def render(variables: dict[str, Any]) -> str:
    """It thinks if the variable `thinking` or `enable_thinking` is true."""
    messages, tools = variables["messages"], variables["tools"]
    thinks = variables.get("thinking") or variables.get("enable_thinking")
    sides = ["user" if each["role"] == "tool" else each["role"] for each in messages]
    last_question = max((index for index, side in enumerate(sides) if side == "user"), default=-1)
    # Earlier thoughts are dropped, unless there are tools, whose calls they explain.
    first_thought = len(messages) if not thinks else 0 if tools else last_question
    parts = [_START]
    if tools and sides[0] != "system":
        parts += ["\n\n", _describe_tools(tools)]
    for index, message in enumerate(messages):
        if sides[index] == "system":
            parts.append(message["content"])
            if tools and index == 0:
                parts += ["\n\n", _describe_tools(tools)]
        elif sides[index] == "assistant":
            if index > first_thought:
                parts.append(f"{message.get('reasoning_content', '')}</think>")
            calls = [call["function"] for call in message.get("tool_calls", ())]
            parts += [message["content"], f"\n\n{_write_calls(calls)}" if calls else "", _END]
        else:
            # A tool has no turn of its own: its result is part of the user's.
            parts.append("\n\n" if index > 0 and sides[index - 1] == "user" else _USER)
            is_result = message["role"] == "tool"
            parts.append(
                f"<tool_result>{message['content']}</tool_result>"
                if is_result
                else message["content"]
            )
            if sides[index + 1 : index + 2] in ([], ["assistant"]):
                parts += [_ASSISTANT, "<think>" if index >= first_thought else "</think>"]
    return "".join(parts)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _describe_tools(tools: list[dict[str, Any]]) -> str:
    example = {"name": "$TOOL_NAME", "arguments": {"$PARAMETER_NAME": "$PARAMETER_VALUE"}}
    schemas = "\n".join(_as_json(tool.get("function", tool)) for tool in tools)
    return _TOOLS.format(example=_write_calls([example]), schemas=schemas)


def _write_calls(calls: list[dict[str, Any]]) -> str:
    lines = [f"<{DSML}tool_calls>"]
    for call in calls:
        parameters = (
            f'<{DSML}parameter name="{name}" string="{_as_json(isinstance(value, str))}">'
            f"{value if isinstance(value, str) else _as_json(value)}</{DSML}parameter>"
            for name, value in call["arguments"].items()
        )
        lines += [
            f'<{DSML}invoke name="{call["name"]}">',
            "\n".join(parameters),
            f"</{DSML}invoke>",
        ]
    return "\n".join([*lines, f"</{DSML}tool_calls>"])
