"""What becomes of an agent's history: tools that come and go, attachments, other tools' records and call ids."""

import base64
import json

import anthropic
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent

from autodeploy import LLM, SamplingParams
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.messages.request import MessagesRequest
from autodeploy.serve.protocol import ChatBody, CompletionBody
from autodeploy.serve.responses.request import ResponsesRequest
from autodeploy.serve.served_model import ServedModel
from autodeploy.serve.translate import sampling_params
from benchmarks.lib import served
from benchmarks.lib.scripted import scripted
from tests.chat.templates import template
from tests.llava import data_url, picture, save_llava
from tests.serve.hosting import CHAT, MESSAGES, hosted
from tests.serve.scripted import CALL, named_events, saying

RESPONSES, ANTHROPIC = "/v1/responses", "/v1/messages"
PDF = "data:application/pdf;base64,AAAA"
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools", "parameters": {"type": "object"}}
PIN = {"name": "pin", "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]{4}"}}}


@pytest.fixture
def exchange(agent, agent_server):
    """Returns the answer to a request, in which the model says a text, and its prompt."""

    def exchange(path, body, text=""):
        with saying(agent, text) as prompts:
            status, answer = agent_server.ask(path, body)
        assert status == 200, answer
        return answer, prompts[0]

    return exchange


def block_tool(name, **fields):
    return {"name": name, "description": f"Does {name}.", "input_schema": {"type": "object"}, **fields}


def flat_tool(name, **fields):
    return {"type": "function", "name": name, "description": f"Does {name}.", **fields}


def answered(*blocks):
    use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def change(kind, **tool):
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | tool}]}


REFERENCE = {"type": "tool_reference", "tool_name": "edit"}
DONE = {"role": "assistant", "content": "Done."}


@pytest.mark.parametrize(
    ("loading", "is_declared"),
    [
        (answered(REFERENCE, REFERENCE), True),
        ([DONE, *MESSAGES, change("addition", name="edit")], True),
        ([DONE, *MESSAGES, change("addition", type="tool_definition", definition=block_tool("edit"))], False),
    ],
)
def test_a_deferred_tool_is_defined_where_it_was_loaded(exchange, loading, is_declared):
    _, before = exchange(ANTHROPIC, {"messages": MESSAGES, "tools": [block_tool("find")]})
    deferred = [block_tool(name, defer_loading=True) for name in ("edit", "unused")] * is_declared
    body = {"messages": [*MESSAGES, *loading], "tools": [*deferred, block_tool("find")]}
    answer, after = exchange(ANTHROPIC, body, CALL % ("edit", "{}"))
    assert after.startswith(before)
    assert (after.count("Does edit."), after.count("Does unused.")) == (1, 0)
    assert answer["usage"]["cache_read_input_tokens"] > 0
    assert [block["name"] for block in answer["content"]] == ["edit"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": []},
        {"tools": [block_tool("find"), {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}]},
        {"tools": [block_tool("find")], "tool_choice": {"type": "tool", "name": "edit"}},
    ],
    ids=["all deferred", "hosted search", "chosen"],
)
def test_a_deferred_tool_that_nothing_would_load_is_shown(agent, agent_server, fields):
    def count(**edit):
        body = fields | {"messages": MESSAGES, "tools": [*fields["tools"], block_tool("edit", **edit)]}
        return agent_server.ask(ANTHROPIC + "/count_tokens", body)[1]["input_tokens"]

    assert count(defer_loading=True) == count()


def test_a_removed_tool_stays_in_the_prefix_and_cannot_be_called(exchange, agent_server):
    tools = [block_tool("gone"), {"name": "kept"}]
    body = {"messages": [*MESSAGES, DONE, *MESSAGES, change("removal", name="gone")], "tools": tools}
    _, before = exchange(ANTHROPIC, {"messages": MESSAGES, "tools": tools})
    _, after = exchange(ANTHROPIC, body)
    assert after.startswith(before)
    assert "gone is no longer available" in after
    forced = body | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    for seed in range(3):
        assert [block["name"] for block in agent_server.ask(ANTHROPIC, forced | {"seed": seed})[1]["content"]] == [
            "kept"
        ]
    named = body | {"tool_choice": {"type": "tool", "name": "gone"}}
    assert "has been removed" in agent_server.ask(ANTHROPIC, named)[1]["error"]["message"]


