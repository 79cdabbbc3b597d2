"""What `generate`, `chat` and `serve` share: how a model is named, loaded and sampled."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import plait
from plait.cli import ranks
from plait.cli.array_files import DTYPES
from plait.cli.options import byte_count, positive

_SAMPLING = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub"
    )
    add = parser.add_argument_group("the model").add_argument
    add("--dtype", choices=DTYPES, help="of the activations (default: the checkpoint's)")
    add("--quantize", choices=["fp8", "mxfp4"], help="narrow a 16-bit checkpoint as it loads")
    add("--threads", type=positive(int, 1024), help="default: the usable cores")
    add("--ranks", type=int, help="split it over processes (default: one for each NUMA node)")
    add("--cache", type=byte_count, metavar="SIZE", help="the cache's budget, such as 8G")
    add("--no-prefix-cache", action="store_true", help="remember no prompt for later ones")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling (default: the checkpoint's settings)").add_argument
    add("--max-tokens", type=int, help="for a reply (default: 1024)")
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind)
    add("--seed", type=int, help="default: a random one")
    add("--stop", action="append", metavar="TEXT", help="end the reply there; may be repeated")
    add("--system", metavar="TEXT", help="the system message")
    add("--think", action=argparse.BooleanOptionalAction, help="for a model that can reason first")


def sampling_of(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in (*_SAMPLING, "max_tokens", "seed", "stop")}


def first_messages(options: argparse.Namespace) -> list[dict[str, Any]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def template_variables(options: argparse.Namespace) -> dict[str, Any]:
    return {} if options.think is None else {"enable_thinking": options.think}


@contextlib.contextmanager
def launchers_group(options: argparse.Namespace) -> Iterator[plait.Group | None]:
    if ranks.launcher() is None:
        yield None
    else:
        with ranks.join_launched(options.ranks) as group:
            yield group


@contextlib.contextmanager
def leading_model(
    options: argparse.Namespace, group: plait.Group | None
) -> Iterator[plait.Model | None]:
    """A launcher's other ranks only help rank 0, and get None once it has finished."""
    plait.set_num_threads(options.threads or plait.get_num_threads())
    settings: dict[str, Any] = {
        "cache_bytes": options.cache,
        "prefix_cache": not options.no_prefix_cache,
    }
    settings |= {"group": group} if group else {"ranks": options.ranks}
    with (
        plait.Model(options.model, options.dtype, options.quantize, **settings) as model,
        model._led_by_rank_0() as leads,
    ):
        yield model if leads else None
