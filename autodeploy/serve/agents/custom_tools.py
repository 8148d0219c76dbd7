"""A custom tool takes one text, of any form or of a grammar's. The model sees it as a function of one string."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from autodeploy.chat.tools import CUSTOM_ARGUMENT, input_so_far
from autodeploy.core.outputs import AnswerPart, ToolCall
from autodeploy.serve.agents.toolset import named
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json


def as_function(name: Any, description: Any, form: Any) -> Json:
    """A chat's tool. In `form`, a chat holds the grammar under "grammar", and the Responses API beside its type."""
    if form is not None and not (isinstance(form, dict) and form.get("type") in ("text", "grammar")):
        raise ApiError(400, "tools: a custom tool's format must have the type 'text' or 'grammar'", param="tools")
    argument = {"type": "string", "description": "The tool's whole input, as plain text."}
    parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]}
    function = {"name": name, **({"description": description} if description else {}), "parameters": parameters}
    tool = {"type": "function", "function": function}
    if form and form["type"] == "grammar":
        given = form["grammar"] if isinstance(form.get("grammar"), dict) else form
        grammar = {key: given.get(key) for key in ("syntax", "definition")}
        argument["description"] += f" It must follow this {grammar['syntax']} grammar:\n{grammar['definition']}"
        tool["input_grammar"] = grammar
    return tool


def as_arguments(text: Any) -> str:
    return json.dumps({CUSTOM_ARGUMENT: text})


def as_content(call: ToolCall) -> AnswerPart:
    """For a call that its API has no form for."""
    return AnswerPart("content", f"{call.name}({call.arguments})")


def with_bare_inputs(parts: Sequence[AnswerPart], names: Collection[str]) -> list[AnswerPart]:
    """A call of one of these carries its input in place of JSON. Without one it is malformed, and so content."""
    shown = []
    for part in parts:
        if not (part.call and part.call.name in names):
            shown.append(part)
        elif (text := input_so_far(part.call.arguments)) is not None:
            shown.append(part._replace(call=ToolCall(part.call.name, text)))
        elif part.is_whole:
            shown.append(as_content(part.call))
    return shown


def _custom(given: Any) -> Json | None:
    """What a chat's custom tool, call or choice says."""
    if not (isinstance(given, dict) and given.get("type") == "custom"):
        return None
    if not (isinstance(custom := given.get("custom"), dict) and isinstance(custom.get("name"), str)):
        raise ApiError(400, "What has the type 'custom' needs an object 'custom', with a name", param="tools")
    return custom


def custom_names(chat_tools: Sequence[Json]) -> set[str]:
    return {custom["name"] for custom in map(_custom, chat_tools) if custom}


def function_tool(chat_tool: Json) -> Json:
    custom = _custom(chat_tool)
    return as_function(custom["name"], custom.get("description"), custom.get("format")) if custom else chat_tool


def function_call(chat_call: Any) -> Any:
    if not (custom := _custom(chat_call)):
        return chat_call
    function = {"name": custom["name"], "arguments": as_arguments(custom.get("input", ""))}
    return {"id": chat_call.get("id"), "type": "function", "function": function}


def function_choice(chat_choice: Any) -> Any:
    if custom := _custom(chat_choice):
        return named(custom["name"])
    allowed = chat_choice.get("allowed_tools") if isinstance(chat_choice, dict) else None
    if isinstance(allowed, dict) and isinstance(allowed.get("tools"), list):
        return chat_choice | {"allowed_tools": allowed | {"tools": list(map(function_choice, allowed["tools"]))}}
    return chat_choice
