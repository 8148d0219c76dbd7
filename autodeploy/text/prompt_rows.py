"""A row of a prompt file: its prompt or conversation, and what each of its other fields means."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from autodeploy.base.flag_values import json_or_text
from autodeploy.base.log import logger
from autodeploy.base.validation import meant_name
from autodeploy.core.outputs import RequestOutput, record_of
from autodeploy.core.sampling import SamplingParams
from autodeploy.text.prompts import Encoded, PromptEncoder, implied_by
from autodeploy.text.record_files import TEXT_FIELDS, Record

Json = dict[str, Any]

_CONVERSATION_FIELDS = "messages", "conversations", "conversation"
_PROMPT_OPTIONS = "tools", "reasoning_effort", "chat_template_kwargs", "continue_final_message"
_ANSWER_OPTIONS = "tool_choice", "parallel_tool_calls"
_SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))
_SETTINGS = *_PROMPT_OPTIONS, *_ANSWER_OPTIONS, *_SAMPLING_FIELDS, "sampling_params"
_MESSAGE_FIELDS = "role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning", "thinking"
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    "observation": "tool",
}
_ROLES = "system", "developer", "user", "assistant", "tool"
_MAX_NAMED = 20


@dataclasses.dataclass(frozen=True)
class PromptRow:
    place: str  # Empty for a prompt that is in no file.
    prompt: str | list[Json]  # A text, or messages.
    system: str | None = None
    options: Json = dataclasses.field(default_factory=dict)  # Those of `LLM.chat`.
    sampling: Json = dataclasses.field(default_factory=dict)
    ids: Json = dataclasses.field(default_factory=dict)
    unused: tuple[str, ...] = ()  # The names of its other fields.

    @property
    def messages(self) -> list[Json]:
        given = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        system = {"role": "system", "content": self.system}
        return [system, *given] if self.system and system != given[0] else given

    @property
    def chat_fields(self) -> list[str]:
        """What it has that only a chat template can show."""
        return ["messages"] * (not isinstance(self.prompt, str)) + ["system"] * bool(self.system) + list(self.options)

    @property
    def label(self) -> Json:
        """What its answer's line starts with."""
        return self.ids | {"prompt" if isinstance(self.prompt, str) else "messages": self.prompt}

    def naming_its_place(self) -> contextlib.AbstractContextManager[None]:
        return _at(self.place)

    def encoded(self, encoder: PromptEncoder, params: SamplingParams | None = None, *, raw: bool) -> Encoded:
        """To be answered. A text is a user's message, unless `raw` is set or the model has no chat template."""
        if not self.chat_fields and (raw or not encoder.chat_formats.has_template):
            return encoder.encode(self.prompt)
        if raw or not (encoder.chat_formats.has_template or encoder.takes_images):
            reason = "--raw leaves that out" if raw else "this model has none"
            raise ValueError(f"a row with {' and '.join(self.chat_fields)} needs the chat template, and {reason}")
        continues = bool(self.options.get("continue_final_message"))
        if self.messages[-1]["role"] == "assistant" and not continues:
            raise ValueError(
                "the conversation ends with an answer: remove that, or set the row's continue_final_message to true"
            )
        options = chat_arguments(self.options) | implied_by(params) | {"sanitize_control_tokens": True}
        prompt = encoder.encode_chat(self.messages, add_generation_prompt=not continues, **options)
        prompt.warn_of_unread_calls()
        return prompt


def chat_arguments(options: Json) -> Json:
    """A row's options under the names that `encode_chat` has for them."""
    return {"variables" if name == "chat_template_kwargs" else name: value for name, value in options.items()}


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not place:
            raise
        raise ValueError(f"{place}: {error}") from error


def _message(turn: Any, number: int) -> Json:
    if not isinstance(turn, Mapping):
        raise ValueError(f"message {number} must be an object with role and content, or from and value")
    renamed = {} if "role" in turn else _SHAREGPT_FIELDS
    message = {renamed.get(str(name), str(name)): value for name, value in turn.items()}
    role = _SHAREGPT_ROLES.get(str(message.get("role")), message.get("role"))
    content = message.get("content")
    if role not in _ROLES:
        raise ValueError(f"message {number} has the role {role!r:.40}, which is none of {', '.join(_ROLES)}")
    is_blank = not (content.strip() if isinstance(content, str) else content)
    if is_blank and role in ("user", "assistant") and not message.get("tool_calls"):
        raise ValueError(f"message {number} is empty")
    return message | {"role": role}


def _messages(turns: Any) -> list[Json]:
    if not isinstance(turns, list | tuple) or not turns:
        raise ValueError("a conversation must be a list of at least one message")
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _from_json(text: str) -> Any:
    """The text itself if it is not JSON. A spreadsheet writes truth values in capitals."""
    return json_or_text(text.lower() if text.strip().lower() in ("true", "false") else text)


def _typed(name: str, cell: str) -> Any:
    if name not in _SETTINGS or name in ("regex", "prediction", "json_schema"):
        return cell
    value = _from_json(cell)
    return cell if name == "stop" and not isinstance(value, list) else value


