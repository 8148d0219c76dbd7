"""A template's own form of calls is read, or else the prompt asks for the generic one."""

import pytest

from benchmarks.quality.chat_templates import checked
from tests.chat.scripted import QUESTION, call, calls_of, parsed, scripted, tool
from tests.chat.templates import OWN, RARER, mostly_thorough, template
from tests.chat.test_answers import JSON_CALL, PLAIN, SPEC, UNKNOWN, A, with_template
from tests.chat.test_round_trip import EMPTY, INDENTED, NESTED, TYPED, assert_every_split_gives, message, written
from tests.tokenizer_kinds import byte_level

QUOTED = call("edit", text="print('a', b='c')\n<b>\"</b>", path="it's")
LISTS_TOOLS = template()
GENERIC_CALL = JSON_CALL.replace("call>", "tool_call>")


@pytest.mark.parametrize("name", RARER)
def test_what_the_template_writes_is_read_back(name):
    model = scripted(name)
    prompt = model.prompt()
    functions = [TYPED, NESTED, EMPTY, call("edit", text='it\'s <b>"a"</b>,\n  f(x)')]
    text = written(model, prompt, message(functions, "One moment."))
    assert_every_split_gives(model, prompt, text, (None, "One moment.", functions), stride=10**6)
    assert parsed(model.answer(prompt, written(model, prompt, message([], "A <b>.")))) == (None, "A <b>.", [])


@pytest.mark.parametrize("name", mostly_thorough(RARER, "typed", "counted", "nested"))
def test_a_forced_grammar_takes_good_calls_and_no_others(name):
    model = scripted(name)
    syntax, prompt = model.form.syntax.calls, model.prompt(tool_choice="required")
    functions = [TYPED, NESTED, INDENTED, EMPTY, QUOTED]
    assert model.allows(prompt, syntax.write(functions))
    assert calls_of(model.answer(prompt, syntax.write(functions))) == functions
    for wrong in (call("edit"), call("edit", path="a", count=-1), call("edit", path="a", place={"line": "x"})):
        assert not model.allows(prompt, syntax.write([wrong])), wrong


@pytest.mark.parametrize("name", ["messages", "recipients", "wrapped"])
def test_content_in_markers_may_precede_a_strict_call(name):
    model = scripted(name)
    options = {"tools": [tool("search", strict=True)]}
    thought = "Hm" if model.form.syntax.reasoning else None
    text = written(
        model, model.prompt(**options), message([call("search")], "So", reasoning_content=thought), **options
    )
    assert model.allows(model.prompt(**options), text)
    assert parsed(model.answer(model.prompt(**options), text)) == (thought, "So", [call("search")])


def test_a_strict_tool_leaves_the_model_its_line_breaks():
    model = scripted("json")
    prompt = model.prompt(tools=[tool("edit", {"properties": {"path": {}}}, strict=True)])
    assert model.allows(prompt, f"\n<ponder>Hm</ponder>\n{JSON_CALL}\n")
    assert model.allows(prompt, "\n\nHello")


def test_a_tag_that_names_the_type_decides_it():
    model = scripted("typed")
    functions = [call("f", a="7", b=7, c="null", d=None, e="[1]", f=[1])]
    assert (
        calls_of(model.answer(model.prompt(tools=[tool("f")]), model.form.syntax.calls.write(functions))) == functions
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r"""path='a\'b\x41\d', force=True, limit=None,""", {"path": "a'bA\\d", "force": True, "limit": None}),
        ('text="""a "b"\nc""", place={\'line\': 1}', {"text": 'a "b"\nc', "place": {"line": 1}}),
        (r"text='s/\/a/b/'", {"text": r"s/\/a/b/"}),
        ("text='print('a', end='')', path='b'", {"text": "print('a', end='')", "path": "b"}),
        ("text='f('a'), g(b='c')'", {"text": "f('a'), g(b='c')"}),
        ("text='a', undeclared='b'", {"text": "a", "undeclared": "b"}),
        ("a=(1, ('b', 'c')), b=(), c=(1,)", {"a": [1, ["b", "c"]], "b": [], "c": [1]}),
        ("count=123456789012345678901234567890", {"count": 123456789012345678901234567890}),
    ],
)
def test_pythons_own_spellings(arguments, expected):
    model = scripted("python")
    output = model.answer(model.prompt(), f"<|calls|>[edit({arguments})]<|no_more|>")
    assert parsed(output) == (None, "", [call("edit", **expected)])


