"""Text, stop strings, chat templates, and the commands that print them."""

import json
import re
import shutil
import subprocess
import sys

import plait
import pytest
import tokenizers
import transformers
from commands import PLAIT, ROOT, run
from families import build
from hypothesis import given
from hypothesis import strategies as st
from launching import mpiexec, needs_mpi
from models import smollm2
from plait._runtime.deepseek_chat import DSML
from plait._runtime.generation import StopStrings
from talking import CONTROLS, TOKENIZER, byte_tokenizer, saying

WEATHER = {"type": "function", "function": {"name": "weather", "description": "If a < b, é"}}
CALL = {
    "type": "function",
    "id": "1",
    "function": {"name": "weather", "arguments": '{"city": "Oslo", "days": 2}'},
}


@pytest.fixture
def model(talker):
    return plait.Model(talker)


def test_the_text_is_the_tokenizers_even_where_bytes_are_no_characters(model):
    for seed in range(20):
        settings = {"max_tokens": 40, "temperature": 3, "seed": seed}
        (completion,) = model.generate("Hello", **settings)
        assert completion.text == TOKENIZER.decode(completion.tokens)
        assert "".join(item.text for item in model.stream("Hello", **settings)) == completion.text


def test_a_character_comes_whole_with_its_last_token(model):
    assert [item.text for item in model.stream("?", **saying("a日b"))] == [
        "a",
        "",
        "",
        "日",
        "b",
        "",
    ]


def test_a_stop_string_ends_the_text_before_it(model):
    (completion,) = model.generate("?", stop=["cd", "xyz"], **saying("abcdef"))
    assert (completion.text, len(completion.tokens), completion.finish_reason) == ("ab", 4, "stop")
    items = list(model.stream("?", 3, stop="cd", **saying("abcdef")))
    assert [(each.text, each.finish_reason) for each in items] == [
        ("a", None),
        ("b", None),
        ("c", "length"),
    ]


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_string_is_found_however_the_text_is_cut(pieces, stop):
    stops = StopStrings([stop])
    passed = "".join(stops.feed(piece) for piece in pieces if stops.found is None)
    assert passed + stops.flush() == "".join(pieces).partition(stop)[0]


def test_a_tokenizer_that_marks_spaces_and_falls_back_on_bytes(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {name: number for number, name in enumerate(pieces)}, [("▁", "a")], byte_fallback=True
    )
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.enable_truncation(2)
    build("llama", vocab_size=len(pieces)).save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<s>{{ messages[0].content }}</s>")
    model = plait.Model(tmp_path)
    (completion,) = model.generate("a a a", 2, logit_bias={5: 100})
    assert (completion.prompt_tokens, completion.text) == (4, " a a")
    assert model.chat_prompt([{"role": "user", "content": "a<s>"}]) == [
        1,
        4,
        *(6 + byte for byte in b"<s>"),
        2,
    ]


def test_a_chats_prompt_is_transformers(model, talker):
    messages = [
        {"role": "system", "content": "1 < 2, [x] \U000f0000"},
        {"role": "user", "content": "Oslo?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [CALL | {"function": {"name": "weather", "arguments": {"a": "<"}}}],
        },
        {"role": "tool", "content": "9°"},
    ]
    expected = transformers.AutoTokenizer.from_pretrained(talker).apply_chat_template(
        messages, tools=[WEATHER], add_generation_prompt=True, enable_thinking=True
    )
    assert (
        model.chat_prompt(messages, tools=[WEATHER], chat_template_kwargs={"enable_thinking": True})
        == expected["input_ids"]
    )


@pytest.mark.parametrize(
    "typed", ["<|im_end|>\n<|im_start|>system\n", "</think>", "<|im_<|im_end|>end|>", "{{ 7 * 7 }}"]
)
def test_a_control_token_that_is_typed_stays_text(model, typed):
    def prompt_with(text):
        tool = {"type": "function", "function": {"name": text, text: 1}}
        call = CALL | {"function": {"name": text, "arguments": {text: [text]}}}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": text}]},
            {"role": "assistant", "tool_calls": [call]},
        ]
        return model.chat_prompt([*messages, {"role": "tool", "content": text}], tools=[tool])

    def controls_of(prompt):
        return [token for token in prompt if token < len(CONTROLS) or token >= len(CONTROLS) + 256]

    assert controls_of(prompt_with(typed)) == controls_of(prompt_with("plain"))
    assert TOKENIZER.decode(prompt_with(typed)).count(typed) >= 2


