"""Presents the Responses API's kinds of tool to the model as plain functions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from autodeploy.serve.agents import custom_tools
from autodeploy.serve.agents.toolset import DEFERRED, named
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, log_ignored

SEARCH = "tool_search"
_MAX_NAMESPACE_LENGTH = 256


class OfferedTool(NamedTuple):
    name: str
    namespace: str | None
    kind: str  # "function", "custom" or SEARCH.
    chat_tool: Json  # What the model is shown.


def flat_name(name: str, namespace: str | None) -> str:
    """A namespace is repeated in each of its tools' names, so its length is checked before theirs can be."""
    if namespace and len(namespace) > _MAX_NAMESPACE_LENGTH:
        raise ApiError(400, f"tools: a namespace's name is over the limit of {_MAX_NAMESPACE_LENGTH}", param="tools")
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def is_hosted_search(tool: Json) -> bool:
    return tool.get("type") == SEARCH and tool.get("execution") != "client"


def _chat_tool(tool: Json, name: str, preface: Any) -> Json:
    description = tool.get("description")
    if preface:
        description = f"{preface}\n{description}" if description else preface
    if tool["type"] == "custom":
        return custom_tools.as_function(name, description, tool.get("format"))
    details = {"description": description, "parameters": tool.get("parameters"), "strict": tool.get("strict")}
    return {"type": "function", "function": {"name": name} | {key: value for key, value in details.items() if value}}


def offered_tools(tools: Sequence[Any], namespace: str | None = None, preface: Any = None) -> Iterator[OfferedTool]:
    """Tools with no schema, such as web search, are skipped. A namespace's description opens that of its first tool."""
    for tool in tools:
        if not isinstance(tool, dict) or not isinstance(kind := tool.get("type"), str):
            raise ApiError(400, "tools must hold objects that have a type", param="tools")
        if kind not in ("function", "custom", "namespace", SEARCH) or is_hosted_search(tool):
            log_ignored("hosted or built-in tool", kind)
            continue
        if not isinstance(name := SEARCH if kind == SEARCH else tool.get("name"), str):
            raise ApiError(400, f"tools: a {kind} tool needs a name, beside its type", param="tools")
        if kind == "namespace":
            if namespace is not None or not isinstance(tool.get("tools"), list):
                raise ApiError(400, "tools: a namespace must hold a list of functions or custom tools", param="tools")
            yield from offered_tools(tool["tools"], name, tool.get("description"))
            continue
        chat_tool = _chat_tool(tool, flat_name(name, namespace), preface)
        yield OfferedTool(name, namespace, kind, chat_tool | {DEFERRED: tool.get(DEFERRED)})
        preface = None


def chat_choice(choice: Any) -> Any:
    """`tool_choice`, with the functions' flat names."""
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
        return choice | {"tools": list(map(chat_choice, choice["tools"]))}
    name, namespace = choice.get("name"), choice.get("namespace")
    if choice.get("type") in ("function", "custom") and isinstance(name, str) and isinstance(namespace, str | None):
        return named(flat_name(name, namespace))
    return named(SEARCH) if choice.get("type") == SEARCH else choice
