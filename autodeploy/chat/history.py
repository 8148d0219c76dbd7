"""Puts tools, past calls, results and reasoning where a template reads them, or else in the generic form."""

import itertools
import json
from collections.abc import Sequence

from autodeploy.chat import known, repairs
from autodeploy.chat.derivation import with_reasoning
from autodeploy.chat.format import ChatFormat
from autodeploy.chat.messages import INSTRUCTIONS, Json, Message

_TOOLS_PROMPT = """# Tools

You can call these functions:
<tools>
{tools}
</tools>"""
_CALLS_PROMPT = """To call {what}, write its name and arguments in exactly this form, and then wait for the result:
{example}"""
_EXAMPLE = {"name": "function_name", "arguments": {"argument_name": "value"}}


def _has_space_between(before: str, after: str) -> bool:
    return before[-1].isspace() or after[0].isspace()


def _text_apart_from_calls(form: ChatFormat, messages: Sequence[Message]) -> list[Message]:
    """Where the template would not show both, a turn's text becomes a turn of its own, before that of its calls."""
    answers = (at for at, message in enumerate(messages) if message.role == "assistant" and not message.calls)
    last_answer = max(answers, default=0)
    turns: list[Message] = []
    for at, message in enumerate(messages):
        shows_both = form.keeps_text_beside_calls if at < last_answer else form.shows_text_beside_calls
        if shows_both or not message.calls:
            turns.append(message)
        elif message.text.strip():
            turns.append(Message.of(message.role, "").with_parts(message.parts))
            turns.append(message.with_parts([])._replace(takes_no_text=True))
        else:
            turns.append(message._replace(takes_no_text=True))
    return turns


def _reasoning_placed(form: ChatFormat, message: Message) -> Message:
    text = message.reasoning
    if not text or form.reasoning_key is None:
        return message
    if not isinstance(text, str):
        raise ValueError(f"messages must have a string as their reasoning_content; got {text!r:.80}")
    if message.calls and message.text and not form.shows_reasoning_beside_content:
        text = f"{text}\n\n{message.text}"
        message = message.with_parts([])
    return with_reasoning(message, form.reasoning_key, text)


def _calls_as_text(form: ChatFormat, message: Message) -> Message:
    written = Message.of(message.role, (form.syntax.calls or known.GENERIC_CALLS).write(message.functions))
    return message._replace(calls=[]).without_fields("tool_calls").followed_by(written, "\n")


def _as_user_turn(results: Sequence[Message]) -> Message:
    """Halves are joined, since adding one result at a time would copy the text again for each."""
    if half := len(results) // 2:
        return _as_user_turn(results[:half]).followed_by(_as_user_turn(results[half:]), "\n")
    images = [part for part in results[0].parts if part["type"] != "text"]
    turn = Message.of("user", known.GENERIC_RESULT.format(results[0].text))
    return turn.with_parts(images + turn.parts)


def _results_as_user_turns(messages: Sequence[Message]) -> list[Message]:
    turns: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message.role):
        alike = list(run)
        turns += [_as_user_turn(alike)] if role == "tool" else alike
    return turns


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each later call of a turn becomes a turn of its own, after the result of the one before."""
    turns: list[Message] = []
    waiting: list[Json] = []
    is_answered = True

    def add_turn(call: Json) -> None:
        turns.append(Message.checked({"role": "assistant", "content": "", "tool_calls": [call]}))

    for message in messages:
        if message.role == "tool" and waiting and is_answered:
            add_turn(waiting.pop(0))
        while message.role != "tool" and waiting:
            add_turn(waiting.pop(0))
        turns.append(message._replace(calls=message.calls[:1]))
        waiting += message.calls[1:]
        is_answered = message.role == "tool"
    for call in waiting:
        add_turn(call)
    return turns


def _results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates show no ids, so the model can match results to calls only by their order."""
    ordered: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message.role):
        alike = list(run)
        if role == "tool" and ordered:
            places = {call["id"]: at for at, call in enumerate(ordered[-1].calls) if isinstance(call.get("id"), str)}
            alike.sort(key=lambda result: places.get(str(result.fields.get("tool_call_id")), len(places)))
        ordered += alike
    return ordered


def _tools_described(form: ChatFormat, messages: list[Message], tools: Sequence[Json]) -> list[Message]:
    """Adds what the template leaves out. A form that a given spec would not read is not asked for."""
    paragraphs = []
    if not form.shows_tools:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        paragraphs.append(_TOOLS_PROMPT.format(tools=listed))
    if form.syntax.calls and form.can_enforce:
        example = form.syntax.calls.write([_EXAMPLE])
        paragraphs.append(_CALLS_PROMPT.format(what="a tool" if form.shows_tools else "one", example=example))
    description = Message.of("system", "\n\n".join(paragraphs))
    if messages[0].role in INSTRUCTIONS:
        return [messages[0].followed_by(description), *messages[1:]]
    return [description, *messages]


def arranged(form: ChatFormat, given: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
    # Some templates take an empty list of calls for a turn of calls.
    messages = [message if message.calls else message.without_fields("tool_calls") for message in given]
    if form.trims_parts:
        messages = [message.with_joined_parts("", _has_space_between) for message in messages]
    if form.shows_calls:
        messages = _text_apart_from_calls(form, messages)
    messages = [_reasoning_placed(form, message) for message in messages]
    if any(message.calls for message in messages):
        messages = _results_in_order(messages)
        messages = messages if form.takes_any_call_id else repairs.with_plain_call_ids(messages)
        if not form.shows_calls:
            messages = [_calls_as_text(form, message) if message.calls else message for message in messages]
            messages = messages if form.shows_results else _results_as_user_turns(messages)
        elif form.syntax.calls and not form.syntax.calls.is_parallel:
            messages = _one_call_a_turn(messages)
    return _tools_described(form, messages, tools) if tools and not form.describes_calls else messages
