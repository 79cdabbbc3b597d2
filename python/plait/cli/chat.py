"""Talk to a language model. /new forgets the conversation, and /exit or Ctrl-D ends it."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Iterator

from plait.cli import model_options
from plait.cli.generate import show_reply
from plait.cli.output import print_note

HAS_JSON = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model_arguments(parser)
    model_options.add_sampling_arguments(parser)


def _read_lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and a history
        print_note(
            "Ctrl-C stops a reply, /new forgets the conversation, and /exit or Ctrl-D ends it."
        )
    with contextlib.suppress(EOFError):
        while (line := input("> " if is_typed else "")).strip() != "/exit":
            if line.strip():
                yield line


def run(options: argparse.Namespace) -> None:
    with (
        model_options.launchers_group(options) as group,
        model_options.leading_model(options, group) as model,
    ):
        if model is None:
            return
        settings, variables = (
            model_options.sampling_of(options),
            model_options.template_variables(options),
        )
        messages = model_options.first_messages(options)
        # A bad flag, or a model that cannot chat, should fail before anything has been typed.
        model.stream(model.chat_prompt([*messages, {"role": "user", "content": "?"}]), **settings)
        for line in _read_lines():
            if line.strip() == "/new":
                messages = model_options.first_messages(options)
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt = model.chat_prompt(asked, chat_template_kwargs=variables)
                reply = show_reply(model.stream(prompt, **settings), len(prompt))
                messages = [*asked, {"role": "assistant", "content": reply}]
            except KeyboardInterrupt:
                print_note("[stopped; that turn is forgotten]")
            except ValueError as error:
                print_note(f"plait: {error}. /new forgets the conversation.")
