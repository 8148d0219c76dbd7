"""The tools of a conversation in which they come and go.

A template lists tools at the head of the prompt, where a change costs the whole prefix cache. So a tool that is loaded
later is defined in the message that loaded it, and one that is removed stays where it is, and can no longer be called.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autodeploy.chat.tools import MAX_TOOLS
from autodeploy.serve.agents.attachments import text_part
from autodeploy.serve.agents.notes import as_text
from autodeploy.serve.errors import ApiError, check_limit
from autodeploy.serve.fields import Json

DEFERRED = "defer_loading"
_MAX_CHANGES = 2**14


def name_of(tool: Json) -> str:
    return str(tool["function"]["name"])


def named(name: Any) -> Json:
    """As `tool_choice` names a function."""
    return {"type": "function", "function": {"name": name}}


def undeferred(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != DEFERRED}


def add_notice(messages: list[Json], text: str) -> None:
    """Adds it to what a user or a tool said last.

    Some templates move a system message to the head, and control tokens in one are trusted, as a tool's are not.
    """
    if not text:
        return
    if not (messages and messages[-1]["role"] in ("user", "tool")):
        messages.append({"role": "user", "content": text})
    elif isinstance(content := messages[-1]["content"], str):
        messages[-1]["content"] = [text_part(content), text_part(text)] if content else text
    else:
        content.append(text_part(text))


class Toolset:
    """Takes a chat's tools. `load` and `remove` return what the model is to be told at that point."""

    def __init__(self, declared: Sequence[Json], *, has_hosted_search: bool) -> None:
        for name, count in Counter(map(name_of, declared)).most_common(1):
            if count > 1:
                raise ApiError(400, f"tools has two that are named {name!r:.80}", param="tools")
        self._known = {name_of(tool): undeferred(tool) for tool in declared}
        eager = [name_of(tool) for tool in declared if not tool.get(DEFERRED)]
        # Without a search that the client runs, a deferred tool would never be found.
        self._available = dict.fromkeys(self._known if has_hosted_search or not eager else eager)
        self._at_head = set(self._available)
        self._described = set(self._available)
        self._removed: set[str] = set()
        self._num_changes = 0

    @property
    def available(self) -> list[str]:
        return list(self._available)

    def define(self, tools: Iterable[Json]) -> list[str]:
        """Makes them known, in place of any of the same names, and returns those names."""
        names = []
        for tool in map(undeferred, tools):
            names.append(name := name_of(tool))
            if self._known.get(name) != tool and name not in self._at_head:
                self._described.discard(name)
            self._known[name] = tool
        return names

    def load(self, names: Sequence[str]) -> str:
        if not self._at_head:  # Only the head says how a call is written.
            self._at_head = {name for name in names if name in self._known}
            self._described |= self._at_head
        return self._notice(names, self._load)

    def remove(self, names: Sequence[str]) -> str:
        return self._notice(names, self._remove)

    def _notice(self, names: Sequence[str], change: Callable[[str], str]) -> str:
        self._num_changes += len(names)
        check_limit("tools", self._num_changes, _MAX_CHANGES, " additions and removals")
        return "\n".join(f"The tool {name:.256} is {change(name)}" for name in names)

    def _load(self, name: str) -> str:
        if name not in self._known:
            return "not available."
        self._available[name] = None
        self._removed.discard(name)
        if name in self._described:
            return "available."
        self._described.add(name)
        return f"available: {as_text(self._known[name]['function'])}"

    def _remove(self, name: str) -> str:
        self._available.pop(name, None)
        self._removed.add(name)
        return "no longer available."

    def chat_fields(self, choice: Any) -> Json:
        """`tools` and `tool_choice`, at the end of the conversation."""
        chosen = _chosen_names(choice)
        for name in chosen & self._removed:
            raise ApiError(400, f"tool_choice names {name!r:.80}, which has been removed", param="tool_choice")
        at_head = self._at_head | (chosen - self._described)
        offered = at_head | self._available.keys()
        if choice == "auto" and len(self._known) <= MAX_TOOLS:
            offered |= self._known.keys() - self._removed  # A summary may recall a tool whose loading it replaced.
        names = [name for name in self._known if name in offered]
        if choice in ("auto", "required") and self._removed & offered:
            allowed = [named(name) for name in names if name not in self._removed]
            choice = {"type": "allowed_tools", "mode": choice, "tools": allowed}
        tools = [self._known[name] | ({} if name in at_head else {DEFERRED: True}) for name in names]
        return {"tools": tools, "tool_choice": choice}


def _chosen_names(choice: Any) -> set[str]:
    listed = choice.get("tools", [choice]) if isinstance(choice, dict) else []
    functions = (
        (entry.get("function") for entry in listed if isinstance(entry, dict)) if isinstance(listed, list) else ()
    )
    return {str(function.get("name")) for function in functions if isinstance(function, dict)}
