"""The fields that clients send, the small routes, the log, browsers and TLS."""

import asyncio
import http.client
import itertools
import json
import logging
import re
import ssl
import time
from types import SimpleNamespace

import jsonschema
import pytest
import trustme

import autodeploy
from autodeploy import SamplingParams
from autodeploy.cli import serve
from autodeploy.cli.main import _parser, main
from autodeploy.serve import create_app, fields, pace, translate
from autodeploy.serve.answer import compact_json
from benchmarks.lib.served import events
from tests.chat.test_answers import SPEC
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES, held, hosted

SHORT = {"messages": MESSAGES, "max_tokens": 3, "temperature": 0, "ignore_eos": True}


def choice(server, path, body):
    status, answer = server.ask(path, body | {"return_token_ids": True})
    assert status == 200, answer
    return answer["choices"][0]


def test_harmless_fields_are_taken_and_an_unknown_one_is_logged_once(agent_server, caplog, monkeypatch):
    monkeypatch.setattr(fields, "_logged", set())
    harmless = {"metadata": {"a": "b"}, "store": True, "prompt_cache_key": "a", "best_of": 1, "stream_options": {}}
    expected = choice(agent_server, CHAT, SHORT)
    assert choice(agent_server, CHAT, SHORT | harmless) == expected
    assert not caplog.records
    unknown = {"new\nfield": 1, "chat_template_kwargs": {"nothing": 1}, "messages": [MESSAGES[0] | {"mood": "a"}]}
    assert [choice(agent_server, CHAT, SHORT | unknown) for _ in range(2)] == [expected] * 2
    assert [re.search("'.*'", message)[0] for message in caplog.messages] == [r"'new\nfield'", "'mood'", "'nothing'"]


def test_usage_can_come_with_every_chunk(agent_server):
    options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    with agent_server.sent(CHAT, SHORT | options | {"return_token_ids": True}) as connection:
        _, *chunks = events(connection.getresponse())
    so_far = itertools.accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks[:-1])
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [*so_far, 3]


def test_a_slow_reader_gets_what_has_gathered_in_one_chunk(plain):
    """The app is called as a server would, by one whose first write takes until the request has ended."""
    app, chunks = create_app(plain), []
    body = {"prompt": "x", "n": 2, "max_tokens": 50, "seed": 1, "trace": True, "stream": True, "return_token_ids": True}
    received = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return received.pop() if received else await asyncio.Future()

    async def send(message):
        await asyncio.to_thread(plain.engine_client.wait_until_idle)
        chunks.extend(map(json.loads, re.findall(rb"data: ({.*)", message.get("body", b""))))

    asyncio.run(
        app({"type": "http", "method": "POST", "path": COMPLETE, "headers": [], "query_string": b""}, receive, send)
    )
    [expected] = plain.generate("x", SamplingParams(n=2, max_tokens=50, seed=1, temperature=1))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [(choice["text"], choice["token_ids"]) for choice in choices] == [
        (output.text, output.token_ids) for output in expected.outputs
    ]
    assert ["trace" in choice for choice in choices] == [False, True]


