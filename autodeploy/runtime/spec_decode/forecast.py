"""What steps would take at one load, if their drafts were like the recent ones."""

from typing import NamedTuple

import numpy as np

from autodeploy.runtime.spec_decode.costs import Costs

MIN_ACCEPT_PROB = 0.04  # A less likely draft is never verified.
_MIN_MEAN_PROB = 0.01  # Below this, the drafts of one rank are not worth a row for every sequence.


class Prices(NamedTuple):
    token_seconds: float  # What a token takes.
    row_seconds: float  # What one more row adds to a step.
    step_seconds: float
    drafter_seconds: float  # Its part of a step.

    def profits(self, accept_probs: np.ndarray) -> np.ndarray:
        """The seconds that each of these drafts saves."""
        return np.asarray(np.maximum(accept_probs * self.token_seconds - self.row_seconds, 0))


def mean_tree(trees: np.ndarray) -> np.ndarray:
    """The mean probability of a tree's likeliest draft, of its second, and so on."""
    ranked = np.sort(trees).sum(0)[::-1] / len(trees)
    return np.asarray(ranked[ranked > _MIN_MEAN_PROB])


class Forecast:
    def __init__(self, costs: Costs, batch_size: int) -> None:
        self.batch_size = batch_size
        self._costs = costs

    def prices(self, trees: np.ndarray, drafter_seconds: float) -> Prices:
        """If each step verified the best choice of its drafts. `trees` has a row of probabilities for each tree."""
        offers, copies = self._offers(trees)
        num_steps, num_offers = offers.shape
        tokens = np.zeros((num_steps, 1 + num_offers))
        offers.cumsum(1, out=tokens[:, 1:])
        tokens = self.batch_size + copies * tokens
        seconds = self._costs.target(self.batch_size + copies * np.arange(1 + num_offers)) + drafter_seconds
        # What a step verifies depends on a token's price. The best count for all steps alike gives a close one.
        token_seconds = (seconds / tokens.sum(0)).min() * num_steps
        counts = (tokens * token_seconds - seconds).argmax(1)
        total_seconds, total_tokens = seconds[counts].sum(), tokens[np.arange(num_steps), counts].sum()
        row_seconds = self._costs.target_row(self.batch_size + copies * int(counts.sum()) / num_steps)
        token_seconds, step_seconds = float(total_seconds / total_tokens), float(total_seconds / num_steps)
        return Prices(token_seconds, row_seconds, step_seconds, drafter_seconds)

    def chain_token_seconds(self, accept_probs: np.ndarray) -> float:
        """A quick forecast, for sequences that all have these drafts, likeliest first, for nothing."""
        seconds = self._costs.target(self.batch_size * (1 + np.arange(1, 1 + len(accept_probs))))
        return float((seconds / (1 + accept_probs.cumsum())).min()) / self.batch_size

    def _offers(self, trees: np.ndarray) -> tuple[np.ndarray, float]:
        """A row of drafts, likeliest first, for each of some steps; and for how many drafts each one stands."""
        if self._costs.is_gpu:  # There, every sequence gets as many rows as the others.
            return mean_tree(trees)[None], self.batch_size
        per_step = min(self.batch_size, len(trees))
        num_steps = len(trees) // per_step
        offers = np.sort(trees[: num_steps * per_step].reshape(num_steps, -1))[:, ::-1]
        is_likely = offers > MIN_ACCEPT_PROB
        return (offers * is_likely)[:, : np.count_nonzero(is_likely.any(0))], self.batch_size / per_step
