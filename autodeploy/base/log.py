"""The "autodeploy" logger, which at INFO says what a start or a command does, and filters for what is logged."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

logger = logging.getLogger("autodeploy")


@contextlib.contextmanager
def progress_on_stderr() -> Iterator[None]:
    """The command's log, which takes in warnings too."""
    handler = logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("warning: %s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def track(items: Sequence[T], description: str) -> Iterable[T]:
    """Draws a bar on a terminal."""
    return tqdm(items, description, leave=False, disable=None if logger.isEnabledFor(logging.INFO) else True)


@contextlib.contextmanager
def filtered(source: logging.Logger, is_shown: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    source.addFilter(is_shown)
    try:
        yield
    finally:
        source.removeFilter(is_shown)


@contextlib.contextmanager
def warning_once() -> Iterator[None]:
    """Drops a warning that has been logged already, for commands that open one model several times."""
    said: set[str] = set()

    def is_shown(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in said
        said.add(message)
        return is_new or record.levelno < logging.WARNING

    with filtered(logger, is_shown):
        yield
