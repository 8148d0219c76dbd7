"""Calls and answers that a parser could lose: in open reasoning, at a stop string, or where a grammar allows much."""

import itertools
import json

import pytest

from autodeploy.chat.calls.scanner import LONG_ARGUMENTS
from autodeploy.chat.tools import input_so_far
from tests.chat.scripted import call, calls_of, parsed, scripted, tool
from tests.chat.test_answers import JSON_CALL, PLAIN, A, B

STYLES = "json", "tagged", "braced", "python"
LONG_TEXT = 'if a < b: print("é\\n")\n' * 20


def token_by_token(model, prompt, text, **params):
    return model.outputs(prompt, [[token] for token in [*model.ids(text), model.end]], **params)


@pytest.mark.parametrize("markers", ["tokens", "text"])
def test_calls_that_end_an_answer_count_although_its_reasoning_is_open(markers):
    model = scripted("tagged", markers)
    prompt = model.prompt()
    one, two = (model.form.syntax.calls.write(functions) for functions in ([A], [A, B]))
    for text, expected in [
        (f"Hm\n{two}\n", ("Hm", "", [A, B])),
        (f"As <call> or {one} no:{one}", (f"As <call> or {one} no:", "", [A])),
        (f"Hm {one} or not", (f"Hm {one} or not", "", [])),
        (f"Hm {one}</ponder>", (f"Hm {one}", "", [])),
        (f"Hm {one[:-9]}", (f"Hm {one[:-9]}", "", [])),
    ]:
        assert parsed(model.answer(prompt, text)) == parsed(token_by_token(model, prompt, text)[-1]) == expected
    cut = model.outputs(prompt, [model.ids(one)], max_tokens=len(model.ids(one)))[-1]
    assert parsed(cut) == (one, "", [])
    assert token_by_token(model, prompt, "Say <call> and go on")[-2].reasoning_content == "Say <call> and go on"


@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize(("name", "opener"), [("json", "\n<ponder>"), ("tagged", "")])
def test_stop_strings_count_only_outside_the_reasoning(name, opener, markers):
    model = scripted(name, markers)
    text = f"{opener}Q: a\n<b</ponder>\n\nFour. Q: b\n<c"
    for stop, content in {"Q:": "Four. ", "\n": "Four. Q: b", "<": "Four. Q: b\n", ">\n\nF": "Four. Q: b\n<c"}.items():
        for output in (
            model.answer(model.prompt(), text, stop=[stop]),
            token_by_token(model, model.prompt(), text, stop=[stop])[-1],
        ):
            assert parsed(output) == ("Q: a\n<b", content, [])


def test_a_stop_string_counts_in_what_only_starts_as_the_reasoning_does():
    model = scripted("json", "text")
    for text in ("<pond", "<pond>"):
        assert token_by_token(model, model.prompt(), text, stop=["on"])[-1].text == "<p"


def test_a_value_may_end_in_a_replacement_character():
    model = scripted("braced")
    functions = [call("edit", path="caf\ufffd", text="\ufffd\ufffd")]
    text = model.form.syntax.calls.write(functions)
    assert calls_of(token_by_token(model, model.prompt(), text)[-1]) == functions


@pytest.mark.parametrize("name", [*STYLES, "harmony", "typed"])
def test_what_a_forced_grammar_allows_is_read(name):
    model = scripted(name)
    schema = {"properties": {"x": {"type": "number"}, "y": {"type": "array"}, "a>b=c": {"type": "string"}}}
    prompt = model.prompt(tools=[tool("f", schema), tool("g", {"type": "object"})], tool_choice="required", **PLAIN)
    write = model.form.syntax.calls.write
    for function, placeholder, spelled in [
        (call("f", x=77), "77", "1e999"),
        (call("f", x=77), "77", "9" * 4400),
        (call("f", y=[77]), "77", "[" * 1100 + "]" * 1100),
    ]:
        text = write([function]).replace(placeholder, spelled)
        assert len(spelled) > 9 or model.allows(prompt, text)
        [found] = model.answer(prompt, text).tool_calls
        assert found.arguments == json.dumps(function["arguments"]).replace(placeholder, spelled)
    for function in (call("f", **{"a>b=c": "<arg=x>\n<use=f>\n"}), call("g", a=1, b=2)):
        text = write([function])
        assert model.allows(prompt, text)
        assert calls_of(model.answer(prompt, text)) == [function]
    twice = write([call("g", a=1, zz=2)]).replace("zz", "a")
    assert model.allows(prompt, twice)
    assert calls_of(model.answer(prompt, twice)) == [call("g", a=2)]


def test_a_forced_call_may_be_of_any_of_many_tools():
    model = scripted("json")
    schema = {"properties": {f"field_{at}": {"type": "string"} for at in range(15)}}
    tools = [tool(f"tool_{at}", schema) for at in range(150)]
    prompt = model.prompt(tools=tools, tool_choice="required", truncate_prompt_tokens=9, **PLAIN)
    assert model.allows(prompt, model.form.syntax.calls.write([call("tool_149", field_14="a")]))
    huge = [tool(f"tool_{at}", {"description": "a" * 2**12}) for at in range(300)]
    with pytest.raises(ValueError, match=r"schemas of 1,2.* characters, and the limit is 1,048,576"):
        model.started(model.prompt(tools=huge, tool_choice="required", truncate_prompt_tokens=9))


