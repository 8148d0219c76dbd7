"""Reads a step's outputs. Native code gives every sequence its tokens, and Python the rest to those that ask for it."""

import itertools
import time
from typing import NamedTuple

import numpy as np
import torch

from autodeploy.core.outputs import TraceEntry
from autodeploy.core.step import Logprobs, StepOutputs
from autodeploy.core.step_inputs import StepInputs
from autodeploy.kernels.native import HostFunction
from autodeploy.kernels.ops.sampling import Row
from autodeploy.runtime.batch import Batch, places_of
from autodeploy.runtime.constraint import follow
from autodeploy.runtime.request import Sequence, SequenceUpdate, TopLogprobs

_commit_tokens = HostFunction("commit_tokens")


class Progress(NamedTuple):
    """What a step did for all its sequences."""

    num_prefilled: int
    num_generated: int
    gaps: np.ndarray  # The seconds since its previous tokens, for each sequence that got further ones.


class Event(NamedTuple):
    place: int
    sequence: Sequence
    num_new: int
    ending: int


def not_finite_error(sequence: Sequence) -> FloatingPointError:
    return FloatingPointError(
        f"the model's logits at position {sequence.row.length - 1} are not finite, or the request's settings "
        "forbid every token there. Check its weights, or try dtype='float32'"
    )


def _top_logprobs(logprobs: Logprobs, row: int, count: int, token: int) -> TopLogprobs:
    best = zip(logprobs.top_ids[row, :count].tolist(), logprobs.top_logprobs[row, :count].tolist(), strict=True)
    top = {other: (logprob, rank) for rank, (other, logprob) in enumerate(best, 1)}
    if token not in top:
        top[token] = float(logprobs.token_logprobs[row]), int(logprobs.ranks[row])
    return top


def _without_padding(row: np.ndarray) -> list[int]:
    return list(itertools.takewhile((-1).__lt__, row.tolist()))


class StepResults(NamedTuple):
    batch: Batch
    inputs: StepInputs
    outputs: StepOutputs

    def read_tokens(self) -> list[tuple[Sequence, BaseException]]:
        """Lets grammars and stop strings limit the tokens that their sequences take. Returns those that failed."""
        batch = self.batch
        counts = (self.outputs.accepted.tokens >= 0).sum(1).tolist()
        tokens, epochs = self.outputs.accepted.tokens[:, : max(counts)].tolist(), batch.epoch.tolist()
        readers = []
        for place, sequence in batch.watched:
            row = sequence.row
            if sequence.reads_each_token and counts[place] and row.epoch == epochs[place]:
                readers.append(
                    (place, sequence, tokens[place][: min(counts[place], row.rope_longest + 1 - row.length)])
                )
        held = [(sequence.constraint, new) for _, sequence, new in readers if sequence.constraint]
        follow([constraint for constraint, _ in held], [new for _, new in held])
        failures = []
        limits = batch.token_limit
        for place, sequence, new in readers:
            try:
                limits[place] = sequence.read(new)
            except BaseException as error:  # Even a panic in the grammar's library reaches this caller alone.
                failures.append((sequence, error))
        return failures

    def commit_tokens(self, *, drafter_reads_roots: bool) -> Progress:
        """Appends each sequence's tokens, moves its cached lengths on, and fills in the batch's last columns."""
        gaps = np.empty(len(self.batch), np.float32)
        totals = np.empty((1, 3), np.int64)
        now = int(time.perf_counter() * 1e9)
        accepted = self.outputs.accepted
        _commit_tokens(self.batch.packed, self.inputs.nodes, *accepted, gaps, totals, drafter_reads_roots, now)
        num_prefilled, num_generated, num_gaps = totals[0].tolist()
        return Progress(num_prefilled, num_generated, gaps[:num_gaps])

    def events(self) -> list[Event]:
        """After `commit_tokens`: the sequences for which Python has more to do than to send tokens."""
        batch = self.batch
        if not (places := places_of(batch.has_event)):
            return []
        num_new, endings = batch.num_new.tolist(), batch.ending.tolist()
        return [Event(place, batch.sequences[place], num_new[place], endings[place]) for place in places]

    def full_update(self, place: int) -> SequenceUpdate | None:
        """The update of a sequence that asks for more than its tokens, if it has gained any."""
        batch, outputs = self.batch, self.outputs
        sequence = batch.sequences[place]
        self._read_prompt(place)
        if not (num_new := int(batch.num_new[place])):
            return None
        first_node, num_nodes = int(batch.first_node[place]), int(batch.num_nodes[place])
        path = _without_padding(outputs.accepted.paths[place])
        rows = [first_node + node for node in path[:num_new]]
        if sequence.row.is_named:
            sequence.add_regret(sum(outputs.regrets[rows].tolist()))
        update = sequence.update(has_ended=bool(batch.ending[place]))
        if (count := sequence.params.logprobs) is not None:
            pairs = zip(rows, update.token_ids, strict=True)
            update.logprobs = [_top_logprobs(outputs.logprobs, row, count, token) for row, token in pairs]
        if sequence.params.trace and num_nodes > 1:
            tokens = self.inputs.column("nodes", Row, "token")[first_node : first_node + num_nodes].tolist()
            update.trace = TraceEntry(tokens, self.inputs.parents[place, :num_nodes].tolist(), path[1 : num_new + 1])
        return update

    def _read_prompt(self, place: int) -> None:
        batch, outputs = self.batch, self.outputs
        sequence = batch.sequences[place]
        if sequence.request.on_hidden_states and outputs.hidden_states is not None:
            first_row, num_rows, start, _ = self.inputs.spans[place].tolist()
            sequence.request.on_hidden_states(start, torch.from_numpy(outputs.hidden_states[first_row:][:num_rows]))
        if batch.num_scored[place]:
            first_row = len(self.inputs.nodes) + int(batch.num_scored[:place].sum())  # After all the tree nodes.
            count = sequence.params.prompt_logprobs or 0
            for row, position in enumerate(batch.scored_prompt(place), first_row):
                token = sequence.request.prompt[position + 1]
                sequence.prompt_logprobs.append(_top_logprobs(outputs.logprobs, row, count, token))
