"""What `quantize=` does to SmolLM2's perplexity, on Python's own language reference."""

from pydoc_data.topics import topics

import numpy as np
import plait

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, CHARACTERS = 16, 4000

passages = [text[:CHARACTERS] for text in topics.values() if len(text) > CHARACTERS][:PASSAGES]
for quantize in (None, "fp8", "mxfp4"):
    model = plait.Model(MODEL, quantize=quantize)
    logprobs = np.concatenate(model.score(passages))
    size = model.info()["weight_bytes"] / 1e6
    print(f"{quantize}: {np.exp(-logprobs.mean()):.2f} on {len(logprobs)} tokens, {size:.0f} MB")
