"""The check of the drafter: its acceptance on the target's own answers, and for a head, how it reads the target."""

import itertools
import json
import warnings

import torch

from autodeploy.base.ambient import compiling
from autodeploy.base.log import logger
from autodeploy.check.deployment import Deployment
from autodeploy.check.head_scorer import HeadScorer, Text
from autodeploy.check.readings import Neighbourhood, Reading
from autodeploy.check.verdict import Verdict, failing_on_refusal
from autodeploy.core.interfaces import Drafter
from autodeploy.core.outputs import RequestOutput, rates_per_position
from autodeploy.core.sampling import SamplingParams
from autodeploy.factories.drafters.heads.attached import AttachedHead
from autodeploy.factories.drafters.heads.drafter import HeadDrafter
from autodeploy.runtime.spec_decode.monitor import MIN_ACCEPTANCE_RATE

_ENOUGH_TOKENS = 1000
_ENOUGH_STEPS = 30
_MAX_RECORDED_BYTES = 4 * 2**30


def _answers(deployment: Deployment, prompts: list[list[int]], max_tokens: int) -> list[RequestOutput]:
    logger.info("Drafting the answers to %d prompts", len(prompts))
    with warnings.catch_warnings(), deployment.open(speculative_config=deployment.chain()) as llm:
        warnings.filterwarnings("ignore", "The drafter")  # The verdict says it.
        return llm.generate(prompts, SamplingParams(max_tokens=max_tokens, temperature=0, detokenize=False))


def _first_that_fit(answers: list[RequestOutput], bytes_per_token: int) -> list[RequestOutput]:
    """Every reading needs all their hidden states, the prompts' too."""
    lengths = (len(answer.prompt_token_ids) + len(answer.outputs[0].token_ids) for answer in answers)
    count = sum(total * bytes_per_token <= _MAX_RECORDED_BYTES for total in itertools.accumulate(lengths))
    return answers[: max(count, 1)]


def _recorded(deployment: Deployment, answers: list[RequestOutput], boundaries: tuple[int, ...]) -> list[Text]:
    texts = [[*answer.prompt_token_ids, *answer.outputs[0].token_ids] for answer in answers]
    joined = deployment.hidden_states([tokens[:-1] for tokens in texts], boundaries)
    states = [features.chunk(len(boundaries), 1) for features in joined]
    return [
        Text(torch.tensor(tokens), len(answer.prompt_token_ids), dict(zip(boundaries, captured, strict=True)))
        for tokens, answer, captured in zip(texts, answers, states, strict=True)
    ]


def _target_rope_theta(deployment: Deployment) -> float | None:
    parameters = getattr(deployment.target.build_model().config.get_text_config(), "rope_parameters", None) or {}
    return float(parameters["rope_theta"]) if "rope_theta" in parameters else None


def _try_readings(deployment: Deployment, head: AttachedHead, answers: list[RequestOutput], verdict: Verdict) -> None:
    stated = Reading(head.aux_hidden_layers, head.config.rope_parameters["rope_theta"])
    with compiling():
        neighbourhood = Neighbourhood(stated, deployment.target.layout.layers, _target_rope_theta(deployment))
        width = len(neighbourhood.boundaries) * deployment.target.layout.hidden_size
        drafted = [answer for answer in answers if answer.metrics.drafted]
        scored = _first_that_fit(drafted, width * torch.float32.itemsize)
        texts = _recorded(deployment, scored, neighbourhood.boundaries)
        logger.info("Scoring other readings of the head")
        best, scores = neighbourhood.search(HeadScorer(head, texts))
    count = len(scores[stated].is_right)
    if len(scored) < len(drafted):
        verdict.notes.append(f"To save memory, readings were scored on {len(scored)} of {len(drafted)} answers.")
    verdict.details["readings"] = [
        {**reading.settings(), "is_stated": reading == stated, "acceptance": score.acceptance}
        for reading, score in scores.items()
    ]
    if best != stated:
        verdict.details["better_setting"] = setting = best.settings(beside=stated)
        verdict.findings.append(
            f"The head is right on {scores[best].acceptance:.1%} of {count:,} tokens with {json.dumps(setting)} in "
            f"speculative_config, and on {scores[stated].acceptance:.1%} as it is, with "
            f"{json.dumps(stated.settings(beside=best))}."
        )
        return
    runner_up = max((other for other in scores if other != stated), key=lambda other: scores[other].acceptance)
    verdict.notes.append(
        f"None of {len(scores) - 1} other readings is clearly better. The head is right on "
        f"{scores[stated].acceptance:.1%} of {count:,} tokens, and the best of them on "
        f"{scores[runner_up].acceptance:.1%}: {json.dumps(runner_up.settings(beside=stated))}."
    )
    if count < _ENOUGH_TOKENS:
        verdict.notes.append(f"A small fault can pass on fewer than {_ENOUGH_TOKENS:,} tokens: give more prompts.")


