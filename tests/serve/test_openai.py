"""The official client, against a server process."""

import json
import signal

import openai
import psutil
import pytest

from autodeploy import LLM, SamplingParams
from benchmarks.lib.served import events, served
from benchmarks.serving import agent_clients
from benchmarks.serving import load as serve_load
from tests.models import SMALL
from tests.paths import TEST_DATA
from tests.serve.hosting import CHAT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.
QUESTION = [{"role": "user", "content": "Why is the sky blue? 🌍"}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def server():
    with served(SMALL, "--draft", TEST_DATA / "smollm2-135m-eagle3", "--max-model-len", 768) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def llm():
    with LLM(SMALL) as engine:
        yield engine


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({"temperature": 0}, {}),
        ({"seed": 5, "n": 2}, {}),
        ({"seed": 1, "temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.5, "stop": [" blue"]}, {"top_k": 30}),
        ({"temperature": 0, "logit_bias": {"504": -100}}, {"repetition_penalty": 1.3, "speculate": False}),
    ],
)
def test_chat_gives_the_tokens_of_the_engine(client, llm, fields, extra):
    [expected] = llm.chat(
        QUESTION, SamplingParams(**{"temperature": 1, "max_tokens": 24, "logprobs": 2} | fields | extra)
    )
    request = {"model": SMALL, "messages": QUESTION, "max_completion_tokens": 24, "extra_body": extra | IDS, **fields}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for output, choice in zip(expected.outputs, whole.choices, strict=True):
        assert (choice.token_ids, choice.message.content) == (output.token_ids, output.text)
        logprobs = [ranked[token].logprob for token, ranked in zip(output.token_ids, output.logprobs, strict=True)]
        assert [entry.logprob for entry in choice.logprobs.content] == logprobs
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
        assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode().startswith(output.text)

        first, *parts = (chunk.choices[0] for chunk in chunks if chunk.choices[0].index == output.index)
        assert first.delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == output.text
        assert [token for part in parts for token in part.token_ids] == output.token_ids
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [output.finish_reason]
    for usage in (whole.usage, last.usage):
        assert usage.prompt_tokens == len(expected.prompt_token_ids)
        assert usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)
        assert extra.get("speculate", True) or usage.completion_tokens_details.rejected_prediction_tokens == 0
    assert last.choices == []


def test_completions(client, llm):
    prompts, params = (
        ["The capital of France is", "é 1 2"],
        SamplingParams(max_tokens=16, logprobs=1, prompt_logprobs=1),
    )
    expected, request = llm.generate(prompts, params), {"model": SMALL, "temperature": 0}
    by_ids = client.completions.create(prompt=[result.prompt_token_ids for result in expected], **request)
    assert [choice.text for choice in by_ids.choices] == [result.outputs[0].text for result in expected]
    texts = ["", ""]
    for chunk in client.completions.create(prompt=prompts, stream=True, echo=True, **request):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [result.prompt + result.outputs[0].text for result in expected]

    table = client.completions.create(prompt=prompts[0], echo=True, logprobs=1, **request).choices[0].logprobs
    assert "".join(table.tokens) == texts[0]
    assert all(
        texts[0][offset:].startswith(token) for offset, token in zip(table.text_offset, table.tokens, strict=True)
    )
    assert table.token_logprobs[:2] == [None, expected[0].prompt_logprobs[1][expected[0].prompt_token_ids[1]].logprob]


def test_response_format(client):
    schema = {"type": "object", "properties": {"blue": {"type": "boolean"}}, "required": ["blue"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "sky", "schema": schema | {"additionalProperties": False}}}
    ask = {"model": SMALL, "messages": QUESTION, "temperature": 0, "max_tokens": 40}
    answer = client.chat.completions.create(**ask, response_format=wanted).choices[0].message
    assert json.loads(answer.content).keys() == {"blue"}
    ask["messages"] = [*QUESTION, answer.model_dump(), *QUESTION]
    free = client.chat.completions.create(**ask, response_format={"type": "json_object"})
    assert free.choices[0].message.content.startswith("{")


def test_acceptance_is_counted_alike_in_usage_and_metrics(client, server):
    before = server.metrics()
    usage = client.chat.completions.create(model=SMALL, messages=QUESTION, temperature=0, max_tokens=60).usage
    server.wait_for(generation_tokens_total=before["vllm:generation_tokens_total"] + usage.completion_tokens)
    new, details = server.metrics() - before, usage.completion_tokens_details
    accepted = details.accepted_prediction_tokens
    assert new["vllm:spec_decode_num_accepted_tokens_total"] == accepted > 0
    assert new["vllm:spec_decode_num_accepted_tokens_per_pos_total"] == accepted
    assert new["vllm:spec_decode_num_draft_tokens_total"] == accepted + details.rejected_prediction_tokens
    assert 0 < new["vllm:spec_decode_num_drafts_total"] <= usage.completion_tokens - accepted
    assert new["vllm:time_to_first_token_seconds_count"] == new["vllm:e2e_request_latency_seconds_count"] == 1


def test_the_clients_errors(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMALL).id] == [SMALL]
    with pytest.raises(openai.NotFoundError, match="'gpt-4' does not exist"):
        client.completions.create(model="gpt-4", prompt="x")
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model=SMALL, messages=QUESTION, tools=[{"type": "function"}], stream=True)
    assert (caught.value.param, caught.value.type) == ("tools", "invalid_request_error")


@pytest.mark.parametrize("client", agent_clients.CLIENTS)
def test_a_loop_of_call_result_and_answer(server, client):
    loop = agent_clients.CLIENTS[client](agent_clients.Session(server.url, SMALL, is_forced=True))
    assert loop.cities in (["Oslo"], ["Lima"])
    assert loop.answer.strip()


def test_a_forced_call_is_the_same_without_drafts(client, llm):
    request = {"messages": [{"role": "user", "content": agent_clients.QUESTION}], "tools": [agent_clients.CHAT_TOOL]}
    request["tool_choice"] = {"type": "function", "function": {"name": "get_weather"}}
    [expected] = llm.chat(sampling_params=SamplingParams(temperature=1, seed=3), **request)[0].outputs
    served = client.chat.completions.create(model=SMALL, seed=3, extra_body=IDS, **request)
    [choice] = served.choices
    assert (choice.token_ids, choice.finish_reason) == (expected.token_ids, "tool_calls")
    assert [call.function.model_dump() for call in choice.message.tool_calls] == list(map(vars, expected.tool_calls))
    assert served.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_a_mixed_load(server, llm):
    jobs = serve_load.make_jobs(llm, 110, 12)
    assert serve_load.run_jobs(server, jobs, 32) == {"finished": 77, "dropped": 22, "malformed": 11}
    assert "Traceback" not in server.log


def test_it_listens_on_loopback_alone_and_drains_on_sigterm(server):
    listening = [
        connection.laddr
        for connection in psutil.Process(server.process.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", server.port)]
    body = {"messages": QUESTION, "max_tokens": 150, "ignore_eos": True, "stream": True, **IDS}
    with server.sent(CHAT, body) as connection:
        chunks = events(connection.getresponse())
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 150
    assert server.process.wait(60) == 0
    assert "Draining" in server.log
