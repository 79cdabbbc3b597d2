"""`plait serve`, through the `openai` package and through plain HTTP, on loopback."""

import contextlib
import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import folders
import openai
import openai.lib.streaming.chat
import plait
import psutil
import pytest
from commands import PLAIT, run
from launching import MPI_SETTINGS, needs_mpi
from plait._runtime.deepseek_chat import DSML
from plait._server.fingerprint import fingerprint_of
from plait._server.replies import ReplyParser
from talking import PHRASES, TOKENIZER, saying

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of `completions`

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "temperature": 1, "n": 32}


class Running:
    def __init__(self, process):
        self.process = process
        first = process.stderr.readline()
        found = re.search(r"http://.*:(\d+)/v1", first)
        assert found, first + process.stderr.read()
        self.port = int(found[1])
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key="key", max_retries=0
        )

    def send(self, body, path="/v1/completions", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, body, path="/v1/completions", **headers):
        with contextlib.closing(self.send(body, path, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        return float(
            re.search(rf"^plait_{name} (\S+)", self.ask(None, "/metrics")[1], re.MULTILINE)[1]
        )

    def wait_for(self, name, holds):
        deadline = time.monotonic() + 60
        while not holds(self.metric(name)):
            assert time.monotonic() < deadline
            time.sleep(0.005)


@contextlib.contextmanager
def serving(folder, *flags, launcher=(), **environment):
    command = [*launcher, *PLAIT, "serve", folder, "--port=0", "--name=tiny", *flags]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    ) as process:
        try:
            yield Running(process)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(talker):
    with serving(talker, "--cache=8M") as running:
        yield running
        running.process.terminate()
        # It has logged no prompt, and no request has made it print a traceback.
        assert (running.process.communicate(), running.process.returncode) == (("", ""), 0)


@pytest.fixture(scope="module")
def model(talker):
    return plait.Model(talker)


def test_models_and_health(server):
    assert [each.id for each in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 2048
    assert server.ask(None, "/health")[0] == 200
    with pytest.raises(openai.NotFoundError, match="has only 'tiny'"):
        server.client.completions.create(model="other", prompt="a")


def test_completions_are_the_models_own(server, model):
    settings = {
        "max_tokens": 20,
        "temperature": 0.9,
        "top_p": 0.9,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.2,
    }
    prompts = ["One", "And two"]
    expected = model.generate(
        [each for each in prompts for _ in range(2)], seed=[7, 8, 7, 8], **settings
    )
    request = {"model": "tiny", "prompt": prompts, "n": 2, "seed": 7, "logprobs": 2, **settings}
    answer = server.client.completions.create(**request)
    got = [
        (each.index, each.text, each.logprobs.token_logprobs, each.finish_reason)
        for each in answer.choices
    ]
    assert got == [
        (index, each.text, each.logprobs, each.finish_reason) for index, each in enumerate(expected)
    ]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        10,
        sum(len(each.tokens) for each in expected),
    )
    *chunks, last = server.client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == answer.usage
    for whole in answer.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert "".join(each.text for each in own) == whole.text
        assert [
            value for each in own for value in each.logprobs.text_offset
        ] == whole.logprobs.text_offset
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [
            whole.finish_reason
        ]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(server, model, max_tokens):
    prompt = TOKENIZER.encode("a é").ids
    (choice,) = server.client.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens
    ).choices
    assert choice.text.startswith("a é")
    assert choice.logprobs.tokens[:4] == ["a", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert choice.logprobs.token_logprobs[:4] == [None, *model.score(prompt)[0].tolist()]
    assert len(choice.logprobs.top_logprobs) == 4 + max_tokens


def test_chat_with_logprobs_and_cached_tokens(server, model):
    messages = [{"role": "user", "content": "Tell me. " * 20}]
    expected = model.chat(messages, 12, temperature=1, seed=1, top_logprobs=3)
    request = {
        "model": "tiny",
        "messages": messages,
        "max_completion_tokens": 12,
        "temperature": 1,
        "seed": 1,
    }
    first, second = (
        server.client.chat.completions.create(**request, logprobs=True, top_logprobs=3, user="me")
        for _ in range(2)
    )
    assert first.choices == second.choices
    assert first.choices[0].message.content == expected.text
    listed = first.choices[0].logprobs.content
    assert [[other.logprob for other in each.top_logprobs] for each in listed] == [
        [value for _, value in each] for each in expected.top_logprobs
    ]
    assert b"".join(bytes(each.bytes) for each in listed).decode(errors="replace") == expected.text
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 192]
    assert first.system_fingerprint == fingerprint_of(model)


