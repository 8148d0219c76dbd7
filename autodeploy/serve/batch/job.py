"""One run of a batch: what is left of it, and how it ends."""

import asyncio
import contextlib
import gc
import signal
import threading

from starlette.types import ASGIApp

from autodeploy.base.log import logger
from autodeploy.serve.batch.input_file import BadLine, Request
from autodeploy.serve.batch.output_file import OutputFile
from autodeploy.serve.batch.progress import Progress
from autodeploy.serve.batch.results import Results
from autodeploy.serve.batch.runner import Runner
from autodeploy.serve.fields import Json
from autodeploy.serve.local import Reply
from autodeploy.serve.process import handling_signals

_SECONDS_BETWEEN_REFRESHES = 0.25


class Job:
    """Making one checks the output, and changes nothing."""

    def __init__(self, requests: list[Request], bad_lines: list[BadLine], output: OutputFile, results: Results) -> None:
        self.unanswered = output.unanswered(requests, results)
        self._bad_lines = bad_lines
        self._output = output
        self._results = results
        self._progress = Progress(len(requests) + len(bad_lines), len(requests) - len(self.unanswered))
        if self._progress.answered:
            counts = self._progress.answered, self._progress.total
            logger.info("%s has the answers to %d of the %d requests already.", output.name, *counts)

    def begin(self) -> None:
        """Replaces what failed earlier with the errors of the lines that cannot be read."""
        self._output.drop_failures()
        for bad in self._bad_lines:
            self._record(bad.line, self._results.unread(bad))

    def answer(self, app: ASGIApp, width: int, seed: int | None) -> None:
        gc.freeze()  # Or every full collection would scan all that start-up has left.
        try:
            with self._progress.shown():
                self._run(Runner(app, width, seed, self._on_reply))
        except BaseException:
            counts = self._progress.answered, self._progress.total
            logger.warning("Stopped with %d of %d answers in %s. The same command goes on.", *counts, self._output.name)
            raise
        finally:
            gc.unfreeze()
        logger.info("%s", self._progress.line())

    def finish(self) -> None:
        """Raises if any line has failed."""
        self._output.sync()
        try:
            self._output.sort()
        except FileExistsError:
            raise
        except OSError as error:
            logger.warning("%s is complete, but could not be put into the input's order: %s", self._output.name, error)
        if failed := self._progress.failed:
            raise ValueError(
                f"{failed} of {self._progress.total} requests failed; their lines in {self._output.name} have an "
                "'error'. The same command tries only those again"
            )

    def _run(self, runner: Runner) -> None:
        """A signal ends it between two of the loop's callbacks, and so never within the writing of a result."""
        signals: list[int] = []
        is_main = threading.current_thread() is threading.main_thread()
        with handling_signals(lambda number, _: signals.append(number)) if is_main else contextlib.nullcontext():
            asyncio.run(self._watch(runner, signals))
        if signals:
            raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])

    async def _watch(self, runner: Runner, signals: list[int]) -> None:
        running = asyncio.create_task(runner.run(self.unanswered))
        while not (running.done() or signals):
            await asyncio.wait([running], timeout=_SECONDS_BETWEEN_REFRESHES)
            self._progress.refresh()
        running.cancel()
        while unfinished := asyncio.all_tasks() - {asyncio.current_task()}:  # The server sees aborted requests out.
            await asyncio.wait(unfinished)
        if not running.cancelled():
            running.result()

    def _on_reply(self, request: Request, reply: Reply) -> None:
        self._record(request.line, self._results.answered(request, reply))

    def _record(self, line: int, result: Json) -> None:
        self._output.append(line, result)
        self._progress.count(result)
