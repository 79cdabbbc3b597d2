"""Splits a pretrained model's MLPs over the ranks, and shows that it writes the same text.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import argparse
from typing import Any

import plait.torch as pt
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer


def as_linear(conv: Any) -> nn.Linear:
    """GPT-2 keeps its weights transposed, in a class of its own."""
    linear = nn.Linear(*conv.weight.shape)
    linear.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
    return linear


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="one of the GPT-2 family")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    options = parser.parse_args()

    torch.distributed.init_process_group("gloo")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model).eval()

    def write() -> str:
        inputs = tokenizer(options.prompt, return_tensors="pt")
        tokens = model.generate(
            **inputs, max_new_tokens=40, do_sample=False, repetition_penalty=1.3
        )
        return str(tokenizer.decode(tokens[0]))

    alone = write()
    with pt.Group.from_torch() as group:
        for block in model.transformer.h:
            block.mlp.c_fc = pt.ColumnParallelLinear(as_linear(block.mlp.c_fc), group)
            block.mlp.c_proj = pt.RowParallelLinear(as_linear(block.mlp.c_proj), group)
        together = write()
    torch.distributed.destroy_process_group()
    assert together == alone, f"one process wrote {alone!r}, and the ranks {together!r}"
    if group.rank == 0:
        print(f"{together}\n\n{group.size} ranks wrote the same text as one process.")


if __name__ == "__main__":
    main()
