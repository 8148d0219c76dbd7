"""The specs that transformers' response parser runs: written from a `Syntax`, or given, and split for reading."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import regex

from autodeploy.base.errors import summary
from autodeploy.chat.messages import Json
from autodeploy.chat.syntax import INDEX, NAME, PROBE_ID, SAME_KEY, SAME_NAME, CallSyntax, Reasoning, Style, Syntax

_NOWHERE = "(?!)"
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
_SLOTS = {INDEX: r"\d+", SAME_NAME: NAME, SAME_KEY: r"[^<>\n]+?"}


def loose(text: str) -> str:
    """A pattern for the text, with any white space where it has some, and none around it."""
    # Mistral's models may leave out the id and its marker.
    if found := regex.search(rf"(\[[A-Z_]+\])?{PROBE_ID}", text):
        any_id = rf"(?:{regex.escape(found[1] or '')}[\w.:-]+)?"
        return loose(text[: found.start()]) + any_id + loose(text[found.end() :])
    pattern = r"\s*".join(map(regex.escape, text.split()))
    return "".join(_SLOTS.get(character, character) for character in pattern)


def _message_start(syntax: Syntax) -> str:
    """A pattern for a header, or for the place after one that the prompt or the reasoning has held."""
    header = regex.escape(syntax.header)
    return rf"(?:{header}|\A|(?<={header}))\s*" if syntax.header else ""


def _leading(calls: CallSyntax) -> str:
    """Each call takes the section's opener or the text between calls with it."""
    leading = "|".join(loose(text) for text in (calls.section_open, calls.between) if text.strip())
    return rf"(?:(?:{leading})\s*)?" if leading else ""


def _call_markers(syntax: Syntax, calls: CallSyntax) -> tuple[str, str, str]:
    """The patterns that open and close a region of calls, and the text that is left to close their section."""
    at_start = r"\A\s*(?=[\[{])"
    if calls.is_list:
        marker = loose(calls.section_open.rstrip().removesuffix("["))
        if calls.other_list_marker:
            marker += rf"|{loose(calls.other_list_marker)}(?=\s*+\[)"
        return marker or at_start, loose(calls.section_close.lstrip().removeprefix("]")), ""
    if calls.object_keys:
        if marker := loose(calls.call_open.rpartition("{")[0]):
            return _leading(calls) + marker, loose(calls.call_close.rpartition("}")[2]), calls.section_close
        return loose(calls.section_open) or at_start, loose(calls.section_close), ""
    named = rf"(?P<name>{NAME})\s*{loose(calls.name_close)}"
    if not calls.name_close.strip() and calls.style is not Style.TAGGED:  # Only its arguments tell it from text.
        named += r"(?=\{)"
    if not syntax.header or calls.section_open:
        start = f"(?:{regex.escape(syntax.header)})?" * bool(syntax.header) + _leading(calls)
        return rf"{start}{loose(calls.call_open)}\s*{named}", loose(calls.call_close), calls.section_close
    start = rf"{_message_start(syntax)}(?!{regex.escape(syntax.content_open.lstrip())})"
    return start + loose(calls.call_open) + named, loose(calls.call_close), calls.section_close


def template_for(syntax: Syntax) -> Json:
    """It only finds the regions. The content's `close_pattern` matches all the markers that stand around content."""
    fields: Json = {}
    openers = filter(None, (syntax.content_open, syntax.preamble_open))
    dropped = [_message_start(syntax) + regex.escape(opener.lstrip()) for opener in openers]
    dropped.append(loose(syntax.content_close))
    if reasoning := syntax.reasoning:
        fields["reasoning_content"] = {"open": reasoning.open, "close": reasoning.close}
        if syntax.header:
            opener = _message_start(syntax) + loose(reasoning.open)
            fields["reasoning_content"] = {"open_pattern": opener, "close": reasoning.close, "repeats": True}
        else:  # Some models close the reasoning that they skip.
            dropped.append(rf"\A\s*{regex.escape(reasoning.close)}\n*")
    if syntax.calls:
        opener, closer, section_close = _call_markers(syntax, syntax.calls)
        fields["tool_calls"] = {"open_pattern": opener, "repeats": True} | ({"close_pattern": closer} if closer else {})
        dropped.append(loose(section_close))
    fields["content"] = {"close_pattern": "|".join(filter(None, dropped))} if any(dropped) else {}
    return {"start_anchor_pattern": _NOWHERE, "fields": fields}


def check_template(spec: Any) -> None:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        json.dumps(spec)
        calls = load_response_template(spec).fields.get("tool_calls")
    except (ValueError, TypeError) as error:
        raise ValueError(f"response_template is not a spec for transformers' parser: {summary(error)}") from error
    if calls and calls.open_re is None:
        raise ValueError("response_template must give its tool_calls an open or an open_pattern")


