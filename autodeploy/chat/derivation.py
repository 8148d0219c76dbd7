"""Learns a model's syntax from its chat template, by rendering turns with sentinels and reading what lies between."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from autodeploy.chat.messages import THINKING_PART, Json, Message
from autodeploy.chat.rendering import render_as_is
from autodeploy.chat.syntax import CDATA_OPEN, INDEX, PROBE_ID, TAG, CallSyntax, Reasoning, Style

_QUESTION, _ANSWER, _THOUGHT = "probequestion", "probeanswer", "probethought"
_NAMES = "probefirst", "probesecond"
_ARGUMENTS = {"probekeya": "probevaluea", "probekeyb": "probevalueb"}
_TYPED_ARGUMENTS = {"probekeya": " two\n  lines", "probenumber": 7, "probelist": [{"deep": True}]}
_TYPES = {"probekeya": "string", "probekeyb": "string", "probenumber": "integer", "probelist": "array"}
PROBE_TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A probe",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind, "description": "A probe"} for key, kind in _TYPES.items()},
                "required": [],
            },
        },
    }
    for name in _NAMES
]
TYPED_CALL: Json = {"name": _NAMES[0], "arguments": _TYPED_ARGUMENTS}
_REASONING_KEYS = "reasoning_content", "reasoning", THINKING_PART  # transformers copies the first to `thinking`.

# Texts are compared by these, so that <think> and <tool_call> have nothing in common.
_ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_COUNT = re.compile(r"(?<![\w.])[0-2](?![\w.])")
_SAMPLES = {"integer": 7, "number": 7.5, "boolean": True, "null": None, "array": [7], "object": {"probekeyb": 7}}
_EMPTY_PAIR = re.compile(r"(<([^<>/\s]+)>)\s*(</\2>)\s*$")


def _common_atoms(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [atom for atom, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _common_start(first: str, second: str) -> str:
    return "".join(_common_atoms(_ATOM.findall(first), _ATOM.findall(second)))


def _common_end(first: str, second: str) -> str:
    return "".join(reversed(_common_atoms(_ATOM.findall(first)[::-1], _ATOM.findall(second)[::-1])))


def _gaps(text: str, sentinels: Sequence[str]) -> list[str]:
    """What lies before, between and after the sentinels, which must all be there."""
    gaps = []
    for sentinel in sentinels:
        gap, found, text = text.partition(sentinel)
        if not found:
            raise ValueError("it leaves out a part of a call")
        gaps.append(gap)
    return [*gaps, text]


def _has_call(turn: str) -> bool:
    return any(sentinel in turn for sentinel in (_NAMES[0], *_TYPED_ARGUMENTS))


def with_reasoning(message: Message, key: str, text: str) -> Message:
    return message._replace(thinking_part=text) if key == THINKING_PART else message.with_fields(**{key: text})


def calling(functions: Sequence[Json], text: str = "") -> Message:
    calls = [{"id": PROBE_ID, "type": "function", "function": function} for function in functions]
    return Message.checked({"role": "assistant", "content": text, "tool_calls": calls})


class ReasoningFound(NamedTuple):
    markers: Reasoning | None = None
    key: str | None = None  # Where the template reads a past turn's reasoning.
    ends_line: bool = False  # Whether the closer starts a line of its own.


class Prober:
    """`apply` is the tokenizer's `apply_chat_template`, for one template. A probe that it refuses gives no text."""

    def __init__(self, apply: Callable[..., str], source: str, *, prefers_parts: bool) -> None:
        self._apply = apply
        self._source = source
        self._prefers_parts = prefers_parts

    def _render(self, *answer: Message, **options: Any) -> str:
        with contextlib.suppress(ValueError):
            messages = [Message.of("user", _QUESTION), *answer]
            return render_as_is(partial(self._apply, **options), messages, prefers_parts=self._prefers_parts)
        return ""

    def _turn(self, answer: Message) -> str:
        return self._render(answer, tools=PROBE_TOOLS if self.takes_tools else None).rpartition(_QUESTION)[2]

    @cached_property
    def renders(self) -> bool:
        return bool(self._render(add_generation_prompt=True))

    @cached_property
    def takes_tools(self) -> bool:
        """False only if it is the tools that make it raise."""
        return bool(self._render(tools=PROBE_TOOLS, add_generation_prompt=True)) or not self.renders

    def needs_reasoning(self) -> bool:
        """Whether it raises for a past turn that has no `reasoning_content`, and takes an empty one."""
        turns = Message.of("assistant", _ANSWER), calling([TYPED_CALL])
        return any(not self._turn(turn) and self._turn(turn.with_fields(reasoning_content="")) for turn in turns)

    def asks_for(self, calls: CallSyntax) -> bool:
        """Whether its own prompt describes that form of JSON object."""
        prompt = self._render(tools=PROBE_TOOLS, add_generation_prompt=True)
        return calls.marker in prompt and all(f'"{key}"' in prompt for key in calls.object_keys or ())

    def shows_id_for_name(self, calls: CallSyntax) -> bool:
        """Whether it renders a call after that form's marker, with its id and without its name."""
        turn = self._turn(calling([TYPED_CALL]))
        return calls.marker in turn and PROBE_ID in turn and _NAMES[0] not in turn

    def shows_result(self) -> bool:
        return _ANSWER in self._render(Message.of("assistant", "Hi"), Message.of("tool", _ANSWER))

    def turn_of_calls(self, functions: Sequence[Json]) -> str:
        return self._turn(calling(functions))

    def shows_tools(self, tools: list[Json] = PROBE_TOOLS) -> bool:
        return _NAMES[0] in self._render(tools=tools, add_generation_prompt=True)

    def shows_bare_tools(self) -> bool:
        """Whether it takes a tool without a description or parameters."""
        return self.shows_tools([{"type": "function", "function": {"name": _NAMES[0]}}])

    def shows_calls(self) -> bool:
        return _has_call(self._turn(calling([TYPED_CALL])))

    def shows_text_beside_calls(self) -> bool:
        turn = self._turn(calling([TYPED_CALL], _ANSWER))
        return _ANSWER in turn and _has_call(turn)

    def shows_preamble(self, opener: str) -> bool:
        return opener + _ANSWER in self._turn(calling([TYPED_CALL], _ANSWER))

    def drops_text_beside_answered_calls(self) -> bool:
        """Whether it takes that text for reasoning, and leaves it out once an answer follows."""
        result = Message.of("tool", "Done").with_fields(tool_call_id=PROBE_ID)
        text = self._render(calling([TYPED_CALL], _ANSWER), result, Message.of("assistant", "Done"), tools=PROBE_TOOLS)
        return bool(text) and _ANSWER not in text

    def drops_keyword_parameters(self) -> bool:
        """Whether it leaves out a parameter that is named as one of a schema's keywords is."""

        def shows(name: str) -> bool:
            parameters = {"type": "object", "properties": {name: {"type": "string", "description": _THOUGHT}}}
            tool = PROBE_TOOLS[0] | {"function": PROBE_TOOLS[0]["function"] | {"parameters": parameters}}
            return _THOUGHT in self._render(tools=[tool], add_generation_prompt=True)

        return shows("probekeya") and not shows("description")

    def trims_parts(self) -> bool:
        """Whether it loses the white space where one text part meets the next."""
        parts = [{"type": "text", "text": text} for text in (f"{_ANSWER}\t", f"\t{_THOUGHT}")]
        text = self._render(Message.of("assistant", "Hi"), Message.checked({"role": "user", "content": parts}))
        between = re.search(rf"{_ANSWER}(\s*){_THOUGHT}", text)
        return between is not None and between[1].count("\t") < 2

    def thinking_prompt(self) -> str:
        return self._render(add_generation_prompt=True, enable_thinking=True, thinking=True)

    def shows_reasoning_beside_content(self, key: str) -> bool:
        """Whether a turn with calls may have both."""
        return bool(self._turn(with_reasoning(calling([TYPED_CALL], _ANSWER), key, _THOUGHT)))

    def reasoning(self) -> ReasoningFound:
        for key in _REASONING_KEYS:
            for message in (Message.of("assistant", _ANSWER), calling([TYPED_CALL])):
                before, found, after = self._turn(with_reasoning(message, key, _THOUGHT)).partition(_THOUGHT)
                opening = re.search(rf"(?:{TAG})\w*\s*$", before)
                closing = re.match(rf"\s*({TAG})", after)
                if found and opening and closing:
                    return ReasoningFound(Reasoning(opening[0].strip(), closing[1]), key, "\n" in closing[0])
        # A template that drops all reasoning still closes it at once when told not to think, or cuts history at it.
        unthinking = self._render(add_generation_prompt=True, enable_thinking=False, thinking=False)
        if pair := _EMPTY_PAIR.search(unthinking):
            return ReasoningFound(Reasoning(pair[1], pair[3]), ends_line="\n" in pair[0].rstrip())
        if "</think>" not in self._source:
            return ReasoningFound()
        return ReasoningFound(Reasoning("<think>", "</think>"), ends_line=self.thinking_prompt().endswith("<think>\n"))

    def written(self, functions: Sequence[Json], reasoning: Reasoning | None) -> str:
        """What the model writes for these calls: their turn, without what a turn of content has too."""
        before, _, after = self._turn(Message.of("assistant", _ANSWER)).partition(_ANSWER)
        text = self._turn(calling(functions))
        text = _without_empty(reasoning, text.removeprefix(_common_start(text, before)))
        text = text.removesuffix(_common_end(text, after))
        if (turn_end := re.match(rf"\s*({TAG})", after)) and text.rfind(turn_end[1]) > text.rfind("probe"):
            text = text.rpartition(turn_end[1])[0]  # Some templates go on to open the next turn.
        return text.strip()

    def around_content(self, reasoning: Reasoning | None) -> tuple[str, str]:
        """The pair of tags that content stands in, and calls do not. Most templates have none."""
        before, _, after = self._turn(Message.of("assistant", _ANSWER)).partition(_ANSWER)
        calls = self._turn(calling([TYPED_CALL]))
        opener = _without_empty(reasoning, before.removeprefix(_common_start(before, calls)))
        closer = re.match(TAG, after)
        is_pair = re.fullmatch(TAG, opener) and closer and closer[0] not in calls[calls.find(_NAMES[0]) :]
        return (opener, closer[0]) if is_pair and closer else ("", "")

    def calls(self, reasoning: Reasoning | None) -> CallSyntax:
        """Raises a `ValueError` if they are in no style that is known."""
        functions = [{"name": name, "arguments": _ARGUMENTS} for name in _NAMES]
        if _NAMES[1] not in (text := self.written(functions, reasoning)):
            before, after = _gaps(self.written(functions[:1], reasoning), _NAMES[:1])
            return self._with_types(replace(_styled(before, after), is_parallel=False), reasoning)
        first_index = 0
        if (counts := _COUNT.findall(text)) in (["0", "1"], ["1", "2"]):
            first_index, text = int(counts[0]), _COUNT.sub(INDEX, text)
        before, between, after = _gaps(text, _NAMES)
        call_open = _common_end(before, between)
        between = between.removesuffix(call_open)
        call_rest = _common_start(between, after)
        calls = replace(
            _styled(call_open, call_rest),
            first_index=first_index,
            section_open=before.removesuffix(call_open),
            between=between.removeprefix(call_rest),
            section_close=after.removeprefix(call_rest),
        )
        return self._with_types(calls, reasoning)

    def _with_types(self, calls: CallSyntax, reasoning: Reasoning | None) -> CallSyntax:
        """Adds how an argument's tags differ with its value."""
        if calls.style is not Style.TAGGED:
            return calls

        def after_key(value: Any) -> str:
            call = {"name": _NAMES[0], "arguments": {"probekeya": value}}
            return self.written([call], reasoning).partition("probekeya")[2]

        length = len(_ATOM.findall(calls.key_close))
        closes = {name: "".join(_ATOM.findall(after_key(value))[:length]) for name, value in _SAMPLES.items()}
        last = calls.key_close.rstrip()[-1:]
        typed = {
            name: close for name, close in closes.items() if close != calls.key_close and close.rstrip().endswith(last)
        }
        return replace(calls, typed_key_closes=typed, has_cdata=CDATA_OPEN in after_key("a <\n& b"))