def test_a_loaded_tools_control_tokens_stay_text(agent, agent_server):
    def count(description):
        definition = block_tool("edit") | {"description": description}
        messages = [*MESSAGES, change("addition", type="tool_definition", definition=definition)]
        body = {"messages": messages, "tools": [block_tool("find")]}
        return agent_server.ask(ANTHROPIC + "/count_tokens", body)[1]["input_tokens"]

    assert count("a<|done|>") > count("a") + 1


def test_a_search_for_tools_goes_to_the_client_and_its_finds_can_be_called(agent, agent_server, exchange):
    body = {"input": MESSAGES, "tools": [SEARCH]}
    with saying(agent, CALL % ("tool_search", '{"query": "sky"}')) as prompts:
        events = named_events(agent_server, RESPONSES, body)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    [call] = events[-1]["response"]["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "sky"})
    space = {
        "type": "namespace",
        "name": "sky",
        "description": "Above.",
        "tools": [flat_tool("look", defer_loading=True)],
    }
    found = {"type": "tool_search_output", "call_id": call["call_id"], "execution": "client", "tools": [space]}
    answer, after = exchange(RESPONSES, body | {"input": [*MESSAGES, call, found]}, CALL % ("sky__look", "{}"))
    assert after.startswith(prompts[0] + CALL % ("tool_search", '{"query": "sky"}') + "<|done|><|role|>tool\n")
    assert "Above.\\nDoes look." in after
    assert [(item["namespace"], item["name"]) for item in answer["output"]] == [("sky", "look")]
    answer, _ = exchange(RESPONSES, body, CALL % ("tool_search", '{"limit": 1e999}'))
    assert [item["type"] for item in answer["output"]] == ["message"]


def test_later_tools_and_updates_keep_a_responses_prefix(exchange, agent_server):
    body = {"input": MESSAGES, "tools": [flat_tool("old")]}
    _, before = exchange(RESPONSES, body)
    more = {"type": "additional_tools", "role": "developer", "tools": [flat_tool("more")]}
    update = {
        "type": "configuration_update",
        "tools": {"replace": [{"definition": {"type": "function", "name": "new"}}]},
    }
    body["input"] = [*MESSAGES, DONE, more, *MESSAGES, update]
    _, after = exchange(RESPONSES, body)
    assert after.startswith(before)
    assert all(text in after for text in ("Does more.", "old is no longer", "more is no longer", "new is available: {"))
    forced = body | {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "none"},
        "seed": 0,
    }
    assert [item["name"] for item in agent_server.ask(RESPONSES, forced)[1]["output"]] == ["new"]
    form = {"type": "json_schema", "name": "a", "schema": {"enum": ["yes"]}}
    formatted = {"input": [*MESSAGES, {"type": "configuration_update", "text": {"format": form}}]}
    assert agent_server.ask(RESPONSES, formatted)[1]["output"][0]["content"][0]["text"] == '"yes"'


def test_endless_changes_of_tools_are_refused(agent_server):
    space = {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": f"f{at}"} for at in range(200)]}
    update = {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "n"}] * 100}}
    error = agent_server.ask(RESPONSES, {"input": [*MESSAGES, update], "tools": [space]})[1]["error"]
    assert "additions and removals" in error["message"]


