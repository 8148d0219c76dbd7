"""Reads a request's JSON into a schema, and decides what becomes of the fields that the schema lacks.

One that cannot change the answer is accepted. One that would is refused by name, as is what looks like a misspelling.
Any other is logged once, since clients add fields all the time.
"""

import difflib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from autodeploy.base.json_structures import broken_limit
from autodeploy.base.log import logger
from autodeploy.serve.errors import ApiError

Json = dict[str, Any]
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # One fault is enough. Listing a million would take long.

MAX_FIELDS = 256
_MAX_LOGGED = 1024
_LIKENESS_OF_A_MISSPELLING = 0.9
_logged: set[str] = set()


def log_ignored(what: str, name: str) -> None:
    described = f"{what} {name[:80]!a}"
    if described not in _logged and len(_logged) < _MAX_LOGGED:
        _logged.add(described)
        logger.warning("A request has the %s, which is ignored. This is logged once.", described)


def unsupported(name: str, advice: str = "") -> ApiError:
    message = f"The field {name!r:.80} is not supported. {advice}".rstrip()
    return ApiError(400, message, param=name[:80], code="unsupported_parameter")


def json_fields(data: bytes, *, counts_items: bool = True) -> Json:
    if limit := broken_limit([data], counts_items=counts_items):
        raise ApiError(400, f"The body has more than the limit of {limit}")
    try:
        given = pydantic_core.from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object")
    return given


def _refusal(error: ValidationError) -> ApiError:
    faults = error.errors(include_input=False, include_url=False)
    field = str(faults[0]["loc"][0])
    field_faults = [fault for fault in faults[:4] if fault["loc"][0] == field]
    place = field if len(field_faults) > 1 else ".".join(str(part)[:80] for part in field_faults[0]["loc"])
    reasons = dict.fromkeys(
        f"{fault['loc'][-1]} is required" if fault["type"] == "missing" and len(field_faults) > 1 else fault["msg"]
        for fault in field_faults
    )
    return ApiError(400, f"{place}: {', or '.join(reasons)}", param=field)


class Fields(BaseModel):
    """An object in a request. A null is the same as no field."""

    model_config = ConfigDict(strict=True)

    HARMLESS: ClassVar[Collection[str]] = ()
    # The fields that would change the answer, each with the values for which it would not.
    UNSUPPORTED: ClassVar[Mapping[str, Collection[Any]]] = {}
    ADVICE: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ApiError(400, f"An object in the body has more than {MAX_FIELDS} fields")
        known = {}
        for name, value in given.items():
            if value is None or (name in cls.HARMLESS and name not in cls.model_fields):
                continue
            if name in cls.model_fields or (name == "schema" and "definition" in cls.model_fields):
                known[name] = value
            elif name in cls.UNSUPPORTED:
                if value not in cls.UNSUPPORTED[name]:
                    raise unsupported(name, cls.ADVICE.get(name, ""))
            else:
                cls._on_unknown(name)
        return known

    @classmethod
    def _on_unknown(cls, name: str) -> None:
        log_ignored("unknown field", name)


class RequestFields(Fields):
    """A whole body."""

    HOLDS_TOKEN_IDS: ClassVar[bool] = False  # Then its lists may be long, and have limits of their own.

    @classmethod
    def _on_unknown(cls, name: str) -> None:
        for nearest in difflib.get_close_matches(name[:80], cls.model_fields, 1, _LIKENESS_OF_A_MISSPELLING):
            raise unsupported(name, f"Did you mean {nearest!r}?")
        super()._on_unknown(name)

    @classmethod
    def checked(cls, given: Json) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error) from None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        return cls.checked(json_fields(data, counts_items=not cls.HOLDS_TOKEN_IDS))