def test_chunks_take_turns_only_after_a_burst(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(pace, "time", clock)
    shared = pace.Pace()
    waits = [shared.seconds_to_wait() for _ in range(256 + 5000)]
    assert (max(waits[:255]) < 0, waits[-1]) == (True, pytest.approx(1))
    clock.monotonic = lambda: 102
    assert shared.seconds_to_wait() < 0


def test_the_end_of_a_stream_does_not_wait_for_its_turn(agent_server, monkeypatch):
    monkeypatch.setattr(pace.Pace, "seconds_to_wait", lambda _: 86400)
    with agent_server.sent(CHAT, SHORT | {"max_tokens": 200, "stream": True, "return_token_ids": True}) as connection:
        _, *chunks = events(connection.getresponse())
    sizes = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert (sum(sizes), len(sizes) <= 2) == (200, True)


def test_an_event_is_ascii_whatever_it_quotes():
    assert [compact_json({"a": text}) for text in ("\u2028", "\ud800")] == [r'{"a":"\u2028"}', r'{"a":"\ud800"}']


def test_vllms_fields(agent, agent_server):
    def prompt_ids(**more):
        return choice(agent_server, COMPLETE, {"prompt": "say no", "max_tokens": 1} | more)["prompt_token_ids"]

    whole = agent.tokenizer.encode("say no")
    assert [prompt_ids(), prompt_ids(add_special_tokens=False), prompt_ids(truncate_prompt_tokens=2)] == [
        *(whole, whole[1:], whole[-2:])
    ]
    assert (
        len(prompt_ids(prompt="a" * 3000, truncate_prompt_tokens=-1, max_tokens=2040, stop_token_ids=list(range(260))))
        == 8
    )
    assert choice(agent_server, CHAT, SHORT | {"add_special_tokens": True})["prompt_token_ids"][0] == whole[0]
    for form in ({"choice": ["a+b"]}, {"grammar": 'root ::= "a+b"'}, {"regex": r"a\+b"}):
        assert (
            choice(agent_server, CHAT, {"messages": MESSAGES, "structured_outputs": form})["message"]["content"]
            == "a+b"
        )
    body = SHORT | {"messages": [{"role": "user", "content": "salt " * 20}]}
    usages = [agent_server.ask(CHAT, body | {"cache_salt": salt})[1]["usage"] for salt in "aba"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, False, True]


def test_logprobs_without_max_tokens_go_on_to_their_limit(agent_server, monkeypatch):
    monkeypatch.setattr(translate, "_MAX_LOGPROBS", 100)
    answer = choice(agent_server, CHAT, SHORT | {"max_tokens": None, "logprobs": True, "top_logprobs": 19})
    assert (len(answer["logprobs"]["content"]), answer["finish_reason"]) == (5, "length")


def test_tokenize_and_detokenize(agent, agent_server):
    text = "é " * 2000  # More than the context holds.
    counted = agent_server.ask("/tokenize", {"model": "tiny", "prompt": text, "add_special_tokens": False})[1]
    assert (counted["count"], counted["max_model_len"]) == (len(agent.tokenizer.encode(text)) - 1, 2048)
    assert agent_server.ask("/detokenize", {"tokens": counted["tokens"]}) == (200, {"prompt": text})
    chat = agent_server.ask("/tokenize", {"messages": MESSAGES, "return_token_strs": True})[1]
    assert chat["tokens"] == choice(agent_server, CHAT, SHORT)["prompt_token_ids"]
    assert chat["token_strs"][0] == "<|role|>"
    assert agent_server.ask("/tokenize", {"prompt": ""})[1]["tokens"] == []
    for path, body in [("/tokenize", {}), ("/tokenize", {"prompt": "a" * 2**19}), ("/detokenize", {"tokens": [-1]})]:
        assert agent_server.ask(path, body)[0] == 400


def test_the_version_and_the_description(agent_server):
    assert agent_server.ask("/version") == (200, {"version": autodeploy.__version__})
    document = agent_server.ask("/openapi.json")[1]
    assert {"/v1/responses", "/v1/messages/count_tokens", "/detokenize", "/health"} < document["paths"].keys()
    schema = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    assert [validator.is_valid(body) for body in (SHORT, SHORT | {"prediction": {"type": 1}})] == [True, False]


def logged(caplog, request_id):
    while not (lines := [message for message in caplog.messages if message.startswith(request_id)]):
        time.sleep(0.01)
    [line] = lines
    return line


def test_each_request_is_one_line_of_the_log_under_its_id(agent, agent_server, caplog):
    caplog.set_level(logging.INFO, "autodeploy")

    def request_id(path, body, **headers):
        with agent_server.sent(path, body, **headers) as connection:
            response = connection.getresponse()
            response.read()
        return response.headers["x-request-id"]

    assert request_id(CHAT, SHORT | {"stream": True}, **{"X-Request-Id": "mine-1"}) == "mine-1"
    times = r"ttft=[\d.]+s decode=[\d.]+s total=[\d.]+s"
    pattern = rf"mine-1 POST {CHAT} 200 finish=length prompt=\d+ cached=\d+ output=3 accepted=0/0 {times}"
    assert re.fullmatch(pattern, logged(caplog, "mine-1"))
    reason = 'reason="temperature: Input should be a valid number"'
    made = request_id(CHAT, SHORT | {"temperature": "Hello"}, **{"X-Request-Id": "a b%s"})
    assert re.fullmatch(rf"req_\w+ POST {CHAT} 400 total=[\d.]+s {reason}", logged(caplog, made))
    assert " GET /a%0Ab 404 " in logged(caplog, request_id("/a%0Ab", None))
    with held(agent), agent_server.sent(CHAT, SHORT | {"max_tokens": 999}, **{"X-Request-Id": "gone"}):
        agent_server.wait_for(num_requests_running=1)
    assert " 499 finish=abort " in logged(caplog, "gone")
    assert "Hello" not in caplog.text
    assert "/metrics" not in caplog.text


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, {"http://localhost:3000"}),
        ({"api_key": "a"}, {"http://localhost:3000", "https://a.example", "https://b.example"}),
        ({"allowed_origins": ["https://A.example:443/"]}, {"http://localhost:3000", "https://a.example"}),
        ({"allowed_origins": ["https://b.example"], "api_key": "a"}, {"http://localhost:3000", "https://b.example"}),
    ],
)
def test_which_pages_may_call(agent, options, allowed):
    with hosted(agent, **options) as server:
        for origin in ("http://localhost:3000", "https://a.example", "https://b.example"):
            connection = http.client.HTTPConnection("127.0.0.1", server.port)
            asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
            connection.request("OPTIONS", CHAT, headers={"Origin": origin, **asking})
            preflight = connection.getresponse()
            connection.close()
            with server.sent(CHAT, SHORT, Origin=origin, Authorization="Bearer a") as connection:
                response = connection.getresponse()
            seen = [(answer.status, answer.headers["access-control-allow-origin"]) for answer in (preflight, response)]
            assert seen == ([(200, origin)] * 2 if origin in allowed else [(400, None), (403, None)])


