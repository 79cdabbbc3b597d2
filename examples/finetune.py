"""Gives a pretrained model four streams, fine-tunes it, and saves it.

    pip install '.[models]'
    python examples/finetune.py --out finetuned

The text is Python's own language reference.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import plait.torch as pt
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a decoder's name or folder")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--out", help="a folder, for plait.torch.from_pretrained")
options = parser.parse_args()

torch.manual_seed(0)
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
windows = tokens.unfold(0, 128, 1)

model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
pt.add_streams(model, streams=4)

# The connections are new, so they can learn faster than the rest.
groups = [
    {
        "params": [p for name, p in model.named_parameters() if ("_connection" in name) == is_new],
        "lr": rate,
    }
    for is_new, rate in ((False, 5e-5), (True, 2e-3))
]
optimizer = torch.optim.Adam(groups, fused=True)
for step in range(options.steps):
    ids = windows[torch.randint(len(windows), (2,))]
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.3f}")

if options.out:
    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
