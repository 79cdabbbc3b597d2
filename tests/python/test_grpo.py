"""The manual's recipe for TRL's GRPO, run as it is printed."""

import re

import plait.torch as pt
import pytest
import torch
from commands import ROOT
from models import tiny_llama, word_tokenizer

pytestmark = pytest.mark.slow


def test_the_trainer_agrees_with_the_sampler_and_the_reference(tmp_path):
    datasets = pytest.importorskip("datasets", reason="TRL is not installed")
    page = (ROOT / "docs" / "training.md").read_text()
    recipe = {"pt": pt}
    exec(re.search(r"^def grpo_trainer.*?(?=^```)", page, re.MULTILINE | re.DOTALL)[0], recipe)
    folder = tmp_path / "model"
    tiny_llama("Llama").bfloat16().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    # The shorter prompt gets left padding.
    prompts = datasets.Dataset.from_dict({"prompt": ["w5 w6", "w7 w8 w9 w10 w11 w12 w13"]})
    trainer = recipe["grpo_trainer"](
        str(folder),
        lambda completions, **_: [float(len(each)) for each in completions],
        prompts,
        output_dir=tmp_path,
        beta=0.04,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=6,
        generation_kwargs={"min_new_tokens": 6},
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
    )
    sampled, trained = [], []

    def record(module, inputs, output):
        if "log_probs" in output:
            trained.append((inputs["input_ids"][:, -6:], output.log_probs[:, -6:].detach()))
        else:
            sampled.append(output.logits[:, -1].log_softmax(-1))

    trainer.model.register_forward_hook(
        lambda module, args, kwargs, output: record(module, kwargs, output), with_kwargs=True
    )
    trainer.train()
    assert trainer.state.log_history[0]["kl"] == 0
    tokens, log_probs = trained[-1]
    # The trainer shuffles the rows, so each is compared with the nearest that was sampled.
    by_sampler = torch.stack(sampled, 1)[:, torch.arange(6), tokens]
    assert (by_sampler - log_probs).abs().amax(-1).amin(0).max() < 1e-4
