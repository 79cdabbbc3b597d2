"""Serve a language model over OpenAI's API. A request with a seed always gets the same answer."""

import argparse
import os

from plait._extras import import_extra
from plait.cli import model_options
from plait.cli.options import positive

HAS_JSON = False


def _port(text: str) -> int:
    return 0 if text == "0" else int(positive(int, 65535)(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=_port, default=8000, help="0 takes any that is free (default: 8000)")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    add("--api-key", metavar="KEY", help="that clients must send (default: $PLAIT_API_KEY)")
    add("--allow-no-key", action="store_true", help="serve anyone who can reach --host")
    add("--name", help="by which clients ask for the model (default: MODEL)")
    add(
        "--max-queue",
        type=positive(int, 1 << 16),
        default=512,
        help="sequences at once, running or waiting (default: 512)",
    )
    model_options.add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    key = os.environ.get("PLAIT_API_KEY") if options.api_key is None else options.api_key
    if key is not None and not key.strip():
        raise ValueError("the API key is empty; expected a secret, or none at all")
    server = import_extra("plait._server.server", "serve", "plait serve")
    with model_options.launchers_group(options) as group:
        is_first = group is None or group.rank == 0
        listener = is_first and server.bind(
            options.host, options.port, key is not None or options.allow_no_key
        )
        with model_options.leading_model(options, group) as model:
            if model is not None:
                name = options.name or options.model
                server.Server(
                    model,
                    name,
                    listener,
                    key and key.strip(),
                    options.max_queue,
                    not options.allow_no_key,
                ).serve_until_told()
