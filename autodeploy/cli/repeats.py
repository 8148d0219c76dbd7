"""For commands that open one model several times."""

import contextlib
import logging
from collections.abc import Iterator

from autodeploy.base.log import logger


@contextlib.contextmanager
def warning_once() -> Iterator[None]:
    """Drops a warning that has been logged already."""
    said: set[str] = set()

    def is_shown(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in said
        said.add(message)
        return is_new or record.levelno < logging.WARNING

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)
