"""Shows how far a batch is: in a bar on a terminal, and elsewhere in occasional lines."""

import contextlib
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from autodeploy.base.log import logger
from autodeploy.serve.batch.results import output_tokens
from autodeploy.serve.fields import Json

_SECONDS_BETWEEN_LINES = 10
_MOST_FAILURES_SHOWN = 5
_LAYOUT = "{n_fmt}/{total_fmt} requests [{elapsed}<{remaining}{postfix}]"


class Progress:
    """Of `total` lines, `answered` were answered by earlier runs."""

    def __init__(self, total: int, answered: int) -> None:
        self.total = total
        self.answered = answered
        self.failed = 0
        self._earlier = answered
        self._tokens = 0
        self._started_at = self._logged_at = time.monotonic()
        self._bar: tqdm | None = None

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        self._started_at = self._logged_at = time.monotonic()
        with contextlib.ExitStack() as stack:
            if sys.stderr.isatty():
                layout = "{percentage:3.0f}%|{bar}| " + _LAYOUT
                bar = tqdm(total=self.total, initial=self.answered, bar_format=layout, smoothing=0, leave=False)
                self._bar = stack.enter_context(bar)
                stack.enter_context(logging_redirect_tqdm([logger]))
            yield

    def count(self, result: Json) -> None:
        if error := result["error"]:
            self.failed += 1
            if self.failed <= _MOST_FAILURES_SHOWN:
                logger.warning("Line %d failed: %.300a", error["line"], error["message"])
        else:
            self.answered += 1
            self._tokens += output_tokens(result)

    def refresh(self) -> None:
        if self._bar is not None:
            self._bar.n = self.answered + self.failed
            self._bar.set_postfix_str(self._notes())
        elif time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LINES:
            self._logged_at = time.monotonic()
            logger.info("%s", self.line())

    def line(self) -> str:
        done, seconds = self.answered + self.failed, time.monotonic() - self._started_at
        return tqdm.format_meter(
            done, self.total, seconds, bar_format=_LAYOUT, postfix=self._notes(), initial=self._earlier
        )

    def _notes(self) -> str:
        rate = self._tokens / (time.monotonic() - self._started_at)
        return f"{rate:.0f} tok/s, {self.failed} failed"
