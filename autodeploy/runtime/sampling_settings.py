"""Writes a request's sampling settings into a sequence's row, in the form that the ops take."""

from typing import TYPE_CHECKING

import numpy as np

from autodeploy.core.sampling import SamplingParams
from autodeploy.kernels.native import address_of
from autodeploy.kernels.ops.sampling import Factors, Rule
from autodeploy.runtime.row import SequenceRow

if TYPE_CHECKING:
    from autodeploy.runtime.request import Request

_RULES = {"ratio_test": Rule.RATIO_TEST, "thresholds": Rule.THRESHOLDS}


def _factors(params: SamplingParams) -> Factors:
    given = {name: value for name in Factors._fields if (value := getattr(params, name)) is not None}
    given["temperature"] = 0 if params._is_greedy else given.get("temperature", 1)
    return Factors(**given)


def _num_ranked(logprobs: int | None) -> int:
    return 0 if logprobs is None else max(logprobs, 1)


def write_settings(row: SequenceRow, request: "Request", sample: int) -> list[np.ndarray]:
    """Returns the arrays that the row now points into."""
    params = request.params
    bias = params.logit_bias or {}
    listed_tokens = np.array([*bias, *request.stop_tokens], np.int64)
    biases = np.array(list(bias.values()), np.float32)
    factors = _factors(params)
    row.seed = request.seed
    row.sample = sample
    row.rule = _RULES.get(params.acceptance_rule, Rule.EXACT)
    row.is_named = params.acceptance_rule != "exact"
    row.top_k = min(params.top_k or 0, 2**31)
    row.min_length = len(request.prompt) + (params.min_tokens or 0)
    row.listed_tokens = address_of(listed_tokens)
    row.biases = address_of(biases)
    row.num_biased = len(bias)
    row.num_stops = len(request.stop_tokens)
    row.factors[:] = factors
    row.has_penalties = (factors.repetition_penalty, factors.frequency_penalty, factors.presence_penalty) != (1, 0, 0)
    row.num_ranked = _num_ranked(params.logprobs)
    row.num_prompt_ranked = _num_ranked(params.prompt_logprobs)
    return [listed_tokens, biases]


def write_asd_limits(row: SequenceRow, params: SamplingParams, regret: float) -> None:
    """What is left of the request's budget after this regret."""
    if params.asd_budget is None or (limits := params._asd) is None:
        return
    left = limits.after(regret)
    budget = np.float32(left.budget)
    if float(budget) > left.budget:  # Rounding to float32 must not add to it.
        budget = np.nextafter(budget, np.float32(0))
    row.asd_limits[: len(left)] = left._replace(budget=max(float(budget), 0))
