"""Has each agent library finish a loop of call, result and answer against a server process, with tracing off.

With --forced, the first turn must call the tool and the second must not, which a model too small to choose needs.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from benchmarks.lib.served import served

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", OTEL_SDK_DISABLED="true")

QUESTION = "What is the weather in Oslo?"
_RESULT = "Sleet, 3 degrees"
_MAX_TOKENS = 48
_DESCRIPTION = "Gives the current weather in a city."
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"], "type": "string"}},
    "required": ["city"],
}
_FUNCTION = {"name": "get_weather", "description": _DESCRIPTION, "parameters": _PARAMETERS}
CHAT_TOOL = {"type": "function", "function": _FUNCTION}


class Session(NamedTuple):
    url: str
    model: str
    is_forced: bool

    @property
    def choices(self) -> tuple[Any, Any]:
        """The `tool_choice` of each turn."""
        return ("required", "none") if self.is_forced else ("auto", "auto")

    def openai(self) -> Any:
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)


class Loop(NamedTuple):
    cities: list[str]  # That the tool was called for.
    answer: str


def openai_chat(session: Session) -> Loop:
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    options = {"model": session.model, "tools": [CHAT_TOOL], "temperature": 0, "max_tokens": _MAX_TOKENS}
    options |= {"parallel_tool_calls": False, "reasoning_effort": "none"}
    chat = session.openai().chat.completions
    message = chat.create(messages=messages, tool_choice=session.choices[0], **options).choices[0].message
    calls = message.tool_calls or []
    messages += [message, *({"role": "tool", "tool_call_id": call.id, "content": _RESULT} for call in calls)]
    chunks = chat.create(messages=messages, tool_choice=session.choices[1], stream=True, **options)
    answer = "".join(chunk.choices[0].delta.content for chunk in chunks)
    return Loop([json.loads(call.function.arguments)["city"] for call in calls], answer)


def openai_responses(session: Session) -> Loop:
    items: list[Any] = [{"role": "user", "content": QUESTION}]
    options: dict[str, Any] = {"model": session.model, "tools": [{"type": "function", **_FUNCTION}], "temperature": 0}
    options |= {"max_output_tokens": _MAX_TOKENS, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    responses = session.openai().responses
    with responses.stream(input=items, tool_choice=session.choices[0], **options) as stream:
        output = stream.get_final_response().output
    calls = [item for item in output if item.type == "function_call"]
    items += [
        *output,
        *({"type": "function_call_output", "call_id": call.call_id, "output": _RESULT} for call in calls),
    ]
    answer = responses.create(input=items, tool_choice=session.choices[1], **options).output_text
    return Loop([json.loads(call.arguments)["city"] for call in calls], answer)


def anthropic_messages(session: Session) -> Loop:
    import anthropic

    client: Any = anthropic.Anthropic(base_url=session.url, api_key="unused", max_retries=0)
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    tool = {"name": "get_weather", "description": _DESCRIPTION, "input_schema": _PARAMETERS}
    options = {"model": session.model, "tools": [tool], "max_tokens": _MAX_TOKENS, "extra_body": {"temperature": 0}}
    first = {"type": "any" if session.is_forced else "auto", "disable_parallel_tool_use": True}
    with client.messages.stream(messages=messages, tool_choice=first, **options) as stream:
        content = stream.get_final_message().content
    calls = [block for block in content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": _RESULT} for call in calls]
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    answer = client.messages.create(messages=messages, tool_choice={"type": session.choices[1]}, **options)
    return Loop(
        [call.input["city"] for call in calls], "".join(block.text for block in answer.content if block.type == "text")
    )


def _weather_tool(cities: list[str]) -> Callable[..., str]:
    def get_weather(city: Literal["Oslo", "Lima"]) -> str:
        """Gives the current weather in a city."""
        cities.append(city)
        return _RESULT

    return get_weather


def langchain(session: Session) -> Loop:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    cities: list[str] = []
    weather = tool(_weather_tool(cities))
    options: dict[str, Any] = {"base_url": f"{session.url}/v1", "api_key": "unused", "max_tokens": _MAX_TOKENS}
    model = ChatOpenAI(model=session.model, temperature=0, reasoning_effort="none", streaming=True, **options)
    first, second = (
        model.bind_tools([weather], tool_choice=choice, parallel_tool_calls=False) for choice in session.choices
    )
    message = first.invoke(QUESTION)
    results = [weather.invoke(call) for call in message.tool_calls]
    return Loop(cities, second.invoke([("user", QUESTION), message, *results]).text)


def pydantic_ai(session: Session) -> Loop:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    cities: list[str] = []

    def settings(_: Any) -> Any:
        more = {"tool_choice": session.choices[bool(cities)], "reasoning_effort": "none"}
        return {"temperature": 0, "max_tokens": _MAX_TOKENS, "parallel_tool_calls": False, "extra_body": more}

    model = OpenAIChatModel(session.model, provider=OpenAIProvider(base_url=f"{session.url}/v1", api_key="unused"))
    agent = Agent(model, tools=[_weather_tool(cities)], model_settings=settings)
    return Loop(cities, agent.run_sync(QUESTION).output)


CLIENTS = {
    client.__name__: client for client in (openai_chat, openai_responses, anthropic_messages, langchain, pydantic_ai)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `autodeploy serve`.")
    parser.add_argument("model")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--forced", action="store_true")
    args, serve_flags = parser.parse_known_args()
    loops = []
    for drafting in ([], ["--draft", args.draft]):
        with served(args.model, *serve_flags, *drafting) as server:
            loops.append({name: run(Session(server.url, args.model, args.forced)) for name, run in CLIENTS.items()})
            accepted = server.metrics()["vllm:spec_decode_num_accepted_tokens_total"]
    for name, loop in loops[1].items():
        print(f"{name}: called for {loop.cities}, and answered {loop.answer!r}")
    if loops[0] != loops[1]:
        sys.exit(f"Without drafts the loops were different: {loops[0]}")
    if not all(loop.cities and loop.answer for loop in loops[1].values()):
        sys.exit("A loop had no call, or no answer")
    print(f"The same without drafts; {accepted:.0f} drafts were accepted.")


if __name__ == "__main__":
    main()
