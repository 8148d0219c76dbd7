"""Formats an answer as a response's output items, and as their events."""

import json
import time
import uuid
from collections.abc import Sequence

import pydantic_core

from autodeploy.core.outputs import AnswerPart, RequestOutput, ToolCall
from autodeploy.serve.agents.custom_tools import as_content, with_bare_inputs
from autodeploy.serve.answer import BlockAnswer, call_id, weights_version
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json
from autodeploy.serve.protocol import Body, ConvertedBody
from autodeploy.serve.responses.request import ResponsesRequest
from autodeploy.serve.responses.tools import SEARCH
from autodeploy.text.token_text import TokenText

# For each type of item: the start of its id, the name of its text's events, and that text's field.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),  # Its arguments are an object, and have no events.
}
_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", SEARCH: "tool_search_call"}


def _content_part(item_type: str, text: str) -> Json:
    if item_type == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _can_be_held(arguments: str) -> bool:
    """A search's arguments are sent as an object, and JSON has numbers and depths that Python cannot write again."""
    try:
        json.dumps(pydantic_core.from_json(arguments), allow_nan=False)
    except ValueError:
        return False
    return True


class ResponsesAnswer(BlockAnswer):
    STREAMS_OVERFLOW = True  # Codex knows it only as `response.failed`.

    def __init__(self, body: Body, model: str, token_text: TokenText) -> None:
        super().__init__(body, model, token_text)
        assert isinstance(body, ConvertedBody)
        request: ResponsesRequest = body.source
        self._tools = request.history.tools
        self._custom_names = {name for name, tool in self._tools.items() if tool.kind == "custom"}
        self._items: list[Json] = []
        self._num_events = 0
        echoed = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls"
        self._head: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            **{name: getattr(request, name) for name in (*echoed, "tool_choice", "tools")},
        }

    def opening(self, num_prompt_tokens: int) -> list[Json]:
        return [{"type": f"response.{name}", "response": self._response()} for name in ("created", "in_progress")]

    def closing(self, results: Sequence[RequestOutput]) -> list[Json]:
        response = self._final(results[0])
        return [{"type": f"response.{response['status']}", "response": response}]

    def failing(self, error: ApiError) -> list[Json]:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        response = self._response() | {"status": "failed", "error": {"code": code, "message": str(error)}}
        return [{"type": "response.failed", "response": response}]

    def keep_alive(self) -> str:
        """An event, since Codex does not count a comment as a sign of life."""
        return self.framed([{"type": "response.in_progress", "response": self._response()}])

    def framed(self, events: Sequence[Json], *, is_last: bool = False) -> str:
        numbered = [event | {"sequence_number": number} for number, event in enumerate(events, self._num_events)]
        self._num_events += len(events)
        return super().framed(numbered)

    def _response(self) -> Json:
        blank = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | blank | {"status": "in_progress", "output": self._items[: self._num_closed]}

    def _final(self, result: RequestOutput) -> Json:
        [output] = result.outputs
        num_output = 0 if self._body.max_tokens == 0 else len(output.token_ids)
        reasoning = output.reasoning_content
        num_reasoning = (
            len(self._token_text.tokenizer.encode(reasoning, add_special_tokens=False, verbose=False))
            if reasoning
            else 0
        )
        usage = {
            "input_tokens": len(result.prompt_token_ids),
            "input_tokens_details": {"cached_tokens": result.metrics.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": num_output,
            "output_tokens_details": {"reasoning_tokens": min(num_reasoning, num_output)},
            "total_tokens": len(result.prompt_token_ids) + num_output,
        }
        ending: Json = {"status": "completed"}
        if output.finish_reason == "length" and num_output:
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._response() | ending | {"usage": usage} | weights_version(result)

    def _shown(self, parts: Sequence[AnswerPart]) -> Sequence[AnswerPart]:
        if self._body.max_tokens == 0:
            return []
        shown = []
        for part in with_bare_inputs(parts, self._custom_names):
            if not (part.call and self._tools[part.call.name].kind == SEARCH):
                shown.append(part)
            elif part.is_whole:
                shown.append(part if _can_be_held(part.call.arguments) else as_content(part.call))
        return shown

    def _shows_a_break(self, call: ToolCall) -> bool:
        return call.name not in self._custom_names

    def _new_item(self, part: AnswerPart) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        if not part.call:
            return {"type": "message", "role": "assistant", "content": []}
        tool = self._tools[part.call.name]
        item_type = _CALL_TYPES[tool.kind]
        item = {"type": item_type, "call_id": call_id()}
        if tool.kind == SEARCH:
            return item | {"execution": "client", "arguments": json.loads(part.call.arguments)}
        namespace = {"namespace": tool.namespace} if tool.namespace else {}
        return item | {"name": tool.name, **namespace, _ITEMS[item_type][2]: ""}

    def _event(self, name: str, index: int, /, **fields: object) -> Json:
        item = self._items[index]
        event = {"type": f"response.{name}", "item_id": item["id"], "output_index": index, **fields}
        if "content" in item:
            event["content_index"] = 0
        return event | ({"logprobs": []} if name.startswith("output_text") else {})

    def _open(self, index: int, part: AnswerPart) -> list[Json]:
        item = self._new_item(part)
        item |= {"id": f"{_ITEMS[item['type']][0]}_{uuid.uuid4().hex}", "status": "in_progress"}
        self._items.append(item)
        added = [{"type": "response.output_item.added", "output_index": index, "item": item}]
        return (
            added
            if part.call
            else [*added, self._event("content_part.added", index, part=_content_part(item["type"], ""))]
        )

    def _grow(self, index: int, part: AnswerPart, text: str) -> list[Json]:
        name = _ITEMS[self._items[index]["type"]][1]
        return [self._event(f"{name}.delta", index, delta=text)] if name else []

    def _close(self, index: int, part: AnswerPart, *, is_cut: bool) -> list[Json]:
        item = self._items[index] | {"status": "incomplete" if is_cut else "completed"}
        _, name, field = _ITEMS[item["type"]]
        if not name:
            events = []
        elif part.call:
            item[field] = part.call.arguments
            events = [self._event(f"{name}.done", index, name=item["name"], **{field: item[field]})]
        else:
            item["content"] = [_content_part(item["type"], part.text)]
            events = [
                self._event(f"{name}.done", index, text=part.text),
                self._event("content_part.done", index, part=item["content"][0]),
            ]
        self._items[index] = item
        return [*events, {"type": "response.output_item.done", "output_index": index, "item": item}]