def _why_no_drafts(deployment: Deployment, drafter: Drafter, answers: list[RequestOutput]) -> str:
    if all(len(answer.prompt_token_ids) + 1 >= drafter.max_seq_len for answer in answers):
        return f"the prompts pass its {drafter.max_seq_len:,} positions"
    if deployment.config.max_num_tokens == 1:
        return "max_num_tokens leaves no room for one"
    if all(len(answer.outputs[0].token_ids) < 3 for answer in answers):
        return "the answers are too short"
    return "its logits are not finite, or it has too few positions"


def _judge_acceptance(drafter: Drafter, answers: list[RequestOutput], verdict: Verdict) -> None:
    steps, rate = verdict.details["steps"], verdict.details["acceptance_per_position"][0]
    drafted = sum(sum(answer.metrics.drafted_per_position[:1]) for answer in answers)
    if any(len(answer.prompt_token_ids) + len(answer.outputs[0].token_ids) > drafter.max_seq_len for answer in answers):
        verdict.notes.append(
            f"It stops at its {drafter.max_seq_len:,} positions, so {drafted:,} of the {steps:,} steps had drafts."
        )
    is_low = rate < MIN_ACCEPTANCE_RATE
    if drafted < _ENOUGH_STEPS:
        (verdict.findings if is_low else verdict.notes).append(
            f"Under {_ENOUGH_STEPS} steps with drafts are too few to tell whether it fits: give more prompts, or ones "
            "with longer answers."
        )
    elif is_low:
        verdict.findings.append(
            f"Under {MIN_ACCEPTANCE_RATE:.0%} of its first drafts are accepted, so it probably does not fit: check "
            "that it was made for this very target and chat template."
        )


@failing_on_refusal
def check_drafter(deployment: Deployment, prompts: list[list[int]], max_tokens: int) -> Verdict:
    if deployment.config.speculative_config is None:
        return Verdict("No drafter was given.", is_skipped=True)
    drafter = deployment.drafter
    answers = _answers(deployment, prompts, max_tokens)
    rates = rates_per_position([answer.metrics for answer in answers])
    decoded = sum(len(answer.outputs[0].token_ids) - 1 for answer in answers)
    steps = sum(answer.metrics.steps - 1 for answer in answers)
    if not steps:
        return Verdict("Nothing was drafted.", ["Every answer ended with its first token: give other prompts."])
    shares = ", ".join(f"{rate:.0%}" for rate in rates) or "none"
    verdict = Verdict(
        f"Accepted at each position: {shares}. {decoded / steps:.2f} tokens a step, over {steps:,} steps."
    )
    verdict.details = {"acceptance_per_position": rates, "tokens_per_step": decoded / steps, "steps": steps}
    verdict.details |= {"readings": [], "better_setting": None}
    if drafter is None:  # Suffix drafts have nothing that could fail to fit.
        return verdict
    if not rates:
        verdict.findings.append(f"It made no drafts: {_why_no_drafts(deployment, drafter, answers)}.")
        return verdict
    if isinstance(drafter, HeadDrafter):
        _try_readings(deployment, drafter.head, answers, verdict)
    _judge_acceptance(drafter, answers, verdict)
    return verdict
