"""The Responses and Messages APIs: what agents send, and the events that they wait for."""

import contextlib
import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from autodeploy.serve import exchange
from tests.serve.hosting import CHAT, MESSAGES, held, hosted
from tests.serve.scripted import CALL, WEATHER, WHOLE_TURN, named_events, saying

RESPONSES, ANTHROPIC = "/v1/responses", "/v1/messages"
FLAT = {"type": "function", "strict": False, **WEATHER}
BLOCK_TOOL = {"name": "weather", "input_schema": WEATHER["parameters"], "cache_control": {"type": "ephemeral"}}
TOO_LONG = "word " * 1000


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]


def test_a_response_is_the_same_in_its_events_and_whole(agent, agent_server):
    body = {"input": "Hi", "tools": [FLAT], "max_output_tokens": 32000}
    with saying(agent, WHOLE_TURN):
        events = named_events(agent_server, RESPONSES, body)
        whole = agent_server.ask(RESPONSES, body)[1]
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in (*events[:2], events[-1])] == [
        f"response.{name}" for name in ("created", "in_progress", "completed")
    ]
    output = events[-1]["response"]["output"]
    added, done = (
        [event["item"] for event in events if event["type"] == f"response.output_item.{end}"]
        for end in ("added", "done")
    )
    assert done == output
    assert [(item["id"], item.get("call_id")) for item in added] == [
        (item["id"], item.get("call_id")) for item in output
    ]
    deltas = [
        "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) for item in output
    ]
    assert deltas == ["Hm é", "One moment.", '{"city": "Oslo"}', '{"city": "Lima"}']
    assert [item.get("arguments") or item["content"][0]["text"] for item in output] == deltas
    assert without_ids(whole["output"]) == without_ids(output)
    usage = Response.model_validate(whole).usage
    assert usage.input_tokens_details.cached_tokens > 0
    assert (
        0
        < usage.output_tokens_details.reasoning_tokens
        < usage.output_tokens
        == usage.total_tokens - usage.input_tokens
    )


