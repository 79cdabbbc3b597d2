"""Answer one prompt with a language model."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import plait
from plait.cli import model_options
from plait.cli.output import print_json, print_note

# A terminal would obey these, and the model's text is not ours to trust.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue it, with no chat template")
    model_options.add_sampling_arguments(parser)


def show_reply(items: Iterator[plait.Token], prompt_tokens: int) -> str:
    """Prints the text as it comes, and then the speed."""
    times, texts, reason = [time.perf_counter()], [], None
    try:
        for item in items:
            times.append(time.perf_counter())
            texts.append(text := item.text or "")
            reason = item.finish_reason
            print(
                _CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text,
                end="",
                flush=True,
            )
    finally:
        print(flush=True)
    if texts:
        rate = (
            f", {(len(texts) - 1) / (times[-1] - times[1]):.1f} tokens a second"
            if len(texts) > 1
            else ""
        )
        cut = ", cut off at its limit" if reason == "length" else ""
        print_note(
            f"[a prompt of {prompt_tokens} tokens in {times[1] - times[0]:.2f} s; "
            f"a reply of {len(texts)}{rate}{cut}]"
        )
    return "".join(texts)


def run(options: argparse.Namespace) -> None:
    with (
        model_options.launchers_group(options) as group,
        model_options.leading_model(options, group) as model,
    ):
        if model is None:
            return
        prompt: Any = sys.stdin.read() if options.prompt == "-" else options.prompt
        if not prompt:
            raise ValueError("the prompt is empty")
        if not options.raw and (options.system is not None or model._prompts.template.exists):
            messages = [*model_options.first_messages(options), {"role": "user", "content": prompt}]
            prompt = model.chat_prompt(
                messages, chat_template_kwargs=model_options.template_variables(options)
            )
        elif options.system is not None:
            raise ValueError("--system was given, but --raw leaves no place for it")
        tokens, settings = (
            model._prompts.encode(prompt).tolist(),
            model_options.sampling_of(options),
        )
        if options.json:
            print_json(vars(model.generate(tokens, **settings)[0]))
        else:
            show_reply(model.stream(tokens, **settings), len(tokens))
