"""Rearranges a conversation for a template that is strict about the order of roles. No text is lost.

A message is only ever joined to its neighbour, so the prompt of the next turn starts as this one's does.
"""

from collections.abc import Callable, Iterator, Sequence

from autodeploy.core.chat.messages import Json, Message

_INSTRUCTIONS = "system", "developer"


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
    return _joined(messages, lambda before, message: before.role == message.role != "tool" and not before.calls)


def _one_system_message(messages: Sequence[Message]) -> list[Message]:
    first, *rest = _joined(
        messages, lambda before, message: message.role in _INSTRUCTIONS and before.role != "assistant"
    )
    return [
        first,
        *(message.with_fields(role="user") if message.role in _INSTRUCTIONS else message for message in rest),
    ]


def _alternating_turns(messages: Sequence[Message]) -> list[Message]:
    spoken = [message for message in messages if message.role != "assistant" or message.num_characters or message.calls]
    return _same_roles_joined(spoken or messages)


def _no_user_after_a_result(messages: Sequence[Message]) -> list[Message]:
    return _joined(messages, lambda before, message: (before.role, message.role) == ("tool", "user"))


def _no_system_message(messages: Sequence[Message]) -> list[Message]:
    first, *rest = messages
    return _same_roles_joined([first.with_fields(role="user") if first.role in _INSTRUCTIONS else first, *rest])


def with_object_arguments(message: Message) -> Message:
    """For a template that goes through a call's arguments, and a past call whose arguments are no JSON object."""

    def repaired(function: Json) -> Json:
        given = function.get("arguments")
        return function if isinstance(given, dict) else function | {"arguments": {"arguments": given} if given else {}}

    return message.with_functions(list(map(repaired, message.functions)))


def candidates(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """The conversation as it is, and then after each further repair that changes it."""
    current = list(messages)
    yield current
    for repair in (_one_system_message, _alternating_turns, _no_user_after_a_result, _no_system_message):
        if (repaired := repair(current)) != current:
            current = repaired
            yield current
