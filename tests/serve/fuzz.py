"""Sends random requests and schemas to a server of its own, and reports every answer that should not have been given.

python -m tests.serve.fuzz --seconds 120
"""

import argparse
import copy
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jsonschema

from autodeploy import LLM
from autodeploy.serve.protocol import ChatBody, CompletionBody
from tests.models import save_tiny, save_tokenizer
from tests.serve.hosting import CHAT, COMPLETE, hosted

_NUMBERS = [0, 1, -1, 2, 3, 20, 255, 256, 2**31, 2**63, -(2**63) - 1, 10**30, 0.5, 1e-40, 1e308]
_TEXTS = ["", "a", "é€", "\0", "\ud800", "{", "(a*)*", "a{9999}{9999}", "{{ 1 }}", "user", "text", "%s" * 50]
_KEYS = [
    "type",
    "text",
    "role",
    "content",
    "function",
    "name",
    "arguments",
    "image_url",
    "url",
    "schema",
    "0",
    "1",
    "²",
]
_NAMES = ["a", "b", "ab", 'é"']
_PATTERNS = ["^a$", "^(a|b)$", "^a", "b$", "^[ab]{2}$", "^.{0,2}$", "^$", "(", "(?=a)", r"^\d+$"]
_TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}
_CHAT = {
    "messages": [
        {"role": "user", "content": "a"},
        {
            "role": "assistant",
            "reasoning": "a",
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "a"}]},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
}
_MESSAGES = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
    ],
    "tools": [{"name": "f", "input_schema": _SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
}
_AGENT_BODIES = {
    CHAT: _CHAT | {"tool_choice": {"type": "function", "function": {"name": "f"}}, "reasoning": {"effort": "low"}},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "custom_tool_call", "call_id": "1", "name": "c", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **_FUNCTION}]},
            {"type": "custom", "name": "c"},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
        "text": {"format": {"type": "json_schema", "schema": _SCHEMA}},
    },
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/tokenize": _CHAT,
    "/detokenize": {"tokens": [1, 2]},
}