def test_a_list_of_python_calls_may_hold_json_objects():
    model = scripted("python")
    text = '<|calls|>[{"name": "edit", "arguments": {"path": "a"}}]<|no_more|>'
    assert parsed(model.answer(model.prompt(), text)) == (None, "", [A])


def test_json_in_tags_keeps_its_own_escapes():
    model = scripted("typed")
    text = model.form.syntax.calls.write([call("edit", places=["a/b"])]).replace("a/b", r"a\/b")
    assert calls_of(model.answer(model.prompt(), text)) == [call("edit", places=["a/b"])]


def test_a_forced_python_call_may_be_in_pythons_spelling():
    model = scripted("python")
    assert model.allows(model.prompt(tool_choice="required"), "<|calls|>[edit(path='a', force=True)]<|no_more|>")


@pytest.mark.parametrize("malformed", ["other(x=1)", "other()", 'other("x")', "edit(path=('a'))"])
def test_a_malformed_call_in_a_list_keeps_those_before_it(malformed):
    model = scripted("python")
    output = model.answer(model.prompt(), f'<|calls|>[edit(path="a"), {malformed}]<|no_more|>')
    assert parsed(output) == (None, f"{malformed}]", [A])


def test_prose_is_not_held_back_once_it_is_too_long_for_a_name():
    """A call in this form starts with its name, so all that is held back is searched again for each token."""
    parser, prose = scripted("messages").prompt().plan.new_parser(()), "some words " * 40 + "end"
    parser.add_text(prose)
    assert [part.text for part in parser.parts] == [prose]


def test_a_template_that_only_lists_tools_has_its_own_form_read_if_tokens_give_that_away():
    tokenizer = byte_level()
    tokenizer.add_tokens(["<|tool_call_start|>", "<|tool_call_end|>"])
    model = with_template(LISTS_TOOLS, lambda: tokenizer)
    text = '<|tool_call_start|>[edit(path="a")]<|tool_call_end|>'
    assert parsed(model.answer(model.prompt(), text)) == (None, "", [A])
    later = model.prompt([*QUESTION, message([A]), {"role": "tool", "content": "Done"}]).text
    assert f"{text}<|done|><|role|>tool\nDone" in later
    assert "<tool_call>" not in later


@pytest.mark.parametrize("marker", ["<|tool_call|>", "<tool_call>", "<tool_call>\n"])
def test_granites_list_is_read_after_either_of_its_markers(marker):
    model = with_template("{# <|tool_call|> #}" + LISTS_TOOLS)
    text = f'<tool_call> is a tag.{marker}[{{"arguments": {{"path": "a"}}, "name": "edit"}}]'
    assert_every_split_gives(model, model.prompt(), text, (None, "<tool_call> is a tag.", [A]), stride=10**6)


def test_a_template_that_shows_only_a_calls_id_gets_ids_that_name_the_tool():
    body = "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
    section = "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"
    source = template("<|tool_call_begin|>{{ c.id }}" + body, section=section, reasoning="{{ m.tool_call_id }}")
    model = with_template(source)
    text = '<|tool_call_begin|>functions.edit:1<|tool_call_argument_begin|>{"path": "a"}<|tool_call_end|>'
    assert parsed(model.answer(model.prompt(), section[0] + text + section[2])) == (None, "", [A])
    turn = [message([A]), {"role": "tool", "content": " Done"}]
    later = model.prompt([*QUESTION, *turn, *turn]).text
    assert [later.count(part) for part in (text, "functions.edit:0 Done", "functions.edit:1 Done")] == [1, 1, 1]


