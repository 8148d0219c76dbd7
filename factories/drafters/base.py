"""What drafters share: their limits, and the growing of a tree from their predictions."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from autodeploy.core.config import EngineConfig
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.core.step import Accepted, DraftPass, Proposal, SamplerInputs, StepInputs
from autodeploy.core.tree import TreeShape
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.heads.factory import EagleDrafterFactory
from autodeploy.kernels import ops

# Without a given length, a chain grows until the drafter gives it less than this chance, and the requests of a
# step share the rows that the matmul computes in about the time that it takes to read the weights.
_AUTOMATIC_MIN_CHANCE = 0.2
_AUTOMATIC_ROWS = 6


class Setting(NamedTuple):
    config: SpeculativeConfig
    engine: EngineConfig
    files: EagleDrafterFactory
    target: CausalLMFactory
    tokenizer: object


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
    sampler: SamplerInputs


def _columns(token_map: torch.Tensor, vocab_size: int) -> torch.Tensor:
    used = (token_map >= 0).nonzero()[:, 0]
    return torch.full((vocab_size,), -1).scatter_reduce(0, token_map[used], used, "amax")


class TreeDrafter:
    """Implements most of `Drafter`. `deepest` is how far it can draft, and `advised` how far its makers would."""

    boundaries: tuple[int, ...] = ()
    borrowed: Mapping[str, str] = {}
    lookahead = 0

    def __init__(
        self,
        setting: Setting,
        vocabulary: Vocabulary,
        positions: int,
        *,
        deepest: int | None = None,
        advised: int | None = None,
    ) -> None:
        config, self._vocabulary = setting.config, vocabulary
        self.weight_dtype = setting.engine.weight_dtype(config.quantization) if config.quantization else None
        self.max_seq_len = config.max_model_len or positions
        given = config.tree_shape(deepest)
        self._is_automatic = given is None
        self._shape = given or TreeShape.chain(min(filter(None, (_AUTOMATIC_ROWS - 1, deepest, advised))))
        self.max_drafts = self._shape.drafts
        is_chain = self._shape.generated == self._shape.depth
        self.spare_nodes = 0 if is_chain else max(self._shape.drafts, self._shape.fed)
        self.reach = 1 + self._shape.fed
        self._target_vocab_size, token_map = setting.target.vocab_size, vocabulary.token_map
        self._columns = None if token_map is None else _columns(token_map, self._target_vocab_size)

    def depth(self, batch_size: int) -> int:
        return max(_AUTOMATIC_ROWS // batch_size - 1, 1) if self._is_automatic else self._shape.depth

    def _begin(self, step: StepInputs, accepted: Accepted, *, shift: bool) -> Start:
        inputs = step.target.tokens, step.target.spans, *accepted, step.draft_plans
        roots, depths, *rows = ops.begin_draft(*inputs, self._vocabulary.embedded, self._shape.depth, shift)
        return Start(roots, depths, DraftPass(*rows), accepted.tokens, step.sampler)

    def _rank(self, logits: Any, described: tuple[Any, Any], sampler: SamplerInputs, probabilities: Any) -> Any:
        """The best tokens under each request's own settings and noise, so that they are the ones the target draws."""
        token_map, tables = self._vocabulary.token_map, (described[0], sampler.settings, sampler.factors)
        logits = torch.ops.aten.narrow.default(logits, 1, 0, self._vocabulary.drafted)
        logits = ops.process_logits(logits, *described, *sampler[2:6], None, token_map, self._columns)
        ops.record_draft_probs(probabilities, logits, *tables, token_map, self._shape.depth)
        ops.add_noise(logits, *tables, token_map, True)
        count = 1 + max(choice.rank for level in self._shape.levels for choice in level)
        return ops.rank_drafts(logits, token_map, count)

    def _grow(self, start: Start, predict: Callable[[DraftPass, Any], Any], block: int = 0) -> Proposal:
        """`predict` takes a pass and the parents of the nodes fed so far, and returns the logits.

        With a `block`, it is called once, for that many levels.
        """
        shape, rows = self._shape, start.catch_up
        min_score = math.log(_AUTOMATIC_MIN_CHANCE) if self._is_automatic else -math.inf
        *pool, fed_nodes, fed_parents = ops.plant_trees(start.roots, 1 + shape.generated, 1 + shape.fed)
        probabilities = ops.blank_draft_probs(start.sampler.settings, shape.depth, self._target_vocab_size)
        for level, choices in enumerate(shape.levels, 1):
            if level == 1 or not block:
                described = ops.describe_drafts(rows.spans, start.new_tokens, *pool[:2], fed_nodes, block)
                ranked = self._rank(predict(rows, fed_parents), described, start.sampler, probabilities)
            rule = torch.tensor(choices, dtype=torch.int64), level, shape.beam, shape.drafts, min_score, block
            rows = DraftPass(*ops.grow_trees(*pool, fed_nodes, fed_parents, start.depths, *ranked, rows.spans, *rule))
        tokens, parents, scores = ops.select_trees(*pool, shape.drafts)
        return Proposal(tokens, parents, scores, probabilities)
