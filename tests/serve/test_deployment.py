"""What an operator sets and reads: names, a root path, sockets, defaults for chats, and the log."""

import asyncio
import json
import logging
import pickle
import socket

import peft
import pytest
from fastapi.testclient import TestClient

from autodeploy import SamplingParams
from autodeploy.base.errors import portable
from autodeploy.serve import create_app, process
from autodeploy.serve.errors import ApiError
from autodeploy.serve.local import post
from tests.chat.templates import OWN
from tests.models import engine_of, save_tiny, speculative, tiny_model
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES

SHORT = {"messages": MESSAGES, "max_tokens": 2}
THINKS = {"chat_template": OWN["tagged"]}  # It opens the reasoning, unless `enable_thinking` is false.
SECRET = "hunter2"


def test_each_served_name_is_listed_and_answers_as_itself(agent):
    with TestClient(create_app(agent, served_model_name=["a", "org/b"])) as client:
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["a", "org/b"]
        assert client.get("/v1/models/org/b").json()["id"] == "org/b"
        answers = [client.post(CHAT, json=SHORT | {"model": name}).json() for name in (None, "org/b", "c")]
        assert [answer.get("model") or answer["error"]["code"] for answer in answers] == [
            "a",
            "org/b",
            "model_not_found",
        ]
        assert 'model_name="org/b"' not in client.get("/metrics").text


def test_a_root_path_that_routes_start_with_hides_none(agent):
    with TestClient(create_app(agent, root_path="/v1")) as client:
        assert [client.get(path).status_code for path in ("/v1/models", "/v1/v1/models", "/v1/health")] == [200] * 3


def test_a_root_path_may_or_may_not_reach_the_server(agent):
    with TestClient(create_app(agent, root_path="/llm/")) as client:
        assert [client.post(root + CHAT, json=SHORT).status_code for root in ("/llm", "", "/other")] == [200, 200, 404]
        assert client.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root_path": "https://a.example/llm"}, "root_path must be a URL's path"),
        ({"served_model_name": ["a", ""]}, "served_model_name must be"),
        ({"default_thinking_token_budget": -2}, "default_thinking_token_budget must be an integer"),
        ({"default_chat_template_kwargs": "{}"}, "default_chat_template_kwargs must be a dict"),
        ({"default_chat_template_kwargs": {"tokenize": True}}, "default_chat_template_kwargs cannot be used.*tokenize"),
    ],
)
def test_a_bad_setting_stops_the_start(agent, options, message):
    with pytest.raises(ValueError, match=message):
        create_app(agent, **options)


def test_a_unix_socket_replaces_nothing_that_is_in_use(tmp_path):
    path, file = tmp_path / "s", tmp_path / "file"
    file.write_text("mine")
    with process.bind_unix(path):
        for taken in (path, file):
            with pytest.raises(OSError, match="Choose another --uds"), process.bind_unix(taken):
                pass
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(path))
    assert (path.exists(), file.read_text()) == (False, "mine")


def test_a_request_replaces_the_default_budget(agent):
    closer = agent.tokenizer.convert_tokens_to_ids("</ponder>")
    fields = {"max_tokens": 9, "temperature": 0, "logit_bias": {closer: -50}, "ignore_eos": True}
    with TestClient(create_app(agent, default_thinking_token_budget=3, **THINKS)) as client:
        for asked, kept in ((None, 3), (5, 5), (-1, -1)):
            body = {"messages": MESSAGES, "return_token_ids": True, "thinking_token_budget": asked} | fields
            ids = client.post(CHAT, json=body).json()["choices"][0]["token_ids"]
            [expected] = agent.chat(MESSAGES, SamplingParams(thinking_token_budget=kept, **fields), **THINKS)
            assert (ids, ids.index(closer) if closer in ids else -1) == (expected.outputs[0].token_ids, kept)
        assert client.post(COMPLETE, json={"prompt": "x"}).status_code == 200


def test_a_budget_lets_the_model_reason_before_a_format_and_the_default_does_not(agent):
    bias = {agent.tokenizer.convert_tokens_to_ids("a"): 50}
    body = {"messages": MESSAGES, "regex": "yes", "logit_bias": bias}
    with TestClient(create_app(agent, default_thinking_token_budget=3, **THINKS)) as client:
        answers = [client.post(CHAT, json=body | {"thinking_token_budget": budget}).json() for budget in (3, None)]
    messages = [answer["choices"][0]["message"] for answer in answers]
    assert [(each.get("reasoning_content"), each["content"]) for each in messages] == [("aa", "yes"), (None, "yes")]