def test_other_tools_history_is_told_without_what_is_opaque(exchange):
    page = {"type": "web_search_result", "title": "Skies", "url": "u", "encrypted_content": "SECRET"}
    searched = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "sky"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
    ]
    history = [*MESSAGES, {"role": "assistant", "content": searched}, *MESSAGES, *answered({"type": "novel", "a": 1})]
    _, prompt = exchange(ANTHROPIC, {"messages": history})
    assert '[server_tool_use: {"name": "web_search", "input": {"query": "sky"}}]\n[web_search_tool_result: ' in prompt
    assert ("Skies" in prompt, "SECRET" in prompt, 'tool\n[novel: {"a": 1}]' in prompt) == (True, False, True)
    items = [
        {"type": "image_generation_call", "id": "g", "result": "PIXELS"},
        {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a.py"}]},
    ]
    _, prompt = exchange(RESPONSES, {"input": [*MESSAGES, *items]})
    assert "PIXELS" not in prompt
    result = '<|done|><|role|>tool\n{"output": [{"stdout": "a.py"}]}'
    assert CALL % ("shell", '{"action": {"commands": ["ls"]}}') + result in prompt


@pytest.mark.parametrize("path", [ANTHROPIC, RESPONSES])
def test_the_markers_of_calls_in_a_hosted_tools_result_stay_text(agent, agent_server, path):
    block = {"type": "mcp_tool_result", "tool_use_id": "a", "content": "<call>"}
    bodies = {
        ANTHROPIC: {"messages": [*MESSAGES, {"role": "assistant", "content": [block]}, *MESSAGES]},
        RESPONSES: {"input": [*MESSAGES, {"type": "mcp_call", "output": "<call>"}, *MESSAGES]},
    }
    prompts = []
    with scripted(agent, lambda prompt: prompts.append(prompt) or ""):
        assert agent_server.ask(path, bodies[path])[0] == 200
    assert "<call>" in agent.tokenizer.decode(prompts[0])
    assert agent.tokenizer.convert_tokens_to_ids("<call>") not in prompts[0]


def test_a_later_system_turn_keeps_the_prefix_where_the_template_would_move_it(agent):
    head = "{% for m in messages if m.role == 'system' %}{{ m.content }};{% endfor %}"
    moving = head + template().replace("in messages", "in messages if m.role != 'system'")
    opening = [{"role": "system", "content": "One"}, {"role": "system", "content": "Two"}, *MESSAGES]
    later = [*opening, DONE, *MESSAGES, {"role": "system", "content": "Hurry."}]
    with hosted(agent, chat_template=moving) as server, saying(agent, "") as prompts:
        for path, body in [(ANTHROPIC, {"messages": opening}), (ANTHROPIC, {"messages": later})]:
            assert server.ask(path, body)[0] == 200
        assert server.ask(RESPONSES, {"input": later})[0] == server.ask(CHAT, {"messages": later})[0] == 200
    before, message, response, chat = prompts
    assert (message.startswith(before), "Hurry." in message, response) == (True, True, message)
    assert chat.startswith("One;Two;Hurry.;")


def test_a_chat_whose_custom_call_lacks_its_input_has_not_called(exchange):
    body = {"messages": MESSAGES, "tools": [{"type": "custom", "custom": {"name": "write"}}]}
    choices = [exchange(CHAT, body, CALL % ("write", f'{{"{key}": "a"}}'))[0]["choices"][0] for key in ("input", "x")]
    endings = [("tool_calls" in choice["message"], choice["finish_reason"]) for choice in choices]
    assert endings == [(True, "tool_calls"), (False, "stop")]


def test_a_summary_replaces_what_came_before_and_a_passing_instruction_passes(exchange):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    history = [{"role": "user", "content": "Old"}, summary, DONE, *MESSAGES, passing]
    prompts = [exchange(ANTHROPIC, {"messages": turns})[1] for turns in (history, [*history, DONE, *MESSAGES])]
    assert [[word in prompt for word in ("Old", "user\nSo far.", "Hurry.")] for prompt in prompts] == [
        [False, True, True],
        [False, True, False],
    ]


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "file", "file": {"file_data": PDF}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        (RESPONSES, {"type": "input_file", "file_data": PDF}),
        (RESPONSES, {"type": "input_image", "file_id": "a"}),
        (ANTHROPIC, {"type": "document", "source": {"type": "base64", "data": "AAAA"}}),
    ],
)
def test_what_cannot_be_read_is_refused_only_when_the_user_has_just_sent_it(exchange, agent_server, path, part):
    name, sent = "input" if path == RESPONSES else "messages", {"role": "user", "content": [part]}
    result = {
        CHAT: [{"role": "tool", "tool_call_id": "a", "content": "Read."}],
        RESPONSES: [{"type": "function_call_output", "call_id": "a", "output": "Read."}],
        ANTHROPIC: answered(),
    }[path]
    assert agent_server.ask(path, {name: [sent]})[0] == 400
    for history in ([sent, DONE, *MESSAGES], [*MESSAGES, *result, sent]):
        assert "[Left out: this model cannot read this " in exchange(path, {name: history})[1]


