"""Splits a pretrained model over the ranks, and shows that its logits keep every bit.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
mpiexec -n 2 python examples/tensor_parallel.py
"""

import argparse
import importlib
import os
from typing import Any

import plait.torch as pt
import torch
from transformers import AutoTokenizer


def join() -> pt.Group:
    if "RANK" not in os.environ:
        return pt.Group.from_mpi(importlib.import_module("mpi4py.MPI").COMM_WORLD)
    torch.distributed.init_process_group("plait")
    return pt.Group.from_torch()


def megabytes(model: Any) -> int:
    return int(sum(weight.nbytes for weight in model.parameters()) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt")

    with join() as group:
        share = pt.from_pretrained(options.model, group=group)
        tokens = share.generate(**prompt, max_new_tokens=30, do_sample=False)
        logits = share(tokens).logits
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if group.rank > 0:
        return
    whole = pt.from_pretrained(options.model)
    difference = (whole(tokens).logits - logits).abs().max().item()
    print(tokenizer.decode(tokens[0]), end="\n\n")
    print(f"Each rank held {megabytes(share)} of {megabytes(whole)} MB; hosts: {group.hosts}.")
    verdict = f"logits within {difference:.1e}" if difference else "the same bits"
    print(f"{group.size} ranks gave {verdict} as one process.")


if __name__ == "__main__":
    main()
