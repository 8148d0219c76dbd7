"""Decides which text of a conversation is markup, and hides the rest behind a `Shield`."""

import functools
import re
from collections.abc import Sequence

from autodeploy.chat.format import ChatFormat
from autodeploy.chat.messages import INSTRUCTIONS, QUOTES_OTHERS, Message
from autodeploy.chat.shield import Shield

_BEFORE_A_MENTION = (" ", "`", "'", '"', "(", "\u2018", "\u201c")


def _cut_at_reasoning(form: ChatFormat, text: str, *, may_be_raw: bool) -> list[str]:
    """If the text starts with reasoning: its opener, itself, its closer and the rest. Otherwise nothing.

    A raw answer lacks the opener if the prompt held that. Its closer does not stand in a sentence, as a mention does.
    """
    if form.syntax.reasoning is None:
        return []
    opener, closer = form.syntax.reasoning
    before, found, rest = text.partition(closer)
    if found and (opening := re.match(rf"\s*{re.escape(opener)}", before)):
        return [opening[0], before[opening.end() :], closer, rest]
    is_mention = opener in before or before.endswith(_BEFORE_A_MENTION) or before.count("```") % 2
    return ["", before, closer, rest] if found and may_be_raw and form.opens_reasoning and not is_mention else []


def _hidden_answer(form: ChatFormat, shield: Shield, message: Message, *, sanitizes: bool) -> Message:
    """Templates cut a past answer at any marker of reasoning, so only those of real reasoning are left to them."""
    markers = form.controls if sanitizes else form.reasoning_markers
    hide = functools.partial(shield.hide_beside, form.call_marker_pattern, markers=markers)
    texts = message.texts
    may_be_raw = not (sanitizes or message.reasoning)
    if texts and (pieces := _cut_at_reasoning(form, texts[0], may_be_raw=may_be_raw)):
        opener, reasoning, closer, rest = pieces
        return message.with_texts([opener + hide(reasoning) + closer + hide(rest), *map(hide, texts[1:])])
    return message.with_texts(list(map(hide, texts)))


def hidden(
    form: ChatFormat, shield: Shield, messages: Sequence[Message], *, sanitizes: bool, continues: bool
) -> list[Message]:
    """With `continues`, the model goes on with the last message, so an answer's markers there are its own."""

    def with_hidden_content(message: Message, *, is_begun: bool) -> Message:
        is_own = message.role == "assistant" and not message.fields.get(QUOTES_OTHERS)
        if is_own and not is_begun:
            return _hidden_answer(form, shield, message, sanitizes=sanitizes)
        if not sanitizes or message.role in INSTRUCTIONS:
            return message
        if is_own:
            return message.with_texts(
                [shield.hide_beside(form.marker_pattern, text, form.controls) for text in message.texts]
            )
        return message.with_texts(shield.hide(message.texts, form.controls))

    shown = [
        with_hidden_content(message, is_begun=continues and number == len(messages))
        for number, message in enumerate(messages, 1)
    ]
    return [shield.hide_beside_content(message, form.controls) for message in shown] if sanitizes else shown
