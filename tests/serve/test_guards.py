"""Limits, keys, clients that leave, and an engine that fails."""

import contextlib
import itertools
import json
import socket
import time

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.cli.main import main
from autodeploy.serve import create_app, exchange
from autodeploy.serve.process import bind
from benchmarks.lib.served import events
from tests.llava import conversation, data_url, picture, save_llava
from tests.models import assert_all_pages_free, engine_of
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES, held, hosted

LONG = {"prompt": "x", "max_tokens": 100, "temperature": 0}


@pytest.fixture(scope="module")
def server(plain):
    with hosted(plain, served_model_name="tiny", max_body_bytes=2**16, max_schema_bytes=200, max_n=4) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"best_of": 2}, "best_of", "'best_of' is not supported"),
        ({"temprature": 1}, "temprature", "Did you mean 'temperature'"),
        ({"temperature": "1"}, "temperature", "valid number"),
        ({"temperature": 2.5}, "temperature", "less than or equal to 2"),
        ({"n": True}, "n", "valid integer"),
        ({"n": 5}, "n", "limit of 4"),
        ({"n": 0}, "n", "greater than or equal to 1"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_tokens": 128}, "max_tokens", "holds only 128"),
        ({"prompt": "x" * 128}, "prompt", "too long"),
        ({"prompt": ""}, None, "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [1, "a"]}, "prompt", "valid string"),
        ({"prompt": [256]}, None, "outside the vocabulary"),
        ({"prompt": ["a"] * 257}, "prompt", "limit of 256"),
        ({"prompt": None}, "prompt", "required"),
        ({"logprobs": 21}, "logprobs", "limit of 20"),
        ({"prompt_logprobs": -1}, "prompt_logprobs", "greater than"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "not a token id"),
        ({"regex": "a" * 201}, "regex", "200 bytes"),
        ({"regex": "é", "logit_bias": {}, "json_schema": {}}, "json_schema", "exclude"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "has a json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 200}}}},
            "response_format",
            "200 bytes",
        ),
        ({"stream": True, "stream_options": {"include_usage": 1}}, "stream_options", "stream_options.include_usage"),
        ({"guided_regex": "a"}, "guided_regex", "Use structured_outputs"),
        ({"use_beam_search": True}, "use_beam_search", "not supported"),
        ({"structured_outputs": {"choice": ["a" * 200]}}, "structured_outputs", "200 bytes"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs", "no rule"),
        ({"cache_salt": ""}, "cache_salt", "at least 1 character"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "must be -1"),
        ({"asd_budget": 1, "temperature": 0}, "asd_budget", "speculative_config"),
        ({"prompt": ["a"] * 256, "logprobs": 20, "max_tokens": 100}, "logprobs", "limit is 524,288"),
        ({"stream_options": dict.fromkeys(map(str, range(999)), 1)}, None, "more than 256 fields"),
        ({"messages": MESSAGES, "tool_choice": "required"}, "tool_choice", "no tools"),
        ({"messages": MESSAGES, "reasoning_effort": "much"}, "reasoning_effort", "must be one of"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages", "role"),
        ({"messages": [{"role": "user", "content": 5}]}, None, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages", "text"),
        ({"messages": [{"role": "user", "content": "x", "audio": {"id": 1}}]}, "messages", "'audio'"),
        ({"messages": MESSAGES, "top_logprobs": 1}, "top_logprobs", "needs logprobs"),
        ({"messages": MESSAGES, "max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "disagree"),
        (
            {"messages": MESSAGES, "chat_template_kwargs": dict.fromkeys(map(str, range(257)))},
            "chat_template_kwargs",
            "256",
        ),
        ({"messages": MESSAGES, "chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "may not set"),
    ],
)
def test_a_bad_field_is_refused_by_name(server, fields, param, message):
    status, body = server.ask(CHAT, fields) if "messages" in fields else server.ask(COMPLETE, {"prompt": "x"} | fields)
    assert (status, body["error"]["param"], body["error"]["type"]) == (400, param, "invalid_request_error")
    assert message in body["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b'{"prompt": "\\ud800"}', b'{"prompt": "x", "top_p": NaN}', b"[" * 9999])
def test_a_body_that_is_no_json_object(server, body):
    status, answer = server.ask(COMPLETE, body)
    assert (status, "JSON" in answer["error"]["message"]) == (400, True)


def test_defaults_and_fields_that_ask_for_nothing(server, plain):
    status, body = server.ask(COMPLETE, {"prompt": "x", "seed": 3, "best_of": 1, "suffix": None, "user": "me"})
    [expected] = plain.generate("x", SamplingParams(max_tokens=16, temperature=1, seed=3))
    assert (status, body["model"], body["choices"][0]["text"]) == (200, "tiny", expected.outputs[0].text)
    assert server.ask(CHAT, {"messages": MESSAGES})[1]["usage"]["total_tokens"] == 128


def test_a_developer_is_the_system_to_a_template_that_knows_none(server):
    asked = [{"messages": [{"role": role, "content": "x"}], "seed": 1} for role in ("developer", "system", "user")]
    developer, system, user = (server.ask(CHAT, body)[1]["choices"] for body in asked)
    assert developer == system != user


def test_a_prompt_is_scored_whichever_sample_ends_first(server):
    scoring = {"prompt": "hello", "echo": True, "logprobs": 0}
    body = server.ask(COMPLETE, scoring | {"max_tokens": 0})[1]
    [alone], tables = body["choices"], []
    assert (alone["text"], len(alone["logprobs"]["tokens"]), body["usage"]["completion_tokens"]) == ("hello", 5, 0)
    for seed in range(8):
        fields = {"n": 4, "seed": seed, "stop_token_ids": list(range(128)), "stream": True}
        with server.sent(COMPLETE, scoring | fields) as connection:
            choices = [chunk["choices"][0] for chunk in events(connection.getresponse())]
        tables += [choice["logprobs"]["token_logprobs"][:5] for choice in choices if choice["text"].startswith("hello")]
    assert tables == [alone["logprobs"]["token_logprobs"]] * 32


def test_bytes_that_are_no_character_do_not_hold_a_stream_back(server, plain):
    [token] = plain.tokenizer.encode("é")[1:]
    body = LONG | {"logit_bias": {token: 100}, "stream": True, "return_token_ids": True}
    with server.sent(COMPLETE, body) as connection:
        choices = [chunk["choices"][0] for chunk in events(connection.getresponse())]
    assert "".join(choice["text"] for choice in choices) == "\ufffd" * 100
    assert max(itertools.accumulate(len(choice["token_ids"]) - len(choice["text"]) for choice in choices)) < 20


def test_health_returns_by_itself_after_a_passing_fault(tiny):
    with LLM(tiny) as llm, hosted(llm) as server:
        step = engine_of(llm).runner.execute
        with held(llm) as errors:
            errors.append(RuntimeError("a hiccup"))
        assert server.ask(COMPLETE, LONG)[0] == 503
        engine_of(llm).runner.execute = step
        assert server.ask("/health")[0] in (200, 503)
        llm.engine_client.wait_until_idle()
        assert server.ask("/health")[0] == 200


def assert_admitted_soon(server, **fields):
    """The engine counts a request as over a moment before the server frees its place."""
    while (status := server.ask(COMPLETE, LONG | fields)[0]) == 429:
        time.sleep(0.05)
    assert status == 200


def test_a_client_that_stops_reading_loses_its_place(tiny, monkeypatch):
    monkeypatch.setattr(exchange, "_SECONDS_FOR_A_WRITE", 0.2)
    with LLM(tiny, max_batch_size=16) as llm, hosted(llm, max_queue=0) as server, socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", server.port))
        body = json.dumps({"messages": MESSAGES, "n": 16, "logprobs": True, "top_logprobs": 20, "stream": True})
        deaf.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        server.wait_for(request_success_total=16)
        assert_admitted_soon(server)


def test_other_routes_answer_in_the_same_shape(server):
    assert [server.ask(path)[0] for path in ("/docs", "/v1/models/", COMPLETE, "/health")] == [404, 404, 405, 200]
    assert "/v1/<b>" in server.ask("/v1/%3Cb%3E")[1]["error"]["message"]


def test_a_large_body_is_refused_before_it_has_arrived(server):
    chunk = b"1000\r\n" + b" " * 4096 + b"\r\n"
    for header, start in ((b"Content-Length: 99999999", b""), (b"Transfer-Encoding: chunked", chunk * 17)):
        with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + header + b"\r\n\r\n" + start)
            assert connection.recv(12) == b"HTTP/1.1 413"


def test_headers_that_do_not_end_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\nCookie: ".ljust(2**16 + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_the_key_guards_the_api_and_without_one_other_sites_are_refused(server, plain):
    origins = "https://example.test", "null", "http://localhost:3000", "http://[::1]"
    assert [server.ask("/v1/models", Origin=origin)[0] for origin in origins] == [403, 403, 200, 200]
    with hosted(plain, api_key="secret") as keyed:
        keys = "", "secret", "Bearer secre", "Bearer é", "Basic secret", "bearer secret"
        assert [keyed.ask(COMPLETE, {"prompt": "x"}, Authorization=key)[0] for key in keys] == [401] * 5 + [200]
        assert [keyed.ask(path)[0] for path in ("/v1/models", "/health")] == [401, 200]
    with pytest.raises(ValueError, match="api_key must be a string that is not empty"):
        create_app(plain, api_key="")


def test_nothing_that_a_request_names_is_fetched_or_opened(tmp_path):
    save_llava(tmp_path)
    picture(0).save(file := tmp_path / "image.png")
    with socket.create_server(("127.0.0.1", 0)) as mock, LLM(tmp_path) as llm, hosted(llm) as server:

        def ask(url, **fields):
            content = [{"type": "image_url", "image_url": {"url": url}}]
            return server.ask(CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 4, **fields})

        url = f"http://127.0.0.1:{mock.getsockname()[1]}/x"
        assert [ask(address)[0] for address in (url, file.as_uri(), str(file))] == [400] * 3
        assert ask(data_url(picture(0)), json_schema={"$ref": url})[0] == 400
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
        [choice] = ask(data_url(picture(0)), temperature=0, return_token_ids=True)[1]["choices"]
        assert (
            choice["token_ids"]
            == llm.chat(conversation(picture(0)), SamplingParams(max_tokens=4))[0].outputs[0].token_ids
        )


def test_a_full_queue_refuses_and_clients_that_leave_free_it(tiny):
    with LLM(tiny, max_batch_size=1) as llm, hosted(llm, max_queue=2) as server:
        with held(llm), contextlib.ExitStack() as clients:
            for streams in (True, False, True):
                clients.enter_context(server.sent(COMPLETE, LONG | {"stream": streams}))
            server.wait_for(num_requests_running=1, num_requests_waiting=2)
            assert server.metrics()["vllm:kv_cache_usage_perc"] > 0
            status, body = server.ask(COMPLETE, LONG)
            assert (status, body["error"]["code"]) == (429, "queue_full")
            clients.close()
            while len(llm.engine_client._aborted) < 3:
                server.ask("/health")
        server.wait_for(request_success_total=3)
        assert server.metrics()["vllm:generation_tokens_total"] <= 1
        assert_all_pages_free(llm)
        assert_admitted_soon(server, n=3)
        assert server.ask(COMPLETE, LONG | {"n": 4})[0] == 400


def test_a_request_that_forbids_every_token_costs_only_itself(server):
    status, body = server.ask(COMPLETE, {"prompt": "x", "regex": "a", "stop_token_ids": [64], "min_tokens": 1})
    assert (status, server.ask("/health")[0]) == (400, 200), body


@pytest.mark.parametrize("ending", ["fault", "drain"])
def test_open_requests_get_an_error_when_the_engine_ends(tiny, ending):
    with LLM(tiny, max_batch_size=1) as llm, hosted(llm, drain_seconds=0) as server, contextlib.ExitStack() as clients:
        with held(llm) as errors:
            whole, streamed = (
                clients.enter_context(server.sent(COMPLETE, LONG | {"stream": streams})) for streams in (False, True)
            )
            server.wait_for(num_requests_running=1, num_requests_waiting=1)
            if ending == "fault":
                errors.append(RuntimeError("the device is lost"))
            else:
                server.server.should_exit = True
                while not llm.engine_client.failure:
                    server.thread.join(0.01)
        response = whole.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")
        assert list(events(streamed.getresponse()))[-1]["error"]["code"] == "engine_failed"
        if ending == "fault":
            status, body = server.ask("/health")
            assert (status, "the device is lost" in body["error"]["message"]) == (503, True)
            llm.shutdown()
            assert server.ask(COMPLETE, LONG)[0] == 503


def test_the_command_refuses_a_busy_port_before_it_loads(capsys):
    with bind("127.0.0.1", 0) as busy:
        busy.listen()
        assert main(["serve", "never-opened", f"--port={busy.getsockname()[1]}"]) == 1
    assert "Choose another --host or --port" in capsys.readouterr().err