@pytest.mark.parametrize("name", [*STYLES, "list", "harmony", "typed", "nested"])
def test_a_long_calls_arguments_come_as_they_are_written(name):
    model = scripted(name)
    syntax = model.form.syntax.calls
    places = [{"line": line, "note": "n" * 40} for line in range(3)]
    functions = [A, call("edit", count=2, text=LONG_TEXT, places=places), B][
        slice(3) if syntax.is_parallel else slice(1, 2)
    ]
    outputs = token_by_token(model, model.prompt(**PLAIN), syntax.write(functions))
    assert parsed(outputs[-1]) == (None, "", functions)
    assert outputs[-1].parts == model.answer(model.prompt(**PLAIN), syntax.write(functions)).parts
    [whole] = [each.arguments for each in outputs[-1].tool_calls if len(each.arguments) > LONG_ARGUMENTS]
    starts = [part.call.arguments for output in outputs for part in output.parts if not part.is_whole]
    assert all(whole.startswith(start) and start != whole for start in starts)
    assert LONG_ARGUMENTS - 1 <= len(starts[0]) < LONG_ARGUMENTS + 70
    assert all(0 <= len(after) - len(before) < 80 for before, after in itertools.pairwise([*starts, whole]))


@pytest.mark.parametrize("name", STYLES)
def test_a_long_call_that_is_cut_off_stays_unfinished_and_is_content(name):
    model = scripted(name)
    ids = model.ids(model.form.syntax.calls.write([call("edit", text=LONG_TEXT)]))[:-40]
    output = model.outputs(model.prompt(**PLAIN), [ids], max_tokens=len(ids))[-1]
    assert [(part.kind, part.is_whole) for part in output.parts] == [("call", False), ("content", True)]
    assert output.tool_calls == []
    assert output.content.count("if a < b") >= 18


def test_the_content_does_not_depend_on_whether_a_malformed_call_was_shown():
    model = scripted("tagged", "text")
    text = f"So\n<call>\n<use=edit>\n<arg=text>\n{LONG_TEXT}<arg=path>"
    prompt = model.prompt(**PLAIN)
    assert token_by_token(model, prompt, text)[-1].content == model.answer(prompt, text).content == text


def test_a_long_call_is_shown_beside_a_given_spec_that_reads_the_templates_form():
    model = scripted("json")
    calls = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True}
    prompt = model.prompt(
        response_template={"start_anchor": "assistant", "fields": {"content": {}, "tool_calls": calls}}
    )
    functions = [call("edit", text=LONG_TEXT)]
    outputs = token_by_token(model, prompt, model.form.syntax.calls.write(functions))
    assert [part.is_whole for output in (outputs[-9], outputs[-1]) for part in output.parts] == [False, True]
    assert calls_of(outputs[-1]) == functions


def test_a_long_value_that_only_starts_as_a_list_is_text():
    model = scripted("tagged")
    functions = [call("edit", places=json.dumps(list(range(99))) + " and so on"), call("edit", text="[" + LONG_TEXT)]
    outputs = token_by_token(model, model.prompt(**PLAIN), model.form.syntax.calls.write(functions))
    assert parsed(outputs[-1]) == (None, "", functions)


def test_a_long_value_that_may_be_text_is_not_shown_as_a_list():
    model = scripted("tagged")
    functions = [call("edit", untyped=json.dumps(list(range(99))) + " and so on")]
    output = token_by_token(model, model.prompt(**PLAIN), model.form.syntax.calls.write(functions))[-1]
    assert (calls_of(output), len(output.parts)) == (functions, 1)


@pytest.mark.parametrize("name", ["json", "python"])
@pytest.mark.parametrize("first", ["a", LONG_TEXT], ids=["short", "long"])
def test_a_call_that_repeats_a_key_comes_once(name, first):
    model = scripted(name, "text")
    text = model.form.syntax.calls.write([call("edit", text=first, zz="b"), A]).replace("zz", "text")
    output = token_by_token(model, model.prompt(), text)[-1]
    assert calls_of(output) == [call("edit", text="b"), A]
    assert len(output.parts) == 2
    assert output.parts == model.answer(model.prompt(), text).parts


def test_a_custom_input_only_grows():
    arguments = json.dumps({"input": 'a"\\\n\x01é'}, ensure_ascii=False)
    inputs = [input_so_far(arguments[:end]) or "" for end in range(1, len(arguments) + 1)]
    assert all(after.startswith(before) for before, after in itertools.pairwise(inputs))
    assert (inputs[-1], input_so_far('{"input": 1}')) == ('a"\\\n\x01é', None)


def test_a_deferred_tool_is_called_like_any_other_and_not_listed():
    model = scripted("json")
    prompt = model.prompt(tools=[tool("search"), tool("edit") | {"defer_loading": True}])
    assert ("search" in prompt.text, "edit" in prompt.text) == (True, False)
    assert calls_of(model.answer(prompt, JSON_CALL)) == [A]