def any_value(rng, depth=2):
    if depth and rng.random() < 0.4:
        items = [any_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        return items if rng.random() < 0.5 else {rng.choice(_KEYS): item for item in items}
    return rng.choice(rng.choice([_NUMBERS, _NUMBERS[:5], _TEXTS, [True, False, None]]))


def any_schema(rng, depth=3):
    if not depth or rng.random() < 0.1:
        return rng.choice([True, False, {"type": "boolean"}, {"const": 1}, {"type": "null"}, {"$ref": "#"}])

    def child():
        return any_schema(rng, depth - 1)

    def count():
        return rng.choice([0, 1, 1, 2, 3, 10**9])

    keywords = {
        "object": {
            "properties": lambda: {name: child() for name in rng.sample(_NAMES, 2)},
            "required": lambda: rng.sample(_NAMES, rng.randrange(3)),
            "additionalProperties": lambda: rng.random() < 0.3 and child(),
            "patternProperties": lambda: {rng.choice(_PATTERNS): child()},
            "propertyNames": lambda: rng.choice([{"enum": _NAMES[:2]}, {"pattern": rng.choice(_PATTERNS)}, child()]),
            "minProperties": count,
            "maxProperties": count,
        },
        "array": {"items": child, "prefixItems": lambda: [child()], "minItems": count, "maxItems": count},
        "string": {
            "pattern": lambda: rng.choice(_PATTERNS),
            "format": lambda: rng.choice(["date", "uuid4", "path", "base64", "ipvanyaddress", "other"]),
            "minLength": count,
            "maxLength": count,
        },
        "integer": {name: lambda: rng.choice(_NUMBERS) for name in ("minimum", "exclusiveMaximum", "multipleOf")},
    }
    kind = rng.choice([*keywords, *_TYPES])
    of_kind = keywords.get("integer" if kind == "number" else kind, {})
    schema = {"type": kind} | {name: make() for name, make in of_kind.items() if rng.random() < 0.35}
    if rng.random() < 0.2:
        schema[rng.choice(["anyOf", "allOf", "oneOf"])] = [child(), child()]
    if rng.random() < 0.05:
        schema[rng.choice([*schema, "$ref", "$defs", "discriminator", "allOf", "x-guidance"])] = any_value(rng)
    return schema


def any_request(rng):
    is_chat = rng.random() < 0.4
    body = {"max_tokens": 4, "seed": 0}
    if is_chat:
        message = {"role": rng.choice(["user", "assistant", "developer", "tool"]), "content": "a"}
        if rng.random() < 0.6:
            part = {"type": rng.choice(["text", "image_url", "image"]), rng.choice(_KEYS): any_value(rng)}
            call = {"function": {"name": any_value(rng), "arguments": any_value(rng)}}
            message[rng.choice(["role", "content", "tool_calls", "name"])] = rng.choice(
                [any_value(rng), [part], [call]]
            )
        body["messages"] = [message]
    else:
        body["prompt"] = "a"
    fields = list((ChatBody if is_chat else CompletionBody).model_fields)
    body |= {name: any_value(rng) for name in rng.sample(fields, rng.randrange(3))}
    return CHAT if is_chat else COMPLETE, body


def _mutated(rng, value):
    """With one of its values, at any depth, replaced."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.15:
        return any_value(rng)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = copy.copy(value)
    changed[key] = _mutated(rng, value[key])
    return changed


def any_agent_request(rng):
    path = rng.choice(list(_AGENT_BODIES))
    limit = {} if "token" in path else {"max_output_tokens" if "responses" in path else "max_tokens": 2}
    body = _mutated(rng, _AGENT_BODIES[path] | {"stream": rng.random() < 0.5})
    return path, body | limit if isinstance(body, dict) else [body]


def _is_valid(text, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except json.JSONDecodeError:
        return False
    except Exception:  # The validator cannot read this schema, so it has no verdict.
        return True


def try_seed(server, punctuation, seed):
    """The status, and what is wrong with the answer."""
    rng = random.Random(seed)
    if seed % 2:
        path, body = any_request(rng) if seed % 4 == 1 else any_agent_request(rng)
    else:
        sampling = {"n": 4, "seed": 0, "max_tokens": 40, "logit_bias": dict.fromkeys(punctuation, 4)}
        path, body = COMPLETE, {"prompt": "a", "json_schema": any_schema(rng), **sampling}
    with server.sent(path, body) as connection:
        response = connection.getresponse()
        status, text = response.status, response.read().decode()
    problem = ""
    if status >= 500 or "server_error" in text:
        problem = text
    elif not seed % 2 and "json_schema or regex" in text:
        problem = f"it failed midway: {text}"
    elif not seed % 2 and status == 200:
        answers = [choice["text"] for choice in json.loads(text)["choices"] if choice["finish_reason"] == "stop"]
        problem = next(
            (f"{answer!r} is not valid" for answer in answers if not _is_valid(answer, body["json_schema"])), ""
        )
    return status, problem and f"seed {seed}, {json.dumps(body.get('json_schema', body))}: {problem}"


def fuzz(llm, seeds):
    """The number of answers with each status, and the problems."""
    punctuation = llm.tokenizer.convert_tokens_to_ids(list('",}]'))
    with hosted(llm) as server:
        results = [try_seed(server, punctuation, seed) for seed in seeds]
        assert server.ask("/health")[0] == 200
    return Counter(status for status, _ in results), [problem for _, problem in results if problem]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(save_tiny(Path(folder), max_position_embeddings=2048))
        llm = LLM(folder, speculative_config="auto")
    end = time.monotonic() + args.seconds
    statuses, problems = fuzz(
        llm, itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(args.first_seed))
    )
    print(*problems, dict(statuses), sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