def _without_empty(reasoning: Reasoning | None, text: str) -> str:
    """Without the empty reasoning that it starts with."""
    return re.sub(rf"^\s*{re.escape(reasoning.open)}\s*{re.escape(reasoning.close)}", "", text) if reasoning else text


def _json_around(text: str, sentinel: str) -> tuple[int, int, Any]:
    """The start, end and value of the innermost JSON object that holds the sentinel; `None` for the value if none."""
    start = text.rfind("{", 0, text.find(sentinel))
    with contextlib.suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(text, max(start, 0))
        return start, end, value if isinstance(value, dict) else None
    return 0, 0, None


def _styled(call_open: str, rest: str) -> CallSyntax:
    """The syntax of one call, from the text before its name and the text after."""
    start, end, arguments = _json_around(rest, next(iter(_ARGUMENTS)))
    if arguments == _ARGUMENTS:
        whole = _json_around((call_open + _NAMES[0] + rest).replace(INDEX, "0"), _NAMES[0])[2] or {}
        keys = [key for wanted in (_NAMES[0], _ARGUMENTS) for key, value in whole.items() if value == wanted]
        return CallSyntax(
            style=Style.JSON,
            call_open=call_open,
            name_close=rest[:start],
            call_close=rest[end:],
            object_keys=(keys[0], keys[1]) if len(keys) == 2 else None,
        )
    to_key, key_close, to_next, _, ending = _gaps(rest, [part for pair in _ARGUMENTS.items() for part in pair])
    key_open = _common_end(to_key, to_next)
    to_next = to_next.removesuffix(key_open)
    value_close = _common_start(to_next, ending)
    tagged = CallSyntax(
        style=Style.TAGGED,
        call_open=call_open,
        name_close=to_key.removesuffix(key_open),
        call_close=ending.removeprefix(value_close),
        key_open=key_open,
        key_close=key_close,
        value_close=value_close,
        separator=to_next.removeprefix(value_close),
    )
    if tagged.name_close.endswith("{") and key_close == ":" + value_close:
        name_close, call_close = tagged.name_close[:-1], tagged.call_close.removeprefix("}")
        return CallSyntax(
            style=Style.BRACED, call_open=call_open, name_close=name_close, call_close=call_close, quote=value_close
        )
    if tagged.name_close == "(" and key_close in ('="', "='"):
        return replace(tagged, style=Style.PYTHON, key_close="=", value_close="")
    if not (key_open.strip() and value_close.strip()):
        raise ValueError("its arguments are neither JSON nor in tags")
    return tagged
