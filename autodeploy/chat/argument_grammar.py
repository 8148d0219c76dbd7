"""The grammar of a call's arguments. llguidance does JSON by itself; the other styles are built from the schema here.

As in `grammar.schema`, the grammar may allow less than the schema, and never more.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from autodeploy.chat.calls.casting import NUMBER_BOUNDS, type_of
from autodeploy.chat.input_grammar import input_terminal
from autodeploy.chat.lark import ANY_KEY, Lark, quoted, regex_terminal
from autodeploy.chat.messages import Json
from autodeploy.chat.syntax import SAME_KEY, CallSyntax, Style
from autodeploy.chat.tools import CUSTOM_ARGUMENT, InputGrammar
from autodeploy.grammar.schema import ANNOTATIONS, DEFINITIONS, NAME_PATTERNS, WHITE_SPACE, enforceable, referred

_MAX_PROPERTIES = 64  # A rule's parameter has one bit for each.
_MAX_COPIED_CHARACTERS = 2**15
_LOOK_AROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]")
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_FREE_SPACING: Json = {"whitespace_pattern": WHITE_SPACE}
# Free white space around one argument's value could not be told from that of its tags.
_FIXED_SPACING: Json = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PYTHON_SPELLINGS = {"string": r"/'([^'\\\x00-\x1f]|\\['\"\\nrt])*'/", "boolean": '"True" | "False"', "null": '"None"'}
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"([A-Za-z0-9]{1,40}(-[A-Za-z0-9]{1,20})?\.){1,3}[A-Za-z]{2,20}"
_FORMATS = NAME_PATTERNS | {
    "time": f"^{_TIME}$",
    "date-time": f"{NAME_PATTERNS['date'].removesuffix('$')}T{_TIME}$",
    "email": rf"^[A-Za-z0-9_+-]{{1,24}}(\.[A-Za-z0-9_+-]{{1,19}}){{0,2}}@{_HOST}$",
    "hostname": f"^{_HOST}$",
    "uri": r"^[a-z][a-z0-9+.-]*://[A-Za-z0-9.-]*(:[0-9]+)?([/?]([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*)?(#[A-Za-z0-9._~/?:=&-]*)?$",
}
# The keywords that restrict a value, and that only llguidance's JSON enforces, or not even that.
_UNENFORCED = (
    *("allOf", "not", "if", "patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "prefixItems", "contains", "uniqueItems"),
    *("unevaluatedProperties", "unevaluatedItems"),
)
_BOUNDS = NUMBER_BOUNDS | {"pattern", "minLength", "maxLength"}
_UNRESTRICTIVE = *ANNOTATIONS, *DEFINITIONS

_Value = Callable[[Any, str], str]  # The rule of a value, from its schema and its key.


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    is_at_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern.removeprefix("^")[: -1 if is_at_end else None]
    return regex_terminal("(?s:.*)" * (not pattern.startswith("^")) + f"(?:{inner})" + "(?s:.*)" * (not is_at_end))


def _types(schema: Json) -> list[str]:
    types = schema.get("type", _ALL_TYPES)
    return [types] if isinstance(types, str) else types


def _allows(schema: Json, name: str) -> bool:
    return name in _types(schema) or (name == "integer" and "number" in _types(schema))


def _rewritten(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy in which every object, at any depth, has been changed."""
    return json.loads(json.dumps(schema), object_hook=change)


def _without_look_around(schema: Json) -> Json:
    """Without a pattern that no lexer can follow."""
    is_lost = isinstance(schema.get("pattern"), str) and _LOOK_AROUND.search(schema["pattern"])
    return {key: value for key, value in schema.items() if key != "pattern" or not is_lost}


def _rerooted(schema: Json) -> Json:
    """With a reference that still holds when the root is put under `$defs/root`."""
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        return schema | {"$ref": "#/$defs/root" + reference[1:]}
    return schema


