"""Times `plait serve` on SmolLM2 beside `plait.Model` and llama.cpp's server, taking turns.

    python bench/serve.py [--llama-server PROGRAM --gguf FILE]

The clients run on the same cores as the servers.
"""

import argparse
import contextlib
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import plait

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS, TOKENS, CLIENTS = 5, 128, 8
TOPICS = ("the sea", "trains", "bread", "the moon", "chess", "bees", "Rome", "glass")
PASSAGE = (
    "The ferry leaves the northern pier at a quarter past six, and calls at three islands before "
    "noon. Passengers with bicycles board first, by the rear ramp, and must tie them to the rail. "
    "In winter the last island is skipped whenever the wind is above gale force, and its mail is "
    "then held at the harbour office until the next calm morning. Tickets are sold on board, and "
    "children under seven travel free. Dogs are welcome on the open deck, but not in the saloon, "
    "where tea and soup are served from eight o'clock until the boat turns for home."
)


@contextlib.contextmanager
def serving(*command: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def complete(url: str, prompt: Any, tokens: int = TOKENS, **fields: Any) -> None:
    fields |= {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(fields).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        if b'"length"' not in response.read():
            raise RuntimeError(f"{url} did not generate {tokens} tokens")


def seconds_of(work: Callable[..., object], *arguments: Any, **fields: Any) -> float:
    time.sleep(0.1)  # for the last contender's threads to fall asleep
    start = time.perf_counter()
    work(*arguments, **fields)
    return time.perf_counter() - start


def crowd(url: str, prompts: list[str]) -> None:
    with ThreadPoolExecutor(len(prompts)) as clients:
        list(clients.map(lambda prompt: complete(url, prompt, speculate=False), prompts))


def measure(model: plait.Model, ours: str, theirs: str | None) -> dict[str, float]:
    times = defaultdict(list)
    for round_ in range(ROUNDS):
        prompts = [f"{round_}. A short history of {topic}:" for topic in TOPICS[:CLIENTS]]
        one = prompts[round_]
        times["Model"].append(
            seconds_of(model.generate, one, TOKENS, ignore_eos=True, speculate=False)
        )
        for name, url in (("plait", ours), ("llama.cpp", theirs)):
            if url is not None:
                times[f"one client, {name}"].append(seconds_of(complete, url, one, speculate=False))
                times[f"{CLIENTS} clients, {name}"].append(seconds_of(crowd, url, prompts))
        chance = random.Random(round_)
        first, other, more = (
            chance.choices(range(100, 40000), k=count) for count in (2000, 2000, 30)
        )
        complete(ours, first, 1)
        times["second turn, cached"].append(seconds_of(complete, ours, first + more, 1))
        times["second turn, not cached"].append(seconds_of(complete, ours, other + more, 1))
        copying = f"{PASSAGE}\n\nThe same text again:\n\n{PASSAGE[:40]}"
        complete(ours, copying, 1)
        # A small greedy model soon repeats itself, so this one samples.
        fresh = {"max_tokens": TOKENS, "temperature": 0.8, "seed": round_, "ignore_eos": True}
        for speculate in itertools.islice(itertools.cycle([False, True]), round_, round_ + 2):
            times[f"copying, speculate={speculate}"].append(
                seconds_of(complete, ours, copying, 100, speculate=speculate)
            )
            times[f"not copying, speculate={speculate}"].append(
                seconds_of(model.generate, one, speculate=speculate, **fresh)
            )
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--gguf", metavar="FILE")
    options = parser.parse_args()
    model = plait.Model(MODEL, prefix_cache=False)
    peer = [
        options.llama_server,
        "-m",
        options.gguf,
        "-t",
        str(plait.get_num_threads()),
        "-np",
        str(CLIENTS),
        "-c",
        "8192",
    ]
    with (
        serving(sys.executable, "-m", "plait", "serve", MODEL) as ours,
        serving(*peer) if options.llama_server else contextlib.nullcontext() as theirs,
    ):
        print(json.dumps(measure(model, ours, theirs), indent=2))


if __name__ == "__main__":
    main()
