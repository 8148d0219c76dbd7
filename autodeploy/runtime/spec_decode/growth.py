"""How far the drafter grows its trees."""

import math
from typing import NamedTuple

import numpy as np

from autodeploy.runtime.spec_decode.costs import Costs
from autodeploy.runtime.spec_decode.forecast import MIN_ACCEPT_PROB, Forecast, Prices
from autodeploy.runtime.spec_decode.recent_trees import DrafterTrees

_MIN_PROBS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])  # The choices of `Limits.min_prob`.
_TRIAL_MIN_PROB = 0.4  # A trial's trees must be deep enough to forecast lighter loads too.
_SCALE_RATE = 0.01  # How much one node too many or too few changes the scale of the drafter's scores.
_MOST_NODES_AT_ONCE = 8
_LEAST_SCALE, _MOST_SCALE = 0.25, 8
# On a GPU, each new depth costs the capture of CUDA graphs.
FIRST_GPU_DEPTH = 4
_FEWEST_STEPS_PER_DEPTH, _MOST_STEPS_PER_DEPTH = 20, 100
_MIN_DEPTH_GAIN = 0.015  # Of a step's time.


class Limits(NamedTuple):
    depth: int
    min_prob: float  # The least acceptance probability at which a node gets children.


class Growth:
    """A CPU skips a pass in which no node grows. A GPU runs every pass, so there only the depth saves time."""

    def __init__(self, costs: Costs, max_depth: int) -> None:
        self.limits = Limits(min(max_depth, FIRST_GPU_DEPTH) if costs.is_gpu else max_depth, MIN_ACCEPT_PROB)
        self._costs = costs
        self._max_depth = max_depth
        self._next_depth_step = _FEWEST_STEPS_PER_DEPTH
        self._depth_batch_size = math.inf  # The load for which a GPU's depth was chosen.
        self._score_scale = 1.0  # The drafter's log-probabilities, over the true ones.

    @property
    def trial_limits(self) -> Limits:
        return self.limits if self._costs.is_gpu else Limits(self._max_depth, _TRIAL_MIN_PROB)

    def score_of(self, accept_prob: float) -> float:
        """The log-probability that the drafter gives a draft of this acceptance probability."""
        return self._score_scale * math.log(accept_prob)

    def calibrate(self, trees: DrafterTrees, limits: Limits) -> None:
        """The drafter goes by its own probabilities. This scales them until it grows as many nodes as deserve it."""
        may_grow = (trees.levels > 0) & (trees.levels < limits.depth)
        deserving = np.count_nonzero(may_grow & (trees.accept_probs >= limits.min_prob))
        too_few = min(max(deserving - trees.fed_nodes[:, 1:].sum(), -_MOST_NODES_AT_ONCE), _MOST_NODES_AT_ONCE)
        self._score_scale = min(max(self._score_scale * math.exp(_SCALE_RATE * too_few), _LEAST_SCALE), _MOST_SCALE)

    def revise(self, recent: DrafterTrees, forecast: Forecast, step: int) -> tuple[DrafterTrees, Prices]:
        """Chooses for the forecast's load. Returns the recent trees as they would then have been, and the prices."""
        trees, prices = self._replay(recent, forecast)
        old_limits, batch_size = self.limits, forecast.batch_size
        if not self._costs.is_gpu:
            self.limits = self._best_cpu_limits(recent, prices, batch_size)
        elif step >= self._next_depth_step or batch_size >= 2 * self._depth_batch_size:
            self._next_depth_step, self._depth_batch_size = step + min(step, _MOST_STEPS_PER_DEPTH), batch_size
            self.limits = self.limits._replace(depth=self._best_gpu_depth(recent, prices, batch_size))
        return (trees, prices) if self.limits == old_limits else self._replay(recent, forecast)

    def _replay(self, recent: DrafterTrees, forecast: Forecast) -> tuple[DrafterTrees, Prices]:
        depth, min_prob = self.limits
        trees = recent.cut(depth) if self._costs.is_gpu else recent.pruned(min_prob, depth)
        seconds = self._costs.drafting(forecast.batch_size, trees.fed_nodes, trees.num_tokens)
        return trees, forecast.prices(trees.accept_probs, seconds)

    def _best_cpu_limits(self, trees: DrafterTrees, prices: Prices, batch_size: int) -> Limits:
        """Tries each on chains that are strung together from first drafts, which no earlier limit has cut short."""
        num_trees = len(trees.levels)
        links = np.arange(num_trees)[:, None] + np.arange(self._max_depth)
        chains = trees.first_probs.take(links, mode="wrap").cumprod(1)
        grows = chains[:, None, :-1] >= _MIN_PROBS[:, None]  # By chain, limit and later pass.
        gains = (grows * prices.profits(chains[:, None, 1:])).sum(0) * (batch_size / num_trees)
        savings = np.zeros((len(_MIN_PROBS), self._max_depth))
        (gains - self._costs.later_passes(batch_size, grows)).cumsum(1, out=savings[:, 1:])
        choice, num_later_passes = divmod(int(savings.argmax()), self._max_depth)
        return Limits(1 + num_later_passes, float(_MIN_PROBS[choice]))

    def _best_gpu_depth(self, trees: DrafterTrees, prices: Prices, batch_size: int) -> int:
        """By what each level has gained. The depth stays as it is unless another is clearly better."""
        profits = prices.profits(trees.accept_probs) - prices.profits(trees.suffix_probs)
        by_level = np.bincount(trees.levels.astype(np.intp).ravel(), profits.ravel(), 1 + self._max_depth)
        gains = np.maximum(by_level[1 : 1 + self._max_depth] * (batch_size / len(profits)), 1e-12)
        # Levels that were not drafted are taken to fall off as the others do.
        last = min(trees.known_depth, self._max_depth) - 1
        decay = (gains[last] / gains[0]) ** (1 / last) if last else trees.first_probs.mean()
        gains[last:] = gains[last] * min(decay, 0.9) ** np.arange(self._max_depth - last)
        savings = (gains - self._costs.later_pass(batch_size)).cumsum()
        is_better = savings.max() > savings[self.limits.depth - 1] + _MIN_DEPTH_GAIN * prices.step_seconds
        return 1 + int(savings.argmax()) if is_better else self.limits.depth
