"""Random walks through the grammars of random schemas: each one that ends is parsed as calls that fit the schema."""

import random

import jsonschema
import numpy as np
import pytest

from autodeploy.core.step import Tree
from tests.chat.scripted import calls_of, scripted, tool
from tests.chat.templates import RARER, mostly_thorough
from tests.serve.fuzz import any_schema

STYLES = "json", "tagged", "braced", "python"
_RARER = [name for name in RARER if name != "recipients"]  # Few walks would spell its long closing tag.


def walk(model, prompt, rng):
    """It favours the tokens that close things. `None` if it has not ended in time."""
    constraint = model.started(prompt)[0].constraint
    syntax = model.form.syntax.calls
    closing = set(model.ids('",]})' + syntax.value_close + syntax.call_close + syntax.quote + syntax.section_close))
    ids = []
    while len(ids) < 200:
        allowed = np.flatnonzero(np.unpackbits(constraint.masks(Tree.root(0))[0].view(np.uint8), bitorder="little"))
        if model.end in allowed:
            return ids
        favoured = [token for token in allowed if token in closing]
        ids.append(int(rng.choice(favoured if favoured and rng.random() < 0.6 else allowed)))
        if constraint.take(ids[-1]):
            return ids
    return None


@pytest.mark.parametrize("style", mostly_thorough([*STYLES, "harmony", *_RARER], *STYLES))
def test_a_walk_is_a_valid_call(style):
    model = scripted(style)
    num_checked = 0
    for seed in range(40):
        rng = random.Random(seed)
        schema = {"type": "object", "properties": {name: any_schema(rng, 2) for name in "ab"}, "required": ["a"]}
        if "minProperties" in str(schema):  # llguidance counts a name that is given twice as two.
            continue
        try:
            prompt = model.prompt(
                tools=[tool("f", schema, strict=True)],
                tool_choice="required",
                parallel_tool_calls=False,
                reasoning_effort="none",
            )
            model.started(prompt)
        except ValueError:
            continue
        if ids := walk(model, prompt, rng):
            output = model.answer(prompt, ids)
            assert (len(output.tool_calls), output.content) == (1, ""), (seed, schema)
            assert jsonschema.Draft202012Validator(schema).is_valid(calls_of(output)[0]["arguments"]), (
                seed,
                schema,
                output.text,
            )
            num_checked += 1
    assert num_checked >= 5