def _fields(record: Record) -> Json:
    """Those that are not null, since a table's exporter gives each row the fields of all."""
    value = record.value()
    if not isinstance(value, Mapping):
        return {"messages" if isinstance(value, list | tuple) else "prompt": value}
    given = {str(name): setting for name, setting in value.items() if setting is not None}
    return {name: _typed(name, cell) for name, cell in given.items()} if record.is_of_table else given


def _take_options(fields: Json) -> Json:
    options = {name: fields.pop(name) for name in (*_PROMPT_OPTIONS, *_ANSWER_OPTIONS) if name in fields}
    tools = options.pop("tools", None)
    if tools := _from_json(tools) if isinstance(tools, str) else tools:  # ShareGPT's files hold them as JSON text.
        if not isinstance(tools, list):
            raise ValueError("tools must be a list, or one as JSON")
        options["tools"] = tools
    if not isinstance(options.get("chat_template_kwargs", {}), Mapping):
        raise ValueError("chat_template_kwargs must be an object")
    if not isinstance(options.get("continue_final_message", False), bool):
        raise ValueError("continue_final_message must be true or false")
    return options


def _is_whole(value: Any) -> bool:
    """pandas writes the integers of a column with gaps as floats."""
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def _take_sampling(fields: Json) -> Json:
    sampling = {name: fields.pop(name) for name in _SAMPLING_FIELDS if name in fields}
    if not isinstance(nested := fields.pop("sampling_params", {}), Mapping):
        raise ValueError("sampling_params must be an object")
    for name, value in nested.items():
        if value is not None and sampling.setdefault(name, value) != value:
            raise ValueError(f"{name} and the one in sampling_params disagree: give only one")
    return {name: int(value) if _is_whole(value) else value for name, value in sampling.items()}


def _is_conversation(name: str, value: Any) -> bool:
    is_of_messages = isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)
    return name in _CONVERSATION_FIELDS or is_of_messages


def row_of(record: Record, *, prefers_conversation: bool = False) -> PromptRow:
    """A row that has both a text and a conversation is taken for the text, unless `prefers_conversation`."""
    fields = _fields(record)
    names = (*_CONVERSATION_FIELDS, *TEXT_FIELDS) if prefers_conversation else (*TEXT_FIELDS, *_CONVERSATION_FIELDS)
    name = next((name for name in names if name in fields), "")
    given = fields.pop(name, None)
    prompt: str | list[Json]
    unused = []
    if _is_conversation(name, given):
        with _at(record.place):
            prompt = _messages(given)
    elif not name:
        raise ValueError(
            f"{record.place}: expected a string, or an object with text under one of {', '.join(TEXT_FIELDS)}, "
            f"or with a conversation under {' or '.join(_CONVERSATION_FIELDS[:2])}"
        )
    else:
        prompt = Record(record.place, {name: given}).prompt()
        unused = ["turns[1:]"] if isinstance(given, list) and given[1:] else []
    with _at(record.place):
        if not isinstance(system := fields.pop("system", None), str | None):
            raise ValueError(f"system must be a string; got {system!r:.80}")
        options, sampling = _take_options(fields), _take_sampling(fields)
    ids = {name: value for name, value in fields.items() if name == "id" or name.endswith("_id")}
    unused += [name for name in fields if name not in ids]
    return PromptRow(record.place, prompt, system, options, sampling, ids, tuple(unused))


def answer_fields(row: PromptRow) -> list[str]:
    """Those that leave its prompt as it is."""
    return [*row.sampling, *(name for name in row.options if name in _ANSWER_OPTIONS)]


def warn_of_unused(rows: Iterable[PromptRow], also: Callable[[PromptRow], Iterable[str]] = lambda _: ()) -> None:
    """Names each field once. `also` gives a row's known fields for which the command has no use."""
    places: dict[str, str] = {}
    places_in_messages: dict[str, str] = {}
    for row in rows:
        for name in (*row.unused, *also(row)):
            places.setdefault(name, row.place)
        for name in (name for message in row.messages for name in message if name not in _MESSAGE_FIELDS):
            places_in_messages.setdefault(name, row.place)
    known = ("system", *_SETTINGS)
    for name, place in list(places.items())[:_MAX_NAMED]:
        meant = None if name in known else meant_name(name, known)
        hint = f" Did you mean {meant!r}?" if meant else ""
        logger.warning("%s: %.80a is not used, here or in later rows.%s", place, name, hint)
    if rest := list(places)[_MAX_NAMED:]:
        logger.warning("Nor are these used: %.2000s", ", ".join(map(ascii, rest)))
    for name, place in list(places_in_messages.items())[:_MAX_NAMED]:
        logger.warning("%s: %.80a, in a message, is left to the chat template.", place, name)


def answer_of(wait: Callable[[], RequestOutput]) -> Json:
    """What `record_of` gives, and the parts of a chat's answer."""
    record = record_of(wait)
    if "error" in record or (output := wait().outputs[0]).content is None:
        return record
    calls = list(map(dataclasses.asdict, output.tool_calls))
    return record | {"content": output.content, "reasoning_content": output.reasoning_content, "tool_calls": calls}
