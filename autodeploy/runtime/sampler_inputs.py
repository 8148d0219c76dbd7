"""Describes a step's sampling to the ops: each request's settings, and what each tree node follows."""

import numpy as np
import torch

from autodeploy.core.asd import AsdLimits
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.step import SamplerInputs, Tree
from autodeploy.kernels.ops.sampling import Factors, Row, Rule, Settings
from autodeploy.runtime.request import Request
from autodeploy.runtime.scheduler import Work
from autodeploy.runtime.tensors import floats, ints, padded

_RULES = {"ratio_test": Rule.RATIO_TEST, "thresholds": Rule.THRESHOLDS}
_NO_MASKS, _NO_PROBABILITIES = torch.zeros(0, 1, dtype=torch.int32), torch.zeros(0, 1)


def _factors(params: SamplingParams) -> Factors:
    given = {name: value for name in Factors._fields if (value := getattr(params, name)) is not None}
    return Factors(**given | {"temperature": 0 if params._is_greedy else given.get("temperature", 1)})


def _asd_limits(request: Request) -> AsdLimits:
    if request.params.asd_budget is None or (limits := request.params._asd) is None:
        return AsdLimits()
    left = limits.after(request.metrics.asd_regret)
    # Rounding to float32 must not add to the budget.
    rounded = np.float32(left.budget)
    return left._replace(
        budget=max(float(np.nextafter(rounded, np.float32(0)) if float(rounded) > left.budget else rounded), 0)
    )


def _paths(tree: Tree) -> list[list[int]]:
    """The drafts down to each node."""
    paths: list[list[int]] = []
    for token, parent in zip(*tree, strict=True):
        paths.append([*paths[parent], token] if parent >= 0 else [])
    return paths


def _reaches(tree: Tree) -> list[int]:
    reaches = [1] * len(tree.parents)
    for node in range(len(reaches) - 1, 0, -1):
        reaches[tree.parents[node]] = max(reaches[tree.parents[node]], reaches[node] + 1)
    return reaches


class _Tables:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.suffixes: list[list[int]] = []
        self.settings: list[Settings] = []
        self.factors: list[Factors] = []
        self.token_lists: list[int] = []
        self.biases: list[float] = []
        self.masks: list[np.ndarray] = []

    def add(self, request: Request, tree: Tree) -> None:
        params, job, factors = request.params, request.job, _factors(request.params)
        is_penalised = (factors.repetition_penalty, factors.frequency_penalty, factors.presence_penalty) != (1, 0, 0)
        bias, min_length = params.logit_bias or {}, len(job.prompt) + (params.min_tokens or 0)
        history = request.tokens if is_penalised and tree.tokens else ()
        lists = bias, job.stops if len(request.tokens) < min_length else (), history
        draws = job.seed, request.sample, _RULES.get(params.acceptance_rule, Rule.EXACT), min(params.top_k or 0, 2**31)
        lengths, starts = (len(request.tokens), len(job.prompt), min_length), (len(self.biases), len(self.token_lists))

        first_row = len(self.rows)
        for node, (path, reach) in enumerate(zip(_paths(tree), _reaches(tree), strict=True)):
            mask, parent = (
                len(self.masks) + node if request.masks else -1,
                first_row + tree.parents[node] if node else -1,
            )
            self.rows.append(Row(len(self.settings), len(path), len(path), mask, parent, tree.tokens[node], reach))
            self.suffixes.append(path if is_penalised else [])
        self.masks += request.masks[: len(tree.tokens)]
        self.settings.append(Settings(*draws, *lengths, *starts, len(lists[0]), len(lists[1]), len(lists[2])))
        self.factors.append(factors)
        self.biases += bias.values()
        for tokens in lists:
            self.token_lists += tokens


def sampler_inputs(batch: list[Work]) -> SamplerInputs:
    tables = _Tables()
    for work in batch:
        tables.add(work.request, work.tree)
    tested = [(work.request.draft_probs, len(work.tree.tokens)) for work in batch]
    drafted_from = [
        probabilities[: nodes - 1] for probabilities, nodes in tested if probabilities is not None and nodes
    ]
    return SamplerInputs(
        rows=ints(tables.rows, len(Row._fields)),
        suffixes=padded(tables.suffixes),
        settings=ints(tables.settings, len(Settings._fields)),
        factors=floats(tables.factors, len(Factors._fields)),
        token_lists=ints(tables.token_lists),
        biases=floats(tables.biases),
        masks=torch.from_numpy(np.stack(tables.masks).view(np.int32)) if tables.masks else _NO_MASKS,
        asd_limits=floats([_asd_limits(work.request) for work in batch], len(AsdLimits._fields)),
        draft_probs=torch.cat(drafted_from) if drafted_from else _NO_PROBABILITIES,
    )
