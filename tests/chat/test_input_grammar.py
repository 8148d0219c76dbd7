"""A custom tool's grammar holds its input, however the model's form spells that."""

import pytest

from autodeploy.chat.input_grammar import MAX_NESTING
from tests.chat.scripted import call, calls_of, scripted, tool
from tests.chat.test_answers import PLAIN

PATCH = """
start: begin hunk+ end
begin: "*** Begin" LF  // A comment with a " in it.
end: "*** End" LF?

hunk: "*** Add: " name LF line+ -> added
    | "*** Delete: " name LF
name: /(.+)/
line: "+" /(.*)/ LF

%import common.LF
"""
SUMS = """
?start: sum
sum: sum ("+" | "-") sum | "-" sum | sum "!" | "(" sum ")" | NUMBER | "pi"i | ("a".."c")~2
%import common (NUMBER, WS)
%ignore WS
"""


def custom(syntax, definition):
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return tool("f", parameters) | {"input_grammar": {"syntax": syntax, "definition": definition}}


def assert_holds(name, syntax, definition, good, bad):
    model = scripted(name)
    prompt = model.prompt(tools=[custom(syntax, definition), tool("other")], **PLAIN)
    assert "input_grammar" not in prompt.text
    for text in (*good, *bad):
        written = model.form.syntax.calls.write([call("f", input=text)])
        assert model.allows(prompt, written) == (text in good), text
        assert text in bad or calls_of(model.answer(prompt, written)) == [call("f", input=text)]


@pytest.mark.parametrize("name", ["json", "tagged", "braced", "python", "harmony", "typed", "nested"])
def test_a_patch_in_each_form(name):
    good = '*** Begin\n*** Add: a b.py\n+\tprint("</p>\\n", é)\n+\n*** Delete: c\n*** End'
    assert_holds(name, "lark", PATCH, [good, good + "\n"], [good.replace("\n+\n", "\n-\n"), good[:-1]])


@pytest.mark.parametrize("name", ["json", "tagged"])
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("regex", "^[0-9]{4}$", ["0123"], ["123", "01234", "x0123"]),
        ("regex", r'a/\\[^a"]\s"(?s:.).', ['a/\\\\\t"\nb'], ['a/\\"\t"\nb', 'a/\\\\\t"\n\n', 'a/\\\\t"\nb']),
        ("regex", r"(?i)[[:alpha:]&&[^x]]\x{a}\p{L}+", ["B\néa"], ["x\na", "b\\Na"]),
        ("lark", SUMS, ["1" + " + 2.5" * 40, "-(PI!\n- (ab))"], ["1 +", "(1", "ad"]),
        ("lark", 'start: "(" start ")" | ""', ["(" * MAX_NESTING + ")" * MAX_NESTING], ["(()", "(" * 40 + ")" * 40]),
    ],
)
def test_a_grammar_means_the_same_with_escapes_and_without(name, syntax, definition, good, bad):
    assert_holds(name, syntax, definition, good, bad)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (custom("lark", "start: missing"), "'f'.*its grammar is invalid"),
        (custom("regex", "a(?=b)"), "'f'.*its grammar is invalid"),
        (custom("lark", "start: %json {}"), "in its grammar, '%json' is not supported"),
        (custom("lark", 'start: a\na[lazy]: /.*/ "b"'), "grammar.*(not supported|invalid)"),
        (custom("ebnf", "a"), "syntax of the grammar of 'f'"),
        (custom("regex", "a" * 2**16), "the limit is 32,768"),
        (custom("lark", ""), "not empty"),
        (tool("f") | {"input_grammar": {"syntax": "regex", "definition": "a"}}, "one parameter must be 'input'"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(given, message):
    with pytest.raises(ValueError, match=f"^tools.*{message}"):
        scripted("json").started(scripted("json").prompt(tools=[given]))
