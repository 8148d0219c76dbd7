"""Engines that answer one request at a time, and take turns on each prompt."""

from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from autodeploy import LLM, RequestOutput, SamplingParams
from benchmarks.lib import tables
from benchmarks.lib.internals import kernel_seconds
from benchmarks.lib.peers import Answer, Side

OURS = "autodeploy"
# No request may gain from an earlier one, by its cached prefix or by drafts from its answer.
ENGINE_OPTIONS: dict[str, Any] = {"enable_prefix_caching": False, "max_seq_len": 2048}
UNSHARED_DRAFTS = {"suffix_drafts": {"is_public_pool": False}}


class OurSide:
    """A side that also counts steps, and the time spent outside kernels, prefill's included.

    `predictions` go by the ids of the prompt.
    """

    def __init__(self, llm: LLM, *, speculate: bool, predictions: Mapping[tuple[int, ...], str] | None = None) -> None:
        self._llm, self._speculate, self._predictions = llm, speculate, predictions or {}
        self.reset()

    def reset(self) -> None:
        self.decode_steps, self.host_seconds = 0, 0.0
        self.results: list[RequestOutput] = []

    def __call__(self, ids: list[int], max_tokens: int) -> Answer:
        before = kernel_seconds(self._llm).total()
        prediction = self._predictions.get(tuple(ids))
        params = SamplingParams(max_tokens=max_tokens, speculate=self._speculate, prediction=prediction)
        [result] = self._llm.generate(ids, params)
        self.results.append(result)
        in_kernels = kernel_seconds(self._llm).total() - before
        self.host_seconds += result.metrics.prefill_seconds + result.metrics.decode_seconds - in_kernels
        self.decode_steps += result.metrics.steps - 1
        return Answer(result.outputs[0].token_ids, result.metrics.prefill_seconds, result.metrics.decode_seconds)

    def summary(self, answers: list[Answer]) -> str:
        per_step = sum(len(answer.token_ids) - 1 for answer in answers) / self.decode_steps
        outside = self.host_seconds / sum(answer.decode_seconds for answer in answers)
        return f"{per_step:.2f} tokens per step, {outside:.1%} of decode time outside kernels"


def take_turns(
    sides: Mapping[str, Side],
    prompts: list[list[int]],
    max_tokens: int,
    after_turn: Callable[[str], None] = lambda _: None,
) -> tables.Answers:
    """Every side's answer to every prompt. The order of the sides reverses from one prompt to the next."""
    for side in sides.values():
        side(prompts[0][:16], 8)  # Warms up.
        if isinstance(side, OurSide):
            side.reset()
    answers: tables.Answers = {name: [] for name in sides}
    for index, ids in enumerate(tqdm(prompts, "Timing")):
        for name in list(sides)[:: -1 if index % 2 else 1]:
            answers[name].append(sides[name](ids, max_tokens))
            after_turn(name)
    return answers