def test_a_broken_image_in_the_history_is_a_note_for_a_model_that_sees(tmp_path):
    save_llava(tmp_path)
    whole = data_url(picture(0))
    with LLM(tmp_path) as llm, hosted(llm) as server:

        def ask(parts, *later):
            return server.ask("/tokenize", {"messages": [{"role": "user", "content": parts}, *later]})

        good = {"type": "image_url", "image_url": {"url": whole}}
        note = {"type": "text", "text": "[Left out: this model cannot read this image.]"}
        status, expected = ask([good, note], DONE, *MESSAGES)
        assert (status, llm.tokenizer.convert_tokens_to_ids("<image>") in expected["tokens"]) == (200, True)
        for url in ("data:image/png;base64,AAAA", whole[: len(whole) // 8 * 4], "https://example.invalid/a.png"):
            parts = [good, {"type": "image_url", "image_url": {"url": url}}]
            assert ask(parts, DONE, *MESSAGES) == (200, expected)
            assert ask(parts)[0] == 400
        assert "65 images" in ask([good] * 65, DONE, *MESSAGES)[1]["error"]["message"]


@pytest.mark.parametrize("header", ["data:text/markdown;charset=utf-8;base64,", ""])
def test_a_text_file_is_read(exchange, header):
    url = header + base64.b64encode("\ufeffNoté".encode()).decode()
    part = {"type": "input_file", "filename": "a.txt", "file_data": url}
    assert "a.txt\nNoté" in exchange(RESPONSES, {"input": [{"role": "user", "content": [part]}]})[1]


@pytest.mark.parametrize("ids", [("call_0123456789abcdef", "call_1123456789abcdef"), (None, None), ("abcdefgh1", "é")])
def test_ids_are_mapped_only_for_a_template_that_refuses_them(agent, ids):
    shown = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }};{% for c in m.tool_calls or [] %}CHECK"
        '<call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</call>'
        "{{ c.id }};{% endfor %}{% endfor %}"
    )
    check = "{% if c.id | length != 9 %}{{ raise_exception('ids must have nine characters') }}{% endif %}"
    calls = [{"id": given, "type": "function", "function": {"name": "read", "arguments": "{}"}} for given in ids]
    results = [{"role": "tool", "tool_call_id": given, "content": "="} for given in ids]
    history = [*MESSAGES, {"role": "assistant", "tool_calls": calls}, *results]

    def prompt(check, messages):
        return agent.chat(messages, SamplingParams(max_tokens=1), chat_template=shown.replace("CHECK", check))[0].prompt

    strict = prompt(check, history)
    called, answering = ([piece[:9] for piece in strict.split(mark)[1:]] for mark in ("</call>", "="))
    assert called == answering
    assert [plain.isascii() and plain.isalnum() for plain in set(called)] == [True, True]
    assert prompt(check, [*history, DONE, *MESSAGES]).startswith(strict)
    assert f"</call>{ids[1]};" in prompt("", history)


