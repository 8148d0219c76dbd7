"""Turns the engine's updates into text and hands them to their callers, while the next step runs."""

import threading
from collections.abc import Collection, Iterable
from queue import SimpleQueue

from autodeploy.runtime.output.detokenizer import Detokenizer
from autodeploy.runtime.output.queue import OutputQueue
from autodeploy.runtime.output.stop_checker import Finish
from autodeploy.runtime.request import SequenceUpdate


class OutputProcessor:
    """Adds the text to one request's updates. It has no `detokenizers` if no text is wanted, or stop strings are."""

    def __init__(self, queue: OutputQueue, detokenizers: list[Detokenizer], hidden: Collection[int]) -> None:
        self._queue = queue
        self._detokenizers = detokenizers
        self._hidden = hidden  # The tokens that the text leaves out.

    def deliver(self, update: SequenceUpdate) -> None:
        if self._detokenizers:
            try:
                update.text = self._text(update)
            except BaseException as error:  # A tokenizer's failure reaches this caller alone.
                update.finish = Finish("abort")
                update.error = error
        self._queue.put(update)

    def _text(self, update: SequenceUpdate) -> str:
        detokenizer = self._detokenizers[update.index]
        text = ""
        for token in update.token_ids:
            if token not in self._hidden:
                text += detokenizer.add(token)
        return text + detokenizer.flush() if update.finish else text


def deliver(updates: Iterable[SequenceUpdate]) -> None:
    for update in updates:
        update.request.deliver(update)


class OutputThread:
    """Runs `deliver` beside the engine. Unlike an executor's thread, it still works while the interpreter exits."""

    def __init__(self) -> None:
        self._updates: SimpleQueue[list[SequenceUpdate] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="autodeploy-output", daemon=True)
        self._thread.start()

    def deliver(self, updates: list[SequenceUpdate]) -> None:
        if updates:
            self._updates.put(updates)

    def close(self) -> None:
        """Returns once everything has been delivered."""
        self._updates.put(None)
        self._thread.join()

    def _run(self) -> None:
        while (updates := self._updates.get()) is not None:
            deliver(updates)
