"""Renders a conversation with a chat template, in the form that the template expects, and loses no message.

Templates differ in whether content is a string or a list of parts, and in whether a call's arguments are an object or
JSON text. Given the other form, many drop or garble a message without an error. So each form is first tried with
markers in place of the text, which shows what the template does with every message.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.chat import repairs
from autodeploy.chat.messages import Form, Json, Message

Template = Callable[[list[Json]], str]

_MARKER = re.compile(r"mark(\d+)(text|call)")
# A list of parts that was printed as it is, and arguments in Python's spelling or as JSON within JSON.
_GARBLED = re.compile(r"""["']text["']: ?["']mark\d+text|'markkey'|\\"markkey""")
_MADE_UP_ROLE = "markrole"


class _Trial(NamedTuple):
    """What a template did with the markers. The least is the best."""

    dropped: list[int]
    num_garbled: int
    form: Form


def _forms(messages: Sequence[Message], *, prefers_parts: bool) -> list[Form]:
    contents = ["parts", "given", "string"] if prefers_parts else ["given", "string", "parts"]
    if all(isinstance(message.fields.get("content"), str | None) for message in messages):
        contents.remove("given")
    if not any(message.calls for message in messages):
        return [Form(content, dict, None) for content in contents]
    return list(itertools.starmap(Form, itertools.product(contents, (dict, str), (None, ""))))


def _rendered(template: Template, messages: Sequence[Message], form: Form) -> str:
    try:
        return template([message.in_form(form) for message in messages])
    except Exception as error:  # Templates raise whatever they like.
        raise ValueError(f"the chat template refused the conversation: {summary(error)}") from error


def _try(template: Template, marked: Sequence[Message], form: Form) -> _Trial | None:
    """`None` if the template fails."""
    try:
        text = _rendered(template, marked, form)
    except ValueError:
        return None
    shown = {int(index) for index, _ in _MARKER.findall(text)}
    dropped = [
        index
        for index, message in enumerate(marked)
        if (message.num_characters or message.calls) and index not in shown
    ]
    return _Trial(dropped, len(_GARBLED.findall(text)), form)


def _best_trial(template: Template, messages: Sequence[Message], forms: list[Form]) -> _Trial | None:
    marked = [message.marked(index) for index, message in enumerate(messages)]
    trials = []
    for form in forms:
        if trial := _try(template, marked, form):
            trials.append(trial)
            if not trial.dropped and not trial.num_garbled:
                break
    return min(trials, key=lambda trial: (len(trial.dropped), trial.num_garbled), default=None)


def knows_role(template: Template, before: Sequence[Message], role: str, *, prefers_parts: bool) -> bool:
    """Whether the template shows that role, and in another way than any role that it has never heard of."""

    def conversation(tried_role: str) -> list[Message]:
        messages = [*before, Message.of(tried_role, "Hi"), *([] if before else [Message.of("user", "Hi")])]
        return [message.marked(index) for index, message in enumerate(messages)]

    known = conversation(role)
    trial = _best_trial(template, known, _forms(known, prefers_parts=prefers_parts))
    if trial is None or trial.dropped:
        return False
    try:
        unknown = _rendered(template, conversation(_MADE_UP_ROLE), trial.form)
    except ValueError:
        return True
    text = _rendered(template, known, trial.form)
    return text.lower() != unknown.lower().replace(_MADE_UP_ROLE, role)


def _refuse_dropping(messages: Sequence[Message], dropped: list[int]) -> None:
    problem = f"the chat template leaves out message {dropped[0]}, whose role is {messages[dropped[0]].role!r}"
    if any(message.num_characters and index not in dropped for index, message in enumerate(messages)):
        raise ValueError(f"{problem}: change or remove that message, or use another chat template")
    logger.warning("The text of no message is in the prompt: %s.", problem)  # It was not written to show any.


def render_as_is(template: Template, messages: Sequence[Message], *, prefers_parts: bool) -> str:
    """In the best form, whatever that leaves out."""
    forms = _forms(messages, prefers_parts=prefers_parts)
    trial = _best_trial(template, messages, forms)
    return _rendered(template, messages, trial.form if trial else forms[0])


def render(template: Template, messages: Sequence[Message], *, prefers_parts: bool) -> str:
    """A conversation that the template refuses, or leaves a message out of, is repaired step by step."""
    has_developer = any(message.role == "developer" for message in messages)
    if has_developer and not knows_role(template, (), "developer", prefers_parts=prefers_parts):
        messages = [
            message.with_fields(role="system") if message.role == "developer" else message for message in messages
        ]
    trials = []
    for candidate in repairs.candidates(messages):
        trial = _best_trial(template, candidate, _forms(candidate, prefers_parts=prefers_parts))
        if trial and not trial.dropped:
            try:
                return _rendered(template, candidate, trial.form)
            except ValueError:
                return _rendered(template, list(map(repairs.with_object_arguments, candidate)), trial.form)
        trials.append(trial)
    trial = trials[0]
    text = _rendered(template, messages, trial.form if trial else _forms(messages, prefers_parts=prefers_parts)[0])
    if trial:
        _refuse_dropping(messages, trial.dropped)
    return text
