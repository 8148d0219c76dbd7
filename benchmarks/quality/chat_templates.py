"""Checks tool calls with each chat template in a folder, such as models/templates in llama.cpp's sources.

No model runs. What a template renders for a turn of calls stands for what its model would write, and is read back a
token at a time. A template that renders no calls must get a prompt that says how to write them. Each is tried with
its markers as tokens, and as ordinary text. The exit status is 1 if a call is lost.
"""

import argparse
import contextlib
import itertools
import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from autodeploy.base.errors import summary
from autodeploy.chat import known
from autodeploy.chat.messages import Json
from autodeploy.runtime.grammar_vocabulary import GrammarVocabulary
from autodeploy.text.prompts import Encoded, PromptEncoder
from autodeploy.text.token_text import TokenText

_QUESTION = {"role": "user", "content": "Go on."}
_TYPES = {"path": "string", "text": "string", "count": "integer", "force": "boolean", "lines": "array"}
_PROPERTIES: Json = {name: {"type": kind, "description": name} for name, kind in _TYPES.items()}
_PROPERTIES["lines"]["items"] = {"type": "integer"}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Edits a file", "parameters": _PARAMETERS}}
    for name in ("edit", "edit_all")
]
_TYPED = {"name": "edit", "arguments": {"path": "7", "count": 7, "force": False, "lines": [1, 2]}}
_LONG = {"name": "edit_all", "arguments": {"text": "if a < b:\n    print('é', \"</b>\")\n" * 12 + "end"}}
_TURNS = [_TYPED], [_LONG], [{"name": "edit", "arguments": {}}], [_TYPED, _LONG]
_MARKER = re.compile(
    r"\]<\]minimax\[>\[|\uff5cDSML\uff5c|<[|\uff5c](?!DSML)[^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{3,}\]|</?[\w:|]*(?:think|tool_call)[\w:]*>"
)
_ATOM = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)


class Result(NamedTuple):
    verdict: str  # "own form", "generic form", "refused", "no chat" or "LOST".
    detail: str = ""


def _tokenizer(source: str, *, has_markers: bool) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    if has_markers:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in sorted(set(_MARKER.findall(source)))])
    return tokenizer


def _turn(functions: list[Json]) -> Json:
    calls = [{"id": f"call0000{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class _Trial:
    """One template with one tokenizer. Each check raises an `AssertionError` that says what is wrong."""

    def __init__(self, source: str, *, has_markers: bool) -> None:
        self._tokenizer = _tokenizer(source, has_markers=has_markers)
        self._encoder = PromptEncoder(self._tokenizer, len(self._tokenizer), 2**17)
        self._token_text = TokenText(self._tokenizer)
        self._vocabulary = GrammarVocabulary(self._token_text, len(self._tokenizer))

    def prompt(self, *later: Json, **options: Any) -> Encoded:
        defaults: Json = {"tools": _TOOLS, "add_generation_prompt": True, "reasoning_effort": "none"}
        return self._encoder.encode_chat([_QUESTION, *later], **defaults | options)

    def takes_a_question(self) -> bool:
        """Templates for speech or translation take no ordinary message, with tools or without."""
        for tools in (None, _TOOLS):
            with contextlib.suppress(ValueError):
                return bool(self.prompt(tools=tools))
        return False

    def check_reading(self, functions: list[Json]) -> None:
        prompt = self.prompt()
        assert prompt.plan and prompt.text
        form = prompt.plan.form
        rendered = self.prompt(_turn(functions), add_generation_prompt=False).text or ""
        asked, answered = (_ATOM.findall(text.rpartition("Go on.")[2]) for text in (prompt.text, rendered))
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(asked, answered, strict=False))
        text = "".join(answered[len(list(shared)) :])
        if form.syntax.calls and form.syntax.calls.is_bare:  # The end of the turn would be the model's end token.
            text = text[: text.rindex("}") + 1]
        self._check_read(prompt, text, functions)

    def check_forcing(self, functions: list[Json]) -> None:
        prompt = self.prompt(tool_choice="required")
        assert prompt.plan and prompt.plan.form.syntax.calls
        text = prompt.plan.form.syntax.header * prompt.plan.lacks_header + prompt.plan.form.syntax.calls.write(
            functions
        )
        grammar = prompt.plan.grammar(None, ()) or ""
        matcher = self._vocabulary.matchers(grammar, prompt.plan.form.grammar_ids.values())[0]()
        assert matcher.consume_tokens(self._ids(text)) and matcher.is_accepting(), f"its grammar refuses {text!r:.200}"
        self._check_read(prompt, text, functions)

    def check_history(self) -> None:
        result = {"role": "tool", "tool_call_id": "call00000", "content": "said2"}
        call = _turn([{"name": "edit", "arguments": {"path": "said1"}}]) | {"content": "said0"}
        text = self.prompt(call, result).text or ""
        assert all(f"said{number}" in text for number in range(3)), "the next prompt lacks a part of the turn"

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _check_read(self, prompt: Encoded, text: str, functions: list[Json]) -> None:
        assert prompt.plan
        parser, markers = prompt.plan.new_parser(()), prompt.plan.form.markers.values()
        was_streamed = False
        for piece in re.findall("|".join([*map(re.escape, markers), "."]), text, re.DOTALL):
            (parser.add_marker if piece in markers else parser.add_text)(piece)
            was_streamed |= not all(part.is_whole for part in parser.parts)
        parser.finish(is_cut=False)
        calls = [part.call for part in parser.parts if part.call and part.is_whole]
        found = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]
        assert found == functions, f"{text!r:.300} is read as {found!r:.200}"
        assert all(part.is_whole for part in parser.parts), "a stream would have an unfinished call too"
        assert was_streamed == (_LONG in functions), "a long call is not streamed"


def _tried(source: str, *, has_markers: bool) -> Result:
    trial = _Trial(source, has_markers=has_markers)
    try:
        prompt = trial.prompt()
    except ValueError as error:
        return Result("refused" if trial.takes_a_question() else "no chat", f"{summary(error):.120}")
    try:
        assert prompt.plan and prompt.text
        if not (calls := prompt.plan.form.syntax.calls):
            return Result("refused", prompt.plan.unread_calls or "")
        assert "Edits a file" in prompt.text, "the prompt does not list the tools"
        is_generic = calls is known.GENERIC_CALLS
        assert not is_generic or calls.marker in prompt.text, "the prompt does not ask for the generic form"
        for functions in (turn for turn in _TURNS if calls.is_parallel or len(turn) == 1):
            trial.check_reading(functions)
            trial.check_forcing(functions)
        trial.check_history()
    except (AssertionError, ValueError) as error:  # Such as for arguments that are no JSON, or a refused next turn.
        return Result("LOST", str(error))
    return Result("generic form" if is_generic else "own form", calls.style.name.lower())


def checked(source: str) -> Result:
    """The worse of the two results."""
    results = [_tried(source, has_markers=has_markers) for has_markers in (True, False)]
    return next((each for verdict in ("LOST", "refused") for each in results if each.verdict == verdict), results[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="its .jinja files are read")
    paths = sorted((folder := parser.parse_args().folder).glob("*.jinja"))
    if not paths:
        parser.error(f"{folder} has no .jinja file")
    counts: Counter[str] = Counter()
    print("| Template | Calls | Detail |\n|---|---|---|")
    for path in paths:
        result = checked(path.read_text("utf-8"))
        counts[result.verdict] += 1
        print(f"| {path.stem} | {result.verdict} | {result.detail} |", flush=True)
    print(f"\n{len(paths)} templates: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    sys.exit(int("LOST" in counts))


if __name__ == "__main__":
    main()
