"""A small chat template for each style of call, and the published ones if `../shared` is there."""

import functools
import re

import pytest
from tokenizers import AddedToken

from tests.paths import SHARED_DATA
from tests.tokenizer_kinds import byte_level

PUBLISHED = SHARED_DATA / "chat-templates"
END = "<|done|>"


def template(call="", *, section=("", "", ""), reasoning="", opening="", tools=True):
    """`call` writes one call `f`. `section` is the text before, between and after the calls."""
    before, between, after = (f"{{{{ {text!r} }}}}" for text in section)
    calls = (
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{{% if loop.first %}}{before}{{% else %}}{between}{{% endif %}}"
        f"{call}{{% if loop.last %}}{after}{{% endif %}}{{% endfor %}}"
    )
    return (
        "{% if tools %}<|role|>tools {{ tools | tojson }}<|done|>{% endif %}" * tools
        + "{% for m in messages %}<|role|>{{ m.role + '\n' }}"
        + reasoning
        + "{{ m.content }}"
        + calls * bool(call)
        + "<|done|>{% endfor %}{% if add_generation_prompt %}<|role|>{{ 'assistant\n' }}"
        + opening
        + "{% endif %}"
    )


def _arguments(each, separator=""):
    return f"{{% for k, v in f.arguments.items() %}}{each}{{{{ '{separator}' if not loop.last }}}}{{% endfor %}}"


