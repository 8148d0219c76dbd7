"""Remembers checked grammars, apart for each of a server's clients.

A check takes long enough to be timed, so a shared cache would confirm a guess at another client's schema.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import TypeVar

from autodeploy.base.scoped import holding

T = TypeVar("T")

_MAX_ENTRIES = 64
_salt: ContextVar[str | None] = ContextVar("grammar_salt", default=None)


def grammars_salted(salt: str) -> contextlib.AbstractContextManager[None]:
    """Within it, this thread finds only the grammars that were checked under the same salt."""
    return holding(_salt, salt)


def remembered(check: Callable[..., T]) -> Callable[..., T]:
    @functools.lru_cache(_MAX_ENTRIES)
    def under_salt(_: str | None, *arguments: Hashable) -> T:
        return check(*arguments)

    @functools.wraps(check)
    def under_present_salt(*arguments: Hashable) -> T:
        return under_salt(_salt.get(), *arguments)

    return under_present_salt