def test_tls(agent, tmp_path):
    authority, file = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    with hosted(agent, tls={"ssl_certfile": file}) as server:
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        connection.request("POST", CHAT, json.dumps(SHORT))
        assert connection.getresponse().status == 200
        connection.close()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ssl-keyfile", "key.pem"], "--ssl-keyfile needs --ssl-certfile"),
        (["--ssl-certfile", __file__], "cannot set up TLS from"),
        (["--allowed-origins", "example.com"], "allowed_origins must be a list of origins"),
        (["--response-template", __file__], "is not valid JSON"),
        (["--lora-modules", "a=b"], "needs an engine with enable_lora (--enable-lora)"),
        (["--enable-lora", "--lora-modules", "a"], "must be NAME=PATH"),
        (["--trainer-dir", "."], "needs an API key"),
        (["--trainer-dir", ".", "--api-key=a", "--replicas=2"], "--trainer-dir cannot be used with --replicas"),
        (["--weight-transfer-config", '{"backend": "nccl"}'], "by --trainer-dir"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_opened(capsys, flags, message):
    assert main(["serve", "no-such-model", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_become_the_servers_options(tmp_path, encoding):
    (file := tmp_path / "spec.json").write_text(json.dumps({"response_template": SPEC}), encoding)
    flags = ["--response-template", str(file), "--no-sanitize-control-tokens", "--allowed-origins", '["*"]']
    options = serve._server_options(_parser().parse_args(["serve", "model", *flags]))
    assert [options[name] for name in ("response_template", "sanitize_control_tokens", "allowed_origins")] == [
        *(SPEC, False, ["*"])
    ]
