"""All that the `openai` and `anthropic` SDKs can send is rendered, noted, or refused for a documented reason."""

import json
import re

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses

from autodeploy.serve import create_app, fields
from autodeploy.serve.errors import ApiError
from autodeploy.serve.messages.request import MessagesRequest
from autodeploy.serve.protocol import ChatBody
from autodeploy.serve.responses.request import ResponsesRequest
from tests.paths import ROOT
from tests.serve.agents.sdk_types import examples

GUIDE = (ROOT / "docs/guide/agents.md").read_text()
QUESTION = {"role": "user", "content": "Hi"}
# Text that is not for a model to read: ids, ciphertext, citations, what cannot be fetched, and hosted tools' options.
UNSHOWN = re.compile(
    r"(\.|_)id$|signature|fingerprint|encrypted_|redacted_thinking|citations|annotations|logprobs|\.fallback\."
    r"|toolset_name|server_name|server_label|mcp_tool_reference|\.mcp\.|tool_changes|_call_output\.namespace"
    r"|image_generation_call\.result|(image|image_url|url|audio|input_audio|input_file|file|base64)\.\w+$"
    r"|^messages\.\w+\.name$|\.text\.format\.|\.(tools|definition)\.(?!function\.|custom\.|namespace\.)"
)
# Each kind of refusal, and what the guide's table of them says of it.
REFUSALS = {
    r"The field '(\w+)' is not supported": "`{}`",
    r"A message's field '(\w+)' is not supported": "`{}`",
    r"An item of the type (\w+) is not supported": "`{}`",
    r"tools: '([a-z_]+?)(?:_toolset)?_\d+' has no schema here": "`{}`",
    r"A message's role must be": "The role `function`",
    r"include cannot ask for logprobs": "Logprobs in `include`",
    r"messages: tool_result belongs in a user's turn": "in another role's turn",
    r"tool_choice (?:requires|names|must be)": "`tool_choice` of a tool that is not offered",
    r"response_format.json_schema.schema: Field required": "without a `schema`",
    r"messages.1.content: Field required": "without `content`",
}


def section(title):
    return GUIDE.split(f"\n## {title}\n")[1].split("\n## ")[0]


@pytest.fixture(scope="module")
def prompt_of(agent):
    """Most requests come to the same chat as another, which is rendered once."""
    service, prompts = create_app(agent, served_model_name="tiny").state.service, {}

    def prompt_of(body):
        if (chat := body.model_dump_json(exclude={"source"})) not in prompts:
            prompts[chat] = service.counted(body).text
        return prompts[chat]

    return prompt_of


def problems(prompt_of, parse, history, example):
    """The example's history stands between two questions, as that of an agent does."""
    given = example.value.get(history, [])
    body = example.value | {"model": "tiny", history: given if isinstance(given, str) else [QUESTION, *given, QUESTION]}
    place = ".".join(example.path)
    try:
        prompt = prompt_of(parse(json.dumps(body).encode()))
    except ApiError as error:
        said = [
            text.format(*match.groups()) for kind, text in REFUSALS.items() if (match := re.match(kind, str(error)))
        ]
        if error.status != 400 or not said or said[0] not in section("Refused"):
            yield f"{place} is refused, and the guide does not say why: {error}"
        return
    is_said = place.startswith((history, "system", "instructions", "tools.function.", "tools.custom."))
    if is_said and example.word and example.word not in prompt and not UNSHOWN.search(place):
        yield f"{place} is not in the prompt"


@pytest.mark.parametrize(
    ("kind", "parse", "history"),
    [
        (chat.CompletionCreateParamsNonStreaming, ChatBody.parse, "messages"),
        (responses.ResponseCreateParamsNonStreaming, ResponsesRequest.parse_as_chat, "input"),
        (beta_messages.MessageCreateParamsNonStreaming, MessagesRequest.parse_as_chat, "messages"),
        (messages.MessageCreateParamsNonStreaming, MessagesRequest.parse_as_chat, "messages"),
    ],
    ids=["chat", "responses", "beta messages", "messages"],
)
def test_every_field_and_type_is_taken_or_refused_as_documented(prompt_of, monkeypatch, kind, parse, history):
    monkeypatch.setattr(fields, "_logged", logged := set())
    cases = {json.dumps(example.value): example for example in examples(kind, seen=set())}
    assert len(cases) > 150
    assert [problem for case in cases.values() for problem in problems(prompt_of, parse, history, case)] == []
    assert {line for line in logged if line.startswith("unknown")} == set()
