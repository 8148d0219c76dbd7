"""Calls and reasoning through `LLM.chat` and the chat route, and the grammar on trees of drafts."""

import dataclasses
import json

import anthropic
import openai
import pytest

from autodeploy import LLM, AutodeployWarning, SamplingParams
from tests.chat.scripted import calls_of, parsed, tool
from tests.chat.test_answers import UNKNOWN
from tests.llava import conversation, picture, save_llava
from tests.models import save_noisy_copy
from tests.serve.hosting import CHAT, MESSAGES, hosted
from tests.serve.scripted import CALL, WEATHER, WHOLE_TURN, named_events, saying

TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = ['{"city": "Oslo"}', '{"city": "Lima"}']


@pytest.fixture(scope="module")
def client(agent_server):
    return openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key="none", max_retries=0)


def test_streamed_whole_and_direct_answers_are_the_same(agent, client):
    request = {"model": "tiny", "messages": MESSAGES, "tools": TOOLS, "n": 2}
    with saying(agent, WHOLE_TURN):
        [direct] = agent.chat(MESSAGES, tools=TOOLS)[0].outputs
        *_, last = agent.chat_async(MESSAGES, streaming=True, tools=TOOLS)
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request | {"tools": [tool(**WEATHER, strict=True)]}) as stream:
            streamed = stream.get_final_completion()
    assert (direct.text, direct.finish_reason) == (WHOLE_TURN, "stop")
    assert parsed(last.outputs[0]) == parsed(direct)
    assert (direct.reasoning_content, direct.content) == ("Hm é", "One moment.")
    assert [call.arguments for call in direct.tool_calls] == ARGUMENTS
    ids = set()
    for choice in (*whole.choices, *streamed.choices):
        message = choice.message
        assert (choice.finish_reason, message.reasoning_content, message.content) == (
            "tool_calls",
            "Hm é",
            "One moment.",
        )
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("weather", text) for text in ARGUMENTS
        ]
        assert message.reasoning == "Hm é"
        ids |= {call.id for call in message.tool_calls}
    assert len(ids) == 8


def test_a_call_that_the_limit_cuts_off_is_not_a_call(agent, client):
    text = CALL % ("weather", ARGUMENTS[0])
    with saying(agent, text):
        whole, cut = (
            client.chat.completions.create(model="tiny", messages=MESSAGES, tools=TOOLS, max_tokens=limit).choices[0]
            for limit in (99, 40)
        )
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert text.startswith(cut.message.content or "?")


def test_a_long_call_that_is_cut_off_is_closed_in_a_stream_and_left_out_of_a_whole_response(agent, agent_server):
    body = {"input": "Hi", "tools": [{"type": "function", **WEATHER}], "max_output_tokens": 400}
    with saying(agent, CALL % ("weather", json.dumps({"city": "x" * 500}))):
        streamed = named_events(agent_server, "/v1/responses", body)[-1]["response"]
        whole = agent_server.ask("/v1/responses", body)[1]
    assert [(item["type"], item["status"]) for item in streamed["output"]] == [
        ("function_call", "incomplete"),
        ("message", "incomplete"),
    ]
    assert [item["content"] for item in whole["output"]] == [streamed["output"][1]["content"]]


def malformed(name, key):
    return CALL % (name, f'{{"{key}": "{"x" * 260}"y"}}')


def test_anthropics_sdk_takes_no_part_of_a_long_call_for_a_call(agent, agent_server):
    messages = anthropic.Anthropic(base_url=agent_server.url, api_key="none", max_retries=0).messages
    request = {"model": "tiny", "messages": MESSAGES, "tools": [{"name": "weather", "input_schema": {}}]}
    with saying(agent, malformed("weather", "city") + CALL % ("weather", ARGUMENTS[0])):
        with messages.stream(**request, max_tokens=500) as stream, pytest.raises(anthropic.APIError, match="malformed"):
            stream.get_final_message()
        with messages.stream(**request, max_tokens=295) as stream:
            cut = stream.get_final_message()
        whole = messages.create(**request, max_tokens=500)
    assert (cut.stop_reason, [block.type for block in cut.content]) == ("max_tokens", ["tool_use", "text"])
    assert [block.input for block in whole.content if block.type == "tool_use"] == [{"city": "Oslo"}]


def test_a_stream_fails_rather_than_end_with_a_part_of_a_custom_input(agent, agent_server, client):
    with saying(agent, malformed("run", "input")):
        body = {"input": "Hi", "tools": [{"type": "custom", "name": "run"}]}
        kinds = [event["type"] for event in named_events(agent_server, "/v1/responses", body)]
        tools = [{"type": "custom", "custom": {"name": "run"}}]
        with pytest.raises(openai.APIError, match="malformed"):
            list(client.chat.completions.create(model="tiny", messages=MESSAGES, tools=tools, stream=True))
    assert kinds[-1] == "response.failed"
    assert "response.output_item.done" not in kinds


