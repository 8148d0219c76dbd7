"""Syntaxes that cannot be derived: a template does not show them, or shows too little to tell their parts apart."""

from autodeploy.chat.messages import Json
from autodeploy.chat.syntax import INDEX, PROBE_ID, SAME_KEY, SAME_NAME, CallSyntax, Reasoning, Style, Syntax

GENERIC_CALLS = CallSyntax(
    style=Style.JSON,
    call_open='<tool_call>\n{"name": "',
    name_close='", "arguments": ',
    call_close="}\n</tool_call>",
    between="\n",
    object_keys=("name", "arguments"),
)
"""For a template that renders no calls. Most open models have met this form in their training data."""

GENERIC_RESULT = "<tool_response>\n{}\n</tool_response>"

NAMING_ID = "functions.{name}:{index}"
CALLS_NAMED_BY_ID = CallSyntax(
    style=Style.JSON,
    section_open="<|tool_calls_section_begin|>",
    call_open="<|tool_call_begin|>functions.",
    name_close=f":{INDEX}<|tool_call_argument_begin|>",
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
)
"""Kimi K2's. Only its `NAMING_ID` says which tool a call is of, and some of its templates leave that to the caller."""

UNSHOWN_CALLS = (
    CallSyntax(  # LFM2
        style=Style.PYTHON,
        section_open="<|tool_call_start|>[",
        call_open="",
        name_close="(",
        call_close=")",
        between=", ",
        section_close="]<|tool_call_end|>",
        key_close="=",
        separator=", ",
    ),
    CALLS_NAMED_BY_ID,
    CallSyntax(  # Granite 3
        style=Style.JSON,
        section_open="<|tool_call|>[",
        call_open='{"name": "',
        name_close='", "arguments": ',
        call_close="}",
        between=", ",
        section_close="]",
        other_list_marker="<tool_call>",  # Granite 3.1
        object_keys=("name", "arguments"),
    ),
)
"""For a template that lists tools and renders no calls. Each is known by its markers, in the template or as tokens."""

_NAMESPACE = "]<]minimax[>["
_JSON_TYPES = {name: name for name in ("string", "number", "boolean", "null", "array", "object")} | {
    "integer": "number"
}
SHOWN = (
    Syntax(  # Kimi K3
        reasoning=Reasoning("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),
        content_close="<|close|>response<|sep|><|close|>message<|sep|>",
        calls=CallSyntax(
            style=Style.TAGGED,
            section_open="<|close|>response<|sep|><|open|>tools<|sep|>",
            call_open='<|open|>call tool="',
            name_close=f'" index="{INDEX}"<|sep|>',
            call_close="<|close|>call<|sep|>",
            section_close="<|close|>tools<|sep|><|close|>message<|sep|>",
            key_open='<|open|>argument key="',
            key_close='" type="string"<|sep|>',
            value_close="<|close|>argument<|sep|>",
            typed_key_closes={name: f'" type="{mark}"<|sep|>' for name, mark in _JSON_TYPES.items()},
            first_index=1,
        ),
    ),
    Syntax(  # MiniMax M3
        reasoning=Reasoning("<mm:think>", "</mm:think>"),
        calls=CallSyntax(
            style=Style.TAGGED,
            section_open=f"{_NAMESPACE}<tool_call>\n",
            call_open=f'{_NAMESPACE}<invoke name="',
            name_close='">',
            call_close=f"{_NAMESPACE}</invoke>\n",
            section_close=f"{_NAMESPACE}</tool_call>",
            key_open=f"{_NAMESPACE}<",
            key_close=">",
            value_close=f"{_NAMESPACE}</{SAME_KEY}>",
            item_key="item",
        ),
    ),
    Syntax(  # Muse
        reasoning=Reasoning(" to=self<|message|>", "<|eom|><|start|>assistant"),
        content_open=" to=user<|message|>",
        preamble_open=" to=commentary<|message|>",
        content_close="<|eom|>",
        header="<|start|>assistant",
        calls=CallSyntax(
            style=Style.TAGGED,
            call_open=" to=",
            name_close=f'<|message|><atem:function_calls>\n<atem:invoke name="{SAME_NAME}">\n',
            call_close="</atem:invoke>\n</atem:function_calls>",
            between="<|eom|><|start|>assistant",
            key_open='<atem:parameter name="',
            key_close='">',
            value_close="</atem:parameter>\n",
        ),
    ),
    Syntax(  # Inkling
        reasoning=Reasoning("<|content_thinking|>", "<|end_message|><|message_model|>"),
        content_open="<|content_text|>",
        content_close="<|end_message|>",
        header="<|message_model|>",
        calls=CallSyntax(
            style=Style.JSON,
            call_open="",
            name_close=f'<|content_invoke_tool_json|>{{"name":"{SAME_NAME}","args":',
            call_close="}<|end_message|>",
            between="<|message_model|>",
        ),
    ),
    Syntax(  # Solar Open
        reasoning=Reasoning("<|think|>", "<|end|><|begin|>assistant"),
        content_open="<|content|>",
        content_close="<|end|>",
        header="<|begin|>assistant",
        calls=CallSyntax(
            style=Style.JSON,
            section_open="<|tool_calls|>",
            call_open=f"<|tool_call:begin|>{PROBE_ID}<|tool_call:name|>",
            name_close="<|tool_call:args|>",
            call_close="<|tool_call:end|>",
            section_close="<|calls|>",
        ),
    ),
    Syntax(  # Functionary 3.2
        content_open="all\n",
        header=">>>",
        calls=CallSyntax(style=Style.JSON, call_open="", name_close="\n", call_close="", between=">>>"),
    ),
)
"""Each is taken if it reads back the calls that the template renders."""

# OpenAI's Harmony format. Its templates name a call's recipient before the channel, and its models after it.
HARMONY = Syntax(
    reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    content_open="<|channel|>final<|message|>",
    content_close="<|end|>",
    preamble_open="<|channel|>commentary<|message|>",
    header="<|start|>assistant",
    calls=CallSyntax(
        style=Style.JSON,
        call_open="<|channel|>commentary to=functions.",
        name_close=" <|constrain|>json<|message|>",
        call_close="<|call|>",
        is_parallel=False,
    ),
)
_CHANNEL = r"<\|channel\|>"
_TO_MESSAGE = r"\s*(?:<\|constrain\|>)?\s*\w*\s*<\|message\|>"
HARMONY_TEMPLATE: Json = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "repeats": True},
        "content": {
            "open_pattern": rf"{_CHANNEL}(?:final|commentary){_TO_MESSAGE}",
            "close": ["<|end|>", "<|return|>"],
        },
        "tool_calls": {
            "open_pattern": rf"(?:{_CHANNEL}\w+)? to=(?:functions\.)?(?P<name>[^\s<]++)(?:{_CHANNEL}\w+)?{_TO_MESSAGE}",
            "close": "<|call|>",
            "repeats": True,
        },
    },
}
