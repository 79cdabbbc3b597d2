"""Times transformers' DeepSeek-V4 at its real width, before and after `plait.torch.patch`.

The weights are random, and the layers and experts few, so that it fits any machine. With real
sublayers, which are far larger, the same time is saved but is a smaller share.
"""

import copy
import statistics
import time
from typing import Any

import plait.torch
import torch
import transformers


def seconds(model: Any, ids: torch.Tensor) -> float:
    start = time.perf_counter()
    model(ids)
    return time.perf_counter() - start


def main() -> None:
    config = transformers.DeepseekV4Config(
        vocab_size=512,
        num_hidden_layers=4,
        num_attention_heads=2,
        head_dim=128,
        q_lora_rank=128,
        o_groups=2,
        o_lora_rank=64,
        index_n_heads=2,
        n_routed_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=64,
    )
    original = transformers.DeepseekV4ForCausalLM(config).eval()
    patched = plait.torch.patch(copy.deepcopy(original))
    with torch.inference_mode():
        for tokens in (1, 16, 512):
            ids = torch.randint(512, (1, tokens))
            gap = (patched(ids).logits - original(ids).logits).abs().max()
            runs = [(seconds(original, ids), seconds(patched, ids)) for _ in range(9)]
            before, after = (statistics.median(times) * 1e3 for times in zip(*runs, strict=True))
            print(
                f"{tokens:4} tokens: {before:6.1f} ms -> {after:6.1f} ms; logits within {gap:.0e}"
            )


if __name__ == "__main__":
    main()