def test_a_request_replaces_the_default_template_arguments(agent):
    with TestClient(create_app(agent, default_chat_template_kwargs={"enable_thinking": False}, **THINKS)) as client:
        bodies = {}, {"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "low"}
        prompts = [client.post("/tokenize", json={"messages": MESSAGES} | body).json()["tokens"] for body in bodies]
    assert ["</ponder>" in agent.tokenizer.decode(prompt) for prompt in prompts] == [True, False, False]


def test_a_seed_for_requests_without_one(agent):
    async def texts():
        app = create_app(agent)
        replies = [
            await post(app, COMPLETE, json.dumps({"prompt": "x", "seed": own}).encode(), seed=default)
            for own, default in ((1, None), (None, 1), (1, 2), (None, 2))
        ]
        return [json.loads(reply.body)["choices"][0]["text"] for reply in replies]

    first, *others = asyncio.run(texts())
    assert [text == first for text in others] == [True, True, False]


def test_the_start_is_logged(plain, caplog):
    caplog.set_level(logging.INFO, "autodeploy")
    create_app(plain, default_thinking_token_budget=3)
    facts = dict(message.split(": ", 1) for message in caplog.messages[:6])
    assert facts.pop("Threads").isdecimal()
    tokens = engine_of(plain).kv_cache.groups[0].pool.num_pages * 32
    size = tokens * 4 * 2 * 2 * 16 * 2 / 2**20  # Four layers of keys and values, in two heads of 16 halves.
    expected = {"Device": "cpu", "Context length": "128 tokens", "KV cache": f"{tokens:,} tokens in {size:.1f} MiB"}
    assert facts == expected | {"Drafter": "none", "Adapter": "none"}
    assert "default_thinking_token_budget has no effect" in caplog.messages[-1]


@pytest.mark.thorough
def test_the_start_names_the_drafter_and_the_adapter(tmp_path, caplog):
    base = save_tiny(tmp_path / "base")
    lora = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["q_proj"]))
    lora.save_pretrained(tmp_path / "lora")
    with speculative(base, base, None, {"suffix_drafts": True}, adapter=tmp_path / "lora") as llm:
        caplog.set_level(logging.INFO, "autodeploy")
        create_app(llm)
    assert {f"Drafter: {base} and suffix drafts", f"Adapter: {tmp_path / 'lora'}"} <= set(caplog.messages)


def said(content, **more):
    return {"messages": [{"role": "user", "content": content}], **more}


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (CHAT, said(SECRET * 400), 'code=context_length_exceeded reason="prompt is too long: '),
        (CHAT, said("a", model=SECRET), "The model ... does not exist"),
        (CHAT, said({SECRET: [SECRET]}), "a message's content must be text"),
        (CHAT, said("a", regex=f"({SECRET}"), "regex is invalid"),
        (CHAT, said("a", json_schema={"type": SECRET}), "json_schema is invalid"),
        (CHAT, said("a", logit_bias={f"it's {SECRET}" * 9: 1}), "logit_bias has the key"),
        (CHAT, said("a", reasoning_effort=SECRET), "reasoning_effort must be one of"),
        (CHAT, said(SECRET), "the chat template refused the conversation"),
        ("/tokenize", said(SECRET), "the chat template refused the conversation"),
        ("/v1/messages", said([{"type": f"a {SECRET}"}], max_tokens=1), "messages"),
        ("/v1/responses", {"input": "a", "previous_response_id": SECRET}, "previous_response_id is not supported"),
        (f"/v1/nothing?key={SECRET}", {}, 'reason="Not Found"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_logged_with_its_reason_and_none_of_the_users_text(agent, caplog, path, body, reason):
    caplog.set_level(logging.INFO, "autodeploy")
    fussy = f"{{{{ raise_exception(messages[0].content) if messages[0].content == '{SECRET}' }}}}" + OWN["json"]
    with TestClient(create_app(agent, chat_template=fussy)) as client:
        status = client.post(path, json=body).status_code
    [line] = [message for message in caplog.messages if message.startswith("req_")]
    assert (f" {status} " in line, status // 100, reason in line) == (True, 4, True), line
    assert SECRET not in caplog.text


def test_a_quotation_that_was_cut_short_is_not_logged():
    assert ApiError(400, f"tools: {f'{SECRET} ' * 20!r:.80} has no schema").reason == "tools:"


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_unexpected_failure_is_logged_with_its_frames_and_none_of_its_words(agent, caplog, monkeypatch, is_remote):
    def stumble(text):
        try:
            {}[text]
        except KeyError as error:
            raise TypeError(f'{text}\n  File "{text}", line 1') from error

    def prepare(prompt, *_, **__):
        try:
            stumble(prompt.text)
        except TypeError as error:
            raise pickle.loads(pickle.dumps(portable(error))) if is_remote else error from error.__cause__

    monkeypatch.setattr(agent.engine_client, "prepare", prepare)
    with caplog.at_level(logging.INFO, "autodeploy"):
        assert TestClient(create_app(agent)).post(CHAT, json=said("my-diagnosis")).status_code == 500
    assert "my-diagnosis" not in caplog.text
    assert all(word in caplog.text for word in ("in stumble", "KeyError", "TypeError"))


def test_uvicorn_logs_no_words_of_an_error_that_escapes_the_app(agent):
    async def stumble(request):
        raise TypeError(request.query_params["text"])

    app = create_app(agent)
    app.add_route("/stumble", stumble)
    scope = {"type": "http", "method": "GET", "path": "/stumble", "query_string": b"text=my-diagnosis", "headers": []}
    process.Server(app, 0, lambda: None, log_config=None)
    with pytest.raises(TypeError) as escaped:
        asyncio.run(app(scope, asyncio.Queue().get, asyncio.Queue().put))
    record = logging.makeLogRecord({"msg": "Exception", "exc_info": (escaped.type, escaped.value, escaped.tb)})
    assert logging.getLogger("uvicorn.error").filter(record)
    assert "my-diagnosis" not in (text := logging.Formatter().format(record)) and "in stumble" in text
