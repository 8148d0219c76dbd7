"""What trainers read of an answer: token ids, and the weights' version."""

import json

import pytest
from fastapi.testclient import TestClient

from autodeploy import SamplingParams
from autodeploy.serve import create_app
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES

GENERATE = "/inference/v1/generate"
SAMPLING = {"n": 2, "repetition_penalty": 1.0, "temperature": 0.9, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "seed": 3}
AS_IDS = {"max_tokens": 5, "return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def client(plain):
    with TestClient(create_app(plain)) as opened:
        yield opened


def chunks_of(client, path, body):
    lines = client.post(path, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def sampled(plain, prompt):
    return plain.generate(prompt, SamplingParams(max_tokens=5, logprobs=2, **SAMPLING))[0].outputs


def named(ranked):
    return {f"token_id:{token}": entry.logprob for token, entry in ranked.items()}


def test_a_completion_names_tokens_by_their_ids(client, plain):
    prompts = [[5, 6, 7], [200, 9]]
    body = SAMPLING | AS_IDS | {"prompt": prompts, "logprobs": 2}
    choices = client.post(COMPLETE, json=body).json()["choices"]
    pieces = [chunk["choices"][0] for chunk in chunks_of(client, COMPLETE, body)]
    expected = [output for prompt in prompts for output in sampled(plain, prompt)]
    assert [choice["prompt_token_ids"] for choice in choices[::2]] == prompts
    for choice, output in zip(choices, expected, strict=True):
        assert choice["token_ids"] == output.token_ids
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in output.token_ids]
        assert choice["logprobs"]["top_logprobs"] == list(map(named, output.logprobs))
        own = [piece["logprobs"] for piece in pieces if piece["index"] == choice["index"]]
        assert [token for piece in own for token in piece["tokens"]] == choice["logprobs"]["tokens"]


def test_a_chat_has_its_prompts_ids_once_beside_the_choices(client, plain):
    body = SAMPLING | AS_IDS | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 0}
    answer = client.post(CHAT, json=body).json()
    assert answer["prompt_token_ids"] == client.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"]
    for choice, output in zip(answer["choices"], sampled(plain, answer["prompt_token_ids"]), strict=True):
        assert [entry["token"] for entry in choice["logprobs"]["content"]] == [
            f"token_id:{t}" for t in output.token_ids
        ]
    streamed = [chunk["prompt_token_ids"] for chunk in chunks_of(client, CHAT, body) if "prompt_token_ids" in chunk]
    assert streamed == [answer["prompt_token_ids"]]
    assert "prompt_token_ids" not in client.post(CHAT, json=body | {"return_token_ids": False}).json()


def test_the_route_for_tokens_answers_as_the_engine(client, plain):
    sampling = SAMPLING | {"max_tokens": 5, "logprobs": 2, "prompt_logprobs": 0, "output_kind": 2}
    body = {"request_id": "a", "token_ids": [5, 6, 7], "features": None, "sampling_params": sampling}
    answer = client.post(GENERATE, json=body).json()
    assert [ranked and list(ranked) for ranked in answer["prompt_logprobs"]] == [None, ["6"], ["7"]]
    for choice, output in zip(answer["choices"], sampled(plain, [5, 6, 7]), strict=True):
        assert choice["token_ids"] == output.token_ids
        for entry, token, ranked in zip(choice["logprobs"]["content"], output.token_ids, output.logprobs, strict=True):
            assert entry["token_id"] == entry["top_logprobs"][0]["token_id"] == token
            assert {top["token"]: top["logprob"] for top in entry["top_logprobs"]} == named(ranked)
    pieces = [chunk["choices"][0] for chunk in chunks_of(client, GENERATE, body)]
    assert [t for piece in pieces if piece["index"] == 1 for t in piece["token_ids"]] == answer["choices"][1][
        "token_ids"
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"features": {"mm_hashes": {}}}, "Send images to /v1/chat/completions"),
        ({"temperature": 0}, "See sampling_params"),
        ({"sampling_params": {"model": "other"}}, "sampling_params may not have 'model'"),
        ({"sampling_params": {"bad_words": ["a"]}}, "'bad_words' is not supported"),
        ({"token_ids": [256]}, "256"),
    ],
)
def test_the_route_for_tokens_refuses_what_it_would_not_apply(client, fields, message):
    reply = client.post(GENERATE, json={"token_ids": [5], "sampling_params": {}} | fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
