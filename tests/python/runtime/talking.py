"""A small model with a byte-level tokenizer and a chat template. It can be made to say things."""

import json

import tokenizers
from families import build

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP = ["<think>", "</think>"]
# Each is one token, so that a bias makes the model say it.
PHRASES = [
    "Let me see.\n</think>\n\nIt is warm.",
    'Wait. <tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def byte_tokenizer(controls, others=()):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {name: number for number, name in enumerate([*controls, *alphabet])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    tokenizer.add_tokens(list(others))
    return tokenizer


TOKENIZER = byte_tokenizer(CONTROLS, MARKUP + PHRASES)


def save_talker(folder):
    build("llama", vocab_size=TOKENIZER.get_vocab_size(), eos_token_id=0).save_pretrained(folder)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    settings = {
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def saying(text):
    """Settings under which it says this, whose tokens must all differ, and then ends its turn."""
    tokens = [*TOKENIZER.encode(text).ids, 0]
    biases = {token: 1000.0 - 20 * index for index, token in enumerate(tokens)}
    assert len(biases) == len(tokens)
    return {"logit_bias": biases, "repetition_penalty": 100.0, "temperature": 0}
