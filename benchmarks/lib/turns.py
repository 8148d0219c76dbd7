"""Runs several engines through the same work in short turns, so that the machine's drift falls on all alike."""

import time
from collections.abc import Mapping, Sequence

from autodeploy import LLM, SamplingParams
from autodeploy.runtime.output.processor import deliver
from benchmarks.lib.internals import engine_of

_SECONDS_PER_TURN = 0.3


class Side:
    """One engine, stepped from here. Its steps are timed whole, the making of their text included."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._engine = engine_of(llm)
        self.reset()

    def reset(self) -> None:
        self.seconds = 0.0
        self.decode_seconds = 0.0  # Of the steps that prefill no prompt,
        self.decode_tokens = 0  # and the tokens that those give.

    def start(self, prompts: Sequence[list[int]], max_tokens: int, num_threads: int) -> None:
        client = self.llm.engine_client
        params = SamplingParams(max_tokens=max_tokens)
        self._requests = [client.prepare(client.encoder.encode(ids), params, streaming=False) for ids in prompts]
        self._sequences = [sequence for request in self._requests for sequence in request.sequences]
        self._engine.runner.num_threads = num_threads
        self._engine.add(self._sequences)
        self._num_turns = 0

    @property
    def is_running(self) -> bool:
        return self._engine.has_unfinished

    @property
    def progress(self) -> tuple[int, int, int]:
        """Sorts the sides that are furthest behind first: by prompts prefilled, then by tokens generated."""
        generated = self._generated()
        return sum(map(bool, generated)), sum(generated), self._num_turns

    def take_turn(self) -> None:
        self._num_turns += 1
        end = time.perf_counter() + _SECONDS_PER_TURN
        while self.is_running and time.perf_counter() < end:
            before = self._generated()
            start = time.perf_counter()
            deliver(self._engine.step())
            seconds = time.perf_counter() - start
            self.seconds += seconds
            if all(before):
                self.decode_seconds += seconds
                self.decode_tokens += sum(self._generated()) - sum(before)

    def answers(self) -> list[list[int]]:
        return [request.stream.result().outputs[0].token_ids for request in self._requests]

    def _generated(self) -> list[int]:
        return [sequence.row.length - sequence.row.prompt_length for sequence in self._sequences]


def run_wave(sides: Mapping[str, Side], prompts: Sequence[list[int]], max_tokens: int, num_threads: int) -> None:
    for side in sides.values():
        side.start(prompts, max_tokens, num_threads)
    while running := [side for side in sides.values() if side.is_running]:
        min(running, key=lambda side: side.progress).take_turn()