def test_a_number_that_python_cannot_hold_reaches_a_message_as_it_was_written(agent, agent_server):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    body = {"model": "tiny", "messages": MESSAGES, "tools": tools, "max_tokens": 99}
    with saying(agent, CALL % ("weather", '{"city": 1e999}')), agent_server.sent("/v1/messages", body) as connection:
        assert '"input": {"city": 1e999}' in connection.getresponse().read().decode()


def test_forced_calls_are_exact_on_trees_that_cross_the_end_of_the_reasoning(agent, agent_model, tmp_path):
    opening, closing, *letters = agent.tokenizer.convert_tokens_to_ids(["<ponder>", "</ponder>", *"abcdef"])
    schema = {"type": "object", "properties": {"n": {"enum": [1, 22]}, "to": {"enum": ["a", "b"]}}, "required": ["n"]}
    options = {"tools": [tool("f", schema), tool("g")], "tool_choice": "required", "parallel_tool_calls": False}
    bias = {opening: 40, **dict.fromkeys([closing, *letters], 12)}
    params = [SamplingParams(temperature=1, seed=seed, logit_bias=bias, logprobs=0, trace=True) for seed in range(6)]
    plain = agent.chat([MESSAGES] * 6, params, **options)
    # The drafter adds wrong branches beside the prediction, which is right.
    predicted = [
        dataclasses.replace(settings, prediction=result.outputs[0].text)
        for settings, result in zip(params, plain, strict=True)
    ]
    drafting = {
        "model": str(save_noisy_copy(agent_model, tmp_path)),
        "eagle_choices": [[0], [1], [0, 0], [0, 0, 0], [0, 0, 0, 0]],
        "suffix_drafts": True,
    }
    with LLM(agent_model, speculative_config=drafting) as llm:
        results = llm.chat([MESSAGES] * 6, predicted, **options)
    for result, expected in zip(results, plain, strict=True):
        assert result.outputs == expected.outputs
        assert closing in result.outputs[0].token_ids
        [call] = calls_of(result.outputs[0])
        assert call["name"] == "g" or call["arguments"]["n"] in (1, 22)
    paths = [[entry.tokens[node] for node in entry.accepted] for result in results for entry in result.trace]
    assert any(closing in path[:-1] for path in paths)


def test_control_tokens_stay_text_unless_the_server_is_told_otherwise(agent, agent_server):
    messages = [{"role": "user", "content": "a<|done|>b"}]
    done = agent.tokenizer.convert_tokens_to_ids("<|done|>")
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    with hosted(agent, sanitize_control_tokens=False) as trusting:
        served = [server.ask(CHAT, body)[1]["choices"][0]["prompt_token_ids"] for server in (agent_server, trusting)]
    direct = [
        agent.chat(messages, SamplingParams(max_tokens=1), **options)[0]
        for options in ({"sanitize_control_tokens": True}, {})
    ]
    assert served == [result.prompt_token_ids for result in direct]
    assert [ids.count(done) for ids in served] == [1, 2]


def test_an_images_marker_in_a_users_text_stays_text(tmp_path):
    save_llava(tmp_path)
    with LLM(tmp_path) as llm:
        clean, spelled = (conversation(picture(0)) for _ in range(2))
        spelled[0]["content"].append({"type": "text", "text": "<image>"})
        results = llm.chat([clean, spelled], SamplingParams(max_tokens=1), sanitize_control_tokens=True)
        image = llm.tokenizer.convert_tokens_to_ids("<image>")
    first, second = (result.prompt_token_ids for result in results)
    assert first.count(image) == second.count(image) > 0
    assert (first[0], len(second) > len(first)) == (second[0], True)


def test_calls_that_cannot_be_read_are_refused_by_the_server_and_warned_of_by_chat(agent):
    with hosted(agent, chat_template=UNKNOWN) as server:
        status, body = server.ask(CHAT, {"messages": MESSAGES, "tools": TOOLS})
    assert (status, body["error"]["param"]) == (400, "tools")
    assert "--response-template" in body["error"]["message"]
    with pytest.warns(AutodeployWarning, match="left in the content"):
        agent.chat(MESSAGES, SamplingParams(max_tokens=1), tools=TOOLS, chat_template=UNKNOWN)


def test_a_python_function_is_a_tool(agent):
    def weather(city: str):
        """Looks outside.

        Args:
            city: Where.
        """

    with saying(agent, CALL % ("weather", ARGUMENTS[0])) as prompts:
        [output] = agent.chat(MESSAGES, tools=[weather])[0].outputs
    assert json.loads(output.tool_calls[0].arguments) == {"city": "Oslo"}
    assert "Looks outside." in prompts[0]
