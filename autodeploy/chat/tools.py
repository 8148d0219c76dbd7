"""The tools that a request offers, and what it asks the model to do with them."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pydantic_core

from autodeploy.base.errors import summary
from autodeploy.base.validation import check_choice
from autodeploy.chat.messages import Json
from autodeploy.chat.syntax import MAX_NAME_LENGTH, NAME

MAX_TOOLS = 512
CUSTOM_ARGUMENT = "input"
"""The one argument of a tool that takes plain text."""
_OWN_KEYS = "defer_loading", "input_grammar"  # No template is shown these.
_MAX_GRAMMAR_CHARACTERS = 2**15
_NO_PARAMETERS = {"type": "object", "properties": {}}


class InputGrammar(NamedTuple):
    """What a tool's `CUSTOM_ARGUMENT` must match."""

    syntax: str
    definition: str

    @classmethod
    def checked(cls, given: Any, name: str) -> "InputGrammar":
        if not (isinstance(given, Mapping) and isinstance(given.get("definition"), str) and given["definition"]):
            raise ValueError(f"tools: the grammar of {name!r} must have a syntax, and a definition that is not empty")
        check_choice(f"tools: the syntax of the grammar of {name!r}", given.get("syntax"), ("lark", "regex"))
        if (size := len(given["definition"])) > _MAX_GRAMMAR_CHARACTERS:
            raise ValueError(
                f"tools: the grammar of {name!r} has {size:,} characters, and the limit is {_MAX_GRAMMAR_CHARACTERS:,}"
            )
        return cls(given["syntax"], given["definition"])


def input_so_far(arguments: str) -> str | None:
    """The `CUSTOM_ARGUMENT` in a call's JSON, which may be unfinished."""
    with contextlib.suppress(ValueError):
        text = pydantic_core.from_json(arguments, allow_partial="trailing-strings").get(CUSTOM_ARGUMENT)
        return text if isinstance(text, str) else None
    return None


@dataclass(frozen=True)
class Tool:
    given: Json  # As the template is shown it.
    name: str
    parameters: Json
    is_strict: bool
    is_deferred: bool = False  # The message that loads it describes it, and the list of tools does not.
    input_grammar: InputGrammar | None = None

    @classmethod
    def checked(cls, given: Any) -> "Tool":
        """A tool is OpenAI's object, its `function` alone, or a Python function with type hints and a docstring."""
        if callable(given):
            given = _described(given)
        function = given.get("function", given) if isinstance(given, Mapping) else None
        if not isinstance(function, Mapping):
            raise ValueError(
                f"tools must hold functions, as {{'type': 'function', 'function': ...}}; got {given!r:.200}"
            )
        name = function.get("name")
        if not (isinstance(name, str) and len(name) <= MAX_NAME_LENGTH and re.fullmatch(NAME, name)):
            raise ValueError(f"tools must have names, without brackets or quotes; got {name!r:.80}")
        parameters = function.get("parameters") or _NO_PARAMETERS
        if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties", {}), Mapping):
            raise ValueError(f"tools: the parameters of {name!r} must be the JSON schema of an object")
        check_choice(f"tools: strict, of {name!r},", function.get("strict"), (True, False, None))
        check_choice(f"tools: defer_loading, of {name!r},", given.get("defer_loading"), (True, False, None))
        grammar = None if given.get("input_grammar") is None else InputGrammar.checked(given["input_grammar"], name)
        if grammar and list(parameters.get("properties", ())) != [CUSTOM_ARGUMENT]:
            raise ValueError(f"tools: {name!r} has an input_grammar, so its one parameter must be {CUSTOM_ARGUMENT!r}")
        shown = {key: value for key, value in given.items() if key not in _OWN_KEYS}
        is_strict = bool(function.get("strict") or grammar)
        return cls(shown, name, dict(parameters), is_strict, bool(given.get("defer_loading")), grammar)

    @property
    def complete(self) -> Json:
        """In OpenAI's form, with a description and parameters."""
        function = self.given.get("function", self.given)
        description = function.get("description") or ""
        definition = {"name": self.name, "description": description, "parameters": self.parameters}
        return {"type": "function", "function": definition}


def _described(function: Any) -> Json:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise ValueError(f"tools: {function!r:.80} cannot be described: {summary(error)}") from error


def _is_built_in(tool: Any) -> bool:
    return isinstance(tool, Mapping) and tool.get("type", "function") != "function"


def _named(choice: Any) -> Any:
    """The name in `{"type": "function", "function": {"name": ...}}`, or in its flat form."""
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    return function.get("name") if isinstance(function, Mapping) else None


def _chosen(choice: Any, names: list[str]) -> tuple[str, list[Any]]:
    """The mode, and the names that may be called."""
    if choice in (None, "auto", "none", "required"):
        return choice or "auto", names
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    if kind == "function":
        return "named", [_named(choice)]
    allowed = choice.get("allowed_tools", choice) if kind == "allowed_tools" else None
    if isinstance(allowed, Mapping) and allowed.get("mode") in ("auto", "required"):
        listed = allowed.get("tools")
        return allowed["mode"], list(map(_named, listed)) if isinstance(listed, list) else [None]
    raise ValueError(
        f"tool_choice must be 'auto', 'none', 'required', a function or allowed_tools; got {choice!r:.200}"
    )


@dataclass(frozen=True)
class Tools:
    """The model is shown all that are `offered`, so that the prompt does not depend on `tool_choice`."""

    offered: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()
    is_forced: bool = False
    is_parallel: bool = True
    built_in: tuple[Json, ...] = ()  # Such as {"type": "code_interpreter"}. They are the template's alone to read.

    @classmethod
    def checked(cls, given: Any, choice: Any, is_parallel: Any) -> "Tools":
        if not isinstance(given, list | tuple | None) or len(given or ()) > MAX_TOOLS:
            raise ValueError(f"tools must be a list of up to {MAX_TOOLS}; got {given!r:.80}")
        check_choice("parallel_tool_calls", is_parallel, (True, False, None))
        built_in = tuple(dict(tool) for tool in given or () if _is_built_in(tool))
        offered = tuple(Tool.checked(tool) for tool in given or () if not _is_built_in(tool))
        names = [tool.name for tool in offered]
        for name in (name for index, name in enumerate(names) if name in names[:index]):
            raise ValueError(f"tools has two that are named {name!r}")
        mode, chosen = _chosen(choice, names)
        for name in (name for name in chosen if name not in names):
            raise ValueError(f"tool_choice names {name!r:.80}, which is not among the tools")
        allowed = tuple(tool for tool in offered if tool.name in chosen and mode != "none")
        if mode == "required" and not allowed:
            raise ValueError("tool_choice requires a call, and there are no tools")
        return cls(
            offered, allowed, mode in ("required", "named"), is_parallel is not False and mode != "named", built_in
        )

    @property
    def enforced(self) -> list[Tool]:
        """Those whose arguments a grammar holds to their schemas."""
        return [tool for tool in self.allowed if self.is_forced or tool.is_strict]

    @property
    def needs_grammar(self) -> bool:
        """It does unless the model may call any of them in any way."""
        return bool(self.enforced) or len(self.allowed) < len(self.offered)

    @property
    def num_characters(self) -> int:
        try:
            return sum(len(json.dumps(tool.given, ensure_ascii=False)) for tool in self.offered)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"tools are not JSON: {summary(error)}") from error
