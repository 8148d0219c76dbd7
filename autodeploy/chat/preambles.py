"""Shows the text beside a past call as the model wrote it, in a message of its own kind before the call's.

gpt-oss's template would show it as reasoning, and drop it once the turn is over.
"""

import re
import secrets
from collections.abc import Sequence

from autodeploy.chat.messages import Message
from autodeploy.chat.syntax import Syntax


class Preambles:
    """One conversation's. While the template runs, a tag in the name of each such call keeps the text's place."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._tag = f"0{secrets.randbelow(10**15):015}"
        self._texts: list[str] = []

    def taken_from(self, messages: Sequence[Message]) -> list[Message]:
        return [self._without_text(each) if each.calls and each.text.strip() else each for each in messages]

    def put_into(self, prompt: str) -> str:
        if not self._texts:  # Compiling the pattern takes longer than rendering a short chat.
            return prompt
        syntax = self._syntax
        first, *tagged = re.split(rf"{self._tag}(\d+)_", prompt)
        pieces = [first]
        waiting = dict(enumerate(self._texts))
        for number, following in zip(tagged[::2], tagged[1::2], strict=True):
            if text := waiting.pop(int(number), None):  # A result may name its call again.
                before, header, start = pieces.pop().rpartition(syntax.header)
                pieces += [before, header, syntax.preamble_open, text, syntax.content_close, syntax.header, start]
            pieces.append(following)
        if waiting:
            raise ValueError("the chat template leaves out a past call, and so the text beside it")
        return "".join(pieces)

    def _without_text(self, message: Message) -> Message:
        first, *others = message.functions
        name = f"{self._tag}{len(self._texts)}_{first.get('name')}"
        self._texts.append(message.text)
        images = [part for part in message.parts if part["type"] != "text"]
        return message.with_functions([first | {"name": name}, *others]).with_parts(images)