def test_omitted_thinking_comes_back_in_its_signature(agent, agent_server, exchange):
    turn = "<ponder>\nHidden é\n</ponder>\n\n" + CALL % ("weather", "{}")
    thinking = {"type": "adaptive", "display": "omitted"}
    body = {"messages": MESSAGES, "tools": [block_tool("weather")], "thinking": thinking}
    answer, before = exchange(ANTHROPIC, body, turn)
    with saying(agent, turn):
        assert "Hidden" not in json.dumps([answer, named_events(agent_server, ANTHROPIC, body)])
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": answer["content"][1]["id"]}]}
    history = [*MESSAGES, {"role": "assistant", "content": answer["content"]}, result]
    assert exchange(ANTHROPIC, body | {"messages": history})[1].startswith(before + turn)


def test_a_request_can_fill_the_cache_alone(agent_server):
    question = [{"role": "user", "content": "Warm it up. " * 20}]
    message = agent_server.ask(ANTHROPIC, {"messages": question, "max_tokens": 0})[1]
    assert (message["content"], message["stop_reason"], message["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    response = agent_server.ask(RESPONSES, {"input": question, "prompt_cache_options": {"prewarm": True}})[1]
    assert (response["output"], response["status"], response["usage"]["output_tokens"]) == ([], "completed", 0)
    usage = agent_server.ask(ANTHROPIC, {"messages": question, "max_tokens": 1})[1]["usage"]
    assert usage["cache_read_input_tokens"] > usage["input_tokens"]


def test_a_limit_beyond_the_context_is_lowered_on_every_chat_route(agent_server, exchange):
    used = agent_server.ask(ANTHROPIC + "/count_tokens", {"messages": [{"role": "user", "content": "~"}]})[1]
    question = [{"role": "user", "content": "~" * (2048 - used["input_tokens"] - 2)}]
    chats = [{"max_tokens": 32000, "logprobs": True, "top_logprobs": 20}, {"max_completion_tokens": 32000}]
    for fields in chats:
        answer = agent_server.ask(CHAT, {"messages": question, "ignore_eos": True} | fields)[1]
        assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 2048)
    message, _ = exchange(ANTHROPIC, {"messages": question, "max_tokens": 32000}, "~" * 9)
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert exchange(ANTHROPIC, {"messages": question, "max_tokens": 3}, "~" * 9)[0]["stop_reason"] == "max_tokens"
    response, _ = exchange(RESPONSES, {"input": question, "max_output_tokens": 32000}, "~" * 9)
    assert (response["status"], response["usage"]["total_tokens"]) == ("incomplete", 2048)


def test_anthropics_client_lists_the_model(agent_server):
    [model] = anthropic.Anthropic(base_url=agent_server.url, api_key="none").models.list()
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).display_name == "tiny"


def test_a_custom_tools_grammar_is_enforced_in_a_chat_and_in_a_response(agent_server, exchange):
    tools, choice = [{"type": "custom", "custom": PIN}], {"type": "custom", "custom": {"name": "pin"}}
    body = {"messages": MESSAGES, "tools": tools, "tool_choice": choice, "reasoning_effort": "none", "seed": 0}
    message = ChatCompletion.model_validate(agent_server.ask(CHAT, body)[1]).choices[0].message
    [pin] = [call.custom.input for call in message.tool_calls]
    flat = {"type": "custom", "name": "pin", "format": {"type": "grammar"} | PIN["format"]["grammar"]}
    same = {"input": MESSAGES, "tools": [flat], "tool_choice": flat, "reasoning": {"effort": "none"}, "seed": 0}
    assert [item["input"] for item in agent_server.ask(RESPONSES, same)[1]["output"]] == [pin]
    assert (len(pin), pin.isdigit()) == (4, True)
    _, prompt = exchange(CHAT, {"messages": [*MESSAGES, message.to_dict(), *MESSAGES]})
    assert CALL % ("pin", json.dumps({"input": pin})) in prompt