_THINKING = "{% if m.reasoning_content %}<ponder>\n{{ m.reasoning_content }}\n</ponder>\n\n{% endif %}"
_OPENS = "{{ '<ponder>\n\n</ponder>\n\n' if enable_thinking is false else '<ponder>\n' }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_RAW = "{{ v if v is string else v | tojson }}"
_BRACES = (
    "{% macro braced(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ braced(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ braced(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v if v is none else v | tojson }}{% endif %}{% endmacro %}"
)
OWN = {
    "json": template(f"<call>\n{_OBJECT}\n</call>", section=("", "\n", ""), reasoning=_THINKING),
    "list": template('{"tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}', section=("[CALLS][", ", ", "]")),
    "bare": template("{% if loop.first %}" + _OBJECT + "{% endif %}"),
    "named": template(
        "<|call|>{{ f.name }}<|with|>{{ f.arguments | tojson }}<|called|>",
        section=("<|calls|>", "", "<|no_more|>"),
        tools=False,
    ),
    "unclosed": template("[CALL]{{ f.name }}[WITH]{{ f.arguments | tojson }}"),
    "tagged": template(
        "<call>\n<use={{ f.name }}>\n" + _arguments("<arg={{ k }}>\n" + _RAW + "\n</arg>\n") + "</use>\n</call>",
        section=("", "\n", ""),
        reasoning=_THINKING,
        opening=_OPENS,
    ),
    "braced": _BRACES + template("<|call>use:{{ f.name }}{{ braced(f.arguments) }}<call|>"),
    "python": template(
        "{{ f.name }}(" + _arguments("{{ k }}={{ v | tojson }}", ", ") + ")",
        section=("<|calls|>[", ", ", "]<|no_more|>"),
    ),
    "harmony": (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>{{ m.role }}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{{ ' to=functions.' + f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
    "generic": template(tools=False),
}
_NAMESPACE = "]<]minimax[>["
_NESTED = (
    "{% macro nested(v) %}{% if v is mapping %}{% for k, x in v.items() %}@<{{ k }}>{{ nested(x) }}@</{{ k }}>"
    "{% endfor %}{% elif v is sequence and v is not string %}{% for x in v %}@<item>{{ nested(x) }}@</item>{% endfor %}"
    "{% else %}" + _RAW + "{% endif %}{% endmacro %}"
)
_TYPE = (
    "{{ 'string' if v is string else 'null' if v is none else 'boolean' if v is boolean else 'number' if v is number "
    "else 'object' if v is mapping else 'array' }}"
)


def _messages(header, thought, content, call, closer):
    """Reasoning, content and each call are messages of their own."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role != 'assistant' %}<|user|>{{ m.content }}"
        f"{{% else %}}{{% if m.reasoning_content %}}{header}{thought}{{{{ m.reasoning_content }}}}{closer}{{% endif %}}"
        f"{{% if m.content %}}{header}{content}{{{{ m.content }}}}{closer}{{% endif %}}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{header}{call}{{% endfor %}}"
        f"{{% endif %}}<|done|>{{% endfor %}}{{{{ '{header}' if add_generation_prompt }}}}"
    )


# Rarer forms, which tests/chat/test_forms.py goes through.
RARER = {
    "unescaped": template(
        "{{ f.name }}(" + _arguments("""{{ k }}={{ "'" + v + "'" if v is string else v | string }}""", ", ") + ")",
        section=("<|calls|>[", ", ", "]<|no_more|>"),
    ),
    "typed": template(
        '<\uff5cDSML\uff5cuse name="{{ f.name }}">\n'
        + _arguments(
            '<\uff5cDSML\uff5carg name="{{ k }}" string="{{ (v is string) | tojson }}">'
            + _RAW
            + "</\uff5cDSML\uff5carg>\n"
        )
        + "</\uff5cDSML\uff5cuse>",
        section=("<\uff5cDSML\uff5ccalls>\n", "\n", "\n</\uff5cDSML\uff5ccalls>"),
    ),
    "cdata": template(
        '<use name="{{ f.name }}">'
        + _arguments("""<arg name="{{ k }}">{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}</arg>""")
        + "</use>"
    ),
    "counted": template(
        "<|call|>functions.{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}<|called|>",
        section=("<|calls|>", "", "<|no_more|>"),
    ),
    "keyed": template('{"{{ f.name }}": {{ f.arguments | tojson }}}', section=("<|calls|>[", ", ", "]<|no_more|>")),
    "section": template(_OBJECT, section=("<tool_calls>\n", "\n", "\n</tool_calls>")),
    "wrapped": template(
        '{"id": "{{ loop.index0 }}", "tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}',
        section=("<|calls|>[", ", ", "]<|no_more|>"),
    ).replace("{{ m.content }}", "{{ '<|text|>' + m.content + '<|said|>' if m.content }}"),
    "nested": (
        _NESTED
        + template(
            '@<invoke name="{{ f.name }}">{{ nested(f.arguments) }}@</invoke>\n',
            section=("@<tool_call>\n", "", "@</tool_call>"),
        )
    ).replace("@", _NAMESPACE),
    "named types": template(
        '<|open|>call tool="{{ f.name }}" index="{{ loop.index }}"<|sep|>'
        + _arguments('<|open|>argument key="{{ k }}" type="' + _TYPE + '"<|sep|>' + _RAW + "<|close|>argument<|sep|>")
        + "<|close|>call<|sep|>",
        section=(
            "<|close|>response<|sep|><|open|>tools<|sep|>",
            "",
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
    ),
    "messages": _messages(
        "<|message_model|>",
        "<|content_thinking|>",
        "<|content_text|>",
        "{{ f.name }}<|content_invoke_tool_json|>"
        '{"name":"{{ f.name }}","args":{{ f.arguments | tojson }}}<|end_message|>',
        "<|end_message|>",
    ),
    "recipients": _messages(
        "<|start|>assistant",
        " to=self<|message|>",
        "{{ ' to=commentary' if m.tool_calls else ' to=user' }}<|message|>",
        ' to={{ f.name }}<|message|><atem:function_calls>\n<atem:invoke name="{{ f.name }}">\n'
        + _arguments('<atem:parameter name="{{ k }}">' + _RAW + "</atem:parameter>\n")
        + "</atem:invoke>\n</atem:function_calls>{{ '<|eom|>' if not loop.last }}",
        "<|eom|>",
    ),
}


def mostly_thorough(names, *always):
    return [name if name in always else pytest.param(name, marks=pytest.mark.thorough) for name in names]


_PUBLISHED_NAMES = (
    *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B", "GLM-4.7-Flash"),
    *("deepseek-ai-DeepSeek-V3.1", "google-gemma-4-31B-it", "ibm-granite-granite-4.0", "openai-gpt-oss-120b"),
    "mistralai-Ministral-3-14B-Reasoning-2512",
)
_IF_THERE = [pytest.mark.skipif(not PUBLISHED.exists(), reason="needs ../shared"), pytest.mark.thorough]
ALL = [*OWN, *(pytest.param(name, marks=_IF_THERE) for name in _PUBLISHED_NAMES)]
# Real tokenizers have tokens for these, and spell tags such as <parameter=x> with ordinary ones.
_MARKER = re.compile(
    r"\]<\]minimax\[>\[|\uff5cDSML\uff5c|<(?!\uff5cDSML)[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{3,}\]|</?(?:call|ponder|tool_\w+|think|arg_\w+)>"
)


@functools.cache
def tokenizer_for(name, markers="tokens"):
    """With `markers="text"`, the template's markers are spelled by ordinary tokens."""
    tokenizer = byte_level()
    source = tokenizer.chat_template = (OWN | RARER).get(name) or (PUBLISHED / f"{name}.jinja").read_text()
    found = {*_MARKER.findall(source), *(["<|constrain|>"] if "<|channel|>" in source else [])}
    if markers == "tokens":
        tokenizer.add_tokens([AddedToken(text, special=bool(set(text) & set("|[\uff5c"))) for text in sorted(found)])
    return tokenizer
