"""Which schemas are enforced, and which are refused before a request starts."""

import datetime
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from autodeploy import SamplingParams
from autodeploy.core.step import Tree
from autodeploy.grammar import trial
from autodeploy.runtime.constraint import Constraint
from tests.paths import TEST_DATA

ZOD = json.loads((TEST_DATA / "zod/schemas.json").read_text())
# As zod up to 4.3 and pydantic 2.12 wrote them.
ZOD["email with look-aheads"] = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)([a.]{0,5})b@c$"}
ZOD["decimal with a look-ahead"] = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


PYDANTIC = [
    *(pathlib.Path, bytes, pydantic.SecretStr, pydantic.UUID4, pydantic.Base64Bytes),
    *(
        pydantic.IPvAnyAddress,
        datetime.time,
        tuple[int, str],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ),
    *(dict[key, bool] for key in (Colour, Literal["a", "b"], uuid.UUID, datetime.date)),
]


def finished_answers(llm, schema):
    bias = dict.fromkeys(llm.tokenizer.convert_tokens_to_ids(list('"}]@')), 4)
    bias |= dict.fromkeys(llm.tokenizer.encode(" \n\t\r\\"), -20)
    params = SamplingParams(json_schema=schema, n=12, temperature=1, seed=0, max_tokens=120, logit_bias=bias)
    texts = [out.text for out in llm.generate([1], params)[0].outputs if out.finish_reason == "stop"]
    assert texts
    return texts


@pytest.mark.parametrize("name", ZOD)
def test_what_zod_emits(plain, name):
    for text in finished_answers(plain, ZOD[name]):
        jsonschema.validate(json.loads(text), ZOD[name])


@pytest.mark.parametrize("kind", PYDANTIC, ids=lambda kind: str(kind)[:40])
def test_what_pydantic_emits(plain, kind):
    model = pydantic.create_model("Holder", value=(kind, ...))
    assert all(map(model.model_validate_json, finished_answers(plain, model)))


def chained(count, depth):
    """Definitions that each nest this deeply, and then refer to the next."""
    definitions = {str(count): {"type": "integer"}}
    for index in range(count):
        schema = {"$ref": f"#/$defs/{index + 1}"}
        for _ in range(depth):
            schema = {"items": schema}
        definitions[str(index)] = schema
    return {"$defs": definitions, "$ref": "#/$defs/0"}


def with_anchors(count, depth):
    """The same through anchors, which the count of levels does not follow."""
    schema = json.loads(json.dumps(chained(count, depth)).replace("#/$defs/", "#a"))
    for name, definition in schema["$defs"].items():
        definition["$anchor"] = f"a{name}"
    return schema


EXPONENTIAL = {"allOf": [{"anyOf": [{"required": [f"a{at}"]}, {"required": [f"b{at}"]}]} for at in range(40)]}
DEAD_END = {
    "type": "object",
    "properties": {"n": {"type": "boolean"}},
    "required": ["n"],
    "additionalProperties": False,
    "patternProperties": {"^n$": {"type": "boolean"}},
}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (chained(25, 100), "limit of 256 levels"),
        (with_anchors(25, 100), "overflows the stack"),
        ('{"items":' * 5000 + "{}" + "}" * 5000, "nested too deeply"),
        (EXPONENTIAL, "schema too large"),
        (DEAD_END, "could not go on after"),
        ({"type": "array", "items": DEAD_END}, "could not go on after"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "jwt"}, "jwt"),
        ({"propertyNames": {"pattern": "a", "minLength": 3}}, "propertyNames"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_at_the_start(schema, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(json_schema=schema)
    assert SamplingParams(json_schema={"const": message}).json_schema


def test_a_grammar_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(trial, "CPU_SECONDS", 1e-3)
    with pytest.raises(ValueError, match="s of CPU time"):
        SamplingParams(json_schema={"properties": {f"p{at}": {"format": "date-time"} for at in range(800)}})


def test_a_match_that_nothing_can_extend_ends_without_an_end_token(plain):
    """llguidance learns only from its mask that no digit may follow this zero."""
    bias = {plain.tokenizer.convert_tokens_to_ids("0"): 100}
    params = SamplingParams(json_schema={"type": "number", "multipleOf": 2}, ignore_eos=True, logit_bias=bias)
    out = plain.generate([1], params)[0].outputs[0]
    assert (out.text, out.finish_reason) == ("0", "stop")


def test_a_deep_schema_within_the_limit(plain):
    assert finished_answers(plain, chained(10, 24))


def test_a_helper_that_was_killed_is_replaced():
    SamplingParams(regex="before the kill")
    trial._helper._process.kill()
    trial._helper._process.wait()
    assert SamplingParams(regex="after the kill").regex


class FragileMatcher:
    """It allows the tokens 0 to 7. After a 2 its next mask fails, and after a 3 that mask finds the match over.

    As in llguidance, a failure spreads to all copies when they next read a token.
    """

    def __init__(self, last=None, lexer=None):
        self.last, self.has_masked, self.has_failed = last, False, False
        self.lexer = lexer or {"has_failed": False}

    def deep_copy(self):
        return FragileMatcher(self.last, self.lexer)

    def consume_token(self, token):
        self.last, self.has_masked, self.has_failed = token, False, self.lexer["has_failed"]

    def compute_bitmask(self):
        self.has_masked = True
        if self.last == 2:
            self.has_failed = self.lexer["has_failed"] = True
        return b"\xff\0\0\0"

    def is_error(self):
        return self.has_failed

    def is_stopped(self):
        return self.has_masked and self.last in (2, 3)

    def is_accepting(self):
        return False

    def get_error(self):
        return "too complex"


@pytest.mark.parametrize("token", [1, 2, 3])
def test_a_draft_decides_neither_a_failure_nor_an_end(token):
    def outcomes(tree):
        constraint = Constraint(FragileMatcher, 31, ())
        constraint.masks(tree)
        yield constraint.take(token)
        try:
            yield list(constraint.masks(Tree.root(token)))
        except ValueError as error:
            yield str(error)

    failure = "the grammar of the tools, structured_outputs, json_schema or regex cannot be followed: too complex"
    expected = [False, failure if token == 2 else [0]]
    assert list(outcomes(Tree([0, 1, 2, 3], [-1, 0, 0, 0]))) == list(outcomes(Tree.root(0))) == expected
