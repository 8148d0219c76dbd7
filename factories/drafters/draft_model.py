"""A smaller causal language model that drafts a chain, one pass per token."""

import math
from collections.abc import Callable

import torch

from autodeploy.core.config import DraftTargetDecodingConfig, EngineConfig
from autodeploy.core.step import Accepted, PassInputs, Proposal, StepInputs
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.tokenizer import first_difference, load_tokenizer
from autodeploy.kernels import ops

# Without a given length, a chain grows until the drafter gives it less than this chance, and the requests of a
# step share the rows that the matmul computes in about the time that it takes to read the weights.
_AUTOMATIC_MIN_CHANCE = 0.2
_AUTOMATIC_ROWS = 6


class DraftModel:
    """Implements `Drafter`."""

    spare_nodes = 0

    def __init__(
        self, config: DraftTargetDecodingConfig, engine: EngineConfig, target: CausalLMFactory, tokenizer: object
    ) -> None:
        self.factory = CausalLMFactory(
            config.speculative_model,
            revision=config.revision,
            trust_remote_code=engine.trust_remote_code,
            skip_loading_weights=engine.skip_loading_weights,
        )
        self.weight_dtype = engine.weight_dtype(config.quantization) if config.quantization else None
        self.max_seq_len = config.max_model_len or self.factory.max_positions
        if self.max_seq_len > self.factory.max_positions:
            raise ValueError(
                f"the drafter's max_model_len is {self.max_seq_len}, "
                f"but {self.factory.name} has only {self.factory.max_positions} positions"
            )
        self._length = config.max_draft_len
        self._vocab_size = self.factory.vocab_size
        self._shared_vocab_size = min(target.vocab_size, self._vocab_size)
        if not config.allow_tokenizer_mismatch:
            self._check_tokenizer(target, tokenizer)

    def depth(self, batch_size: int) -> int:
        return self._length or max(_AUTOMATIC_ROWS // batch_size - 1, 1)

    def propose(self, step: StepInputs, accepted: Accepted, model: Callable[[PassInputs], torch.Tensor]) -> Proposal:
        max_depth = self.depth(1)
        min_score = -math.inf if self._length else math.log(_AUTOMATIC_MIN_CHANCE)
        tree_tokens, parents, scores, depths, tokens, positions, spans, logit_rows = ops.begin_draft(
            step.target.tokens, step.target.spans, *accepted, step.draft_plans, self._vocab_size, max_depth
        )
        for _ in range(max_depth):
            logits = model(PassInputs(tokens, positions, spans, logit_rows, parents, step.target.pages))
            logits = torch.ops.aten.narrow.default(logits, 1, 0, self._shared_vocab_size)
            tokens, positions, spans, logit_rows = ops.extend_chain(
                tree_tokens, parents, scores, depths, logits, spans, min_score
            )
        return Proposal(tree_tokens, parents, scores)

    def _check_tokenizer(self, target: CausalLMFactory, tokenizer: object) -> None:
        trusted = target.trust_remote_code
        ours = load_tokenizer(self.factory.folder, trust_remote_code=trusted)
        theirs = load_tokenizer(target.folder, trust_remote_code=trusted) if tokenizer is None else tokenizer
        if ours is not None and theirs is not None and (difference := first_difference(theirs, ours)):
            raise ValueError(
                f"The drafter {self.factory.name} has another tokenizer than {target.name}: {difference}. Its drafts "
                "would be rejected. Choose a drafter of the same family, or set allow_tokenizer_mismatch=True."
            )
