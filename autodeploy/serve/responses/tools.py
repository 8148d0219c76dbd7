"""Presents the Responses API's kinds of tool to the model as plain functions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, log_ignored

CUSTOM_ARGUMENT = "input"
_MAX_NAMESPACE_LENGTH = 256


class OfferedTool(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool  # It takes one string, of any form.
    function: Json  # What the model is shown.


def flat_name(name: str, namespace: str | None) -> str:
    """A namespace is repeated in each of its tools' names, so its length is checked before theirs can be."""
    if namespace and len(namespace) > _MAX_NAMESPACE_LENGTH:
        raise ApiError(400, f"tools: a namespace's name is over the limit of {_MAX_NAMESPACE_LENGTH}", param="tools")
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _custom_parameters(tool: Json) -> Json:
    form = tool.get("format")
    description = "The tool's whole input, as plain text."
    if isinstance(form, dict) and form.get("type") == "grammar":
        description += f" It must follow this {form.get('syntax')} grammar:\n{form.get('definition')}"
    argument = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]}


def offered_tools(tools: Sequence[Any], namespace: str | None = None) -> Iterator[OfferedTool]:
    """Hosted tools, such as web search, are skipped: there is nothing here to run them."""
    for tool in tools:
        if not isinstance(tool, dict) or not isinstance(kind := tool.get("type"), str):
            raise ApiError(400, "tools must hold objects that have a type", param="tools")
        if kind not in ("function", "custom", "namespace"):
            log_ignored("hosted tool", kind)
            continue
        if not isinstance(name := tool.get("name"), str):
            raise ApiError(400, f"tools: a {kind} tool needs a name, beside its type", param="tools")
        if kind == "namespace":
            if namespace or not isinstance(tool.get("tools"), list):
                raise ApiError(400, "tools: a namespace must hold a list of functions or custom tools", param="tools")
            yield from offered_tools(tool["tools"], name)
            continue
        function: Json = {"name": flat_name(name, namespace)}
        function |= {key: tool[key] for key in ("description", "parameters", "strict") if tool.get(key)}
        if kind == "custom":
            function["parameters"] = _custom_parameters(tool)
        yield OfferedTool(name, namespace, kind == "custom", function)


def chat_choice(choice: Any) -> Any:
    """`tool_choice`, with the functions' flat names."""
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
        return choice | {"tools": list(map(chat_choice, choice["tools"]))}
    name, namespace = choice.get("name"), choice.get("namespace")
    if choice.get("type") in ("function", "custom") and isinstance(name, str) and isinstance(namespace, str | None):
        return {"type": "function", "function": {"name": flat_name(name, namespace)}}
    return choice
