"""Makes an engine say what a script wants. Everything but the choice of each token runs as it always does."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from autodeploy import LLM
from benchmarks.lib.internals import engine_of


@contextlib.contextmanager
def scripted(llm: LLM, answer_to: Callable[[list[int]], str]) -> Iterator[None]:
    """`answer_to` is given each request's prompt, once."""
    engine, tokenizer = engine_of(llm), llm.tokenizer
    execute = engine.runner.execute
    answers: dict[int, list[int]] = {}

    def overruled(inputs: Any) -> Any:
        outputs: Any = execute(inputs)
        for place, sequence in enumerate(engine.in_flight):
            if outputs.accepted.paths[place, 0] < 0:
                continue
            if (length := len(sequence.tokens) - len(sequence.request.prompt)) == 0:
                text = answer_to(list(sequence.request.prompt))
                answers[id(sequence)] = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            outputs.accepted.paths[place, 1:] = outputs.accepted.tokens[place, 1:] = -1
            outputs.accepted.tokens[place, 0] = answers[id(sequence)][length]
        return outputs

    with mock.patch.object(engine.runner, "execute", overruled):
        yield
