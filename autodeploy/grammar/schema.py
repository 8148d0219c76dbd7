"""Limits a JSON schema's depth, and restates what pydantic and zod emit in the keywords that llguidance enforces.

A restated schema never allows a value that the original forbids. What cannot be restated is left for llguidance to
refuse by name.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

MAX_DEPTH = 256
# Unbounded white space lets a weak model fill its whole answer with it.
WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,20}"

Schema = dict[str, Any]

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_HOLD_NAMED_SCHEMAS = "properties", "patternProperties", "dependentSchemas"
DEFINITIONS = "$defs", "definitions"
ANNOTATIONS = {"title", "description", "default", "examples"}

_NATIVE_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_ANY_STRING_FORMATS = {"path", "file-path", "directory-path", "binary", "password"}
_NARROWER_FORMATS = {"multi-host-uri": "uri", "uri-reference": "uri", "iri": "uri", "url": "uri", "idn-email": "email"}
_HEX = "[0-9a-f]"
_FORMAT_PATTERNS = {
    **{f"uuid{v}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$" for v in range(1, 9)},
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}[A-Za-z0-9_=-]=)?$",
    "fraction": "^-?[0-9]+(/[1-9][0-9]*)?$",
}
# llguidance has no formats for the names of properties.
NAME_PATTERNS = _FORMAT_PATTERNS | {
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "date": "^[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)$",
}
# The look-aheads that start the patterns for zod's email and hostname and pydantic's Decimal, and what each demands.
_LOOK_AHEADS = {
    r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.?)*$",
    r"^(?=.{1,253}\.?$)": r"^.{1,253}$",
    r"^(?!^[-+.]*$)": r"[^-+.]",
}
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)"  # The start of a pattern that allows more than the format does.


def _subschemas(schema: Schema, *also_under: str) -> Iterator[Schema]:
    for keyword, value in schema.items():
        children = []
        if keyword in _HOLD_SCHEMAS:
            children = value if isinstance(value, list) else [value]
        elif keyword in (*_HOLD_NAMED_SCHEMAS, *also_under) and isinstance(value, dict):
            children = list(value.values())
        yield from (child for child in children if isinstance(child, dict))


def referred(schema: Schema, root: Schema) -> Schema | None:
    """What the schema's `$ref` points to in this document."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for part in unquote(reference).split("/")[1:]:
        by_name = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
        target = by_name.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(by_name, dict) else None
    return target if isinstance(target, dict) else None


def _check_depth(root: Schema) -> None:
    """A reference counts as a level. One that leads back into a schema that it is part of adds no more."""
    heights: dict[int, int] = {}

    def height(schema: Schema, depth: int) -> int:
        if id(schema) not in heights and depth <= MAX_DEPTH:
            heights[id(schema)] = tallest = 0
            for child in filter(None, (*_subschemas(schema), referred(schema, root))):
                tallest = max(tallest, 1 + height(child, depth + 1))
            heights[id(schema)] = tallest
        if depth + heights.get(id(schema), 0) > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels, counting through $ref")
        return heights[id(schema)]

    height(root, 1)


def _also(schema: Schema, demand: Schema) -> None:
    if not isinstance(schema.setdefault("allOf", []), list):
        raise ValueError("allOf must be a list")
    schema["allOf"].append(demand)


def _restate_format(schema: Schema) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or name in _NATIVE_FORMATS:
        return
    # zod gives each format of its own with a pattern that says the same.
    if name in _ANY_STRING_FORMATS or "pattern" in schema:
        del schema["format"]
    elif name in _NARROWER_FORMATS:
        schema["format"] = _NARROWER_FORMATS[name]
    elif name in _FORMAT_PATTERNS:
        schema["pattern"] = _FORMAT_PATTERNS[schema.pop("format")]
    elif name == "ipvanyaddress":
        del schema["format"]
        _also(schema, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})


def _restate_pattern(schema: Schema) -> None:
    if not isinstance(pattern := schema.get("pattern"), str):
        return
    if pattern.startswith(_ZOD_DURATION) and schema.get("format") == "duration":
        del schema["pattern"]
    for start, demand in _LOOK_AHEADS.items():
        if pattern.startswith(start):
            schema["pattern"] = "^" + pattern.removeprefix(start)
            _also(schema, {"pattern": demand})


def _allowed_names(names: Schema) -> Schema | None:
    """The keywords that allow only the property names that fit a schema for them, if there are such."""
    rules = {keyword: value for keyword, value in names.items() if keyword not in ANNOTATIONS}
    if rules.pop("type", "string") != "string":
        return None
    if not rules:
        return {}
    listed = [rules["const"]] if rules.keys() == {"const"} else rules.get("enum")
    if len(rules) == 1 and isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        return {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
    pattern = None
    if rules.keys() <= {"pattern", "format"}:
        pattern = rules.get("pattern") or NAME_PATTERNS.get(str(rules.get("format")))
    elif rules.keys() <= {"minLength", "maxLength"} and all(type(length) is int for length in rules.values()):
        pattern = rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return {"patternProperties": {pattern: True}, "additionalProperties": False} if isinstance(pattern, str) else None


def _restate_property_names(schema: Schema, root: Schema) -> None:
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() - ANNOTATIONS == {"$ref"}:
        names = referred(names, root)
    if isinstance(names, dict) and (allowed := _allowed_names(names)) is not None:
        del schema["propertyNames"]
        if allowed:
            _also(schema, allowed)


def _restate_unions(schema: Schema) -> None:
    """A tag that has a default is not required, so without it a value could fit two of a union's members."""
    discriminator = schema.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    required = schema.get("required", [])
    if isinstance(tag, str) and "oneOf" in schema and isinstance(required, list) and tag not in required:
        schema["required"] = [*required, tag]
    if isinstance(members := schema.get("anyOf"), list):
        schema["anyOf"] = [False if member == {"not": {}} else member for member in members]  # zod's undefined.


def enforceable(root: Any, *, closes_objects: bool = False) -> Any:
    """Rewrites a parsed schema in place, and returns it. With `closes_objects`, no unlisted property is allowed."""
    if not isinstance(root, dict):
        return root
    _check_depth(root)
    pending = [root]
    while pending:
        schema = pending.pop()
        if closes_objects and schema.keys() & {"properties", "patternProperties"}:
            schema.setdefault("additionalProperties", False)
        _restate_property_names(schema, root)
        _restate_unions(schema)
        _restate_format(schema)
        _restate_pattern(schema)
        pending += _subschemas(schema, *DEFINITIONS)
    return root
