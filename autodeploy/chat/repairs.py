"""Rearranges a conversation for a template that is strict about the order of roles. No text is lost.

A message is only ever joined to its neighbour, so the prompt of the next turn starts as this one's does.
"""

import base64
import hashlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from autodeploy.chat.messages import INSTRUCTIONS, Json, Message

_PLAIN_ID_LENGTH = 9
_PLAIN_ID = re.compile(f"[A-Za-z0-9]{{{_PLAIN_ID_LENGTH}}}")


def _joined(messages: Sequence[Message], belongs_to: Callable[[Message, Message], bool]) -> list[Message]:
    """Appends each message to the one before it, if it `belongs_to` that."""
    joined: list[Message] = []
    for message in messages:
        if joined and belongs_to(joined[-1], message):
            joined[-1] = joined[-1].followed_by(message)
        else:
            joined.append(message)
    return joined


def _same_roles_joined(messages: Sequence[Message]) -> list[Message]:
    def belongs_to(before: Message, message: Message) -> bool:
        return before.role == message.role != "tool" and not (before.calls or message.takes_no_text)

    return _joined(messages, belongs_to)


def _no_later_instructions(messages: Sequence[Message], roles: Collection[str]) -> list[Message]:
    first, *rest = _joined(messages, lambda before, message: message.role in roles and before.role != "assistant")
    return [first, *(message.with_fields(role="user") if message.role in roles else message for message in rest)]


def _one_system_message(messages: Sequence[Message]) -> list[Message]:
    return _no_later_instructions(messages, INSTRUCTIONS)


def with_pinned_instructions(messages: Sequence[Message], roles: Collection[str]) -> list[Message]:
    """Those of these roles that follow the opening ones become a part of the conversation."""
    opening = list(itertools.takewhile(lambda message: message.role in INSTRUCTIONS, messages))
    rest = messages[len(opening) :]
    return opening + _no_later_instructions(rest, roles) if rest else opening


def keeps_place(render: Callable[[list[Message]], str], role: str) -> bool:
    """Whether a later message of that role leaves the start of the prompt as it is. Some templates move it there."""
    turns = [Message.of("user", "Hi"), Message.of("assistant", "Hello"), Message.of("user", "markturn")]

    def start(messages: list[Message]) -> str:
        return render(messages).partition("markturn")[0]

    try:
        return all(
            start(before) == start([*before, Message.of(role, "Hurry")])
            for before in (turns, [Message.of("system", "Be brief"), *turns])
        )
    except ValueError:
        return False


def _is_empty_answer(message: Message) -> bool:
    has_content = any(part["type"] != "text" or part["text"] for part in message.parts)
    return message.role == "assistant" and not (has_content or message.calls or message.thinking_part)


def _alternating_turns(messages: Sequence[Message]) -> list[Message]:
    spoken = [message for message in _same_roles_joined(messages) if not _is_empty_answer(message)]
    return _same_roles_joined(spoken or messages)


def _no_turn_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Text that can stand neither beside its calls nor before them goes to the start of their first result."""
    moved: list[Message] = []
    for message in messages:
        is_first_result = message.role == "tool" and len(moved) > 1 and moved[-1].takes_no_text
        if is_first_result and moved[-2].role == "assistant" and not moved[-2].calls:
            moved.append(message.with_parts(moved.pop(-2).followed_by(message).parts))
        else:
            moved.append(message)
    return moved


def _no_user_after_a_result(messages: Sequence[Message]) -> list[Message]:
    return _joined(messages, lambda before, message: (before.role, message.role) == ("tool", "user"))


def _no_system_message(messages: Sequence[Message]) -> list[Message]:
    first, *rest = messages
    return _same_roles_joined([first.with_fields(role="user") if first.role in INSTRUCTIONS else first, *rest])


def _one_text_part(messages: Sequence[Message]) -> list[Message]:
    return [message.with_joined_parts("\n", lambda *_: True) for message in messages]


def with_object_arguments(message: Message) -> Message:
    """For a template that goes through a call's arguments, and a past call whose arguments are no JSON object."""

    def repaired(function: Json) -> Json:
        given = function.get("arguments")
        return function if isinstance(given, dict) else function | {"arguments": {"arguments": given} if given else {}}

    return message.with_functions(list(map(repaired, message.functions)))


def _plain_id(given: Any) -> str:
    if isinstance(given, str) and _PLAIN_ID.fullmatch(given):
        return given
    digest = hashlib.sha256(ascii(given).encode()).digest()
    return base64.b32encode(digest).decode()[:_PLAIN_ID_LENGTH]


def with_plain_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Each id becomes nine letters and digits, the same in every turn. A result without one answers the next call."""
    mapped = []
    unanswered: dict[str, None] = {}
    for at, message in enumerate(messages):
        if message.calls:
            ids = [_plain_id(call.get("id") or (at, number)) for number, call in enumerate(message.calls)]
            unanswered = dict.fromkeys(ids)
            calls = [call | {"id": plain} for call, plain in zip(message.calls, ids, strict=True)]
            mapped.append(message._replace(calls=calls))
        elif message.role == "tool":
            plain = _plain_id(message.fields.get("tool_call_id") or next(iter(unanswered), at))
            unanswered.pop(plain, None)
            mapped.append(message.with_fields(tool_call_id=plain))
        else:
            mapped.append(message)
    return mapped


def takes_any_call_id(render: Callable[[list[Message]], str]) -> bool:
    """False if the template refuses a client's id where it takes a plain one, as Mistral's do."""
    call: Json = {"id": "call_0123456789abcdef", "type": "function", "function": {"name": "read", "arguments": {}}}
    given = [
        Message.of("user", "Hi"),
        Message.checked({"role": "assistant", "content": "", "tool_calls": [call]}),
        Message.of("tool", "Done").with_fields(tool_call_id=call["id"]),
    ]

    def renders(messages: list[Message]) -> bool:
        try:
            render(messages)
        except ValueError:
            return False
        return True

    return renders(given) or not renders(with_plain_call_ids(given))


def candidates(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """The conversation as it is, and then after each further repair that changes it."""
    current = list(messages)
    yield current
    for repair in (
        *(_one_system_message, _alternating_turns, _no_turn_before_calls),
        *(_no_user_after_a_result, _no_system_message, _one_text_part),
    ):
        if (repaired := repair(current)) != current:
            current = repaired
            yield current
