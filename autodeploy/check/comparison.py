"""Compares log-probabilities with transformers', at the tokens that the engine ranks first."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.check.reference import Reference, Run

_BLOCK = 32


class Block(NamedTuple):
    """A few neighbouring positions, judged together. `rows` index the compared ones."""

    rows: Tensor
    error: float
    allowed: float

    @property
    def is_wrong(self) -> bool:
        return self.error > self.allowed


class Comparison:
    """`ranked` holds the token ids to compare at each of the `positions`. Errors are shares of the logits' spread."""

    def __init__(self, reference: Reference, tokens: list[int], positions: Tensor, ranked: Tensor) -> None:
        self.reference = reference
        self.tokens = tokens
        self.positions = positions
        self._ranked = ranked
        self.expected = reference.run(tokens, positions)
        self._logprobs = self.logprobs_of(self.expected.logits)
        logits = self.expected.logits
        self._spread = logits[logits.isfinite()].std().clamp_min(1e-30)

    @functools.cached_property
    def noisy(self) -> Run:
        return self.reference.run(self.tokens, self.positions, is_noisy=True)

    def logprobs_of(self, logits: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return logits.log_softmax(1).gather(1, self._ranked[rows])

    def blocks(self, logprobs: Tensor) -> list[Block]:
        """Judged apart, since a fault may show only past a window or a page."""
        gaps = (self.positions.diff() > 1).nonzero()[:, 0] + 1
        runs = torch.arange(len(self.positions)).tensor_split(gaps)
        blocks = [rows for run in runs for rows in run.tensor_split(max(len(run) // _BLOCK, 1))]
        return [self.judge(rows, logprobs[rows]) for rows in blocks]

    def judge(self, rows: Tensor, logprobs: Tensor, *, is_rounded: bool = True) -> Block:
        """`is_rounded` is false for a graph that computes in float32 throughout."""
        tolerance = self.reference.tolerance
        error = tolerance.typical(self._errors(logprobs, rows))
        return Block(rows, error, tolerance.allowed(error, lambda: self._noise(rows) if is_rounded else 0))

    def _noise(self, rows: Tensor) -> float:
        errors = self._errors(self.logprobs_of(self.noisy.logits), slice(None))
        return max(map(self.reference.tolerance.typical, (errors, errors[rows])))

    def _errors(self, logprobs: Tensor, rows: Tensor | slice) -> Tensor:
        expected = self._logprobs[rows]
        differences = (logprobs - expected).where(logprobs != expected, 0)  # Both may be minus infinity.
        return (differences.square().mean(1).sqrt() / self._spread).nan_to_num(torch.inf, torch.inf)
