"""Reads the text of one call, or of a list of them, and takes only what is whole and well formed."""

import json
from collections.abc import Sequence
from typing import Any

import regex

from autodeploy.chat.casting import cast
from autodeploy.chat.response_template import ResponseTemplate
from autodeploy.chat.syntax import CallSyntax, Style
from autodeploy.chat.tools import Tool
from autodeploy.core.outputs import ToolCall

SPELLED = "\ufdd0"
"""A noncharacter, put inside a control token's text that ordinary tokens have spelled, so that no marker matches it."""

_BARE_KEY = regex.compile(r"(?<=[{,])\s*([^{}\[\],:\"]+?)\s*:")
_OWN_CASTING = {"value_parser_by"}
_SELF_DELIMITING = "json", "python-call-list"


def _braced_as_json(body: str, quote: str) -> str:
    """transformers' own dialect has no keys with a hyphen, nor the `None` that such templates print for null."""

    def bare(text: str) -> str:
        text = _BARE_KEY.sub(lambda key: json.dumps(key[1]) + ":", text)
        return regex.sub(r"(?<=[:,\[])\s*None\b", "null", text)

    pieces = body.split(quote)
    if len(pieces) % 2 == 0:
        raise ValueError("a string is not closed")
    return "".join(json.dumps(piece, ensure_ascii=False) if at % 2 else bare(piece) for at, piece in enumerate(pieces))


class CallReader:
    def __init__(self, template: ResponseTemplate, tools: Sequence[Tool]) -> None:
        assert template.calls
        self._field = template.calls
        self._spec = template.for_one_call()
        self._syntax = template.derived_from
        self._tools = {tool.name: tool.parameters for tool in tools}

    @property
    def has_json_strings(self) -> bool:
        is_braced = self._syntax is not None and self._syntax.style is Style.BRACED
        return self._field.get("content") == "json" and not is_braced and not self._field.get("content_args")

    def read(self, opener: str, body: str, closer: str, *, is_cut: bool) -> list[ToolCall] | None:
        """`None` if it is no good call. `is_cut` says that the answer stopped here, and not by the model's choice."""
        if is_cut and not closer:
            return None
        if not closer and self._field.keys() & {"close", "close_pattern"} and not self._ends_itself:
            return None
        try:
            return [self._call(function) for function in self._functions(opener, body, closer)] or None
        except (ValueError, KeyError, OverflowError, RecursionError):
            return None

    @property
    def _ends_itself(self) -> bool:
        return self._field.get("content") in _SELF_DELIMITING

    def _functions(self, opener: str, body: str, closer: str) -> list[Any]:
        from transformers.utils.chat_parsing import parse_response

        syntax = self._syntax
        if syntax and syntax.style is Style.BRACED:
            body = _braced_as_json(body, syntax.quote)
        if syntax and syntax.style is Style.TAGGED:  # The parser would skip an argument that is not closed.
            self._check_tags(body, syntax)
        [value] = parse_response(opener + body + closer, self._spec, prefix="")["tool_calls"]
        return value if isinstance(value, list) else [value]

    def _check_tags(self, body: str, syntax: CallSyntax) -> None:
        """A missing closing tag leaves text outside the arguments, or makes a value swallow what follows."""
        pattern = self._field["content_args"]["tag_pattern"]
        matches = list(regex.finditer(pattern, body, flags=regex.DOTALL))
        keys = [match["key"] for match in matches]
        if regex.sub(pattern, "", body, flags=regex.DOTALL).replace(syntax.separator.strip(), "").strip():
            raise ValueError("there is text outside the arguments")
        declared = {key for parameters in self._tools.values() for key in parameters.get("properties", ())}
        starts = [f"{syntax.key_open}{key}{syntax.key_close.rstrip()}" for key in declared]
        for value in (match["value"] for match in matches):
            if any(start in value for start in starts) or regex.search(self._field["open_pattern"], value):
                raise ValueError("an argument holds the start of another, or of a call")
        if len(set(keys)) < len(keys):
            raise ValueError("an argument is given twice")

    def _call(self, value: Any) -> ToolCall:
        function = value.get("function", value) if isinstance(value, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("it has no name")
        if function["name"] not in self._tools:
            raise ValueError("it calls a tool that was not offered")
        has_only_a_name = function.keys() <= {"name", "type", "id"}
        arguments = {} if has_only_a_name else function.get("arguments", function.get("parameters"))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        if not self._ends_itself and not self._field.get("content_args", {}).keys() & _OWN_CASTING:
            parameters = self._tools[function["name"]]
            arguments = {
                key: cast(key, argument, parameters) if isinstance(argument, str) else argument
                for key, argument in arguments.items()
            }
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # JSON can spell half a surrogate pair, which no prompt could hold.
        return ToolCall(function["name"], text.replace(SPELLED, ""))
