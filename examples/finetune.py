"""Gives a pretrained GPT-2 four streams and fine-tunes it, on Plait and in plain PyTorch.

    pip install '.[torch]' transformers matplotlib
    python examples/finetune.py --plot finetune.png

The text is Python's own language reference, unless --text names another.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import matplotlib.pyplot as plt
import torch
import transformers
from plait.torch import HyperConnection, _plain, collapse_streams, expand_streams
from rich.progress import track
from torch import Tensor, nn

STREAMS = 4
Sublayer = Callable[[Tensor], Tensor]


class StreamedGpt2(nn.Module):
    """GPT-2, with a hyper-connection in place of each residual connection."""

    def __init__(self, gpt2: Any) -> None:
        super().__init__()
        self.gpt2 = gpt2
        self.connections: Any = nn.ModuleList(
            HyperConnection(gpt2.config.n_embd, STREAMS) for _ in range(2 * gpt2.config.n_layer)
        )

    def through(self, hidden: Tensor, sublayers: list[Sublayer]) -> Tensor:
        x: Any = expand_streams(hidden, STREAMS)
        for connection, sublayer in zip(self.connections, sublayers, strict=True):
            x = connection(x, sublayer)
        return collapse_streams(x)

    def forward(self, ids: Tensor) -> Any:
        body = self.gpt2.transformer
        hidden = body.wte(ids) + body.wpe(torch.arange(ids.shape[1]))
        sublayers = [sublayer for block in body.h for sublayer in sublayers_of(block)]
        return self.gpt2.lm_head(body.ln_f(self.through(hidden, sublayers)))


def sublayers_of(block: Any) -> list[Sublayer]:
    return [lambda u: block.attn(block.ln_1(u))[0], lambda u: block.mlp(block.ln_2(u))]


class PlainStreamedGpt2(StreamedGpt2):
    """The same model, with mHC written out in PyTorch."""

    def through(self, hidden: Tensor, sublayers: list[Sublayer]) -> Tensor:
        x = expand_streams(hidden, STREAMS)
        for connection, sublayer in zip(self.connections, sublayers, strict=True):
            u, post, comb = _plain.mhc_pre(x, connection.fn, connection.scale, connection.base)
            assert comb is not None
            # Uncompiled, a matmul is the quicker way to write the post.
            x = post.unsqueeze(-1) * sublayer(u).unsqueeze(-2) + comb.mT @ x
        return x.mean(-2)


class Run:
    def __init__(self, model: StreamedGpt2) -> None:
        self.model = model
        groups = [
            {"params": model.gpt2.parameters(), "lr": 5e-5},
            {"params": model.connections.parameters(), "lr": 2e-3},
        ]
        self.optimizer = torch.optim.Adam(groups, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, ids: Tensor) -> None:
        start = time.perf_counter()
        logits = self.model(ids[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)

    def mhc_seconds(self, batch: int, length: int) -> float:
        """Forward and backward of the connections alone, around sublayers that do nothing."""
        hidden = torch.randn(batch, length, self.model.gpt2.config.n_embd, requires_grad=True)
        times = []
        for _ in range(9):
            start = time.perf_counter()
            self.model.through(hidden, [lambda u: u] * len(self.model.connections)).backward(hidden)
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def plot(runs: dict[str, Run], path: Path) -> None:
    figure, (losses, times) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):
        losses.plot(run.losses, style, label=name)
        times.plot(run.seconds, style, label=name)
    losses.set(xlabel="step", ylabel="training loss")
    times.set(xlabel="step", ylabel="seconds a step", ylim=(0, None))
    times.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--plot", type=Path, default=Path("finetune.png"))
    options = parser.parse_args()

    torch.manual_seed(0)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if min(options.steps, options.batch, options.length) < 1 or len(tokens) <= options.length:
        parser.error(f"sizes must be positive, and --length under the text's {len(tokens)} tokens")
    windows = tokens.unfold(0, options.length + 1, 1)
    batches = windows[torch.randint(len(windows), (options.steps, options.batch))]

    # It stays in eval mode: without dropout, the two runs can be compared step by step.
    gpt2: Any = transformers.GPT2LMHeadModel.from_pretrained(options.model)
    ours, plain = StreamedGpt2(gpt2), PlainStreamedGpt2(copy.deepcopy(gpt2))
    plain.load_state_dict(ours.state_dict())
    with torch.no_grad():
        original = gpt2(batches[0, :, :-1]).logits
        gap, largest = (ours(batches[0, :, :-1]) - original).abs().max(), original.abs().max()
    print(f"With {STREAMS} streams, logits of up to {largest:.0f} move by at most {gap:.1e}")

    runs = {"Plait": Run(ours), "plain PyTorch": Run(plain)}
    for ids in track(batches, "fine-tuning", auto_refresh=False, transient=True):
        for run in runs.values():
            run.step(ids)
    for name, run in runs.items():
        step, mhc = statistics.median(run.seconds), run.mhc_seconds(options.batch, options.length)
        print(
            f"{name}: loss {run.losses[0]:.3f} -> {run.losses[-1]:.3f}; "
            f"{step * 1e3:.0f} ms a step, of which mHC takes {mhc * 1e3:.0f} ms ({mhc / step:.1%})"
        )
    plot(runs, options.plot)


if __name__ == "__main__":
    main()
