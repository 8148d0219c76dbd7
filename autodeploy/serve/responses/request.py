"""A request to `/v1/responses`, and the chat that it stands for."""

import functools
from typing import ClassVar

from pydantic import Field

from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Fields, Json, Many
from autodeploy.serve.protocol import BOOKKEEPING, AgentRequest, Reasoning
from autodeploy.serve.responses.history import History
from autodeploy.serve.responses.items import STATELESS, Format, Items, TextOptions, Update
from autodeploy.serve.responses.tools import chat_choice


class _CacheOptions(Fields):
    HARMLESS = "comparison_response_id", "mode", "ttl"

    prewarm: bool = False


def _response_format(form: Format) -> Json:
    if (form.type == "json_schema") != (form.definition is not None):
        raise ApiError(400, "text.format has a schema exactly when its type is json_schema", param="text")
    return {"type": form.type, "json_schema": None if form.definition is None else {"schema": form.definition}}


class ResponsesRequest(AgentRequest):
    HARMLESS = (
        *(*BOOKKEEPING, "client_metadata", "stream_options", "max_tool_calls"),
        *("access_programs", "background_options", "image", "storage_routing"),
    )
    UNSUPPORTED: ClassVar = {
        **AgentRequest.UNSUPPORTED,
        **{name: [] for name in ("previous_response_id", "conversation", "prompt")},
        "background": [False],
        "context_management": [[]],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }
    ADVICE: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation"), STATELESS),
        "max_tokens": "Use max_output_tokens.",
        "messages": "Use input.",
        "response_format": "Use text.format.",
    }

    input: Items
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: Many[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)
    prompt_cache_options: _CacheOptions = _CacheOptions()

    @functools.cached_property
    def history(self) -> History:
        return History(self.instructions, self.input, self.tools)

    def chat_fields(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "include cannot ask for logprobs here: use /v1/chat/completions", param="include")
        if not self.history.messages:
            raise ApiError(400, "input has no message", param="input")
        latest_first: list[Update | ResponsesRequest] = [item for item in self.input[::-1] if isinstance(item, Update)]
        latest_first.append(self)
        forms = (_response_format(given.text.format) for given in latest_first if given.text.format)
        return {
            **self.history.toolset.chat_fields(chat_choice(self.tool_choice)),
            "messages": self.history.messages,
            "max_tokens": 0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": next(filter(None, (given.reasoning.effort for given in latest_first)), None),
            "response_format": next(forms, None),
        }
