"""Gives an argument that was written as bare text the type that its schema declares.

transformers' parser can cast too, but it follows no reference, and reads "007" as 7 where a string is allowed.
"""

import ast
import contextlib
import json
from typing import Any

from autodeploy.chat.messages import Json
from autodeploy.grammar.schema import referred

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_UNIONS = "anyOf", "oneOf", "allOf"
_TYPING_KEYWORDS = {"type", "enum", "const", "nullable"}
NUMBER_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_MAX_BRANCHES = 256


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "string")


def _branches(schemas: list[Any], root: Json) -> list[Json]:
    """These schemas, and all that their references and unions lead to."""
    found: list[Json] = []
    pending = list(schemas)
    while pending and len(found) < _MAX_BRANCHES:
        if isinstance(branch := pending.pop(), dict) and not any(branch is seen for seen in found):
            found.append(branch)
            pending.append(referred(branch, root))
            pending += (member for union in _UNIONS if isinstance(branch.get(union), list) for member in branch[union])
    return found


def _listed(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _type_names(schema: Json) -> list[Any]:
    if (values := _listed(schema)) is not None:
        return list(map(type_of, values))
    return schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]


def _fits(value: Any, schema: Json) -> bool:
    if value is None and schema.get("nullable"):
        return True
    if (values := _listed(schema)) is not None:
        return any(value == allowed and isinstance(value, bool) == isinstance(allowed, bool) for allowed in values)
    return type_of(value) in _type_names(schema) or (type(value) is int and "number" in _type_names(schema))


def _value(text: str) -> Any:
    """Read as JSON, or as the Python that some templates print. It stays text if it is neither."""
    with contextlib.suppress(ValueError, RecursionError):
        value = _PYTHON_CONSTANTS[text.strip()] if text.strip() in _PYTHON_CONSTANTS else json.loads(text)
        return text if isinstance(value, str) else value
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.lstrip().startswith(("[", "{")) and "\\" not in text:  # A bad escape would print a warning.
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text


class Expected:
    """What a tool's schema says of one value. A schema may hold anything, so nothing in it is taken for granted."""

    def __init__(self, root: Json, schemas: list[Any] | None = None) -> None:
        self._root = root
        self._branches = _branches([root] if schemas is None else schemas, root)
        self._typed = [branch for branch in self._branches if branch.keys() & _TYPING_KEYWORDS]

    @property
    def keys(self) -> set[str]:
        """The properties that it names."""
        listings = (branch.get(keyword) for branch in self._branches for keyword in ("properties", "required"))
        return {key for keys in listings if isinstance(keys, dict | list) for key in keys if isinstance(key, str)}

    def of_property(self, name: str) -> "Expected":
        listings = (branch.get("properties") for branch in self._branches)
        named = [listing[name] for listing in listings if isinstance(listing, dict) and name in listing]
        return Expected(self._root, named or [branch.get("additionalProperties") for branch in self._branches])

    def of_item(self) -> "Expected":
        return Expected(self._root, [branch.get("items") for branch in self._branches])

    def allows(self, type_name: str) -> bool:
        return not self._typed or any(type_name in _type_names(schema) for schema in self._typed)

    def cast(self, text: str) -> Any:
        """Where a string is allowed too, a number or a boolean is taken only if it surely fits and prints the same."""
        schemas = self._typed
        strings = [schema for schema in schemas if _fits(text, schema)]
        if any(_listed(schema) for schema in strings):
            return text
        value = _value(text)
        is_integer = [schema.get("type") for schema in schemas] == ["integer"]
        if isinstance(value, float) and value.is_integer() and is_integer:
            return int(value)
        fitting = [schema for schema in schemas if _fits(value, schema)]
        if isinstance(value, str) or (schemas and not fitting):
            return text
        if not isinstance(value, int | float) or (schemas and not strings):
            return value
        is_unbounded = not schemas or any(not schema.keys() & NUMBER_BOUNDS for schema in fitting)
        is_any_string = any(not schema.keys() & {"pattern", "format", "minLength", "maxLength"} for schema in strings)
        return value if json.dumps(value) == text.lower() and (is_unbounded or not is_any_string) else text