def _pattern(field: Json, side: str) -> str | None:
    if (literals := field.get(side)) is None:
        return field.get(f"{side}_pattern")
    listed = [literals] if isinstance(literals, str) else literals
    return "|".join(map(regex.escape, sorted(listed, key=len, reverse=True)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def is_reasoning(field: str) -> bool:
    return field in _REASONING_FIELDS


@dataclass(frozen=True)
class ResponseTemplate:
    """A spec is run in two stages. The first only finds regions, so it cannot fail. The second reads a call.

    If it `is_derived`, its calls are read by their `call_syntax`. A given spec reads its own, and that syntax only
    shows a long call as it comes.
    """

    spec: Json
    call_syntax: CallSyntax | None = None
    is_derived: bool = False

    @property
    def calls(self) -> Json | None:
        return self.spec["fields"].get("tool_calls")

    @property
    def call_opener(self) -> str:
        return _pattern(self.calls or {}, "open") or _NOWHERE

    @property
    def call_closer(self) -> str:
        return _pattern(self.calls or {}, "close") or ""

    @property
    def content_closer(self) -> str:
        return _pattern(self.spec["fields"].get("content", {}), "close") or ""

    @property
    def calls_stand_anywhere(self) -> bool:
        """Whether their opener is a marker, and not just the start of the answer or of a message."""
        return r"\A" not in self.call_opener

    @property
    def marker_text(self) -> str:
        """A text in which all its markers occur."""
        own = self.call_syntax.texts if self.call_syntax else ()
        return "\n".join([*_strings(self.spec["fields"]), *own]).replace("\\", "")

    @property
    def has_regions(self) -> bool:
        """Whether an answer without calls can be more than its content."""
        return any(_pattern(field, "open") for name, field in self.spec["fields"].items() if name != "tool_calls")

    @property
    def _reasoning_field(self) -> Json:
        return next((field for name, field in self.spec["fields"].items() if is_reasoning(name)), {})

    @property
    def literal_reasoning(self) -> Reasoning | None:
        """The markers of reasoning, unless they are patterns. Of several spellings, the first."""
        opener, closer = (next(_strings(self._reasoning_field.get(side)), "") for side in ("open", "close"))
        return Reasoning(opener, closer) if opener and closer else None

    @property
    def repeats_reasoning(self) -> bool:
        return bool(self._reasoning_field.get("repeats"))

    def open_reasoning(self, prompt: str) -> str:
        """The end of a prompt that has just opened the reasoning, or else nothing."""
        openers = (_pattern(field, "open") for name, field in self.spec["fields"].items() if is_reasoning(name))
        found = (regex.search(rf"(?:{opener})\s*\Z", prompt[-200:]) for opener in openers if opener)
        return next((match[0] for match in found if match), "")

    def answer_so_far(self, prompt: str, last_message: str) -> str:
        """What the parser must have seen, to go on with the last message."""
        anchors = list(regex.finditer(_pattern(self.spec, "start_anchor"), prompt))
        return prompt[anchors[-1].end() :] if anchors else last_message

    def new_region_parser(self, *, with_calls: bool, prefix: str) -> Any:
        """The first stage. It never closes a call, whose value is its opener, all the rest, and any name in that."""
        from transformers.utils.chat_parsing import ResponseParser

        return ResponseParser(self._for_regions[with_calls], prefix=prefix)

    @functools.cached_property
    def _for_regions(self) -> dict[bool, Any]:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        return {with_calls: load_response_template(self._regions_spec(with_calls)) for with_calls in (False, True)}

    def _regions_spec(self, with_calls: bool) -> Json:
        fields = {}
        for name, field in self.spec["fields"].items():
            opener = _pattern(field, "open")
            delimiters = {key: field[key] for key in ("open", "open_pattern", "close", "close_pattern") if key in field}
            transform: Any = "{content}"
            if name == "tool_calls":
                delimiters = {"open_pattern": f"(?P<opener>{opener})"}
                has_name = self.call_syntax is not None and "(?P<name>" in self.call_opener
                transform = ["{opener}", "{content}", *["{name}"] * has_name]
            elif is_reasoning(name) and opener and not field.get("repeats"):  # Later on, its marker is only text.
                delimiters.pop("open", None)
                delimiters["open_pattern"] = rf"\A\s*(?:{opener})"
            if with_calls or name != "tool_calls":
                fields[name] = delimiters | {"content_args": {"strip": False}, "transform": transform}
        return {"start_anchor_pattern": _NOWHERE, "fields": fields or {"content": {}}}

    def for_one_call(self) -> Json:
        """The second stage, for which a call ends where its text does."""
        assert self.calls
        field = {key: value for key, value in self.calls.items() if key not in ("close", "close_pattern", "join")}
        if closer := _pattern(self.calls, "close"):
            field["close_pattern"] = rf"(?:{closer})\Z"
        return {"start_anchor_pattern": _NOWHERE, "fields": {"tool_calls": field | {"repeats": True}}}
