"""Goes through a request's items in order, and finds a chat's messages and the tools that each point has."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from autodeploy.chat.messages import QUOTES_OTHERS
from autodeploy.serve.agents.attachments import left_out
from autodeploy.serve.agents.toolset import DEFERRED, Toolset, add_notice, name_of
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, log_ignored
from autodeploy.serve.responses import items
from autodeploy.serve.responses.tools import SEARCH, OfferedTool, flat_name, is_hosted_search, offered_tools


def _is_the_assistants(item: items.Item) -> bool:
    is_said = isinstance(item, items.Message) and item.role == "assistant"
    return is_said or isinstance(item, items.Call | items.Thought)


def _lines(parts: Sequence[Json]) -> str:
    texts = (part if part["type"] == "text" else left_out("attachment") for part in parts)
    return "\n".join(filter(None, (part["text"] for part in texts)))


def _as_turn(group: Sequence[items.Item]) -> Json:
    said = [part for item in group if isinstance(item, items.Message) for part in item.content]
    thought = [part for item in group if isinstance(item, items.Thought) for part in item.content or item.summary]
    return {
        "role": "assistant",
        "content": _lines([part.as_part() for part in said]),
        "reasoning_content": _lines([part.as_part() for part in thought]) or None,
        "tool_calls": [item.as_chat_call() for item in group if isinstance(item, items.Call)],
        QUOTES_OTHERS: any(isinstance(item, items.Message) and item.is_note for item in group) or None,
    }


class History:
    """The assistant's neighbouring items are one turn. Tools that come before all other items count as declared."""

    def __init__(self, instructions: str | None, given: Sequence[items.Item], tools: Sequence[Json]) -> None:
        self.messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
        self.tools: dict[str, OfferedTool] = {}  # By the names that the model is shown.
        self._namespaces: defaultdict[str | None, dict[str, None]] = defaultdict(dict)
        opening = list(itertools.takewhile(lambda item: getattr(item, "type", None) == "additional_tools", given))
        declared = [*tools, *(tool for item in opening if isinstance(item, items.MoreTools) for tool in item.tools)]
        self.toolset = Toolset(self._chat_tools(declared), has_hosted_search=any(map(is_hosted_search, declared)))
        for is_turn, group in itertools.groupby(given[len(opening) :], _is_the_assistants):
            if is_turn:
                self.messages.append(_as_turn(list(group)))
                continue
            for item in group:
                self._add(item)

    def _chat_tools(self, tools: Sequence[Json]) -> list[Json]:
        offered = list(offered_tools(tools))
        for tool in offered:
            self.tools[name_of(tool.chat_tool)] = tool
            self._namespaces[tool.namespace][name_of(tool.chat_tool)] = None
        return [tool.chat_tool for tool in offered]

    def _add(self, item: items.Item) -> None:
        if isinstance(item, items.Message):
            self.messages.append({"role": item.role, "content": items.chat_content(item.content)})
        elif isinstance(item, items.Output):
            self.messages.append(item.as_message())
        elif isinstance(item, items.Update):
            self._update(item.tools)
        else:
            assert isinstance(item, items.MoreTools)
            self._add_tools(item)

    def _add_tools(self, item: items.MoreTools) -> None:
        is_found = item.type == "tool_search_output"
        notice = self.toolset.load(self._defined(item.tools, with_deferred=is_found))
        if is_found and item.call_id and item.execution == "client":
            result = notice or "No tools were found."
            self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
        else:
            add_notice(self.messages, notice)

    def _defined(self, tools: Sequence[Json], *, with_deferred: bool = False) -> list[str]:
        """Returns the names to load. A deferred tool waits for the client's search, if there is one."""
        chat_tools = self._chat_tools(tools)
        self.toolset.define(chat_tools)
        waits = not with_deferred and SEARCH in self.tools
        return [name_of(tool) for tool in chat_tools if not (waits and tool[DEFERRED])]

    def _names(self, reference: items.Reference) -> list[str]:
        if reference.type == "namespace":
            return list(self._namespaces[reference.name])
        if reference.type in ("function", "custom"):
            return [flat_name(reference.name, reference.namespace)]
        if reference.type == SEARCH and SEARCH in self.tools:
            return [SEARCH]
        log_ignored("hosted or built-in tool", reference.type)
        return []

    def _update(self, update: items.ToolUpdate) -> None:
        if update.replace is not None:
            add_notice(self.messages, self.toolset.remove(self.toolset.available))
        for reference in update.remove:
            add_notice(self.messages, self.toolset.remove(self._names(reference)))
        for entry in update.entries:
            if (entry.definition is None) == (entry.reference is None):
                raise ApiError(400, "input: a tool to add needs a definition or a reference", param="input")
            names = self._names(entry.reference) if entry.reference else self._defined([entry.definition or {}])
            add_notice(self.messages, self.toolset.load(names))
