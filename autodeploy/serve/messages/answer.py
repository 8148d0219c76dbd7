"""Formats an answer as a message's content blocks, and as their events."""

import uuid
from collections.abc import Sequence

from autodeploy.core.outputs import AnswerPart, RequestOutput, ToolCall
from autodeploy.serve.answer import BlockAnswer, call_id, weights_version
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json
from autodeploy.serve.messages.request import MessagesRequest
from autodeploy.serve.messages.signatures import signature_of
from autodeploy.serve.protocol import Body, ConvertedBody
from autodeploy.text.token_text import TokenText

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _usage(num_input: int, num_cached: int, num_output: int) -> Json:
    return {
        "input_tokens": num_input - num_cached,
        "cache_read_input_tokens": num_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": num_output,
    }


def _delta(index: int, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


class MessagesAnswer(BlockAnswer):
    def __init__(self, body: Body, model: str, token_text: TokenText) -> None:
        super().__init__(body, model, token_text)
        assert isinstance(body, ConvertedBody)
        request: MessagesRequest = body.source
        self._includes_thinking = body.include_reasoning
        self._omits_thinking = request.thinking.display == "omitted"
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []

    def opening(self, num_prompt_tokens: int) -> list[Json]:
        begun: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(num_prompt_tokens, 0, 0),
        }
        return [{"type": "message_start", "message": self._head | begun}]

    def closing(self, results: Sequence[RequestOutput]) -> list[Json]:
        message = self._final(results[0])
        ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        delta = {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        return [delta | weights_version(results[0]), {"type": "message_stop"}]

    def failing(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def keep_alive(self) -> str:
        return self.framed([{"type": "ping"}])

    def _final(self, result: RequestOutput) -> Json:
        [output] = result.outputs
        stop_sequence = output.stop_reason if isinstance(output.stop_reason, str) else None
        num_output = 0 if self._body.max_tokens == 0 else len(output.token_ids)
        if output.finish_reason == "length" or not num_output:
            reason = "model_context_window_exceeded" if num_output < (self._body.max_tokens or 0) else "max_tokens"
        elif stop_sequence:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if output.tool_calls else "end_turn"
        usage = _usage(len(result.prompt_token_ids), result.metrics.cached_tokens, num_output)
        return self._head | {
            "content": self._blocks,
            "stop_reason": reason,
            "stop_sequence": stop_sequence,
            "usage": usage,
            **weights_version(result),
        }

    def _shown(self, parts: Sequence[AnswerPart]) -> Sequence[AnswerPart]:
        if self._body.max_tokens == 0:
            return []
        return [part for part in parts if part.kind != "reasoning" or self._includes_thinking]

    def _shows_a_break(self, call: ToolCall) -> bool:
        return False  # Anthropic's SDKs make an object of whatever JSON has come.

    def _open(self, index: int, part: AnswerPart) -> list[Json]:
        block: Json = {"type": "text", "text": ""}
        if part.call:
            block = {"type": "tool_use", "id": call_id(), "name": part.call.name, "input": {}}
        elif part.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        self._blocks.append(dict(block))
        return [{"type": "content_block_start", "index": index, "content_block": block}]

    def _grow(self, index: int, part: AnswerPart, text: str) -> list[Json]:
        kind, field = _DELTAS[part.kind]
        return [] if part.kind == "reasoning" and self._omits_thinking else [_delta(index, type=kind, **{field: text})]

    def _close(self, index: int, part: AnswerPart, *, is_cut: bool) -> list[Json]:
        block = self._blocks[index]
        events = []
        if part.call:
            block["input"] = self._verbatim(part.call.arguments) if part.is_whole else {}
        elif part.kind == "content":
            block["text"] = part.text
        else:
            block["thinking"] = "" if self._omits_thinking else part.text
            block["signature"] = signature_of(part.text, is_omitted=self._omits_thinking)
            events.append(_delta(index, type="signature_delta", signature=block["signature"]))
        return [*events, {"type": "content_block_stop", "index": index}]
