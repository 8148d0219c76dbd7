"""Makes the engine's answers say what a test wants, and shows it the prompts."""

import contextlib
import json

from benchmarks.lib.scripted import scripted

CALL = '<call>\n{"name": "%s", "arguments": %s}\n</call>'
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
WHOLE_TURN = "<ponder>\nHm é\n</ponder>\n\nOne moment.\n" + "\n".join(
    CALL % ("weather", json.dumps({"city": city})) for city in ("Oslo", "Lima")
)


@contextlib.contextmanager
def saying(llm, text):
    """Yields a list that gets each request's prompt."""
    prompts = []

    def answer_to(prompt):
        prompts.append(llm.tokenizer.decode(prompt))
        return text

    with scripted(llm, answer_to):
        yield prompts


def named_events(server, path, body):
    """A stream's events, each of which must be named by its type."""
    with server.sent(path, body | {"stream": True}) as connection:
        blocks = connection.getresponse().read().decode().split("\n\n")[:-1]
    events = []
    for name, data in (block.split("\n") for block in blocks):
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