@pytest.mark.parametrize(
    "source",
    [
        LISTS_TOOLS,
        template("{{ raise_exception('never') }}"),
        "{{ raise_exception('never') if tools }}" + OWN["generic"],
    ],
    ids=["shows no calls", "raises for calls", "raises for tools"],
)
def test_otherwise_the_prompt_asks_for_the_generic_form(source):
    model = with_template(source)
    text = model.prompt([*QUESTION, message([A]), {"role": "tool", "content": "Done"}]).text
    assert [text.count(part) for part in ("Edits a file", '<tool_call>\n{"name": "function_name"', GENERIC_CALL)] == [
        1
    ] * 3
    assert calls_of(model.answer(model.prompt(), GENERIC_CALL)) == [A]


def test_the_prompt_asks_for_no_form_that_a_given_spec_would_not_read():
    text = scripted("generic").prompt(response_template=SPEC).text
    assert ("Edits a file" in text, "<tool_call>" in text) == (True, False)


def test_a_template_that_asks_for_the_generic_form_itself_is_left_alone():
    model = with_template("""{{ 'Write <tool_call>{"name": ..., "arguments": ...}' if tools }}""" + LISTS_TOOLS)
    assert model.prompt().text.count("<tool_call>") == 1


@pytest.mark.parametrize(
    "demand",
    [
        "{% for m in messages if m.role == 'assistant' %}{{ m.reasoning_content + '' }}{% endfor %}",
        "{{ functions + datetime }}",
    ],
)
def test_a_template_is_given_what_it_raises_without(demand):
    model = with_template(demand + OWN["tagged"])
    text = "<call>\n<use=edit>\n<arg=path>\na\n</arg>\n</use>\n</call>"
    prompt = model.prompt([*QUESTION, message([A]), {"role": "tool", "content": "Done"}], **PLAIN)
    assert text in prompt.text
    assert calls_of(model.answer(prompt, text)) == [A]


def test_text_beside_a_past_call_is_harmonys_commentary_in_every_turn():
    model = scripted("harmony")
    loop = [*QUESTION, message([A], "One moment.", reasoning_content="Hm"), {"role": "tool", "content": "Done"}]
    turn = (
        "analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
        "<|start|>assistant to=functions.edit<"
    )
    assert turn in model.prompt(loop).text
    assert model.prompt([*loop, message([], "So"), *QUESTION]).text.startswith(model.prompt(loop).text)


def test_an_empty_list_of_past_calls_is_none():
    model = with_template(
        "{% for m in messages %}{{ m.tool_calls[0].id if 'tool_calls' in m else m.content }}{% endfor %}"
    )
    assert (
        model.prompt([*QUESTION, {"role": "assistant", "content": "Hi", "tool_calls": []}], tools=None).text
        == "Go on.Hi"
    )


def test_formatted_content_does_not_stand_in_reasoning_that_the_template_opened():
    for model in (scripted("tagged"), with_template(template(opening="<think>") + "{# </think> #}")):
        closer = model.form.syntax.reasoning.close
        assert model.prompt(tools=None, has_format=True).text.rstrip().endswith(closer)
        for asked in ({"reasoning_effort": "low"}, {"has_thinking_budget": True}):
            prompt = model.prompt(tools=None, has_format=True, **asked)
            assert parsed(model.answer(prompt, f"Hm{closer}42", regex="[0-9]+")) == ("Hm", "42", [])


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        pytest.param(OWN["named"], "own form", marks=pytest.mark.thorough),
        (UNKNOWN, "refused"),
        ("{{ raise_exception('speech only') }}", "no chat"),
        (OWN["json"].replace("f.arguments | tojson", "f.arguments | tojson | replace('é', 'e')"), "LOST"),
        pytest.param(
            "{{ raise_exception('no') if 'said2' in messages | string }}" + OWN["json"],
            "LOST",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_the_benchmark_of_templates_tells_them_apart(source, verdict):
    assert checked(source).verdict == verdict
