"""The two syntaxes that no template shows."""

from autodeploy.chat.messages import Json
from autodeploy.chat.syntax import CallSyntax, Reasoning, Style, Syntax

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

# OpenAI's Harmony format. Its templates name a call's recipient before the channel, and its models after it.
HARMONY = Syntax(
    reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    content_open="<|channel|>final<|message|>",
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
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
