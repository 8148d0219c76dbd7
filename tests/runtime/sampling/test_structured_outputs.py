import json
import re

import pytest

from autodeploy import SamplingParams, StructuredOutputsParams

CHOICES = ["a", "a.b", "(x|y)*", 'é/"\\', "two\nlines", "😀 #&~-"]
ONE_FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
CLOSED = {"json": ONE_FLAG, "disable_additional_properties": True}
PAIR = r"\((left|right),[0-2]\)"


def answers(llm, form, n=8, **more):
    params = SamplingParams(structured_outputs=form, n=n, temperature=50.0, seed=0, max_tokens=100, **more)
    outputs = llm.generate([1], params)[0].outputs
    assert {out.finish_reason for out in outputs} == {"stop"}
    return {out.text for out in outputs}


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": PAIR}, PAIR),
        ({"grammar": '\nroot ::= "(" a_side "," start ")"\n\na_side ::= "left" | "right"\nstart ::= [0-2]\n'}, PAIR),
        ({"grammar": '?start: "(" SIDE "," /[0-2]/ ")"\nSIDE: "left" | "right"'}, PAIR),
        ({"grammar": 'pair: "(" side "," /[0-2]/ ")"\nside: "left" | "right"'}, PAIR),
        ({"grammar": 'root ::= word "a" # root\nword ::= [ab]{1,3}'}, "[ab]{1,3}a"),
        ({"grammar": 'root ::= "(" root ")" | "root"'}, r"\(*root\)*"),
        (CLOSED, r'\{\s*"on"\s*:\s*(true|false)\s*\}'),
        (CLOSED | {"disable_any_whitespace": True}, r'\{"on":(true|false)\}'),
        (CLOSED | {"whitespace_pattern": r"\t"}, r'\{\t*"on"\t*:\t*(true|false)\t*\}'),
    ],
)
def test_an_answer_has_the_form(plain, form, pattern):
    texts = answers(plain, form)
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert json.loads(SamplingParams(structured_outputs=form)._grammar)["grammars"]


def test_choices_are_taken_literally(plain):
    form = StructuredOutputsParams(choice=CHOICES)
    assert answers(plain, form, n=64, stop_token_ids=[0]) == set(CHOICES)


def test_any_object(plain):
    closing = dict.fromkeys(plain.tokenizer.encode("}"), 1e4)
    assert answers(plain, {"json_object": True}, n=1, logit_bias=closing) == {"{}"}


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("a", " must be a StructuredOutputsParams"),
        ({"json_object": False}, " needs exactly one of .* got none"),
        ({"regex": "a", "choice": ["a"]}, " needs exactly one of .* got regex and choice"),
        ({"choices": ["a"]}, " has no argument 'choices'. Did you mean 'choice'"),
        ({"structural_tag": "{}"}, ".structural_tag is not implemented"),
        ({"choice": "ab"}, ".choice must be a list"),
        ({"choice": ["\ud800"]}, ".choice is invalid"),
        ({"json": {"type": "nonsense"}}, ".json is invalid"),
        ({"json": {}, "whitespace_pattern": "("}, ".whitespace_pattern is invalid"),
        ({"regex": "a", "disable_any_whitespace": True}, ".disable_any_whitespace applies to json"),
        ({"grammar": "no rule"}, ".grammar is invalid: it has no rule"),
        ({"grammar": "root ::= missing"}, ".grammar is invalid.*'missing' not found"),
        ({"grammar": 'top ::= "a"'}, ".grammar is invalid.*no rule named root"),
        ({"grammar": "start: missing"}, ".grammar is invalid.*missing"),
        ({"grammar": "root ::= " + "(" * 5000}, ".grammar is invalid.*nested too deeply"),
        ({"grammar": "a" * 10**6}, ".grammar has 1000000 characters"),
    ],
)
def test_a_bad_form_is_named(form, message):
    with pytest.raises(ValueError, match=f"^structured_outputs{message}"):
        SamplingParams(structured_outputs=form)


def test_two_forms_exclude_each_other():
    with pytest.raises(ValueError, match=r"^regex and structured_outputs exclude"):
        SamplingParams(regex="a", structured_outputs={"regex": "a"})
