"""Runs a request's real input and output code without a model: the test says which tokens come, and in what steps."""

import functools
import json

from autodeploy import SamplingParams
from autodeploy.core.step import Tree
from autodeploy.runtime.input_processor import InputProcessor
from autodeploy.text.prompts import PromptEncoder
from tests.chat.templates import tokenizer_for

QUESTION = [{"role": "user", "content": "Go on."}]
_PLACE = {"type": "object", "properties": {"line": {"type": "integer"}, "note": {"type": ["string", "null"]}}}
EDIT = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": 0},
        "share": {"type": "number"},
        "force": {"type": "boolean"},
        "mode": {"enum": ["add", "add all"]},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
        "places": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 3},
    },
    "required": ["path"],
    "$defs": {"Place": _PLACE},
}


def tool(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


TOOLS = [tool("edit", EDIT, description="Edits a file"), tool("edit_none")]


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def calls_of(output):
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in output.tool_calls]


def parsed(output):
    return output.reasoning_content, output.content, calls_of(output)


class Scripted:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.end = tokenizer.eos_token_id
        self._inputs = InputProcessor(PromptEncoder(tokenizer, len(tokenizer), 2**15), {self.end}, None)
        self.form = self._inputs.encoder.chat_formats.of(None, None, has_tools=True)

    def prompt(self, messages=QUESTION, **options):
        return self._inputs.encoder.encode_chat(messages, **{"add_generation_prompt": True, "tools": TOOLS} | options)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def spelled(self, text):
        """Ordinary tokens, even for a control token's text."""
        return [token for character in text for token in self.ids(character)]

    def started(self, prompt, **params):
        params = SamplingParams(**{"max_tokens": None} | params)
        prepared = self._inputs.process(self._inputs.checked(prompt, params, streaming=True), prompt, list)
        return prepared.sequences[0], prepared.stream

    def outputs(self, prompt, steps, **params):
        """The streamed outputs, if the model gives these lists of tokens."""
        sequence, stream = self.started(prompt, **params)
        sequence.start()
        for tokens in filter(None, steps):
            if not sequence.finished:
                end = sequence.read(tokens)
                sequence.extend(tokens[:end])
                sequence.request.deliver(sequence.update(has_ended=end <= len(tokens)))
        assert sequence.finished
        return [result.outputs[0] for result in stream]

    def answer(self, prompt, text, **params):
        ids = self.ids(text) if isinstance(text, str) else text
        return self.outputs(prompt, [[*ids, self.end]], **params)[-1]

    def allows(self, prompt, text, **params):
        """Whether the grammar lets the model write this and end."""
        constraint = self.started(prompt, **params)[0].constraint
        ids = self.ids(text)
        for count, token in enumerate([*ids, self.end], 1):
            if not int(constraint.masks(Tree.root(0))[0][token // 32]) >> token % 32 & 1:
                return False
            if token == self.end or constraint.take(token):
                return count >= len(ids)
        raise AssertionError


@functools.cache
def scripted(name, markers="tokens"):
    return Scripted(tokenizer_for(name, markers))
