"""Generates text with SmolLM2 on Plait: as it is published, and then quantised to FP8."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import plait.torch
import torch
import transformers
from safetensors.torch import save_file

BLOCK = 128


def to_fp8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and a scale for each block that takes its largest value to FP8's."""
    rows, columns = weight.shape
    largest = torch.nn.functional.max_pool2d(weight.abs().float()[None], BLOCK, ceil_mode=True)[0]
    scales = largest.clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    each = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
    return (weight / each).to(torch.float8_e4m3fn), scales


def save_as_fp8(model: Any, folder: Path) -> None:
    stored = {name: weight.detach() for name, weight in model.named_parameters()}
    for name in [name for name in stored if name.endswith("proj.weight")]:
        stored[name], stored[f"{name}_scale_inv"] = to_fp8(stored[name])
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


def answer(label: str, model: Any, tokenizer: Any, question: str) -> None:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=60)[0, prompt["input_ids"].shape[1] :]
    rate = len(tokens) / (time.perf_counter() - start)
    size = sum(weight.nbytes for weight in model.parameters()) / 1e6
    print(f"{label}: {size:.0f} MB, {rate:.0f} tokens a second")
    print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = plait.torch.from_pretrained(options.model)
    answer("as published", model, tokenizer, options.question)
    with tempfile.TemporaryDirectory() as folder:
        save_as_fp8(model, Path(folder))
        answer("FP8", plait.torch.from_pretrained(folder), tokenizer, options.question)


if __name__ == "__main__":
    main()
