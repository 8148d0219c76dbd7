"""The check of the compiler: the engine's log-probabilities against transformers', on one long prompt."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.base.ambient import compiling
from autodeploy.base.log import logger
from autodeploy.check.comparison import Comparison
from autodeploy.check.deployment import Deployment
from autodeploy.check.first_difference import first_difference
from autodeploy.check.reference import Reference
from autodeploy.check.verdict import Verdict, failing_on_refusal
from autodeploy.compiler.check import WrongLogitsError
from autodeploy.core.sampling import SamplingParams
from autodeploy.llm import LLM

_SHORTEST = 160
_LONGEST_WINDOW = 4096  # Transformers' eager attention takes memory by the square of the length.
_DECODED = 16
_RANKED = 16
_COMPARED_AT_EACH_PLACE = 96


class _Answer(NamedTuple):
    """Row k of the tensors is about what follows token k."""

    tokens: list[int]
    ranked: Tensor
    logprobs: Tensor


def _open(deployment: Deployment) -> tuple[LLM, str | None]:
    """An engine without a drafter, and why the check that ends compilation refuses it, if it does."""
    try:
        return deployment.open(speculative_config=None, transforms=deployment.transforms(check=True)), None
    except WrongLogitsError as error:
        refusal = error.finding
    deployment.go_on_unchecked()
    return deployment.open(speculative_config=None), refusal


def _answer(llm: LLM, deployment: Deployment, prompts: list[list[int]], windows: list[int]) -> _Answer:
    """The prompts are joined into one that passes every window by two pages. Decoding then crosses one more.

    The prompt passes longrope's switch too, so that one pass of transformers has the answer's frequencies.
    """
    page = llm.config.kv_cache_config.tokens_per_block
    context = llm.config.max_seq_len or 0
    decoded = min(_DECODED, context // 2)
    wanted = max(_SHORTEST, max(windows, default=0) + max(2 * page, _COMPARED_AT_EACH_PLACE))
    length = min(math.ceil(wanted / page) * page - decoded // 2, context - decoded)
    for switch in deployment.target.rope_switches:
        if switch + 1 < context and (switch <= _LONGEST_WINDOW or switch < length + decoded):
            length = max(length, switch + 1)
            decoded = min(decoded, context - length)
    prompt = [*itertools.chain(*prompts), *deployment.random_ids(length, "filler")][:length]
    count = min(_RANKED, deployment.target.vocab_size)
    options: dict[str, Any] = {"logprobs": count, "prompt_logprobs": count, "ignore_eos": True, "detokenize": False}
    [result] = llm.generate(prompt, SamplingParams(max_tokens=decoded, temperature=0, **options))
    output = result.outputs[0]
    rows: list[Any] = [*(result.prompt_logprobs or [])[1:], *(output.logprobs or [])]
    ranked = [sorted(row, key=lambda token: -row[token].logprob)[:count] for row in rows]
    logprobs = [[row[token].logprob for token in tokens] for row, tokens in zip(rows, ranked, strict=True)]
    return _Answer(prompt + output.token_ids[:-1], torch.tensor(ranked), torch.tensor(logprobs))


def _compared_positions(length: int, windows: list[int]) -> Tensor:
    """Those at the start, after each window first slides, and at the end."""
    starts = 0, *windows, max(length - _COMPARED_AT_EACH_PLACE, 0)
    positions = torch.cat([start + torch.arange(_COMPARED_AT_EACH_PLACE) for start in starts]).unique()
    return positions[positions < length]


@failing_on_refusal
def check_compilation(deployment: Deployment, prompts: list[list[int]]) -> Verdict:
    with compiling():
        reference = Reference(deployment)
    llm, refusal = _open(deployment)
    with llm:
        windows = [window for window in reference.windows if window + 1 < (llm.config.max_seq_len or 0)]
        crossed = [window for window in windows if window <= _LONGEST_WINDOW]
        answer = _answer(llm, deployment, prompts, crossed)
    logger.info("Running %d tokens in transformers", len(answer.tokens))
    with compiling():
        positions = _compared_positions(len(answer.tokens), crossed)
        comparison = Comparison(reference, answer.tokens, positions, answer.ranked[positions])
        blocks = comparison.blocks(answer.logprobs[positions])
        wrong = next((block for block in blocks if block.is_wrong), None)
        difference = first_difference(deployment, comparison, wrong) if wrong else None

    worst = max(blocks, key=lambda block: block.error / block.allowed)
    pages = math.ceil(len(answer.tokens) / deployment.config.kv_cache_config.tokens_per_block)
    extent = f"{len(answer.tokens):,} tokens, {pages} page{'s' * (pages > 1)}"
    extent += "".join(f", a window of {window:,}" for window in crossed)
    verdict = Verdict(
        f"Over {extent}: within {worst.error:.3%} of transformers, as a share of the logits' spread; "
        f"{worst.allowed:.3%} is allowed."
    )
    verdict.details = {"tokens": len(answer.tokens), "windows": crossed, "allowed": worst.allowed}
    verdict.details |= {"error": worst.error if math.isfinite(worst.error) else None, "first_difference": None}
    if wrong and difference:
        first, last = positions[wrong.rows[[0, -1]]].tolist()
        verdict.findings.append(f"The logits first differ at positions {first} to {last}. {difference}")
        verdict.details["first_difference"] = difference.as_json()
    if refusal:
        verdict.findings.append(f"LLM refuses it at start-up: {refusal}.")
    for window in windows[len(crossed) :]:
        verdict.notes.append(f"The window of {window:,} tokens was not crossed: shrink it with hf_overrides to try it.")
    return verdict
