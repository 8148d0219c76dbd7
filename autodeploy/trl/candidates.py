"""The tokens that each draw could have given. Under top-k or top-p, TRL normalises its own logprobs over those."""

from typing import Any

from autodeploy.core.outputs import LOWEST_LOGPROB

Ranked = list[list[list[Any]]]  # By completion, position and rank.


def split_ranked(completions: list[list[int]], logprobs: Ranked, token_ids: Ranked) -> tuple[Ranked, Ranked, Ranked]:
    """Takes the processed logprobs of the `top_k` best tokens, which are all that could be drawn, but for exact ties.

    Returns the logprobs and the ids of the drawn tokens alone, and the candidates.
    """
    drawn_logprobs, candidates = [], []
    for completion, its_logprobs, its_ids in zip(completions, logprobs, token_ids, strict=True):
        rows = [dict(zip(*row, strict=True)) for row in zip(its_ids, its_logprobs, strict=True)]
        drawn_logprobs.append([[row[token]] for row, token in zip(rows, completion, strict=True)])
        candidates.append([[token for token in row if row[token] > LOWEST_LOGPROB] for row in rows])
    return drawn_logprobs, [[[token] for token in completion] for completion in completions], candidates
