"""Plausible results of a step, made from its inputs without a model.

As in the engine, a request's token follows from its seed, its position and its mask, and a draft is accepted if it
equals that token. So the stand-in's drafter can be right as often as it is told to be.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from autodeploy.core.step_inputs import DraftLimits, DraftRow, Span
from autodeploy.kernels.ops.sampling import Row, Settings
from benchmarks.paced.model import CLOSING_TOKENS, FIRST_MERGED

Inputs = Mapping[str, np.ndarray]

_CLOSING_SHARE = 0.15  # Under a grammar, the tokens that end their value if they may.
_NOISE = np.random.default_rng(0).random((2**20, 4), np.float32)
_LOTS = np.random.default_rng(0).integers(1, 256, 2**16, np.uint8)
_BITS = np.arange(32, dtype=np.int32)


class Noise(NamedTuple):
    """Uniform numbers for some positions of some requests."""

    token: np.ndarray
    closing: np.ndarray
    confidence: np.ndarray
    rightness: np.ndarray


def _columns(row_type: Any, table: np.ndarray) -> Any:
    """A table's columns, under the names of the fields of its rows."""
    return row_type(*table.T)


def _noise(seeds: np.ndarray, positions: np.ndarray) -> Noise:
    """Each seed walks the table with a stride of its own, so that no request repeats another's text."""
    values = _NOISE[(seeds + positions * (seeds >> 20 | 1)) % len(_NOISE)]
    return Noise(*(values[..., column] for column in range(len(Noise._fields))))


def _free_tokens(noise: Noise, vocab_size: int) -> np.ndarray:
    return FIRST_MERGED + (noise.token.astype(np.float64) * (vocab_size - FIRST_MERGED)).astype(np.int64)


def _one_of(is_offered: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """A column that is offered in each row."""
    lots = np.lib.stride_tricks.sliding_window_view(_LOTS, is_offered.shape[1])
    return (is_offered * lots[(noise * len(lots)).astype(np.int64)]).argmax(1)


def _held_to_masks(tokens: np.ndarray, masks: np.ndarray, mask_rows: np.ndarray, noise: Noise) -> np.ndarray:
    def is_allowed(candidates: np.ndarray) -> np.ndarray:
        return masks[mask_rows, candidates // 32] >> candidates % 32 & 1 > 0

    for closing in reversed(CLOSING_TOKENS):
        tokens = np.where((noise.closing < _CLOSING_SHARE) & is_allowed(np.array(closing)), closing, tokens)
    forbidden = np.flatnonzero(~is_allowed(tokens))
    words = _one_of(masks[mask_rows[forbidden]] != 0, noise.token[forbidden])
    bits = masks[mask_rows[forbidden], words][:, None] >> _BITS & 1
    tokens[forbidden] = 32 * words + _one_of(bits > 0, noise.token[forbidden])
    return tokens


def _chosen_tokens(inputs: Inputs, nodes: Any, vocab_size: int) -> np.ndarray:
    """The target's token after each node."""
    settings = _columns(Settings, inputs["settings"])
    noise = _noise(settings.seed[nodes.request], settings.length[nodes.request] + nodes.offset)
    tokens = _free_tokens(noise, vocab_size)
    if len(masked := np.flatnonzero(nodes.mask >= 0)):
        their_noise = Noise(*(values[masked] for values in noise))
        tokens[masked] = _held_to_masks(tokens[masked], inputs["masks"], nodes.mask[masked], their_noise)
    return tokens


def accept(inputs: Inputs, vocab_size: int, paths: np.ndarray, tokens: np.ndarray) -> None:
    """Fills the tables of `Accepted`."""
    nodes = _columns(Row, inputs["nodes"])
    chosen = _chosen_tokens(inputs, nodes, vocab_size)
    paths[:] = tokens[:] = -1
    roots = np.zeros(len(paths), np.int64)
    is_reached = (nodes.request >= 0) & (nodes.parent < 0)
    roots[nodes.request[is_reached]] = np.flatnonzero(is_reached)
    is_right = (nodes.parent >= 0) & (nodes.token == chosen[nodes.parent])
    depth = 0
    while len(level := np.flatnonzero(is_reached)):
        requests = nodes.request[level]
        paths[requests, depth] = level - roots[requests]
        tokens[requests, depth] = chosen[level]
        is_reached = is_right & is_reached[nodes.parent]
        depth += 1


class Drafter(NamedTuple):
    """It ranks `width` tokens at each of `depth` levels, and goes on from the best.

    Its confidence varies from token to token, and is true. On average its best is right with the rate `acceptance`.
    """

    depth: int
    width: int
    acceptance: float
    vocab_size: int

    def propose(
        self, inputs: Inputs, new_tokens: np.ndarray, tokens: np.ndarray, parents: np.ndarray, scores: np.ndarray
    ) -> None:
        """Fills the tables of a `Proposal`."""
        settings = _columns(Settings, inputs["settings"])
        num_new = (new_tokens >= 0).sum(1)
        levels, ranks = np.arange(self.depth), np.arange(self.width)
        noise = _noise(settings.seed[:, None], (settings.length + num_new)[:, None] + levels)
        confidence = np.maximum(noise.confidence ** (1 / self.acceptance - 1), 1e-6)[..., None]
        probs = np.maximum(confidence * ((1 - confidence) / 2) ** ranks, 1e-9)
        right_rank = (probs.cumsum(2) < noise.rightness[..., None]).sum(2, keepdims=True)
        wrong_tokens = FIRST_MERGED - 1 - ranks
        drafts = np.where(ranks == right_rank, _free_tokens(noise, self.vocab_size)[..., None], wrong_tokens)
        logprobs = np.log(probs)
        parent_scores = logprobs[..., :1].cumsum(1) - logprobs[..., :1]

        limits = _columns(DraftLimits, inputs["draft_limits"])
        has_grown = (parent_scores >= limits.min_score[:, None, None]) | (levels == 0)[:, None]
        is_in_reach = (levels < self._depths(inputs, num_new)[:, None])[..., None]
        is_wide_enough = (ranks == 0) | (limits.is_chain[:, None, None] == 0)
        requests, level, rank = np.nonzero(has_grown & is_in_reach & is_wide_enough)
        widths = np.where(limits.is_chain[requests], 1, self.width)
        places = 1 + level * widths + rank
        tokens[:] = parents[:] = -1
        scores[:] = 0
        tokens[:, 0] = new_tokens[np.arange(len(tokens)), num_new - 1]
        tokens[requests, places] = drafts[requests, level, rank]
        parents[requests, places] = np.maximum(1 + (level - 1) * widths, 0)
        scores[requests, places] = (parent_scores + logprobs)[requests, level, rank]

    def _depths(self, inputs: Inputs, num_new: np.ndarray) -> np.ndarray:
        """As `begin_draft` finds them."""
        plans = _columns(DraftRow, inputs["draft_plans"])
        length = _columns(Span, inputs["spans"]).tree_start + 1 + num_new
        room = np.minimum(plans.max_draft_end, plans.max_draft_seq_len) - length
        return np.where(num_new > 0, np.minimum(plans.depth, room), 0)
