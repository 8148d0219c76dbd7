"""Turns a JSON schema, a regular expression, choices or a grammar's text into a checked llguidance grammar.

Each result is in llguidance's JSON form, `{"grammars": [...]}`. Each error starts with the `name` that was given.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from autodeploy.base.errors import summary
from autodeploy.grammar.cache import remembered
from autodeploy.grammar.schema import WHITE_SPACE, enforceable
from autodeploy.grammar.trial import tried

MAX_CHARACTERS = 2**18
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_LARK_RULE = re.compile(r"^[ \t]*[?!]?(\w+)[ \t]*[:\[]", re.MULTILINE)


class JsonStyle(NamedTuple):
    """What is demanded of JSON beyond its schema. A closed object has only the properties that its schema lists."""

    is_compact: bool = False
    white_space: str | None = None
    closes_objects: bool = False


@contextlib.contextmanager
def _reading(name: str, text: str) -> Iterator[None]:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
    try:
        text.encode()
        yield
    except RecursionError:
        raise ValueError(f"{name} is invalid: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{name} is invalid: {summary(error)}") from error


def _usable(name: str, grammar: str, characters: int, *, explore: bool, is_gbnf: bool = False) -> str:
    problem, converted = tried(grammar, characters, explore=explore, is_gbnf=is_gbnf)
    if problem:
        raise ValueError(f"{name} is invalid or unsupported: {' '.join(problem.split()):.400}")
    return converted or grammar


def _in_json_form(lark: str) -> str:
    return json.dumps({"grammars": [{"lark_grammar": lark}]})


@remembered
def _from_schema(name: str, text: str, style: JsonStyle) -> str:
    from llguidance import LLMatcher  # Not before it is needed, so that a bare machine can run the GPU check.

    pattern = None if '"whitespace_flexible"' in text else WHITE_SPACE  # A pattern would override that option.
    overrides: Any = None
    if style.is_compact or style.white_space:
        overrides = {"whitespace_flexible": not style.is_compact, "whitespace_pattern": style.white_space}
    whole = text + (style.white_space or "")
    with _reading(name, whole):
        schema = enforceable(json.loads(text.removeprefix("\ufeff")), closes_objects=style.closes_objects)
        restated = json.dumps(schema, allow_nan=False)
        grammar = LLMatcher.grammar_from_json_schema(restated, {"whitespace_pattern": pattern}, overrides)
    return _usable(name, grammar, len(whole), explore=True)


@remembered
def _from_regex(name: str, text: str) -> str:
    from llguidance import LLMatcher

    with _reading(name, text):
        grammar = LLMatcher.grammar_from_regex(text)
    return _usable(name, grammar, len(text), explore=False)


@remembered
def _from_rules(name: str, text: str) -> str:
    with _reading(name, text):
        is_gbnf = _GBNF_RULE.search(text) is not None
        rules = _LARK_RULE.findall(text)
        if not (is_gbnf or rules):
            raise ValueError('it has no rule in GBNF, such as root ::= "a", or in Lark, such as start: "a"')
    if is_gbnf:
        return _usable(name, text, len(text), explore=True, is_gbnf=True)
    start = "" if "start" in rules else f"\nstart: {rules[0]}"
    return _usable(name, _in_json_form(text + start), len(text), explore=True)


@remembered
def check_lark(name: str, rules: str) -> None:
    """For rules that this package has written from a user's schemas."""
    with _reading(name, rules):
        grammar = _in_json_form(rules)
    _usable(name, grammar, len(rules), explore=True)


def _check_text(name: str, text: Any) -> None:
    if not isinstance(text, str) or not text:
        raise ValueError(f"{name} must be a string that is not empty; got {text!r:.80}")


def schema_grammar(name: str, given: Any, style: JsonStyle | None = None) -> str:
    """A schema is a dict, its JSON, or a pydantic model."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    if not isinstance(schema, str | Mapping):
        raise ValueError(f"{name} must be a dict, a string of JSON or a pydantic model; got {schema!r:.80}")
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {summary(error)}") from error
    return _from_schema(name, text, style or JsonStyle())


def regex_grammar(name: str, regex: Any) -> str:
    _check_text(name, regex)
    return _from_regex(name, regex)


def rules_grammar(name: str, rules: Any) -> str:
    """GBNF starts at `root`. Lark starts at `start`, or else at its first rule."""
    _check_text(name, rules)
    return _from_rules(name, rules)


def choice_grammar(name: str, choices: Any) -> str:
    if not (isinstance(choices, list | tuple) and choices and all(isinstance(text, str) and text for text in choices)):
        raise ValueError(f"{name} must be a list of one or more strings that are not empty; got {choices!r:.80}")
    return _from_regex(name, "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in choices))
