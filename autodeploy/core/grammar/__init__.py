"""Turns a JSON schema or a regular expression into a checked llguidance grammar."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from autodeploy.core.errors import summary
from autodeploy.core.grammar.schema import enforceable
from autodeploy.core.grammar.trial import problem_with

MAX_CHARACTERS = 2**18
# Unbounded white space lets a weak model fill its whole answer with it.
_WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,20}"


def _from_schema(text: str) -> str:
    from llguidance import LLMatcher

    pattern = None if '"whitespace_flexible"' in text else _WHITE_SPACE  # A pattern would override that option.
    schema = json.dumps(enforceable(json.loads(text.removeprefix("\ufeff"))), allow_nan=False)
    return LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": pattern})


@functools.lru_cache(64)
def _checked(name: str, text: str) -> str:
    from llguidance import LLMatcher  # Not before it is needed, so that a bare machine can run the GPU check.

    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
    try:
        grammar = LLMatcher.grammar_from_regex(text) if name == "regex" else _from_schema(text)
    except RecursionError:
        raise ValueError(f"{name} is invalid: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{name} is invalid: {summary(error)}") from error
    if problem := problem_with(grammar, len(text), explore=name != "regex"):
        raise ValueError(f"{name} is invalid or unsupported: {' '.join(problem.split()):.400}")
    return grammar


def compile_grammar(json_schema: Any, regex: Any) -> str | None:
    """A schema is a dict, its JSON, or a pydantic model."""
    if json_schema is not None and regex is not None:
        raise ValueError("json_schema and regex exclude each other: drop one")
    if regex is not None:
        if not isinstance(regex, str) or not regex:
            raise ValueError(f"regex must be a string that is not empty; got {regex!r:.80}")
        return _checked("regex", regex)
    if json_schema is None:
        return None
    schema = json_schema.model_json_schema() if hasattr(json_schema, "model_json_schema") else json_schema
    if not isinstance(schema, str | Mapping):
        raise ValueError(f"json_schema must be a dict, a string of JSON or a pydantic model; got {schema!r:.80}")
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {summary(error)}") from error
    return _checked("json_schema", text)