def test_what_codex_sends(agent, agent_server):
    tools = [
        {"type": "namespace", "name": "mcp__sky__", "description": "", "tools": [FLAT]},
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /(?s:.+)/"},
        },
        {"type": "web_search"},
    ]
    body = {
        **{"instructions": "Be brief.", "tools": tools, "tool_choice": "auto", "store": False, "client_metadata": {}},
        **{"reasoning": {"effort": "low", "summary": "auto"}, "include": ["reasoning.encrypted_content"]},
        **{"prompt_cache_key": "a", "text": {"verbosity": "low"}, "stream_options": {"include_obfuscation": False}},
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [FLAT | {"name": "later"}]},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        ],
    }
    calls = ("mcp__sky__weather", '{"city": "Oslo"}'), ("apply_patch", '{"input": "*** a\\n  b"}'), ("later", "{}")
    turn = "<ponder>\nHm\n</ponder>\n\nSo." + "\n".join(CALL % call for call in calls)
    with saying(agent, turn) as prompts:
        output = named_events(agent_server, RESPONSES, body)[-1]["response"]["output"]
        results = [
            {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Fine"} for item in output[2:]
        ]
        assert agent_server.ask(RESPONSES, body | {"input": [*body["input"], *output, *results]})[0] == 200
    assert without_ids(output[2:4]) == [
        {
            "type": "function_call",
            "name": "weather",
            "namespace": "mcp__sky__",
            "arguments": calls[0][1],
            "status": "completed",
        },
        {"type": "custom_tool_call", "name": "apply_patch", "input": "*** a\n  b", "status": "completed"},
    ]
    assert "start: /(?s:.+)/" in prompts[0]
    assert prompts[1] == prompts[0] + turn + "<|done|>" + "<|role|>tool\nFine<|done|>" * 3 + "<|role|>assistant\n"
    del tools[1]["format"]
    with saying(agent, CALL % ("apply_patch", "{}")):
        assert [item["type"] for item in agent_server.ask(RESPONSES, body)[1]["output"]] == ["message"]


def test_a_message_is_the_same_in_its_events_and_whole(agent, agent_server):
    client = anthropic.Anthropic(base_url=agent_server.url, api_key="none", max_retries=0, timeout=60)
    request = {"model": "tiny", "messages": MESSAGES, "tools": [BLOCK_TOOL], "thinking": {"type": "adaptive"}}
    with saying(agent, WHOLE_TURN):
        with client.messages.stream(max_tokens=32000, **request) as stream:
            streamed = stream.get_final_message()
        whole = client.beta.messages.create(max_tokens=32000, **request)
        events = named_events(agent_server, ANTHROPIC, request)
        unasked = client.messages.create(max_tokens=999, **request | {"thinking": {"type": "disabled"}})
    for message in (streamed, whole):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm é", "One moment.", "tool_use")
        assert thinking.signature
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": city}) for city in ("Oslo", "Lima")]
        usage = message.usage
        assert (
            usage.input_tokens + usage.cache_read_input_tokens == client.messages.count_tokens(**request).input_tokens
        )
    assert whole.usage.cache_read_input_tokens > 0
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    assert [event["type"] for event in events if event["type"] != "content_block_delta"] == [
        *("message_start", *("content_block_start", "content_block_stop") * 4, "message_delta", "message_stop")
    ]
    assert [block.type for block in unasked.content] == ["text", "tool_use", "tool_use"]


def test_what_claude_code_sends(agent, agent_server):
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "toolu_1",
        "content": [{"type": "text", "text": "No"}],
        "is_error": True,
    }
    body = {
        **{"max_tokens": 32000, "metadata": {"user_id": "a"}, "context_management": {"edits": []}},
        **{"thinking": {"type": "enabled", "budget_tokens": 31999}, "output_config": {"effort": "high"}},
        "tools": [BLOCK_TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "system": [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.")],
        "messages": [
            *MESSAGES,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "a"}, use]},
            {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
            {"role": "system", "content": "Hurry."},
        ],
    }
    with saying(agent, " \n") as prompts:
        status, message = agent_server.ask(ANTHROPIC + "?beta=true", body)
    assert (status, message["content"], message["stop_reason"]) == (200, [], "end_turn")
    turns = (
        *(
            "system\nBe brief.",
            "user\nHello é",
            "assistant\n<ponder>\nHm\n</ponder>\n\n" + CALL % ("weather", json.dumps(use["input"])),
        ),
        *("tool\nThe call failed.\nNo", "user\nAnd?", "system\nHurry.", "assistant\n"),
    )
    assert prompts[0].split("<|done|><|role|>")[1:] == list(turns)
    assert "web_search" not in prompts[0]


def test_no_result_can_end_an_agents_session(agent, agent_server):
    blocks = [
        {"type": "tool_reference", "tool_name": "weather"},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Notes"}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": blocks}]}
    with saying(agent, "") as prompts:
        assert agent_server.ask(ANTHROPIC, {"messages": [*MESSAGES, result]})[0] == 200
    assert all(text in prompts[0] for text in ("weather is not available", "Notes", "this document.]", "this image.]"))


def test_how_an_answer_ends(agent, agent_server):
    begun = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    with saying(agent, " late. Go") as prompts:
        stopped = agent_server.ask(ANTHROPIC, {"messages": begun, "stop_sequences": ["."]})[1]
        short = agent_server.ask(ANTHROPIC, {"messages": MESSAGES, "max_tokens": 2})[1]
        last = named_events(agent_server, RESPONSES, {"input": "Hi", "max_output_tokens": 2})[-1]
    assert prompts[0].endswith("assistant\nIt is")
    assert (stopped["content"][0]["text"], stopped["stop_reason"], stopped["stop_sequence"]) == (
        " late",
        "stop_sequence",
        ".",
    )
    assert short["stop_reason"] == "max_tokens"
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )


def test_formats_and_choices_are_enforced(agent_server):
    schema = {"enum": ["yes"]}
    response = agent_server.ask(
        RESPONSES, {"input": "Hi", "text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}
    )
    assert response[1]["output"][0]["content"][0]["text"] == '"yes"'
    message = agent_server.ask(
        ANTHROPIC, {"messages": MESSAGES, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    )
    assert message[1]["content"] == [{"type": "text", "text": '"yes"'}]
    tools = [{"type": "namespace", "name": "n", "tools": [FLAT, {"type": "function", "name": "bare"}]}]
    choice = {"type": "function", "name": "bare", "namespace": "n"}
    body = {"input": "Hi", "tools": tools, "tool_choice": choice, "reasoning": {"effort": "none"}, "seed": 1}
    assert [item["name"] for item in agent_server.ask(RESPONSES, body)[1]["output"]] == ["bare"]
    body = {
        "messages": MESSAGES,
        "tools": [BLOCK_TOOL, {"name": "bare"}],
        "tool_choice": {"type": "tool", "name": "bare"},
    }
    assert [block["name"] for block in agent_server.ask(ANTHROPIC, body | {"seed": 1})[1]["content"]] == ["bare"]


def test_a_prompt_that_is_too_long_is_reported_as_each_agent_expects(agent_server):
    failed = named_events(agent_server, RESPONSES, {"input": TOO_LONG})[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    client = openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.BadRequestError, match="too long") as caught:
        client.responses.create(model="tiny", input=TOO_LONG)
    assert caught.value.code == "context_length_exceeded"
    body = {"messages": [{"role": "user", "content": TOO_LONG}], "stream": True}
    count = agent_server.ask(ANTHROPIC + "/count_tokens", body)[1]["input_tokens"]
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {count} tokens > 2047 maximum"}
    assert agent_server.ask(ANTHROPIC, body) == (400, {"type": "error", "error": error})


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (RESPONSES, {"previous_response_id": "a"}, "stores nothing"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "cannot read the document"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "a"}]}, "call_id: Field required"),
        (RESPONSES, {"input": []}, "no message"),
        (RESPONSES, {"tools": [{"type": "function", "function": WEATHER}]}, "needs a name"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice must be"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"max_tokens": 5}, "Use max_output_tokens"),
        (RESPONSES, {"regex": "a"}, "'regex' is not supported"),
        (ANTHROPIC, {"n": 2}, "'n' is not supported"),
        (ANTHROPIC, {"mcp_servers": [{}]}, "'mcp_servers' is not supported"),
        (
            ANTHROPIC,
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}]},
            "plain text",
        ),
        (ANTHROPIC, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "custom tool"),
        (ANTHROPIC, {"tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
    ],
)
def test_what_would_change_the_answer_is_refused(agent_server, path, fields, message):
    status, body = agent_server.ask(path, ({"input": "Hi"} if path == RESPONSES else {"messages": MESSAGES}) | fields)
    assert (status, body["error"]["type"], "type" in body) == (400, "invalid_request_error", path == ANTHROPIC)
    assert message in body["error"]["message"]


def test_anthropics_key_and_errors(agent):
    with hosted(agent, api_key="secret") as server:
        body = {"messages": MESSAGES, "max_tokens": 1}
        assert server.ask(ANTHROPIC, body, **{"x-api-key": "secret"})[0] == 200
        assert server.ask(ANTHROPIC, body, **{"x-api-key": "wrong"})[1]["error"]["type"] == "authentication_error"
        assert server.ask(ANTHROPIC + "/batches", body)[1]["error"]["type"] == "not_found_error"
        assert server.ask("/tokenize", {"prompt": "a"})[0] == 401


@pytest.mark.parametrize(
    ("path", "body", "sign", "failure"),
    [
        (RESPONSES, {"input": "Hi"}, b"event: response.in_progress\n", b"event: response.failed"),
        (ANTHROPIC, {"messages": MESSAGES}, b"event: ping\n", b"event: error"),
        (CHAT, {"messages": MESSAGES}, b": waiting\n", b'data: {"error"'),
    ],
)
def test_a_stream_is_kept_alive_during_prefill_and_ends_with_an_error(
    agent, agent_server, monkeypatch, path, body, sign, failure
):
    monkeypatch.setattr(exchange, "_SECONDS_OF_SILENCE", 0.01)
    runner = agent.engine_client.engine.runner
    monkeypatch.setattr(runner, "execute", runner.execute)  # `held` leaves it broken.
    with contextlib.ExitStack() as client:
        with held(agent) as errors:
            response = client.enter_context(agent_server.sent(path, body | {"stream": True})).getresponse()
            signs = (line for line in response if line == sign)
            assert [next(signs) for _ in range(3)] == [sign] * 3
            errors.append(RuntimeError("a hiccup"))
        assert failure in response.read()
    monkeypatch.undo()
    assert agent_server.ask(CHAT, {"messages": MESSAGES, "max_tokens": 1})[0] == 200
