"""Describes a step's sampling to the ops: each sequence's settings, and what each tree node follows."""

from typing import Any

import numpy as np

from autodeploy.core.asd import AsdLimits
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.step import Tree
from autodeploy.kernels.ops.sampling import Factors, Row, Rule, Settings
from autodeploy.runtime.batch import Batch, ScheduledSequence
from autodeploy.runtime.request import Sequence

_RULES = {"ratio_test": Rule.RATIO_TEST, "thresholds": Rule.THRESHOLDS}


def _factors(params: SamplingParams) -> Factors:
    given = {name: value for name in Factors._fields if (value := getattr(params, name)) is not None}
    given["temperature"] = 0 if params._is_greedy else given.get("temperature", 1)
    return Factors(**given)


def _asd_limits(sequence: Sequence) -> AsdLimits:
    if sequence.params.asd_budget is None or (limits := sequence.params._asd) is None:
        return AsdLimits()
    left = limits.after(sequence.metrics.current.asd_regret)
    budget = np.float32(left.budget)
    if float(budget) > left.budget:  # Rounding to float32 must not add to it.
        budget = np.nextafter(budget, np.float32(0))
    return left._replace(budget=max(float(budget), 0))


def _paths(tree: Tree) -> list[list[int]]:
    """The drafts down to each node."""
    paths: list[list[int]] = []
    for token, parent in zip(*tree, strict=True):
        paths.append([*paths[parent], token] if parent >= 0 else [])
    return paths


def _heights(tree: Tree) -> list[int]:
    """The nodes on the longest path down from each node, itself included."""
    heights = [1] * len(tree.parents)
    for node in range(len(heights) - 1, 0, -1):
        parent = tree.parents[node]
        heights[parent] = max(heights[parent], heights[node] + 1)
    return heights


class _Tables:
    """The sampling inputs, as lists that grow by a sequence at a time."""

    def __init__(self) -> None:
        self.nodes: list[Row] = []
        self.node_paths: list[list[int]] = []
        self.settings: list[Settings] = []
        self.factors: list[Factors] = []
        self.token_lists: list[int] = []
        self.biases: list[float] = []
        self.masks: list[np.ndarray] = []
        self.asd_limits: list[AsdLimits] = []
        self.draft_probs: list[np.ndarray] = []

    def add(self, scheduled: ScheduledSequence) -> None:
        factors = _factors(scheduled.sequence.params)
        penalties = factors.repetition_penalty, factors.frequency_penalty, factors.presence_penalty
        needs_history = penalties != (1, 0, 0) and bool(scheduled.tree.tokens)
        self._add_nodes(scheduled, needs_history)
        self._add_settings(scheduled.sequence, needs_history)
        self.factors.append(factors)
        self.asd_limits.append(_asd_limits(scheduled.sequence))
        if scheduled.draft_probs is not None:
            self.draft_probs += list(scheduled.draft_probs.numpy()[: len(scheduled.tree.tokens) - 1])

    def _add_nodes(self, scheduled: ScheduledSequence, needs_history: bool) -> None:
        tree = scheduled.tree
        first_row = len(self.nodes)
        for node, (path, height) in enumerate(zip(_paths(tree), _heights(tree), strict=True)):
            mask = len(self.masks) + node if scheduled.masks else -1
            parent = first_row + tree.parents[node] if node else -1
            self.nodes.append(Row(len(self.settings), len(path), len(path), mask, parent, tree.tokens[node], height))
            self.node_paths.append(path if needs_history else [])
        self.masks += [mask.view(np.int32) for mask in scheduled.masks]

    def _add_settings(self, sequence: Sequence, needs_history: bool) -> None:
        request = sequence.request
        params = sequence.params
        min_length = len(request.prompt) + (params.min_tokens or 0)
        bias = params.logit_bias or {}
        forbidden_stops = request.stop_tokens if len(sequence.tokens) < min_length else ()
        history = sequence.tokens if needs_history else ()
        settings = Settings(
            seed=request.seed,
            sample=sequence.index,
            rule=_RULES.get(params.acceptance_rule, Rule.EXACT),
            top_k=min(params.top_k or 0, 2**31),
            length=len(sequence.tokens),
            prompt_length=len(request.prompt),
            min_length=min_length,
            first_bias=len(self.biases),
            first_id=len(self.token_lists),
            biased=len(bias),
            stops=len(forbidden_stops),
            history=len(history),
        )
        self.settings.append(settings)
        self.biases += bias.values()
        self.token_lists += [*bias, *forbidden_stops, *history]


def sampling_inputs(batch: Batch) -> dict[str, Any]:
    tables = _Tables()
    for scheduled in batch:
        tables.add(scheduled)
    return vars(tables)
