"""Messages reach a template in the form that it expects, and none is lost."""

import pytest

from autodeploy import SamplingParams
from autodeploy.text.prompts import PromptEncoder
from tests.serve.hosting import CHAT, hosted
from tests.tokenizer_kinds import VOCAB_SIZE, byte_level


def each(body, condition="true"):
    return "{% for m in messages if " + condition + " %}" + body + "{% endfor %}"


PLAIN = "[{{ m.role }}]{{ m.content }}"
JOINING = "{{ '[' + m.role + ']' + m.content }}"
PARTS = "[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}"
EITHER = "{% if m.content is string %}" + PLAIN + "{% else %}" + PARTS + "{% endif %}"
THREE_ROLES = "m.role in ('system', 'user', 'assistant')"
IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
DEVELOPER = [{"role": "developer", "content": "French"}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def rendered():
    encoder = PromptEncoder(byte_level(), VOCAB_SIZE, 1000)
    return lambda template, messages: encoder.encode_chat(messages, chat_template=template).text


@pytest.mark.parametrize(("body", "joined"), [(PLAIN, "a\nb"), (JOINING, "a\nb"), (PARTS, "ab"), (EITHER, "ab")])
def test_content_takes_the_templates_form(rendered, body, joined):
    assert rendered(each(body), IN_PARTS) == f"[user]{joined}"
    assert rendered(each(body), [{"role": "user", "content": "None 'text': a"}]) == "[user]None 'text': a"


@pytest.mark.parametrize(
    ("template", "role"),
    [
        (each(PLAIN), "system"),
        (each(PARTS), "system"),
        (each(PLAIN, THREE_ROLES), "system"),
        ("{# Obey the developer. #}" + each(PLAIN, THREE_ROLES), "system"),
        (each("{{ raise_exception('role') if not " + THREE_ROLES + " }}" + PLAIN), "system"),
        (each(PLAIN, "m.role in ('developer', 'system', 'user')"), "developer"),
    ],
)
def test_a_developer_is_the_system_unless_the_template_knows_both(rendered, template, role):
    assert rendered(template, DEVELOPER) == f"[{role}]French[user]Hi"


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', {"city": "Oslo"}], ids=type)
@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("{{ c.function.arguments | tojson }}", '{"city": "Oslo"}'),
        ("{{ c.function.arguments }}", '{"city": "Oslo"}'),
        ("{{ '' + c.function.arguments }}", '{"city": "Oslo"}'),
        ("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}", "city=Oslo"),
    ],
)
@pytest.mark.parametrize("body", [PLAIN, JOINING], ids=["printed", "joined"])
def test_a_past_call_takes_the_templates_form(rendered, body, spelling, expected, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    template = each(body + "{% for c in m.tool_calls or [] %}" + spelling + "{% endfor %}")
    assert rendered(template, messages) == f"[assistant]{expected}[tool]Rain"
    assert call["function"]["arguments"] == arguments


def test_a_message_that_the_template_leaves_out_is_refused(rendered):
    with pytest.raises(ValueError, match="leaves out message 1"):
        rendered(each(PLAIN, THREE_ROLES), [{"role": "user", "content": "Hi"}, {"role": "tool", "content": "Hi"}])


def test_instructions_join_a_user_turn_if_the_template_has_no_place_for_them(rendered):
    template = each(PLAIN, "m.role != 'system'")
    assert rendered(template, DEVELOPER) == "[user]French\n\nHi"
    assert rendered(template, DEVELOPER[::-1]) == "[user]Hi\n\nFrench"


def test_a_template_that_shows_no_text_gets_a_warning(rendered, caplog):
    assert rendered("fixed", IN_PARTS) == "fixed"
    assert "leaves out message 0" in caplog.text


def test_the_server_and_chat_render_alike(plain):
    messages = [DEVELOPER[0], *IN_PARTS]
    [result] = plain.chat(messages, SamplingParams(max_tokens=1), chat_template=each(PARTS, THREE_ROLES))
    with hosted(plain, chat_template=each(PARTS, THREE_ROLES)) as server:
        [choice] = server.ask(CHAT, {"messages": messages, "max_tokens": 1, "return_token_ids": True})[1]["choices"]
    assert (result.prompt, result.prompt_token_ids) == ("[system]French[user]ab", choice["prompt_token_ids"])
