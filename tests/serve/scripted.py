"""Makes the engine's answers say what a test wants, and shows it the prompts."""

import contextlib
import json

import pytest

from tests.models import engine_of

CALL = '<call>\n{"name": "%s", "arguments": %s}\n</call>'
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
WHOLE_TURN = "<ponder>\nHm é\n</ponder>\n\nOne moment.\n" + "\n".join(
    CALL % ("weather", json.dumps({"city": city})) for city in ("Oslo", "Lima")
)


@contextlib.contextmanager
def saying(llm, text):
    """Yields a list that gets each request's prompt."""
    ids = [*llm.tokenizer.encode(text, add_special_tokens=False), llm.tokenizer.eos_token_id]
    engine, prompts = engine_of(llm), []
    execute = engine.runner.execute

    def scripted(inputs):
        outputs = execute(inputs)
        for place, sequence in enumerate(engine.in_flight):
            if outputs.accepted.paths[place, 0] < 0:
                continue
            if (length := len(sequence.tokens) - len(sequence.request.prompt)) == 0:
                prompts.append(llm.tokenizer.decode(sequence.request.prompt))
            outputs.accepted.paths[place, 1:] = outputs.accepted.tokens[place, 1:] = -1
            outputs.accepted.tokens[place, 0] = ids[length]
        return outputs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.runner, "execute", scripted)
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
