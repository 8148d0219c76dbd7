"""What drafters share: their limits, and the growing of a tree from their predictions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from autodeploy.core.interfaces import Drafter, WeightSource
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.core.tree import TreeShape
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.updates.language_model import ModelReceiver
from autodeploy.factories.updates.new_weights import NewWeights, Receiver
from autodeploy.kernels import ops
from autodeploy.kernels.weight_format import INT8, QUANTIZATIONS

# The bounds within which the planner chooses, if no length is given.
_PLANNED_DEPTH, _PLANNED_TOP_K, _PLANNED_DRAFTS = 8, 3, 32


class Vocabulary(NamedTuple):
    embedded: int  # The ids that the drafter can be fed.
    drafted: int  # The columns of its logits that stand for tokens of the target.
    token_map: torch.Tensor | None = None  # The target's id for each of those, or -1, if they differ.


class Start(NamedTuple):
    """The next trees' roots and depths, the pass that brings the drafter up to date, and what drafts follow."""

    roots: Any
    depths: Any
    catch_up: DraftPass
    new_tokens: Any
    step: StepInputs


def _columns(token_map: torch.Tensor, vocab_size: int) -> torch.Tensor:
    used = (token_map >= 0).nonzero()[:, 0]
    return torch.full((vocab_size,), -1).scatter_reduce(0, token_map[used], used, "amax")


class TreeDrafter(Drafter):
    """The base of all drafters. `deepest` is how far one can draft, and `advised` how far its makers would."""

    def __init__(
        self,
        setting: Setting,
        vocabulary: Vocabulary,
        positions: int,
        *,
        deepest: int | None = None,
        advised: int | None = None,
    ) -> None:
        config, self.vocabulary = setting.config, vocabulary
        self.weight_format = (QUANTIZATIONS | {"auto": INT8}).get(config.quantization or "")
        self.facts: dict[str, Any] = {"method": setting.kind.method}  # For those who run its graphs themselves.
        self.max_seq_len = config.max_model_len or positions
        given = config.tree_shape(deepest)
        depth = min(filter(None, (deepest or _PLANNED_DEPTH, advised)))
        self.shape = given or TreeShape.dynamic(depth, _PLANNED_TOP_K, _PLANNED_DRAFTS)
        self._num_ranked = 1 + max(choice.rank for level in self.shape.levels for choice in level)
        assured = given or TreeShape.chain(depth)  # The planner branches only where the cache has room.
        self.spare_nodes = 0 if assured.generated == assured.depth else max(assured.drafts, assured.fed)
        self.num_lookahead_slots = 1 + assured.fed
        self._target_vocab_size, token_map = setting.target.vocab_size, vocabulary.token_map
        self._columns = None if token_map is None else _columns(token_map, self._target_vocab_size)

    def receiver(self, target: ModelReceiver) -> Receiver | None:
        """What fits new weights to its parts, if any can. It must not need the files that they came from."""
        return None

    def new_constants(self, weights: NewWeights) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor that `propose` has put into the step and that these weights change, with its new value."""
        return []

    def _with_token_map(self, token_map: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        assert self.vocabulary.token_map is not None and self._columns is not None
        return [(self.vocabulary.token_map, token_map), (self._columns, _columns(token_map, self._target_vocab_size))]

    def _bytes_of(self, weights: WeightSource, sizes: Mapping[str, int]) -> int:
        """What weights with these numbers of elements take, once they are rounded."""
        formats = {name: weights.format(name).rounded_to(self.weight_format) for name in sizes}
        return int(sum(formats[name].bytes_per_weight * size for name, size in sizes.items()))

    def _begin(self, step: StepInputs, accepted: Accepted, *, shift: bool) -> Start:
        inputs = step.tokens, step.spans, *accepted, step.draft_plans, step.draft_backlog
        roots, depths, *rows = ops.begin_draft(*inputs, self.vocabulary.embedded, self.shape.depth, shift)
        return Start(roots, depths, DraftPass(*rows), accepted.tokens, step)

    def _drafted(self, logits: Any) -> Any:
        """The columns that stand for tokens of the target."""
        return torch.ops.aten.narrow.default(logits, 1, 0, self.vocabulary.drafted)

    def _rank(self, logits: Any, described: tuple[Any, Any], step: StepInputs, probabilities: Any) -> Any:
        """The best tokens under each request's own settings and noise, so that they are the ones the target draws."""
        token_map = self.vocabulary.token_map
        tables = described[0], step.settings, step.factors
        sampling = step.settings, step.factors, step.token_lists, step.biases
        logits = ops.process_logits(self._drafted(logits), *described, *sampling, None, token_map, self._columns)
        ops.record_draft_probs(probabilities, logits, *tables, token_map, self.shape.depth)
        ops.add_noise(logits, *tables, token_map, True)
        return ops.rank_drafts(logits, token_map, self._num_ranked)

    def _grow(
        self,
        start: Start,
        predict: Callable[[DraftPass, Any], Any],
        block: int = 0,
        rescore: Callable[[Any], Any] | None = None,
    ) -> Proposal:
        """Grows the next trees, a level at a time.

        `predict` takes a pass and the parents of the nodes fed so far, and returns the logits. With a `block`, it is
        called once, for that many levels. `rescore` replaces the log-probabilities of each node's ranked children.
        """
        shape, rows = self.shape, start.catch_up
        *pool, fed_nodes, fed_parents = ops.plant_trees(start.roots, 1 + shape.generated, 1 + shape.fed)
        probabilities = ops.blank_draft_probs(start.step.settings, shape.depth, self._target_vocab_size)
        for level, choices in enumerate(shape.levels, 1):
            if level == 1 or not block:
                described = ops.describe_drafts(rows.spans, start.new_tokens, *pool[:2], fed_nodes, block)
                ranked = self._rank(predict(rows, fed_parents), described, start.step, probabilities)
                if rescore:
                    ranked = ranked[0], rescore(ranked[1])
            rule = torch.tensor(choices, dtype=torch.int64), level, shape.beam, shape.drafts, block
            bounds = start.depths, start.step.draft_limits
            rows = DraftPass(*ops.grow_trees(*pool, fed_nodes, fed_parents, *bounds, *ranked, rows.spans, *rule))
        tokens, parents, scores = ops.select_trees(*pool, shape.drafts)
        return Proposal(tokens, parents, scores, probabilities)
