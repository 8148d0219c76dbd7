"""Argument checks whose errors name the argument.

Neither of pydantic's modes fits: the strict one refuses NumPy's integers, and the lax one takes "8" for 8.
"""

import dataclasses
import difflib
import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, Self

_SHORTEST_ABBREVIATION = 3
_LONGEST_NAME = 100


def _is_like(word: str, meant: str) -> bool:
    is_shortened = len(word) >= _SHORTEST_ABBREVIATION and meant.startswith(word)
    return is_shortened or sorted(word) == sorted(meant) or difflib.SequenceMatcher(None, word, meant).ratio() >= 0.75


def _could_mean(name: str, known: str) -> bool:
    words, meant = name.lower().replace("-", "_").split("_"), known.lower().split("_")
    if "".join(words) == "".join(meant) or words == meant[1:]:
        return True
    return len(words) == len(meant) and all(map(_is_like, words, meant))


def meant_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that this is a slip for. One that differs by a whole word would have another meaning."""
    if len(name) > _LONGEST_NAME:
        return None
    candidates = [candidate for candidate in known if _could_mean(name, candidate)]
    return next(iter(difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0)), None)


def check_names(given: Iterable[Any], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            meant = meant_name(str(name), known)
            hint = f"Did you mean {meant!r}?" if meant else f"It takes: {', '.join(sorted(known))}."
            raise ValueError(f"{owner} has no argument {name!r}. {hint}")


@functools.cache
def _keywords_of(initialiser: Callable[..., None]) -> frozenset[str]:
    return frozenset(list(inspect.signature(initialiser).parameters)[1:])


class KnownKeywords:
    """Makes a dataclass answer an unknown keyword with a `ValueError` that says what was probably meant."""

    _ADVICE: ClassVar[Mapping[str, str]] = {}  # What to use in the place of other engines' names.

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        cls._check_keywords(keywords)
        return super().__new__(cls)

    @classmethod
    def _check_keywords(cls, names: Collection[str]) -> None:
        for name in cls._ADVICE.keys() & names:
            raise ValueError(f"{cls.__name__} has no argument {name!r}. Use {cls._ADVICE[name]}.")
        check_names(names, _keywords_of(cls.__init__), cls.__name__)

    def _default_unset_fields(self: Any) -> None:
        """Gives each field that is `None` its default, even if the dataclass is frozen."""
        for field in dataclasses.fields(self):
            if getattr(self, field.name) is None:
                object.__setattr__(self, field.name, field.default)


class KnownAttributes(KnownKeywords):
    """For a dataclass that is not frozen: it answers an assignment to an unknown field likewise."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:  # type: ignore[attr-defined]
            self._check_keywords([name])
        super().__setattr__(name, value)


def without_none(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    """Refuses all but an integer in range, or `None`, which means unset."""
    if value is not None and not (is_integer(value) and value >= low and (high is None or value <= high)):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer, {bounds}; got {value!r}")


def plain_number(number: Any) -> float:
    """A Python int or float. An integer stays one, since it may be too large to become a float."""
    return int(number) if is_integer(number) else float(number)


def is_within(value: Any, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and low <= plain_number(value) <= high


def check_number(name: str, value: Any, low: float, high: float) -> None:
    if value is not None and not is_within(value, low, high):
        raise ValueError(f"{name} must be a number from {low} to {high}; got {value!r}")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in (options := list(choices)):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")


def check_flags(owner: Any, *names: str) -> None:
    for name in names:
        check_choice(name, getattr(owner, name), (True, False, None))


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at character {error.start}") from error