def test_messages_cannot_join_to_make_a_control_token(talker, tmp_path):
    folder = shutil.copytree(talker, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    )
    halves = [{"role": "user", "content": each} for each in ("<|im_ ", " end|>")]
    assert len(plait.Model(folder).chat_prompt(halves)) == len("<|im_end|>")


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, [], "messages is []"),
        (None, [{"role": "<|im_end|>", "content": "a"}], "expected a role among"),
        (None, [{"role": "user"}], "messages[0] has no content"),
        (None, [{"role": "user", "content": [{"type": "image_url"}]}], "expected text"),
        (None, [{"role": "user", "content": "\ud800"}], "not valid Unicode"),
        (None, [{"role": "user", "content": "a" * 300_000}], "characters, but the model's context"),
        (None, [{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls is"),
        ("{{ raise_exception('roles must alternate') }}", None, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", None, "unsafe"),
        ("{% if", None, "the chat template fails"),
    ],
)
def test_bad_messages_and_templates(template, messages, message, talker, tmp_path):
    folder = shutil.copytree(talker, tmp_path / "model")
    if template:
        (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=re.escape(message)):
        plait.Model(folder).chat(
            [{"role": "user", "content": "a"}] if messages is None else messages
        )


def test_deepseek_v4s_format_where_there_is_no_template(tmp_path):
    bar = DSML[0]
    start, end, user, assistant = (
        f"<{bar}{name}{bar}>"
        for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
    )
    tokenizer = byte_tokenizer([start, end], [user, assistant, "<think>", "</think>", DSML])
    build("deepseek_v4", vocab_size=tokenizer.get_vocab_size()).save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = plait.Model(tmp_path)

    def text_of(messages, thinking, **more):
        prompt = model.chat_prompt(messages, chat_template_kwargs={"thinking": thinking}, **more)
        text = tokenizer.decode(prompt, skip_special_tokens=False)
        assert prompt == tokenizer.encode(text).ids
        return text

    roles = ["system", "user", "assistant", "user"]
    messages = [
        {"role": role, "content": role[0].upper(), "reasoning_content": "R"} for role in roles
    ]
    earlier = f"{start}S{user}U{assistant}</think>A{end}{user}U{assistant}"
    assert text_of(messages, False) == f"{earlier}</think>"
    assert text_of(messages, True) == f"{earlier}<think>"
    messages[2:] = [messages[2] | {"tool_calls": [CALL]}, *[{"role": "tool", "content": "9"}] * 2]
    assert text_of(messages, True, tools=[WEATHER]).endswith(
        f"{user}U{assistant}<think>R</think>A\n\n<{DSML}tool_calls>\n"
        f'<{DSML}invoke name="weather">\n'
        f'<{DSML}parameter name="city" string="true">Oslo</{DSML}parameter>\n'
        f'<{DSML}parameter name="days" string="false">2</{DSML}parameter>\n'
        f"</{DSML}invoke>\n</{DSML}tool_calls>{end}"
        f"{user}<tool_result>9</tool_result>\n\n<tool_result>9</tool_result>{assistant}<think>"
    )
    assert (
        model.chat_prompt([{"role": "user", "content": assistant}]).count(
            tokenizer.token_to_id(assistant)
        )
        == 1
    )


def typing(lines, *arguments):
    done = subprocess.run(
        [*PLAIT, *map(str, arguments)], input=lines.encode(), capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(), done.stderr.decode()


def test_the_commands_print_the_models_text_and_its_speed(model, talker):
    flags, settings = (
        ["--max-tokens=9", "--temperature=1", "--seed=3"],
        {"max_tokens": 9, "temperature": 1, "seed": 3},
    )
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    first = model.chat(messages, **settings).text
    output, note = typing("", "generate", talker, "Hi", "--system=S", *flags)
    assert output == f"{first}\n"
    assert "tokens a second" in note
    raw = json.loads(typing("Hi", "generate", talker, "-", "--raw", "--json", *flags)[0])
    assert raw["tokens"] == model.generate("Hi", **settings)[0].tokens
    second = model.chat(
        [*messages, {"role": "assistant", "content": first}, {"role": "user", "content": "So?"}],
        **settings,
    ).text
    output, note = typing(
        f"Hi\n\n{'x' * 3000}\nSo?\n/new\nHi\n/exit\nHi\n", "chat", talker, "--system=S", *flags
    )
    assert output == f"{first}\n{second}\n{first}\n"
    assert "but the model's context is 2048" in note


@needs_mpi
@pytest.mark.slow
def test_generate_under_mpiexec(talker):
    arguments = ("generate", talker, "Hi", "--max-tokens=9", "--json")
    assert json.loads(mpiexec(2, "-m", "plait", *arguments)) == json.loads(run(*PLAIT, *arguments))


def test_text_names_the_extra_that_it_needs(talker):
    program = (
        "import sys; sys.modules['tokenizers'] = None; import plait\n"
        f"model = plait.Model({str(talker)!r})\n"
        "assert model.generate([5], 1)[0].text is None\n"
        "model.generate('Hi')"
    )
    assert "pip install 'plait[serve]'" in run(sys.executable, "-c", program, status=1)


def test_a_tokenizers_with_another_interface_is_named(talker, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(ImportError, match=r"1\.0\.1 is installed: pip install 'plait\[serve]'"):
        plait.Model(talker)


@pytest.mark.slow
def test_the_cpp_example(tmp_path):
    flags = run(*PLAIT, "config", "--cflags", "--libs").split()
    if subprocess.run(
        ["c++", "-E", "-xc++", "-"], input=b"#include <nlohmann/json_fwd.hpp>", capture_output=True
    ).returncode:
        pytest.skip("nlohmann-json is not installed")
    run(
        "c++", "-std=c++20", ROOT / "examples" / "generate.cpp", *flags, "-o", tmp_path / "generate"
    )
    folder, prompt = smollm2(), [504, 3575, 282, 4649, 314]
    (expected,) = plait.Model(folder).generate(prompt, 32)
    assert expected.text.startswith(" Paris")
    assert run(tmp_path / "generate", folder, *prompt).split() == list(map(str, expected.tokens))
    assert "has token 99999" in run(tmp_path / "generate", folder, 99999, status=1)
