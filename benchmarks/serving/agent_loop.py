"""Times a scripted agent: ten turns that read a function of a Python file and then edit it, with the calls forced.

The file is the standard library's `colorsys`, and the system prompt is the start of a page of project notes. Three
sides take each turn in rotation: a server without drafts, a server with "auto", and `LLM.chat` with "auto".
"""

import argparse
import colorsys
import inspect
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from benchmarks.lib.served import Endpoint, events, served

Json = dict[str, Any]

_MAX_TOKENS = 512
_CONTEXT = 8192
_EDITS = {
    "rgb_to_yiq": "rename y to luma",
    "yiq_to_rgb": "remove the comments",
    "hls_to_rgb": "rename m1 to low",
    "_v": "add a docstring",
    "rgb_to_hsv": "rename maxc to brightest",
}


def _tool(name: str, description: str, *arguments: str) -> Json:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_TOOLS = [
    _tool("read_function", "Gives the source of one function of a Python file.", "path", "name"),
    _tool(
        "write_function", "Replaces one function of a Python file by its whole new source.", "path", "name", "source"
    ),
]


class Turn(NamedTuple):
    token_ids: list[int]
    calls: list[Json]
    num_prompt_tokens: int
    num_cached: int
    decode_seconds: float


def _script() -> Iterator[tuple[str, str, str]]:
    """Each turn's request, the tool that it must call, and that tool's result."""
    for name, edit in _EDITS.items():
        yield f"Read {name} in colorsys.py.", "read_function", inspect.getsource(getattr(colorsys, name))
        yield f"In that function, {edit}. Change nothing else.", "write_function", "Written."


def _served_turn(server: Endpoint, request: Json) -> Turn:
    body = request | {"max_tokens": _MAX_TOKENS, "temperature": 0, "stream": True, "return_token_ids": True}
    ids: list[int] = []
    calls: list[Json] = []
    times = []
    with server.sent("/v1/chat/completions", body | {"stream_options": {"include_usage": True}}) as connection:
        for chunk in events(connection.getresponse()):
            for choice in (choice for choice in chunk["choices"] if choice.get("token_ids")):
                ids += choice["token_ids"]
                calls += [call["function"] for call in choice["delta"].get("tool_calls", ())]
                times.append(time.perf_counter())
    usage = chunk["usage"]
    return Turn(
        ids, calls, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], times[-1] - times[0]
    )


def _direct_turn(llm: LLM, request: Json) -> Turn:
    [result] = llm.chat(sampling_params=SamplingParams(max_tokens=_MAX_TOKENS), sanitize_control_tokens=True, **request)
    output, metrics = result.outputs[0], result.metrics
    calls = list(map(vars, output.tool_calls))
    return Turn(output.token_ids, calls, len(result.prompt_token_ids), metrics.cached_tokens, metrics.decode_seconds)


def run(sides: dict[str, Callable[[Json], Turn]], notes: str) -> None:
    messages: list[Json] = [{"role": "system", "content": f"You are a coding agent. The project's notes:\n\n{notes}"}]
    decode_seconds, seconds = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0.0)
    lengths = []
    print("| Turn | Prompt | From the cache | Answer |\n|---|---|---|---|")
    for number, (question, tool, result) in enumerate(_script()):
        messages.append({"role": "user", "content": question})
        choice = {"type": "function", "function": {"name": tool}}
        request = {"messages": messages, "tools": _TOOLS, "tool_choice": choice, "reasoning_effort": "none"}
        turns = []
        names = list(sides)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            start = time.perf_counter()
            turns.append(sides[name](request))
            seconds[name] += time.perf_counter() - start
            decode_seconds[name] += turns[-1].decode_seconds
        turn = turns[0]
        if any(other[:3] != turn[:3] for other in turns) or not turn.calls:
            sys.exit(f"Turn {number + 1} differs between the sides, or was cut off: {json.dumps(turns)}")
        lengths.append(len(turn.token_ids))
        share = min(turn.num_cached for turn in turns) / turn.num_prompt_tokens
        print(f"| {number + 1} | {turn.num_prompt_tokens} | {share:.1%} | {lengths[-1]} |", flush=True)
        messages.append({"role": "assistant", "tool_calls": [{"id": f"call{number:05}", "function": turn.calls[0]}]})
        messages.append({"role": "tool", "tool_call_id": f"call{number:05}", "content": result})
    print("\n| Side | Decode, tok/s | Whole loop, s |\n|---|---|---|")
    for name in sides:
        print(f"| {name} | {(sum(lengths) - len(lengths)) / decode_seconds[name]:.1f} | {seconds[name]:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--notes", type=Path, default=Path(__file__).parents[2] / "docs/internals/architecture.md")
    parser.add_argument("--notes-characters", type=positive, default=10_000)
    args = parser.parse_args()
    flags = [
        args.model,
        "--max-seq-len",
        _CONTEXT,
        *(["--quantization", args.quantization] if args.quantization else []),
    ]
    drafting = {"method": "auto", "is_public_pool": False}  # As the server's is.
    with (
        LLM(args.model, speculative_config=drafting, quantization=args.quantization, max_seq_len=_CONTEXT) as llm,
        served(*flags) as plain,
        served(*flags, "--draft", "auto") as auto,
    ):
        sides: dict[str, Callable[[Json], Turn]] = {
            "Served, plain": lambda request: _served_turn(plain, request),
            'Served, `"auto"`': lambda request: _served_turn(auto, request),
            '`LLM.chat`, `"auto"`': lambda request: _direct_turn(llm, request),
        }
        run(sides, args.notes.read_text(encoding="utf-8")[: args.notes_characters])


if __name__ == "__main__":
    main()