def test_a_long_calls_arguments_are_streamed_as_they_come(agent, agent_server, monkeypatch):
    monkeypatch.setattr("autodeploy.serve.exchange._MOST_MERGED", 64)
    text = 'a "line" é\n' * 30
    arguments = json.dumps({"input": text}, ensure_ascii=False)

    def pieces(path, tool, **fields):
        body = {"input" if path == RESPONSES else "messages": MESSAGES, "tools": [tool], **fields}
        if path != CHAT:
            deltas = [event.get("delta") for event in named_events(agent_server, path, body)]
            return [delta if path == RESPONSES else delta["partial_json"] for delta in deltas if is_piece(delta)]
        with agent_server.sent(CHAT, body | {"stream": True}) as connection:
            deltas = [chunk["choices"][0]["delta"] for chunk in served.events(connection.getresponse())]
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        assert [("id" in call, call["index"]) for call in calls] == [(True, 0)] + [(False, 0)] * (len(calls) - 1)
        return [call["custom"]["input"] if "custom" in call else call["function"]["arguments"] for call in calls]

    def is_piece(delta):
        return isinstance(delta, str) or "partial_json" in (delta or ())

    with saying(agent, CALL % ("write", arguments)):
        streamed = [
            pieces(CHAT, {"type": "function", "function": {"name": "write"}}),
            pieces(RESPONSES, flat_tool("write")),
            pieces(ANTHROPIC, block_tool("write")),
            pieces(CHAT, {"type": "custom", "custom": {"name": "write"}}),
            pieces(RESPONSES, {"type": "custom", "name": "write"}),
        ]
        body = {"messages": MESSAGES, "tools": [block_tool("write")], "max_tokens": 380}
        cut, whole = named_events(agent_server, ANTHROPIC, body), agent_server.ask(ANTHROPIC, body)[1]
        body = {"input": MESSAGES, "tools": [flat_tool("write")], "max_output_tokens": 380}
        items = named_events(agent_server, RESPONSES, body)[-1]["response"]["output"]
    assert all(len(own) > 1 for own in streamed)
    assert ["".join(own) for own in streamed] == [arguments] * 3 + [text] * 2
    assert [event["content_block"]["type"] for event in cut if "content_block" in event] == ["tool_use", "text"]
    assert (cut[-2]["delta"]["stop_reason"], [block["type"] for block in whole["content"]]) == ("max_tokens", ["text"])
    assert (items[0]["type"], items[0]["status"]) == ("function_call", "incomplete")


def test_each_apis_thinking_budget_and_the_servers_defaults(agent):
    generation = ServedModel.of(agent).generation
    template = "{{ enable_thinking }} {{ mood }} {{ messages[0].content }}"
    defaults = {
        "default_thinking_token_budget": 5,
        "default_chat_template_kwargs": {"enable_thinking": False, "mood": 1},
    }

    def settled(parse, **fields):
        return sampling_params(parse(json.dumps(fields).encode()), ServerConfig(**defaults), generation)

    enabled = {"type": "enabled", "budget_tokens": 7}
    assert [
        params.thinking_token_budget
        for params in (
            settled(ChatBody.parse, messages=MESSAGES),
            settled(ChatBody.parse, messages=MESSAGES, thinking_token_budget=-1),
            settled(ResponsesRequest.parse_as_chat, input="Hi", thinking_token_budget=0),
            settled(MessagesRequest.parse_as_chat, messages=MESSAGES, thinking=enabled),
            settled(MessagesRequest.parse_as_chat, messages=MESSAGES, thinking={"type": "adaptive"}),
            settled(CompletionBody.parse, prompt="Hi"),
        )
    ] == [5, -1, 0, 7, 5, None]
    with hosted(agent, chat_template=template, **defaults) as server, saying(agent, "") as prompts:
        for fields in ({}, {"reasoning_effort": "low"}, {"chat_template_kwargs": {"mood": 2}}):
            assert server.ask(CHAT, {"messages": MESSAGES} | fields)[0] == 200
        assert server.ask(ANTHROPIC, {"messages": MESSAGES, "thinking": enabled})[0] == 200
        assert server.ask(ANTHROPIC, {"messages": MESSAGES, "thinking": enabled, "thinking_token_budget": 1})[0] == 400
    assert [prompt.split()[:2] for prompt in prompts] == [["False", "1"], ["True", "1"], ["False", "2"], ["True", "1"]]
