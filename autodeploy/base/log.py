"""Start-up progress, shown when the "autodeploy" logger is at INFO."""

import logging
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

logger = logging.getLogger("autodeploy")


def track(items: Sequence[T], description: str) -> Iterable[T]:
    """Draws a bar on a terminal."""
    return tqdm(items, description, leave=False, disable=None if logger.isEnabledFor(logging.INFO) else True)