class ArgumentGrammar:
    """For one tool. Unless it `is_strict`, a keyword that cannot be enforced is passed over."""

    def __init__(self, lark: Lark, syntax: CallSyntax, parameters: Json, *, is_strict: bool) -> None:
        self._lark = lark
        self._syntax = syntax
        self._is_strict = is_strict
        self._root = enforceable(json.loads(json.dumps(parameters)))
        if not is_strict:
            self._root = _rewritten(self._root, _without_look_around)
        if "properties" in self._root and "patternProperties" not in self._root:
            self._root.setdefault("additionalProperties", False)  # Or a weak model would go on making arguments up.
        self._recursive_rules: dict[str, str] = {}

    def expression(self) -> str:
        syntax = self._syntax
        if syntax.style is Style.JSON:
            return self._json_in_any_order() if self._is_a_plain_list() else self.as_json()
        root = self._resolved(self._root)
        if root.keys() & {"anyOf", "oneOf"}:
            self._pass_over("a union of argument lists")
        if syntax.style is Style.BRACED:
            return self._braced_object(root)
        value = self._tagged if syntax.style is Style.TAGGED else self._python
        return self._members(root, syntax.key_open, self._untyped_key_close, syntax.separator, value)

    @property
    def _untyped_key_close(self) -> str:
        """A tag that names a type is closed by the rule of its value."""
        return "" if self._syntax.typed_key_closes else self._syntax.key_close

    def custom_input(self, grammar: InputGrammar) -> str:
        """The arguments of a tool that takes one text, which a grammar describes."""
        lark, syntax = self._lark, self._syntax
        text = input_terminal(lark, grammar, escapes=syntax.style in (Style.JSON, Style.PYTHON))
        if syntax.style is Style.TAGGED:
            head = lark.literal(syntax.key_open + CUSTOM_ARGUMENT + syntax.key_close)
            return f"{head} {lark.text_until(syntax.value_close.replace(SAME_KEY, CUSTOM_ARGUMENT), text)}"
        if syntax.style is Style.BRACED:
            return f'{lark.literal(f"{{{CUSTOM_ARGUMENT}:{syntax.quote}")} {lark.text_until(syntax.quote, text)} "}}"'
        string = lark.terminal(rf'"\"" {text} "\""')
        if syntax.style is Style.PYTHON:
            return f"{lark.literal(CUSTOM_ARGUMENT + syntax.key_close)} {string}"
        return f'"{{" {self._json_head(CUSTOM_ARGUMENT, True)} {string} "}}"'

    def _is_a_plain_list(self) -> bool:
        """Whether the schema only lists its arguments. Each that has a reference needs a copy of it, so it is small."""
        root = self._root
        properties = root.get("properties", {})
        num_copies = sum('"$ref"' in json.dumps(schema) for schema in properties.values())
        return (
            root.keys() <= {"type", "properties", "required", "additionalProperties", "$schema", *_UNRESTRICTIVE}
            and root.get("additionalProperties") is False
            and set(root.get("required", ())) <= properties.keys()
            and 0 < len(properties) <= _MAX_PROPERTIES
            and num_copies * len(json.dumps(root)) <= _MAX_COPIED_CHARACTERS
        )

    def _json_in_any_order(self) -> str:
        """llguidance's objects keep the schema's order, so a model could not return to an argument that it skipped."""
        return f'"{{" {self._in_any_order(self._root, self._json_head, lambda schema, _: self._json(schema))} "}}"'

    def _json_head(self, key: str, is_first: bool) -> str:
        separator = "" if is_first else '"," " "? '
        return self._lark.terminal(f'{separator}{quoted(quoted(key) + ":")} " "?')

    def as_json(self) -> str:
        return self._json(self._root | {"type": "object"}, is_root=True)

    def _json(self, schema: Any, *, is_root: bool = False) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if not is_root and '"$ref"' in json.dumps(schema):
            schema = _rewritten(schema | {"$defs": {"root": self._root}}, _rerooted)
        spacing = _FREE_SPACING if is_root else _FIXED_SPACING
        return self._lark.json(schema | {"x-guidance": spacing | {"lenient": not self._is_strict}})

    def _pass_over(self, what: str) -> None:
        if self._is_strict:
            raise ValueError(f"{what} cannot be enforced in the form in which this model writes its arguments")

    def _resolved(self, schema: Any) -> Json:
        """The schema behind a reference, or behind an `allOf` of one."""
        for _ in range(_MAX_PROPERTIES):
            if not isinstance(schema, dict):
                return {} if schema else {"enum": []}
            inner = referred(schema, self._root)
            if inner is None and "$ref" in schema:
                raise ValueError(f"the reference {schema['$ref']!r:.80} leads nowhere")
            is_wrapped = inner is None and isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1
            if inner is None and not (is_wrapped and isinstance(inner := schema["allOf"][0], dict)):
                return schema
            beside = {key: value for key, value in schema.items() if key != ("allOf" if is_wrapped else "$ref")}
            schema = self._both(beside, inner)
        raise ValueError("its references go round in a circle")

    def _both(self, outer: Json, inner: Json) -> Json:
        """What fits two schemas."""
        for keyword in outer.keys() & inner.keys() - {"type", "required", *_UNRESTRICTIVE}:
            if outer[keyword] != inner[keyword]:
                self._pass_over(f"{keyword}, given twice for one value,")
        required = list(dict.fromkeys([*outer.get("required", ()), *inner.get("required", ())]))
        outer, inner = (part | {"required": required} for part in (outer, inner))
        narrower = {*_types(outer), *_types(inner)}
        return (
            outer
            | inner
            | {"type": [name for name in sorted(narrower) if _allows(outer, name) and _allows(inner, name)]}
        )

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Json]:
        """Schemas that each have one `const` or one `type`, and that together allow what this one does."""
        schema = self._resolved(schema)
        if depth > 8:
            raise ValueError("its unions are nested too deeply")
        if "allOf" in schema:
            self._pass_over("allOf")
        for keyword in filter(schema.get, ("anyOf", "oneOf")):
            beside = {key: value for key, value in schema.items() if key != keyword}
            members = (self._both(beside, self._resolved(member)) for member in schema[keyword])
            return [alternative for member in members for alternative in self._alternatives(member, depth + 1)]
        if "const" in schema or "enum" in schema:
            for keyword in schema.keys() & _BOUNDS:
                self._pass_over(f"{keyword} beside a list of values")
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return [{"const": value} for value in values if _allows(schema, type_of(value))]
        return [schema | {"type": name} for name in _types(schema)]

    def _check_keywords(self, schema: Json) -> None:
        for keyword in filter(schema.get, _UNENFORCED):
            self._pass_over(keyword)

    def _string(self, schema: Json) -> str | None:
        """A terminal for a string that is written without escapes, or `None` if any will do."""
        self._check_keywords(schema)
        demands = [_whole_match(schema["pattern"])] if "pattern" in schema else []
        if (name := schema.get("format")) in _FORMATS:
            demands.append(_whole_match(_FORMATS[name]))
        elif name:
            self._pass_over(f"the format {name!r:.40}")
        if schema.keys() & {"minLength", "maxLength"}:
            longest = int(schema["maxLength"]) if "maxLength" in schema else ""
            demands.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{longest}}})/")
        return " & ".join(demands) or None

    def _either(self, options: list[str]) -> str:
        if not options:
            raise ValueError("it has an argument that can have no value")
        return self._lark.rule(" | ".join(dict.fromkeys(options)))

    def _python(self, schema: Any, _key: str) -> str:
        """JSON, or Python's own spelling of a value that only its type restricts."""
        schema = {} if schema is True else schema
        is_plain = isinstance(schema, dict) and schema.keys() <= {"type", *ANNOTATIONS}
        spellings = (
            [_PYTHON_SPELLINGS[name] for name in _types(schema) if name in _PYTHON_SPELLINGS] if is_plain else []
        )
        return self._either([self._json(schema), *spellings])

    def _tagged(self, schema: Any, key: str) -> str:
        """A value with its closing tag, after the end of its opening tag if that names the type."""
        lark, syntax = self._lark, self._syntax
        closer = syntax.value_close.replace(SAME_KEY, key)
        options: dict[str, list[str]] = {}  # By the end of the opening tag.
        others: dict[str, list[Json]] = {}
        for alternative in self._alternatives(schema):
            type_name = type_of(alternative["const"]) if "const" in alternative else alternative["type"]
            key_close = syntax.key_close_for(type_name)
            found = options.setdefault(key_close, [])
            if syntax.item_key and type_name in ("array", "object"):
                found.append(f"{self._nested(alternative)} {lark.literal(closer)}")
            elif "const" in alternative:
                text = syntax.value(alternative["const"])
                found.append(lark.text_until(closer, quoted(text)) if text else lark.literal(closer))
            elif type_name == "string":
                found.append(lark.text_until(closer, self._string(alternative)))
            else:
                others.setdefault(key_close, []).append(alternative)
        any_text = lark.text_until(closer)
        for key_close, found in options.items():
            if any_text in found:  # Beside any string, what else is only text needs no rule.
                found[:] = [option for option in found if syntax.item_key or option == any_text]
            elif key_close in others:
                found.append(f"{self._json({'anyOf': others[key_close]})} {lark.literal(closer)}")
        starts = {key_close: lark.literal(key_close) if syntax.typed_key_closes else "" for key_close in options}
        return self._either([f"{starts[key_close]} {self._either(found)}" for key_close, found in options.items()])

    def _nested(self, schema: Json) -> str:
        """A list or an object whose members are tags in their turn."""
        lark, syntax = self._lark, self._syntax
        if "const" in schema:
            return lark.literal(syntax.value(schema["const"]))

        def item(item_schema: Any) -> str:
            head = lark.literal(syntax.key_open + syntax.item_key + syntax.key_close)
            return lark.rule(f"{head} {self._tagged(item_schema, syntax.item_key)}")

        def members() -> str:
            if schema["type"] == "array":
                return self._items(schema, syntax.separator, item)
            return self._members(schema, syntax.key_open, syntax.key_close, syntax.separator, self._tagged)

        return self._recursive(schema, members)

    def _recursive(self, schema: Any, body: Callable[[], str]) -> str:
        """A rule is named before it is written, since a schema may refer to itself."""
        key = json.dumps(schema)
        if key not in self._recursive_rules:
            name = self._recursive_rules[key] = self._lark.new_name()
            self._lark.define(name, body())
        return self._recursive_rules[key]

    def _braced(self, schema: Any) -> str:
        return self._recursive(
            schema, lambda: self._either(list(map(self._braced_alternative, self._alternatives(schema))))
        )

    def _braced_alternative(self, schema: Json) -> str:
        lark, quote = self._lark, self._syntax.quote
        if "const" in schema:
            return lark.literal(self._syntax.braced(schema["const"]))
        if schema["type"] == "string":
            return f"{lark.literal(quote)} {lark.text_until(quote, self._string(schema))}"
        if schema["type"] == "object":
            return self._braced_object(schema)
        if schema["type"] == "null":
            return '("null" | "None")'
        if schema["type"] != "array":
            return self._json(schema)
        return f'"[" {self._items(schema, ",", self._braced)} "]"'

    def _items(self, schema: Json, separator: str, value: Callable[[Any], str]) -> str:
        self._check_keywords(schema)
        fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '""'
        item = value(schema.get("items", True))
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = f"{item} ({self._lark.literal(separator)} {item}){count}"
        return items if fewest else f"({items})?"

    def _braced_object(self, schema: Json) -> str:
        return f'"{{" {self._members(schema, "", ":", ",", lambda schema, _: self._braced(schema))} "}}"'

    def _members(self, schema: Json, key_open: str, key_close: str, separator: str, value: _Value) -> str:
        """An object's properties in any order, each at most once. Others are allowed only if it lists none."""
        lark = self._lark
        self._check_keywords(schema)
        if not (schema.get("properties") or schema.get("required")):
            if (other := schema.get("additionalProperties", True)) is False:
                return '""'
            key = lark.terminal(ANY_KEY)
            member = lark.rule(f"{lark.literal(key_open)} {key} {lark.literal(key_close)} {value(other, SAME_KEY)}")
            return f"({member} ({lark.literal(separator)} {member})*)?"

        def head(key: str, is_first: bool) -> str:
            return lark.literal(("" if is_first else separator) + key_open + key + key_close)

        return self._in_any_order(schema, head, value)

    def _in_any_order(self, schema: Json, head: Callable[[str, bool], str], value: _Value) -> str:
        """The rule's parameter has a bit for each property that has been written. The required ones have the lowest."""
        lark = self._lark
        required = schema.get("required", [])
        properties = dict.fromkeys(required, True) | schema.get("properties", {})
        if len(properties) > _MAX_PROPERTIES:
            raise ValueError(f"an object has more than the limit of {_MAX_PROPERTIES} properties")
        name = lark.new_name()
        branches = ['""' + (f" %if is_ones([0:{len(set(required))}])" if required else "")]
        for bit, (key, property_schema) in enumerate(properties.items()):
            rest = f"{lark.rule(value(property_schema, key))} {name}::set_bit({bit})"
            first, later = head(key, True), head(key, False)
            if first == later:
                branches.append(f"{first} {rest} %if bit_clear({bit})")
            else:
                branches.append(f"{first} {rest} %if is_zeros(_)")
                branches.append(f"{later} {rest} %if and(bit_clear({bit}), not(is_zeros(_)))")
        lark.define(f"{name}::_", "\n  | ".join(branches))
        return f"{name}::0x0"