def test_a_stop_string(server):
    (choice,) = server.client.completions.create(
        model="tiny", prompt="?", stop="cd", extra_body=saying("abcdef")
    ).choices
    assert (choice.text, choice.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_reasoning_and_tool_calls(server, is_streamed):
    def reply(phrase, variables=None, **request):
        request |= {
            "model": "tiny",
            "messages": HELLO,
            "extra_body": saying(phrase) | {"chat_template_kwargs": variables},
        }
        if not is_streamed:
            return server.client.chat.completions.create(**request).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in server.client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    thought = reply(PHRASES[0], {"enable_thinking": True}).message
    assert (thought.reasoning_content, thought.content) == ("Let me see.", "It is warm.")
    called = reply(PHRASES[1], tools=[WEATHER])
    (call,) = called.message.tool_calls
    assert (called.finish_reason, called.message.content) == ("tool_calls", "Wait.")
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert reply(PHRASES[1], tools=[WEATHER], tool_choice="none").message.content == PHRASES[1]


_DEEPSEEK = (
    f'<{DSML}tool_calls>\n<{DSML}invoke name="f">\n'
    f'<{DSML}parameter name="a" string="true">5</{DSML}parameter>\n'
    f'<{DSML}parameter name="b" string="false">[5]</{DSML}parameter>\n'
    f"</{DSML}invoke>\n</{DSML}tool_calls>"
)
_ARGUMENTS = '{"a": "5", "b": [5]}'
_CALL = f'{{"name": "f", "arguments": {_ARGUMENTS}}}'


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"<think>\nSo.\n</think>\n\nYes.\n\n{_DEEPSEEK}", "So.", "Yes.", 1),
        (f"<tool_call>\n{_CALL}\n</tool_call>\n" * 2, "", "", 2),
        (f"[TOOL_CALLS] [{_CALL}]", "", "", 1),
        (f"[TOOL_CALLS]f[ARGS]{_ARGUMENTS}" * 2, "", "", 2),
        (_CALL.replace("arguments", "parameters"), "", "", 1),
        ('{"name": "Ann"}', "", '{"name": "Ann"}', 0),
        ("A <tool_call>{", "", "A <tool_call>{", 0),
        (" <thin ice> and <think> \n", "", " <thin ice> and <think> \n", 0),
        ("<think>Cut sh", "Cut sh", "", 0),
        ("<thi", "", "<thi", 0),
    ],
)
@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_a_reply_is_taken_apart_however_it_is_cut(text, reasoning, content, calls, piece):
    parser = ReplyParser("", has_tools=True)
    deltas = [
        *(parser.feed(text[start : start + piece]) for start in range(0, len(text), piece)),
        parser.finish(),
    ]
    assert "".join(each.get("reasoning_content", "") for each in deltas) == reasoning
    assert "".join(each.get("content", "") for each in deltas) == content
    assert [each["function"] for each in deltas[-1].get("tool_calls", [])] == [
        {"name": "f", "arguments": _ARGUMENTS}
    ] * calls


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b"[]", 400, "expected a JSON object"),
        (b'{"prompt": ' + b"[" * 100 + b"]" * 100 + b"}", 400, "nested more than 64"),
        (b"[" * 1_000_000, 400, "nested more than 64"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature is nan"),
        (b'{"prompt": "\\ud800"}', 400, "not valid Unicode"),
        ({}, 400, "prompt is missing"),
        ({"prompt": ""}, 400, "the prompt is empty"),
        ({"prompt": []}, 400, "the prompt is empty"),
        ({"prompt": [1, "a"]}, 400, "expected text, or a list of token ids"),
        ({"prompt": {"a": 1}}, 400, "expected text, or a list of token ids"),
        ({"prompt": [10**30]}, 400, "the prompt"),
        ({"prompt": [9999]}, 400, "token 9999"),
        ({"prompt": "a" * 3000}, 400, "context_length_exceeded"),
        ({"prompt": "a", "max_tokens": 2048}, 400, "context_length_exceeded"),
        ({"prompt": "a", "max_tokens": "3"}, 400, "max_tokens is '3'"),
        ({"prompt": "a", "n": 129}, 400, "n is 129"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "the limit of choices is 128"),
        ({"prompt": "a", "temperature": -1}, 400, "temperature is -1"),
        ({"prompt": "a", "min_p": 2}, 400, "min_p is 2"),
        ({"prompt": "a", "stop": [""]}, 400, "stop has ''"),
        ({"prompt": "a", "stop": {}}, 400, "stop is {}"),
        ({"prompt": "a", "logit_bias": {"a": 1}}, 400, "logit_bias has the key 'a'"),
        ({"prompt": "a", "best_of": 3}, 400, "best_of is not supported"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ({"messages": []}, 400, "messages is []"),
        ({"messages": [{"role": "king", "content": "a"}]}, 400, "expected a role"),
        (
            {"messages": HELLO, "response_format": {"type": "json_object"}},
            400,
            "response_format is not",
        ),
        ({"messages": HELLO, "tools": [WEATHER], "tool_choice": "required"}, 400, "tool_choice is"),
        ({"messages": HELLO, "tools": [{"type": "web"}]}, 400, "tools[0] is"),
        ({"messages": HELLO, "top_logprobs": 2}, 400, "logprobs is not true"),
        ({"messages": HELLO, "mirostat": 2, "stream": True}, 400, "mirostat is not supported"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_request(server, body, status, words):
    is_chat = isinstance(body, dict) and "messages" in body
    got, text = server.ask(body, f"/v1/{'chat/' * is_chat}completions")
    assert (got, set(json.loads(text)["error"])) == (status, {"message", "type", "param", "code"})
    assert words in text


def test_other_refusals(server):
    assert server.ask(b"", **{"Content-Length": str(2**30)})[0] == 413
    assert [
        server.ask(None, path)[0] for path in ("/v1/embeddings", "/v1/completions", "/docs")
    ] == [404, 405, 404]
    assert server.ask({"prompt": "a"}, Origin="https://example.com")[0] == 403
    assert server.ask({"prompt": "a"}, Host="example.com")[0] == 403
    assert (
        server.ask({"prompt": "a", "best_of": 1, "suffix": None}, Origin="http://localhost:3000")[0]
        == 200
    )


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_client_that_hangs_up_frees_its_pages(server, is_streamed):
    before = server.metric("completion_tokens_total")
    connection = server.send(LONG | {"stream": is_streamed})
    server.wait_for("requests_running", bool)
    connection.close()
    server.wait_for("requests_running", lambda count: count == 0)
    assert server.metric("completion_tokens_total") - before < 32 * 2000


@pytest.mark.slow
def test_32_clients_that_come_go_and_hang_up(server, model):
    prompts = ["Shared start. " * (seed % 5 * 10) + str(seed) for seed in range(16)]
    expected = [
        model.generate(each, 60, temperature=1, seed=seed)[0] for seed, each in enumerate(prompts)
    ]

    def visit(number):
        chance = random.Random(number)
        for seed in chance.choices(range(16), k=4):
            request = {
                "model": "tiny",
                "prompt": prompts[seed],
                "max_tokens": 60,
                "temperature": 1,
                "seed": seed,
                "logprobs": 0,
            }
            if (way := chance.randrange(3)) == 0:
                (choice,) = server.client.completions.create(**request).choices
                assert (choice.text, choice.logprobs.token_logprobs) == (
                    expected[seed].text,
                    expected[seed].logprobs,
                )
            elif way == 1:
                with server.client.completions.create(**request, stream=True) as stream:
                    chunks = zip(range(chance.randrange(9)), stream, strict=False)
                    got = [
                        value
                        for _, chunk in chunks
                        for value in chunk.choices[0].logprobs.token_logprobs
                    ]
                assert got == expected[seed].logprobs[: len(got)]
            else:
                server.send(request).close()

    resident = []
    for wave in range(5):
        with ThreadPoolExecutor(32) as clients:
            list(clients.map(visit, range(32 * wave, 32 * wave + 32)))
        server.wait_for("requests_running", lambda count: count == 0)
        resident.append(psutil.Process(server.process.pid).memory_info().rss)
    assert resident[-1] - resident[1] < 12e6
    assert server.metric("cache_used_bytes") <= 8 << 20
    assert not any(
        "libtorch" in each.path for each in psutil.Process(server.process.pid).memory_maps()
    )


def test_another_address_needs_a_key(talker):
    assert "--api-key" in run(*PLAIT, "serve", talker, "--host=0.0.0.0", "--port=0", status=1)
    assert "the API key is empty" in run(*PLAIT, "serve", talker, "--api-key=", status=1)


def test_a_key_a_full_queue_and_sigterm(talker):
    with serving(talker, "--max-queue=40", PLAIT_API_KEY="key") as server:
        key = {"Authorization": "Bearer key"}
        assert server.ask(None, "/health")[0] == 200
        assert [
            server.ask(None, "/metrics", **each)[0]
            for each in ({}, {"Authorization": "Bearer é"}, key)
        ] == [401, 401, 200]
        assert "cannot listen" in run(*PLAIT, "serve", talker, f"--port={server.port}", status=1)
        stream = server.send(LONG | {"stream": True}, **key).getresponse()
        with pytest.raises(openai.RateLimitError, match="its limit is 40"):
            server.client.completions.create(model="tiny", prompt="a", n=9)
        server.process.terminate()
        *_, last, done = stream.read().decode().strip().split("\n\n")
        assert done == "data: [DONE]"
        assert '"finish_reason":"length"' in last or "shutting down" in last
        assert server.process.wait(30) == 0


def test_the_fingerprint_follows_whatever_could_change_the_bits(talker, model, tmp_path):
    copy = shutil.copytree(talker, tmp_path / "copy")
    same = [plait.Model(copy, step_tokens=3), plait.Model(talker, ranks=2)]
    assert {fingerprint_of(each) for each in same} == {fingerprint_of(model)}
    folders.edit(copy, lambda stored: stored["model.norm.weight"][3].add_(1))
    others = [
        plait.Model(copy),
        plait.Model(talker, "bf16"),
        plait.Model(talker, quantize="fp8"),
        plait.Model(talker, ranks=3),
    ]
    assert len({fingerprint_of(each) for each in (model, *others)}) == 5


def check_an_answer(server, model):
    answer = server.client.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=20, temperature=1, seed=2
    )
    assert answer.choices[0].message.content == model.chat(HELLO, 20, temperature=1, seed=2).text


@pytest.mark.slow
def test_on_ranks_until_one_dies(talker, model):
    with serving(talker, "--ranks=2") as server:
        check_an_answer(server, model)
        ranks = psutil.Process(server.process.pid).children()
        ranks[1].send_signal(signal.SIGKILL)
        with pytest.raises(openai.InternalServerError, match="rank 1"):
            check_an_answer(server, model)
        assert server.process.wait(30) == 1
        assert not any(each.is_running() for each in ranks)


@needs_mpi
@pytest.mark.slow
def test_under_mpiexec(talker, model):
    with serving(talker, launcher=["mpiexec", "-n", "2"], **MPI_SETTINGS) as server:
        check_an_answer(server, model)
        for rank in psutil.Process(server.process.pid).children():
            rank.terminate()
        assert server.process.wait(30) == 0
