"""Turns a scheduled batch into the step graph's inputs."""

import bisect
from typing import Any

import torch

from autodeploy.core.step_inputs import DraftLimits, DraftRow, Span, StepInputs
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.sampling_inputs import sampling_inputs


def build_inputs(batch: Batch, page_tables: dict[str, list[list[int]]]) -> StepInputs:
    values = _target_inputs(batch) | _image_inputs(batch) | sampling_inputs(batch) | _draft_inputs(batch)
    return StepInputs.from_lists(values | page_tables)


def _num_ranked(logprobs: int | None) -> int:
    return 0 if logprobs is None else max(logprobs, 1)


def _target_inputs(batch: Batch) -> dict[str, Any]:
    """The packed rows, and those of them that need logits: the tree nodes, then the prompt rows."""
    tokens: list[int] = []
    positions: list[int] = []
    rope_lengths: list[int] = []
    spans: list[Span] = []
    node_rows: list[int] = []
    node_counts: list[int] = []
    prompt_rows: list[int] = []
    prompt_counts: list[int] = []
    prompt_tokens: list[int] = []
    for scheduled in batch:
        sequence = scheduled.sequence
        start = scheduled.num_cached
        root_position = len(sequence.tokens) - 1
        spans.append(Span(len(tokens), scheduled.num_rows, start, root_position))
        rope_lengths += [sequence.rope_range.shortest] * scheduled.num_rows
        for position in scheduled.scored_prompt:
            prompt_rows.append(len(tokens) + position - start)
            prompt_counts.append(_num_ranked(sequence.params.prompt_logprobs))
            prompt_tokens.append(sequence.tokens[position + 1])
        tokens += sequence.tokens[start : start + scheduled.num_prefill]
        positions += range(start, start + scheduled.num_prefill)

        tree = scheduled.tree
        node_rows += range(len(tokens), len(tokens) + len(tree.tokens))
        node_counts += [_num_ranked(sequence.params.logprobs)] * len(tree.tokens)
        tokens += tree.tokens
        positions += [root_position + depth for depth in tree.depths()]
    return {
        "tokens": tokens,
        "positions": positions,
        "rope_lengths": rope_lengths,
        "spans": spans,
        "parents": [scheduled.tree.parents for scheduled in batch],
        "logit_rows": node_rows + prompt_rows,
        "logprob_counts": node_counts + prompt_counts,
        "prompt_tokens": prompt_tokens,
    }


def _image_inputs(batch: Batch) -> dict[str, Any]:
    rows: list[int] = []
    states = []
    first_row = 0
    for scheduled in batch:
        for image in scheduled.sequence.request.images:
            first = bisect.bisect_left(image.positions, scheduled.num_cached)
            end = bisect.bisect_left(image.positions, scheduled.num_slots)
            rows += [first_row + position - scheduled.num_cached for position in image.positions[first:end]]
            states.append(image.states[first:end])
        first_row += scheduled.num_rows
    return {"image_rows": rows, "image_states": torch.cat(states).numpy() if rows else []}


def _draft_inputs(batch: Batch) -> dict[str, Any]:
    plans = []
    limits = []
    backlog: list[int] = []
    for scheduled in batch:
        tokens = scheduled.sequence.tokens
        plan = scheduled.draft_plan
        row = DraftRow(
            num_cached=plan.num_cached,
            depth=plan.depth,
            max_draft_end=scheduled.sequence.request.max_length - 1,  # The last token needs no draft.
            max_draft_seq_len=plan.max_draft_seq_len,
            next_token=tokens[scheduled.num_cached + scheduled.num_prefill],
            num_backlog=plan.num_backlog,
        )
        plans.append(row)
        limits.append(DraftLimits(plan.min_score, plan.is_chain))
        backlog += tokens[plan.num_cached : plan.num_cached + plan.num_backlog]
    return {"draft_plans": plans, "draft_limits": limits, "draft_backlog": backlog}
