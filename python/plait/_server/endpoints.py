"""From a request's fields to its choices. This is where text is tokenised, off the event loop."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait._runtime import Model
from plait._runtime.generation import Generation
from plait._server.choices import ChatChoice, Choice, TextChoice
from plait._server.errors import ApiError
from plait._server.fields import MOST_CHOICES, ChatFields, CommonFields, CompletionFields
from plait._server.replies import ReplyParser

_USUAL_COMPLETION_TOKENS = 16  # as in OpenAI's API
MOST_ECHOED_TOKENS = 1 << 18  # over all of a request's choices


def text_choices(model: Model, fields: CompletionFields) -> list[Choice]:
    given = fields.prompt
    is_list = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_list else [given]
    if len(prompts) * fields.n > MOST_CHOICES:
        raise ApiError(
            400,
            f"n is {fields.n}, for {len(prompts)} prompts; the limit of choices is {MOST_CHOICES}",
            "n",
        )
    encoded = [model._prompts.encode(each) for each in prompts]
    if fields.echo and (echoed := fields.n * sum(map(len, encoded))) > MOST_ECHOED_TOKENS:
        raise ApiError(
            400, f"echo asks for {echoed} tokens; the limit is {MOST_ECHOED_TOKENS}", "echo"
        )
    has_logprobs = fields.logprobs is not None
    scoring = {"top_logprobs": fields.logprobs, "prompt_logprobs": fields.echo and has_logprobs}
    choices: list[Choice] = []
    for prompt, tokens in zip(prompts, encoded, strict=True):
        most = _most_tokens(model, tokens, fields.max_tokens, _USUAL_COMPLETION_TOKENS)
        for generation in _generations(model, fields, tokens, max_tokens=most, **scoring):
            echo = prompt if fields.echo else None
            choices.append(
                TextChoice(len(choices), generation, model._prompts.tokenizer, has_logprobs, echo)
            )
    return choices


def chat_choices(model: Model, fields: ChatFields) -> list[Choice]:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "top_logprobs was given, but logprobs is not true", "top_logprobs")
    for index, tool in enumerate(fields.tools):
        function = tool.get("function")
        if (
            tool.get("type") != "function"
            or not isinstance(function, dict)
            or not isinstance(function.get("name"), str)
        ):
            raise ApiError(
                400, f"tools[{index}] is {tool!r:.200}; expected a function with a name", "tools"
            )
        if function.get("strict"):
            raise ApiError(
                400, f"tools[{index}].function.strict is not supported by this server", "tools"
            )
    tools = fields.tools if fields.tool_choice == "auto" else []
    prompt = model._prompts.template.render(fields.messages, tools, fields.chat_template_kwargs)
    tokens = model._prompts.encode_chat(prompt)
    asked = (
        fields.max_tokens if fields.max_completion_tokens is None else fields.max_completion_tokens
    )
    most = _most_tokens(model, tokens, asked, model.context)
    generations = _generations(
        model, fields, tokens, max_tokens=most, top_logprobs=fields.top_logprobs
    )
    most_calls = None if fields.parallel_tool_calls else 1
    return [
        ChatChoice(
            index,
            each,
            model._prompts.tokenizer,
            fields.logprobs,
            ReplyParser(prompt.masked, bool(tools)),
            most_calls,
        )
        for index, each in enumerate(generations)
    ]


def _most_tokens(model: Model, prompt: NDArray[np.int32], asked: int | None, usual: int) -> int:
    if asked is not None and len(prompt) + asked > model.context:
        raise ApiError(
            400,
            f"the prompt has {len(prompt)} tokens and max_tokens is {asked}, "
            f"but the model's context is {model.context}",
            "max_tokens",
            "context_length_exceeded",
        )
    return usual if asked is None else asked


def _generations(
    model: Model, fields: CommonFields, prompt: NDArray[np.int32], **more: Any
) -> list[Generation]:
    return [
        model._generation(prompt, **fields.settings(choice), **more) for choice in range(fields.n)
    ]
